//! Large files on the mock server: the Hub's cache, and a bucket's faults.

use std::collections::BTreeMap;
use std::fs;

use pytorch_record_tests::server::{Fault, TOKEN, bytes_sent, commit_id, hash_of};
use pytorch_record_tests::*;

use crate::hub::Hub;

const ROWS: usize = 1024;
const SHARDS: [&str; 2] = ["model-1-of-2.safetensors", "model-2-of-2.safetensors"];
/// Of both shards' tensors.
const BYTES: usize = 2 * 4 * ROWS * ROWS;
const HEADERS: usize = 100_000;

fn files(start: usize) -> BTreeMap<&'static str, Vec<u8>> {
    let tensor =
        |key: &str| BTreeMap::from([(key.to_owned(), Values::counting(&[ROWS, ROWS], start))]);
    BTreeMap::from([
        ("config.json", b"{}".into()),
        (SHARDS[0], build::safetensors(tensor("a.weight"))),
        (SHARDS[1], build::safetensors(tensor("b.weight"))),
        ("other/my model.pt", build::torch_save(&tensor("c.weight"))),
    ])
}

fn start() -> Hub {
    Hub::serving(files(0))
}

fn is_cached(hub: &Hub, name: &str) -> bool {
    let path = hub.cached("snapshots").join(commit_id(0)).join(name);
    fs::read(path).is_ok_and(|bytes| bytes == files(0)[name])
}

fn assert_wrote(hub: &Hub, key: &str, expected: Values) {
    assert!(read_all(hub.home.path().join("out.safetensors")).unwrap()[key] == expected);
}

#[test]
fn inspect_check_and_print_download_nothing() {
    let hub = start();
    fs::write(hub.home.path().join("c.pt"), &files(0)["other/my model.pt"]).unwrap();
    for (line, status, phrase) in [
        ("inspect hf://org/name --debug", 0, "2 shards"),
        ("inspect hf://org/name/other", 0, "c.weight"),
        ("check hf://org/name --against c.pt", 1, "c.weight"),
        ("check c.pt --against hf://org/name", 1, "b.weight"),
        ("print hf://org/name b.weight", 0, "1.0486e+06]]"),
    ] {
        hub.run(line, &[]).expect(status, &[phrase]);
        let requests = hub.take_requests();
        assert!(
            requests.len() <= 12 && bytes_sent(&requests) < HEADERS,
            "{line}: {requests:?}"
        );
    }
    assert!(!is_cached(&hub, SHARDS[0]));
    hub.inspect_offline("org/name")
        .expect(2, &["not in the cache"]);
}

#[test]
fn a_whole_load_fills_the_cache_in_pieces() {
    let hub = start();
    hub.run("convert hf://org/name out.safetensors", &[])
        .expect(0, &[]);
    assert_wrote(&hub, "b.weight", Values::counting(&[ROWS, ROWS], 0));
    let requests = hub.take_requests();
    assert!(requests.iter().all(|request| request.sent <= 1 << 20));
    assert!(
        requests
            .iter()
            .all(|request| request.has_token != request.path.starts_with("/storage"))
    );
    assert!(bytes_sent(&requests) < BYTES + HEADERS);
    assert!(SHARDS.iter().all(|name| is_cached(&hub, name)));
    assert_eq!(fs::read_dir(hub.cached("partial")).unwrap().count(), 0);
    hub.run("print hf://org/name a.weight", &[])
        .expect(0, &["1.0486e+06]]"]);
    assert_eq!(hub.take_requests().len(), 1);
    hub.inspect_offline("org/name")
        .expect(0, &[" 0 to 1.049e6"]);
}

#[test]
fn a_new_commit_replaces_the_offline_one_only_once_it_is_whole() {
    let hub = start();
    hub.inspect("org/name").expect(0, &[]);
    hub.server.commit(files(7));
    hub.run("inspect hf://org/name", &[]).expect(0, &[]);
    hub.inspect_offline("org/name")
        .expect(0, &[" 0 to 1.049e6"]);
    hub.inspect("org/name").expect(0, &[" 7.000 to 1.049e6"]);
    hub.inspect_offline("org/name")
        .expect(0, &[" 7.000 to 1.049e6"]);
}

#[test]
fn a_rank_fetches_its_share_and_caches_nothing() {
    let hub = start();
    let rules = "[[rule]]\nshard = ''\ndim = 0\nrank = 1\nworld_size = 2\n";
    fs::write(hub.home.path().join("rank.toml"), rules).unwrap();
    hub.run(
        "convert hf://org/name out.safetensors --rules rank.toml",
        &[],
    )
    .expect(0, &[]);
    assert_wrote(
        &hub,
        "a.weight",
        Values::counting(&[ROWS / 2, ROWS], ROWS * ROWS / 2),
    );
    assert!(bytes_sent(&hub.take_requests()) < BYTES / 2 + HEADERS);
    assert!(!is_cached(&hub, SHARDS[0]));
}

#[test]
fn a_download_goes_on_where_it_was_cut() {
    let hub = start();
    let address = format!("org/name/{}", SHARDS[0]);
    // The header and two pieces get through, while the others pause and retry.
    hub.server.fail_requests(Fault::Cut, 3..usize::MAX);
    hub.inspect(&address)
        .expect(2, &["interrupted", "run again"]);
    assert!(!is_cached(&hub, SHARDS[0]));
    hub.fail(Fault::None);
    hub.take_requests();
    hub.inspect(&address).expect(0, &[" 0 to 1.049e6"]);
    assert!(bytes_sent(&hub.take_requests()) < BYTES / 2 - (1 << 20) + HEADERS);
    assert!(is_cached(&hub, SHARDS[0]));
}

