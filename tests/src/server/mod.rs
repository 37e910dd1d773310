//! A stand-in for the Hugging Face Hub, on the loopback address.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use serde_json::json;
use sha1::Sha1;
use sha2::{Digest, Sha256};

pub const TOKEN: &str = "hf_secret_for_tests";

pub type Files = BTreeMap<&'static str, Vec<u8>>;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Fault {
    #[default]
    None,
    /// Every request gets this status.
    Down(u16),
    /// Every request waits for ever.
    Silent,
    /// Only an account may fetch files.
    Gated,
    /// The rest concern weights alone.
    ErrorPage(u16),
    WrongBytes,
    /// The body is shorter than its stated length.
    Cut,
    /// The body states no length, and ends early.
    CutUnannounced,
    Stalls,
    Slow,
    Header(&'static str, &'static str),
}

#[derive(Default)]
pub struct State {
    pub fault: Fault,
    /// The last is the newest, which every branch names.
    pub commits: Vec<Files>,
    pub requests: Vec<Request>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub has_token: bool,
}

/// Large files are redirected to a second port, as the Hub's are to another host.
#[derive(Clone)]
pub struct Server {
    pub port: u16,
    storage_port: u16,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct Reply {
    status: u16,
    headers: BTreeMap<&'static str, String>,
    body: Vec<u8>,
    /// Between the two halves of the body.
    pause: Duration,
}

pub fn commit_id(number: usize) -> String {
    format!("{:040x}", number + 1)
}

pub fn hash_of(name: &str, content: &[u8]) -> String {
    let digest = match is_large(name) {
        true => Sha256::digest(content).to_vec(),
        false => Sha1::new_with_prefix(format!("blob {}\0", content.len()))
            .chain_update(content)
            .finalize()
            .to_vec(),
    };
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn is_large(name: &str) -> bool {
    !name.ends_with(".json")
}

impl Server {
    pub fn start(files: Files) -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [port, storage_port] = listeners
            .each_ref()
            .map(|listener| listener.local_addr().unwrap().port());
        let state = State {
            commits: vec![files],
            ..State::default()
        };
        let server = Self {
            port,
            storage_port,
            state: Arc::new(Mutex::new(state)),
        };
        for listener in listeners {
            let server = server.clone();
            std::thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    let server = server.clone();
                    std::thread::spawn(move || server.serve(stream));
                }
            });
        }
        server
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn serve(&self, mut stream: TcpStream) -> Option<()> {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let mut words = lines.first()?.split(' ');
        let request = Request {
            method: words.next()?.into(),
            path: words.next()?.into(),
            has_token: lines
                .iter()
                .any(|line| line.ends_with(&format!("Bearer {TOKEN}"))),
        };
        self.state().requests.push(request.clone());
        if self.state().fault == Fault::Silent {
            std::thread::sleep(Duration::from_secs(600));
        }
        let reply = self.reply(&request);
        let headers: String = reply
            .headers
            .iter()
            .map(|(name, value)| format!("{name}: {value}\r\n"))
            .collect();
        write!(
            stream,
            "HTTP/1.1 {} X\r\nConnection: close\r\n{headers}\r\n",
            reply.status
        )
        .ok()?;
        if request.method == "GET" {
            let (first, second) = reply.body.split_at(reply.body.len() / 2);
            stream.write_all(first).ok()?;
            std::thread::sleep(reply.pause);
            stream.write_all(second).ok()?;
        }
        Some(())
    }

    fn reply(
        &self,
        Request {
            path, has_token, ..
        }: &Request,
    ) -> Reply {
        let state = self.state();
        if let Fault::Down(status) = state.fault {
            return Reply::error(status, "");
        }
        if path.contains("org/absent") {
            return Reply::error(401, "RepoNotFound");
        }
        let commit = |id: &str| (0..state.commits.len()).find(|&number| commit_id(number) == id);
        if let Some((_, revision)) = path.split_once("/revision/") {
            let newest = ["main", "refs%2Fpr%2F1"]
                .contains(&revision)
                .then_some(state.commits.len() - 1);
            let Some(number) = commit(revision).or(newest) else {
                return Reply::error(404, "RevisionNotFound");
            };
            let siblings: Vec<_> = state.commits[number]
                .keys()
                .map(|name| json!({"rfilename": name}))
                .collect();
            return Reply::ok(
                json!({"sha": commit_id(number), "siblings": siblings})
                    .to_string()
                    .into(),
            );
        }
        let (place, file) = path.split_once("/resolve/").unwrap();
        let (id, name) = file.split_once('/').unwrap();
        let content = state.commits[commit(id).unwrap()][name].clone();
        if place == "/storage" {
            return Reply::ok(content).spoilt_by(state.fault);
        }
        if state.fault == Fault::Gated && !has_token {
            return Reply::error(401, "GatedRepo");
        }
        let etag = format!("\"{}\"", hash_of(name, &content));
        let mut reply = Reply::default();
        if is_large(name) {
            reply.status = 302;
            reply.headers.extend([
                (
                    "Location",
                    format!(
                        "http://127.0.0.1:{}/storage/resolve/{file}",
                        self.storage_port
                    ),
                ),
                ("X-Linked-Etag", etag),
                ("X-Linked-Size", content.len().to_string()),
            ]);
        } else {
            reply = Reply::ok(content);
            reply.headers.insert("ETag", etag);
        }
        reply.headers.insert("X-Repo-Commit", id.into());
        if let Fault::Header(header, value) = state.fault {
            reply.headers.insert(header, value.into());
        }
        reply
    }
}

impl Reply {
    fn ok(body: Vec<u8>) -> Self {
        let headers = [("Content-Length", body.len().to_string())].into();
        Self {
            status: 200,
            headers,
            body,
            ..Self::default()
        }
    }

    /// A careless server echoes the token.
    fn error(status: u16, code: &str) -> Self {
        let mut reply = Self {
            status,
            ..Self::ok(TOKEN.into())
        };
        reply.headers.extend([
            ("X-Error-Code", code.into()),
            ("X-Error-Message", TOKEN.into()),
        ]);
        reply
    }

    fn spoilt_by(mut self, fault: Fault) -> Self {
        match fault {
            Fault::ErrorPage(status) => return Self::error(status, ""),
            Fault::WrongBytes => *self.body.last_mut().unwrap() ^= 1,
            Fault::Cut => self.body.truncate(self.body.len() / 2),
            Fault::CutUnannounced => {
                self.headers.clear();
                return self.spoilt_by(Fault::Cut);
            }
            Fault::Stalls => self.pause = Duration::from_secs(600),
            Fault::Slow => self.pause = Duration::from_millis(500),
            _ => {}
        }
        self
    }
}
