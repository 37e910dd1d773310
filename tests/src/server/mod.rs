//! A stand-in for the Hugging Face Hub and for a web server, on the loopback address.
//!
//! Every repository has the same files. The newest also lie under `/web/`, which an S3 client takes
//! for a bucket.

mod routes;
mod wire;

use std::collections::BTreeMap;
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use sha1::Sha1;
use sha2::{Digest, Sha256};
pub use wire::Request;

pub const TOKEN: &str = "hf_secret_for_tests";

pub type Files = BTreeMap<String, Vec<u8>>;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Fault {
    #[default]
    None,
    /// Every request gets this status.
    Down(u16),
    /// Every request waits for ever.
    Silent,
    /// Only an account may fetch files.
    Gated,
    /// The Hub's word on a file has this header.
    Header(&'static str, &'static str),
    /// The rest concern the bytes of large files, and of all under `/web/`.
    ErrorPage(u16),
    /// The file's last byte is another.
    WrongBytes,
    /// The body ends before its first byte.
    Cut,
    /// The body ends in its middle.
    CutHalfway,
    /// The body states no length, and is empty.
    CutUnannounced,
    Stalls,
    Slow,
    IgnoresRanges,
    /// A range is served from a byte later.
    ShiftsRanges,
    WithoutEtag,
    /// Each answer has an ETag of its own.
    ManyEtags,
    /// Answers take a while, and a request beyond two at a time gets 429.
    Busy,
}

#[derive(Default)]
pub struct State {
    fault: Fault,
    /// Which of the coming requests for bytes it strikes.
    struck: std::ops::Range<usize>,
    requests_for_bytes: usize,
    /// When the answers that keep it busy end.
    busy_until: Vec<std::time::Instant>,
    /// The last is the newest, which every branch names.
    commits: Vec<BTreeMap<String, File>>,
    /// Storage refuses an address with an older one.
    signature: usize,
    requests: Vec<Request>,
}

struct File {
    content: Arc<Vec<u8>>,
    hash: String,
}

/// Large files are redirected to a second port, as the Hub's are to another host.
#[derive(Clone)]
pub struct Server {
    pub port: u16,
    pub storage_port: u16,
    /// What redirects name, which may be a relay's.
    announced_port: Arc<Mutex<u16>>,
    state: Arc<Mutex<State>>,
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

/// The files of a folder and its subfolders.
pub fn files_in(folder: &std::path::Path) -> Files {
    let mut files = Files::new();
    for entry in folder.read_dir().unwrap().flatten() {
        let name = entry.file_name().into_string().unwrap();
        if entry.path().is_dir() {
            let inner = files_in(&entry.path()).into_iter();
            files.extend(inner.map(|(file, content)| (format!("{name}/{file}"), content)));
        } else {
            files.insert(name, std::fs::read(entry.path()).unwrap());
        }
    }
    files
}

/// The bytes of the bodies that were sent in answer.
pub fn bytes_sent(requests: &[Request]) -> usize {
    requests.iter().map(|request| request.sent).sum()
}

fn is_large(name: &str) -> bool {
    !name.ends_with(".json")
}

impl Server {
    pub fn start<N: Into<String>>(files: impl IntoIterator<Item = (N, Vec<u8>)>) -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [port, storage_port] = listeners
            .each_ref()
            .map(|listener| listener.local_addr().unwrap().port());
        let server = Self {
            port,
            storage_port,
            announced_port: Arc::new(storage_port.into()),
            state: Arc::default(),
        };
        server.commit(files);
        for listener in listeners {
            let server = server.clone();
            std::thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    let server = server.clone();
                    std::thread::spawn(move || server.serve(&stream));
                }
            });
        }
        server
    }

    pub fn address(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    pub fn web_address(&self, name: &str) -> String {
        format!("{}/web/{name}", self.address())
    }

    pub fn commit<N: Into<String>>(&self, files: impl IntoIterator<Item = (N, Vec<u8>)>) {
        let hashed = |(name, content): (N, Vec<u8>)| {
            let name = name.into();
            let hash = hash_of(&name, &content);
            (
                name,
                File {
                    content: Arc::new(content),
                    hash,
                },
            )
        };
        let files = files.into_iter().map(hashed).collect();
        self.state().commits.push(files);
    }

    pub fn fail(&self, fault: Fault) {
        self.fail_requests(fault, 0..usize::MAX);
    }

    /// `struck` counts the requests for bytes from now on.
    pub fn fail_requests(&self, fault: Fault, struck: std::ops::Range<usize>) {
        let mut state = self.state();
        (state.fault, state.struck, state.requests_for_bytes) = (fault, struck, 0);
    }

    pub fn expire_signatures(&self) {
        self.state().signature += 1;
    }

    pub fn announce_storage_at(&self, port: u16) {
        *self.announced_port.lock().unwrap() = port;
    }

    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state().requests)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn serve(&self, stream: &TcpStream) -> Option<()> {
        stream.set_nodelay(true).ok()?;
        let mut lines = std::io::BufReader::new(stream);
        loop {
            let mut request = Request::read(&mut lines)?;
            if self.state().fault == Fault::Silent {
                std::thread::sleep(Duration::from_secs(600));
            }
            let storage_port = *self.announced_port.lock().unwrap();
            let reply = self.state().reply(&request, storage_port);
            let has_body = request.method == "GET";
            request.sent = if has_body { reply.part.len() } else { 0 };
            self.state().requests.push(request);
            reply.send(stream, has_body)?;
        }
    }
}
