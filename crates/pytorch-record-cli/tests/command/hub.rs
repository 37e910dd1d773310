//! Hub sources, against a mock server.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use pytorch_record_tests::server::{Fault, Request, Server, TOKEN, commit_id, hash_of};
use pytorch_record_tests::*;
use tempfile::TempDir;

use crate::{Run, command};

pub struct Hub {
    pub server: Server,
    pub home: TempDir,
}

/// Every tensor counts from `start`. The index is the same whatever that is.
fn files(start: usize) -> BTreeMap<&'static str, Vec<u8>> {
    let weights = |key: &str| build::safetensors([(key, Values::counting(&[300], start))]);
    let index =
        br#"{"weight_map": {"a": "model-1-of-2.safetensors", "b": "model-2-of-2.safetensors"}}"#;
    BTreeMap::from([
        ("config.json", b"{}".into()),
        ("pytorch_model.bin", weights("from_bin")),
        ("model.safetensors.index.json", index.into()),
        ("model-1-of-2.safetensors", weights("a")),
        ("model-2-of-2.safetensors", weights("b")),
        ("vae/model.safetensors", weights("from_vae")),
        ("runs/a/b/last.pt", weights("from_deep")),
    ])
}

impl Hub {
    fn start() -> Self {
        Self::serving(files(0))
    }

    pub fn serving(files: BTreeMap<&str, Vec<u8>>) -> Self {
        Self {
            server: Server::start(files),
            home: tempfile::tempdir().unwrap(),
        }
    }

    fn command(&self, line: &str) -> Command {
        let mut command = command(self.home.path(), line.split(' '));
        command
            .env_clear()
            .env("HF_ENDPOINT", self.server.address());
        command
            .env("HF_HOME", self.home.path())
            .env("HF_TOKEN", TOKEN);
        command
    }

    pub fn run(&self, line: &str, variables: &[(&str, &str)]) -> Run {
        let run = Run::of(self.command(line).envs(variables.iter().copied()));
        assert!(
            !run.stdout.contains(TOKEN) && !run.stderr.contains(TOKEN),
            "{}",
            run.stderr
        );
        run
    }

    pub fn inspect(&self, address: &str) -> Run {
        self.run(&format!("inspect hf://{address} --stats"), &[])
    }

    pub fn inspect_offline(&self, address: &str) -> Run {
        self.run(
            &format!("inspect hf://{address} --stats"),
            &[("HF_HUB_OFFLINE", "1")],
        )
    }

    pub fn fail(&self, fault: Fault) {
        self.server.fail(fault);
    }

    pub fn take_requests(&self) -> Vec<Request> {
        self.server.take_requests()
    }

    pub fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--org--name").join(path)
    }

    fn blob_count(&self) -> usize {
        fs::read_dir(self.cached("blobs")).map_or(0, Iterator::count)
    }
}

#[test]
fn only_the_model_is_fetched_from_one_commit_into_pythons_cache() {
    let hub = Hub::start();
    hub.inspect("org/name")
        .expect(0, &["2 shards", "2 tensors"]);
    let requests = hub.take_requests();
    assert!(
        requests
            .iter()
            .all(|request| request.has_token != request.path.starts_with("/storage"))
    );
    let start = format!("/resolve/{}/", commit_id(0));
    let downloads = requests.iter().filter(|request| request.method == "GET");
    let mut downloads: Vec<_> = downloads
        .filter_map(|request| Some(request.path.split_once(&start)?.1))
        .collect();
    downloads.sort_unstable();
    let expected = [
        "config.json",
        "model-1-of-2.safetensors",
        "model-2-of-2.safetensors",
        "model.safetensors.index.json",
    ];
    assert_eq!(downloads, expected);
    assert_eq!(
        fs::read_to_string(hub.cached("refs/main")).unwrap(),
        commit_id(0)
    );
    for name in expected {
        let blob = hub.cached("blobs").join(hash_of(name, &files(0)[name]));
        for path in [blob, hub.cached("snapshots").join(commit_id(0)).join(name)] {
            assert_eq!(fs::read(path).unwrap(), files(0)[name]);
        }
    }
    hub.inspect("org/name").expect(0, &[]);
    assert_eq!(hub.take_requests().len(), 1);
}

#[test]
fn a_retraining_behind_the_same_index_is_followed_offline_too() {
    let hub = Hub::start();
    hub.inspect("org/name").expect(0, &["0 to 299"]);
    hub.server.commit(files(1000));
    hub.fail(Fault::ErrorPage(503));
    hub.inspect("org/name").expect(2, &["503"]);
    hub.inspect_offline("org/name").expect(0, &["0 to 299"]);
    hub.fail(Fault::None);
    hub.inspect("org/name").expect(0, &["1000 to 1299"]);
    hub.inspect_offline("org/name").expect(0, &["1000 to 1299"]);
    hub.inspect(&format!("org/name@{}", commit_id(0)))
        .expect(0, &["0 to 299"]);
}

#[test]
fn only_a_body_with_the_announced_hash_enters_the_cache() {
    let faults = [
        (Fault::ErrorPage(503), "503"),
        (Fault::ErrorPage(401), "denied"),
        (Fault::ErrorPage(304), "not the Hub's"),
        (Fault::WrongBytes, "announced hash"),
        (Fault::Cut, "interrupted"),
        (Fault::CutUnannounced, "interrupted"),
    ];
    for (fault, phrase) in faults {
        let hub = Hub::start();
        hub.fail(fault);
        hub.inspect("org/name/vae").expect(2, &[phrase]);
        assert_eq!(hub.blob_count(), 0);
        hub.inspect_offline("org/name/vae")
            .expect(2, &["not in the cache"]);
        hub.fail(Fault::None);
        hub.inspect("org/name/vae").expect(0, &["from_vae"]);
    }
}