#[test]
fn a_spoilt_partial_download_is_begun_anew() {
    let hub = start();
    let address = format!("org/name/{}", SHARDS[0]);
    hub.server.fail_requests(Fault::Cut, 3..usize::MAX);
    hub.inspect(&address).expect(2, &[]);
    let partial = hub
        .cached("partial")
        .join(hash_of(SHARDS[0], &files(0)[SHARDS[0]]));
    fs::write(
        &partial,
        vec![7; partial.metadata().unwrap().len() as usize],
    )
    .unwrap();
    hub.fail(Fault::None);
    hub.inspect(&address).expect(0, &[" 0 to 1.049e6"]);
    assert!(is_cached(&hub, SHARDS[0]));
}

#[test]
fn a_download_is_verified_whatever_the_server_does() {
    for fault in [Fault::IgnoresRanges, Fault::CutHalfway, Fault::WithoutEtag] {
        let hub = start();
        hub.fail(fault);
        hub.inspect("org/name").expect(0, &[" 0 to 1.049e6"]);
        hub.inspect("org/name/other").expect(0, &[" 0 to 1.049e6"]);
        assert!(
            is_cached(&hub, SHARDS[1]) && is_cached(&hub, "other/my model.pt"),
            "{fault:?}"
        );
    }
    let hub = start();
    hub.fail(Fault::ManyEtags);
    hub.inspect("org/name").expect(0, &[" 0 to 1.049e6"]);
    let hub = start();
    hub.fail(Fault::WrongBytes);
    hub.inspect("org/name").expect(2, &["announced hash"]);
    assert!(!SHARDS.iter().any(|name| is_cached(&hub, name)));
}

#[test]
fn pages_open_as_people_paste_them() {
    let hub = start();
    let endpoint = hub.server.address();
    for (page, phrase) in [
        ("https://huggingface.co/org/name", "2 shards"),
        (
            "https://huggingface.co/org/name/?library=transformers#usage",
            "2 shards",
        ),
        ("HTTPS://www.huggingface.co/org/name/tree/main", "2 shards"),
        (
            "https://hf.co/org/name/tree/refs%2Fpr%2F1/other",
            "c.weight",
        ),
        (
            "https://huggingface.co/org/name/blob/main/other/my%20model.pt",
            "c.weight",
        ),
        (
            "https://huggingface.co/datasets/org/name/resolve/main/other/my%20model.pt?download=true",
            "c.weight",
        ),
        (
            "https://huggingface.co/org/name/tree/main?show_file_info=other%2Fmy+model.pt",
            "c.weight",
        ),
        (
            "https://huggingface.co/gpt2/resolve/main/model-2-of-2.safetensors",
            "1 tensor",
        ),
        (&format!("{endpoint}/org/name/tree/main/other"), "c.weight"),
    ] {
        hub.run(&format!("inspect {page}"), &[])
            .expect(0, &[phrase]);
    }
    hub.run("inspect https://huggingface.co/org/name/discussions/3", &[])
        .expect(2, &["shows no files"]);
    hub.run("inspect huggingface.co/org/name", &[])
        .expect(2, &["start with https://"]);
    hub.run("inspect ftp://127.0.0.1/model.pt", &[])
        .expect(2, &["hf://, https://"]);
}

#[test]
fn the_hubs_token_goes_to_no_other_address() {
    let hub = start();
    let other = start();
    hub.run(
        &format!("inspect {}", other.server.web_address(SHARDS[0])),
        &[],
    )
    .expect(0, &["a.weight"]);
    assert!(
        other
            .take_requests()
            .iter()
            .all(|request| !request.has_login)
    );
}

#[test]
fn a_silent_web_server_is_given_up_on() {
    let hub = start();
    hub.fail(Fault::Silent);
    let line = format!("inspect {}", hub.server.web_address(SHARDS[0]));
    hub.run(&line, &[("PYTORCH_RECORD_TIMEOUT", "1")])
        .expect(2, &["timed out", "PYTORCH_RECORD_TIMEOUT"]);
}

#[cfg(feature = "object-store")]
#[test]
fn a_buckets_faults_are_retried_or_named_without_secrets() {
    let hub = start();
    let (endpoint, token) = (hub.server.address(), format!("{TOKEN}\n"));
    let convert = |key_id| {
        let variables = [
            ("AWS_ENDPOINT_URL", &*endpoint),
            ("AWS_ACCESS_KEY_ID", key_id),
            ("AWS_SECRET_ACCESS_KEY", TOKEN),
            ("AWS_SESSION_TOKEN", &token),
            ("PYTORCH_RECORD_TIMEOUT", "1"),
        ];
        hub.run(
            &format!("convert s3://web/{} out.safetensors", SHARDS[0]),
            &variables,
        )
    };
    for fault in [Fault::ErrorPage(503), Fault::CutHalfway, Fault::Stalls] {
        hub.server.fail_requests(fault, 2..5);
        convert("id").expect(0, &[]);
        assert_wrote(&hub, "a.weight", Values::counting(&[ROWS, ROWS], 0));
    }
    for (fault, phrase) in [
        (Fault::ErrorPage(403), "denied (HTTP 403, Planted)"),
        (Fault::ErrorPage(412), "changed on the server"),
        (Fault::WithoutEtag, "changed on the server"),
        (Fault::IgnoresRanges, "not an object store's"),
    ] {
        hub.server.fail_requests(fault, 2..usize::MAX);
        convert("id").expect(2, &[phrase]);
    }
    convert("two\nlines").expect(2, &["AWS_ACCESS_KEY_ID holds"]);
}
