//! Hub sources, against a mock server on the loopback address.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use pytorch_record_tests::*;
use tempfile::TempDir;

use crate::{Run, command};

const TOKEN: &str = "hf_secret_for_tests";
const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Copy, Default, PartialEq)]
enum Failure {
    #[default]
    None,
    /// The body is shorter than its stated length.
    Cut,
    /// The body states no length, and ends early.
    CutUnannounced,
    Down,
}

#[derive(Default)]
struct State {
    failure: Failure,
    /// Each request's first line, and whether it had the token.
    requests: Vec<(String, bool)>,
}

struct Hub {
    port: u16,
    state: Arc<Mutex<State>>,
    home: TempDir,
}

fn files() -> Vec<(&'static str, Vec<u8>)> {
    let weights = |key: &str| build::safetensors([(key, Values::counting(&[300], 0))]);
    vec![
        ("config.json", b"{}".into()),
        ("pytorch_model.bin", weights("from_bin")),
        (
            "model.safetensors.index.json",
            br#"{"weight_map": {"a": "model-1-of-2.safetensors", "b": "model-2-of-2.safetensors"}}"#.into(),
        ),
        ("model-1-of-2.safetensors", weights("a")),
        ("model-2-of-2.safetensors", weights("b")),
        ("vae/model.safetensors", weights("from_vae")),
    ]
}

fn answer(mut stream: TcpStream, state: &Mutex<State>) {
    let lines: Vec<_> = BufReader::new(&stream)
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let Some([method, path, _]) = lines
        .first()
        .and_then(|line| <[_; 3]>::try_from(line.split(' ').collect::<Vec<_>>()).ok())
    else {
        return;
    };
    let mut state = state.lock().unwrap();
    state.requests.push((
        format!("{method} {path}"),
        lines.iter().any(|line| line.ends_with(TOKEN)),
    ));
    // A careless server echoes the token.
    let error = |status, code: &str| {
        (
            status,
            format!("X-Error-Code: {code}\r\nX-Error-Message: {TOKEN}\r\n"),
            TOKEN.as_bytes().to_vec(),
        )
    };
    let file = files().into_iter().enumerate().find(|(_, file)| {
        path.ends_with(&format!("main/{}", file.0))
            || path.ends_with(&format!("{COMMIT}/{}", file.0))
    });
    let (status, headers, mut body) = match file {
        _ if state.failure == Failure::Down => error(503, ""),
        _ if path.contains("org/absent") => error(401, "RepoNotFound"),
        _ if path.ends_with("/nope") => error(404, "RevisionNotFound"),
        Some(_) if path.contains("org/gated") => error(403, "GatedRepo"),
        Some((number, (_, bytes))) => (
            200,
            format!("ETag: \"{number}\"\r\nX-Repo-Commit: {COMMIT}\r\n"),
            bytes,
        ),
        None => {
            let siblings: Vec<_> = files()
                .iter()
                .map(|file| serde_json::json!({"rfilename": file.0}))
                .collect();
            (
                200,
                String::new(),
                serde_json::json!({"id": "org/name", "sha": COMMIT, "siblings": siblings})
                    .to_string()
                    .into(),
            )
        }
    };
    let failure = if method == "GET" && path.ends_with(".safetensors") {
        state.failure
    } else {
        Failure::None
    };
    let length = if failure == Failure::CutUnannounced {
        String::new()
    } else {
        format!("Content-Length: {}\r\n", body.len())
    };
    body.truncate(match failure {
        _ if method == "HEAD" => 0,
        Failure::None => body.len(),
        _ => body.len() / 2,
    });
    stream
        .write_all(
            &[
                format!("HTTP/1.1 {status} X\r\nConnection: close\r\n{headers}{length}\r\n")
                    .as_bytes(),
                &body,
            ]
            .concat(),
        )
        .ok();
}

