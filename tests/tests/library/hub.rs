//! Loads from the mock Hub into models. The command's tests cover its cache and its faults.

use std::ops::ControlFlow;
use std::process::Command;
use std::sync::{Arc, Mutex};

use burn::nn::LinearConfig;
use burn::prelude::*;
use pytorch_record::{ErrorKind, LoadArgs};
use pytorch_record_tests::server::{Server, bytes_sent};
use pytorch_record_tests::*;

const WIDTH: usize = 1024;
const IN_CHILD: &str = "PYTORCH_RECORD_TEST_CHILD";

fn weights() -> Vec<u8> {
    build::safetensors([
        ("weight", Values::counting(&[WIDTH, WIDTH], 0)),
        ("unused", Values::counting(&[WIDTH / 2, WIDTH], 7)),
    ])
}

fn load(args: LoadArgs) -> pytorch_record::Result<Vec<f32>> {
    let model = LinearConfig::new(WIDTH, WIDTH)
        .with_bias(false)
        .init(&Device::flex());
    let model = open(args.with_allow_unused("unused")).load_into(model)?;
    Ok(floats(model.weight.val().transpose()))
}

/// Runs `work` in a process of its own, since the Hub's settings are in the environment. Only the
/// parent gets the server.
fn with_hub(test: &str, work: fn()) -> Option<Server> {
    if std::env::var_os(IN_CHILD).is_some() {
        work();
        return None;
    }
    let (server, home) = (
        Server::start([("model.safetensors", weights())]),
        tempfile::tempdir().unwrap(),
    );
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", test]).env_clear().env(IN_CHILD, "1");
    let output = child
        .env("HF_ENDPOINT", server.address())
        .env("HF_HOME", home.path())
        .output()
        .unwrap();
    assert_mentions(&String::from_utf8_lossy(&output.stdout), &["ok. 1 passed"]);
    Some(server)
}

#[test]
fn a_load_downloads_once_under_one_count() {
    let server = with_hub("hub::a_load_downloads_once_under_one_count", || {
        let stop = LoadArgs::new("hf://org/name").with_progress(|_, _| ControlFlow::Break(()));
        assert_eq!(load(stop).unwrap_err().kind(), ErrorKind::Interrupted);

        let calls = Arc::new(Mutex::new(Vec::new()));
        let noted = calls.clone();
        let follow = LoadArgs::new("hf://org/name").with_progress(move |done, total| {
            noted.lock().unwrap().push((done, total));
            ControlFlow::Continue(())
        });
        let expected = Values::counting(&[WIDTH, WIDTH], 0).floats();
        assert!(load(follow).unwrap() == expected);
        let (calls, total) = (
            calls.lock().unwrap(),
            (weights().len() + WIDTH * WIDTH) as u64,
        );
        assert!(calls.len() > 6 && calls.is_sorted() && calls.iter().all(|call| call.1 == total));
        assert_eq!(calls.last(), Some(&(total, total)));

        assert!(load(LoadArgs::new("hf://org/name")).unwrap() == expected);
    });
    if let Some(server) = server {
        assert!(bytes_sent(&server.take_requests()) < weights().len() + 50_000);
    }
}