#[test]
fn a_header_never_becomes_a_path() {
    for header in ["X-Linked-Etag", "X-Repo-Commit"] {
        let hub = Hub::start();
        hub.fail(Fault::Header(header, "../../../escaped"));
        hub.inspect("org/name/vae").expect(2, &["HF_ENDPOINT"]);
        assert_eq!(fs::read_dir(&hub.home).unwrap().count(), 0);
    }
}

#[test]
fn addresses_are_read_as_huggingface_hub_reads_them() {
    let hub = Hub::start();
    hub.inspect("models/org/name/pytorch_model.bin")
        .expect(0, &["from_bin"]);
    hub.inspect("org/name@refs/pr/1/vae")
        .expect(0, &["from_vae"]);
    assert!(hub.cached("refs/refs/pr/1").is_file());
    hub.take_requests();
    hub.inspect("datasets/org/name/vae")
        .expect(0, &["from_vae"]);
    let requests = hub.take_requests();
    assert_eq!(requests[0].path, "/api/datasets/org/name/revision/main");
    assert!(requests[1].path.starts_with("/datasets/org/name/resolve/"));
    assert!(
        hub.home
            .path()
            .join("hub/datasets--org--name/blobs")
            .is_dir()
    );
    hub.inspect("org/name/pytorch_model.pt")
        .expect(2, &["no such file", "did you mean pytorch_model.bin"]);
    hub.inspect("name").expect(2, &["hf://org/name"]);
    hub.inspect("org/name@..%2F..")
        .expect(2, &["hf://org/name"]);
}

#[test]
fn a_tilde_and_a_trailing_newline_do_no_harm() {
    let hub = Hub::start();
    hub.fail(Fault::Gated);
    let token = format!("{TOKEN}\n");
    let variables = [
        ("HOME", hub.home.path().to_str().unwrap()),
        ("HF_HOME", "~/hf"),
        ("HF_TOKEN", &token),
    ];
    hub.run("inspect hf://org/name", &variables).expect(0, &[]);
    assert!(hub.home.path().join("hf/hub/models--org--name").is_dir());
}

#[test]
fn offline_or_unreachable_the_cache_serves() {
    let hub = Hub::start();
    hub.inspect_offline("org/name")
        .expect(2, &["not in the cache", "HF_HUB_OFFLINE"]);
    assert_eq!(hub.take_requests(), []);
    hub.fail(Fault::Down(503));
    hub.inspect("org/name").expect(2, &["unreachable", "503"]);
    hub.fail(Fault::None);
    hub.inspect("org/name").expect(0, &[]);
    hub.fail(Fault::Down(503));
    hub.inspect("org/name").expect(0, &["2 tensors"]);
    hub.take_requests();
    hub.inspect_offline("org/name").expect(0, &["2 tensors"]);
    assert_eq!(hub.take_requests(), []);
}

#[test]
fn a_part_of_a_repository_never_passes_for_the_whole() {
    let hub = Hub::start();
    hub.inspect("org/name/vae").expect(0, &[]);
    hub.inspect("org/name/runs/a/b/last.pt").expect(0, &[]);
    hub.inspect_offline("org/name")
        .expect(2, &["not in the cache"]);
    // As Python leaves a cache.
    fs::remove_dir_all(hub.cached("listings")).unwrap();
    hub.inspect_offline("org/name/runs/a/b/last.pt")
        .expect(0, &["from_deep"]);
    fs::remove_dir_all(hub.cached("snapshots").join(commit_id(0)).join("runs")).unwrap();
    hub.inspect_offline("org/name")
        .expect(2, &["only a part", "vae/model.safetensors"]);
    hub.inspect_offline("org/name/vae").expect(0, &["from_vae"]);
}

#[test]
fn a_cached_gated_model_needs_no_token() {
    let hub = Hub::start();
    let without_token = || hub.run("inspect hf://org/name", &[("HF_TOKEN", "")]);
    hub.fail(Fault::Gated);
    without_token().expect(2, &["is gated", "accept its terms", "HF_TOKEN"]);
    hub.inspect("org/name").expect(0, &[]);
    without_token().expect(0, &["2 tensors"]);
    hub.server.commit(files(1000));
    without_token().expect(0, &["2 tensors"]);
    hub.fail(Fault::Down(401));
    without_token().expect(0, &["2 tensors"]);
}

#[test]
fn each_refusal_says_which_and_what_to_do() {
    let hub = Hub::start();
    hub.inspect("org/absent")
        .expect(2, &["does not exist or is private"]);
    hub.inspect("org/name@nope")
        .expect(2, &["no revision `nope`"]);
}

#[test]
fn a_silent_server_is_given_up_on() {
    for (fault, variable) in [
        (Fault::Silent, "HF_HUB_ETAG_TIMEOUT"),
        (Fault::Stalls, "HF_HUB_DOWNLOAD_TIMEOUT"),
    ] {
        let hub = Hub::start();
        hub.fail(fault);
        hub.run("inspect hf://org/name/vae", &[(variable, "1")])
            .expect(2, &["timed out", variable]);
    }
}

#[test]
fn the_ranks_of_a_job_wait_for_one_download() {
    let hub = Hub::start();
    hub.fail(Fault::Slow);
    let ranks = [(); 3].map(|()| {
        hub.command("inspect hf://org/name/vae")
            .stdout(Stdio::null())
            .spawn()
            .unwrap()
    });
    assert_eq!(
        ranks.map(|mut rank| rank.wait().unwrap().code()),
        [Some(0); 3]
    );
    assert_eq!(
        hub.take_requests()
            .iter()
            .filter(|request| request.path.starts_with("/storage"))
            .count(),
        1
    );
}