impl Hub {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self {
            port: listener.local_addr().unwrap().port(),
            state: Arc::default(),
            home: tempfile::tempdir().unwrap(),
        };
        let state = hub.state.clone();
        std::thread::spawn(move || {
            listener
                .incoming()
                .flatten()
                .for_each(|stream| answer(stream, &state))
        });
        hub
    }

    fn inspect(&self, source: &str, is_offline: bool) -> Run {
        let mut command = command(self.home.path(), ["inspect", source]);
        for variable in [
            "HF_HUB_CACHE",
            "HUGGINGFACE_HUB_CACHE",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN",
        ] {
            command.env_remove(variable);
        }
        command
            .env("HF_ENDPOINT", format!("http://127.0.0.1:{}", self.port))
            .env("NO_PROXY", "127.0.0.1");
        let run = Run::of(
            command
                .env("HF_HOME", self.home.path())
                .env("HF_TOKEN", TOKEN)
                .env("HF_HUB_OFFLINE", if is_offline { "1" } else { "0" }),
        );
        assert!(
            !run.stdout.contains(TOKEN) && !run.stderr.contains(TOKEN),
            "{}",
            run.stderr
        );
        run
    }

    fn fail(&self, failure: Failure) {
        self.state.lock().unwrap().failure = failure;
    }

    fn take_requests(&self) -> Vec<(String, bool)> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }
}

#[test]
fn only_the_weights_are_fetched_from_one_commit_into_pythons_cache() {
    let hub = Hub::start();
    hub.inspect("hf://org/name", false)
        .expect(0, &["2 shards", "2 tensors"]);
    let requests = hub.take_requests();
    assert!(requests.iter().all(|(_, has_token)| *has_token));
    let downloads: Vec<_> = requests
        .iter()
        .filter_map(|(line, _)| line.strip_prefix("GET /org/name/resolve/"))
        .collect();
    assert_eq!(
        downloads,
        [
            "main/model.safetensors.index.json".into(),
            format!("{COMMIT}/model-1-of-2.safetensors"),
            format!("{COMMIT}/model-2-of-2.safetensors")
        ]
    );
    let cache = hub.home.path().join("hub/models--org--name");
    assert_eq!(
        std::fs::read_to_string(cache.join("refs/main")).unwrap(),
        COMMIT
    );
    assert_eq!(
        read_all(cache.join("snapshots").join(COMMIT)).unwrap()["b"],
        Values::counting(&[300], 0)
    );
}

#[test]
fn a_revision_a_file_or_a_subfolder_can_be_named() {
    let hub = Hub::start();
    hub.inspect(&format!("hf://org/name@{COMMIT}/pytorch_model.bin"), false)
        .expect(0, &["from_bin"]);
    hub.inspect("hf://org/name/vae", false)
        .expect(0, &["from_vae"]);
    hub.inspect("hf://org/name/pytorch_model.pt", false)
        .expect(2, &["no such file", "did you mean pytorch_model.bin"]);
    hub.inspect("hf://name", false)
        .expect(2, &["hf://org/name"]);
}

#[test]
fn offline_or_unreachable_the_cache_serves() {
    let hub = Hub::start();
    hub.inspect("hf://org/name", true)
        .expect(2, &["not in the cache", "HF_HUB_OFFLINE"]);
    assert_eq!(hub.take_requests(), []);
    hub.fail(Failure::Down);
    hub.inspect("hf://org/name", false)
        .expect(2, &["unreachable", "503"]);
    hub.fail(Failure::None);
    hub.inspect("hf://org/name", false).expect(0, &[]);
    hub.fail(Failure::Down);
    hub.inspect("hf://org/name", false)
        .expect(0, &["2 tensors"]);
    hub.take_requests();
    hub.inspect("hf://org/name", true).expect(0, &["2 tensors"]);
    assert_eq!(hub.take_requests(), []);
}

#[test]
fn each_refusal_says_which_and_what_to_do() {
    let hub = Hub::start();
    hub.inspect("hf://org/gated", false)
        .expect(2, &["is gated", "accept its terms", "HF_TOKEN"]);
    hub.inspect("hf://org/absent", false)
        .expect(2, &["does not exist or is private"]);
    hub.inspect("hf://org/name@nope", false)
        .expect(2, &["no revision `nope`"]);
}

#[test]
fn an_interrupted_download_never_passes_for_a_whole_one() {
    for failure in [Failure::Cut, Failure::CutUnannounced] {
        let hub = Hub::start();
        hub.fail(failure);
        hub.inspect("hf://org/name/vae", false)
            .expect(2, &["interrupted"]);
        hub.inspect("hf://org/name/vae", true)
            .expect(2, &["not in the cache"]);
        hub.fail(Failure::None);
        hub.inspect("hf://org/name/vae", false)
            .expect(0, &["from_vae"]);
    }
}
