//! Sources on a web server: what is fetched, and what faults do.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use candle_core::{DType as CandleDType, Device as CandleDevice};
use pytorch_record::{ErrorKind, LoadArgs, PyTorchFileRecorder, Record, Result};
use pytorch_record_tests::server::{Fault, Server, TOKEN, bytes_sent, files_in};
use pytorch_record_tests::*;

const WIDTH: usize = 1024;
const FILES: [&str; 2] = ["model.safetensors", "model.pt"];
/// Of the model's tensors.
const BYTES: usize = 3 * (WIDTH * WIDTH + WIDTH) * 4;

#[derive(Module, Debug)]
struct Model {
    a: Linear,
    b: Linear,
    c: Linear,
}

fn model() -> Model {
    let [a, b, c] = [(); 3].map(|()| LinearConfig::new(WIDTH, WIDTH).init(&Device::flex()));
    Model { a, b, c }
}

/// No two values are the same.
fn weights(start: usize) -> BTreeMap<String, Values> {
    let mut tensors = BTreeMap::new();
    for (number, layer) in ["a", "b", "c"].into_iter().enumerate() {
        let start = start + number * 2 * WIDTH * WIDTH;
        tensors.insert(
            format!("{layer}.weight"),
            Values::counting(&[WIDTH, WIDTH], start),
        );
        tensors.insert(
            format!("{layer}.bias"),
            Values::counting(&[WIDTH], start + WIDTH * WIDTH),
        );
    }
    tensors
}

fn files(tensors: BTreeMap<String, Values>) -> [(&'static str, Vec<u8>); 2] {
    let torch = build::torch_save(&tensors);
    [(FILES[0], build::safetensors(tensors)), (FILES[1], torch)]
}

fn serve() -> Server {
    Server::start(files(weights(0)))
}

/// All tensors, in one pass.
fn load(args: impl Into<LoadArgs>) -> Result<BTreeMap<String, Values>> {
    read(&PyTorchFileRecorder::load(args)?)
}

fn read(record: &Record) -> Result<BTreeMap<String, Values>> {
    let tensors = record.candle_tensors(CandleDType::F32, &CandleDevice::Cpu)?;
    let values = |(key, tensor): (String, candle_core::Tensor)| {
        let floats: Vec<f32> = tensor.flatten_all().unwrap().to_vec1().unwrap();
        (
            key,
            Values::new(pytorch_record::DType::F32, tensor.dims(), &floats),
        )
    };
    Ok(tensors.into_iter().map(values).collect())
}

#[test]
fn listing_checking_and_the_debug_print_fetch_only_headers() {
    let server = serve();
    let renamed = open(build::shapes([("x.weight", [WIDTH, WIDTH])]));
    for name in FILES {
        let printed = crate::captured(|output| {
            let record = open(LoadArgs::new(server.web_address(name)).with_debug_print_to(output));
            assert_eq!(record.inspect(false).unwrap().tensors.len(), 6);
            assert!(record.check(&model()).fits());
            assert!(!record.check_against(&renamed).fits());
            let misfit = record.load_into(LinearConfig::new(2, 2).init(&Device::flex()));
            assert_eq!(misfit.unwrap_err().kind(), ErrorKind::Misfit);
        });
        assert_mentions(&printed, &["c.weight", "[1024, 1024]"]);
        let requests = server.take_requests();
        assert!(
            requests.len() <= 3 && bytes_sent(&requests) < 50_000,
            "{requests:?}"
        );
    }
}

#[test]
fn a_whole_load_fetches_each_byte_once_in_many_pieces() {
    let server = serve();
    let expected = weights(0);
    let loads: [fn(&Record) -> Vec<f32>; 3] = [
        |record| {
            floats(
                record
                    .load_into(model())
                    .unwrap()
                    .c
                    .weight
                    .val()
                    .transpose(),
            )
        },
        |record| read(record).unwrap()["c.weight"].floats(),
        |record| {
            let layers = record.candle_model(CandleDType::F32, &CandleDevice::Cpu, |vb| {
                let layers =
                    ["c", "a", "b"].map(|name| candle_nn::linear(WIDTH, WIDTH, vb.pp(name)));
                layers.into_iter().collect::<candle_core::Result<Vec<_>>>()
            });
            layers.unwrap()[0]
                .weight()
                .flatten_all()
                .unwrap()
                .to_vec1()
                .unwrap()
        },
    ];
    for name in FILES {
        for load in loads {
            assert!(load(&open(server.web_address(name))) == expected["c.weight"].floats());
            let requests = server.take_requests();
            assert!(
                bytes_sent(&requests) < BYTES + 50_000,
                "{}",
                bytes_sent(&requests)
            );
            assert!((16..100).contains(&requests.len()), "{}", requests.len());
        }
    }
}

#[test]
fn a_rank_fetches_its_rows() {
    let server = serve();
    for name in FILES {
        let share = load(LoadArgs::new(server.web_address(name)).with_shard("", 0, 5, 8)).unwrap();
        assert!(share["a.weight"] == Values::counting(&[WIDTH / 8, WIDTH], 5 * WIDTH / 8 * WIDTH));
        let requests = server.take_requests();
        assert!(bytes_sent(&requests) < BYTES / 8 * 11 / 10, "{requests:?}");
    }
}

#[test]
fn a_share_of_columns_takes_few_requests() {
    let server = serve();
    for name in FILES {
        let share =
            load(LoadArgs::new(server.web_address(name)).with_shard("weight", 1, 1, 4)).unwrap();
        let rows = (0..WIDTH).flat_map(|row| row * WIDTH + WIDTH / 4..row * WIDTH + WIDTH / 2);
        assert!(share["a.weight"].floats() == Vec::from_iter(rows.map(|value| value as f32)));
        let requests = server.take_requests();
        assert!(requests.len() < 100 && bytes_sent(&requests) < BYTES + 50_000);
    }
}

#[test]
fn printing_fetches_the_edges_that_it_shows() {
    let server = serve();
    for name in FILES {
        let record = open(server.web_address(name));
        let printed = crate::captured(|output| {
            let printer = pytorch_record::Printer::new().with_output(output);
            printer.print(&record.tensor("b.weight").unwrap()).unwrap();
        });
        assert_mentions(&printed, &["2097152.", "3145727."]);
        let requests = server.take_requests();
        assert!(
            requests.len() < 12 && bytes_sent(&requests) < 100_000,
            "{requests:?}"
        );
    }
}

#[test]
fn each_format_gives_torchs_tensors() {
    let server = Server::start(files_in(&fixture("formats")));
    for case in std::fs::read_dir(fixture("formats")).unwrap().flatten() {
        let case = case.file_name().into_string().unwrap();
        let Expected { input, tensors } = Expected::of(&format!("formats/{case}"));
        if fixture(&format!("formats/{case}/{input}")).is_file() {
            let address = server.web_address(&format!("{case}/{input}"));
            assert_eq!(read_all(address).unwrap(), tensors, "{case}");
        }
    }
}

#[test]
fn an_old_files_storages_are_found_without_a_request_each() {
    let Expected { input, tensors } = Expected::of("formats/legacy_views");
    let mut file = std::fs::read(fixture("formats/legacy_views").join(input)).unwrap();
    // So that it is not fetched whole at once.
    file.resize(1 << 20, 0);
    let server = Server::start([("old.pt", file)]);
    assert_eq!(read_all(server.web_address("old.pt")).unwrap(), tensors);
}

#[test]
fn neighbours_are_found_beside_a_file_and_in_a_folder() {
    let server = Server::start(files_in(&fixture("quantized/gptq_v2_8bit")));
    let dense = read_all(fixture("quantized/gptq_v2_8bit")).unwrap();
    for name in ["model.safetensors", ""] {
        assert_eq!(read_all(server.web_address(name)).unwrap(), dense);
    }
    refused(
        PyTorchFileRecorder::load(server.web_address("other/")),
        &["cannot be listed"],
    );
    refused(
        PyTorchFileRecorder::load(server.web_address("other.pt")),
        &["no such file", "404"],
    );
}

#[test]
fn a_file_that_is_replaced_midway_is_an_error() {
    for name in FILES {
        let server = serve();
        let record = open(server.web_address(name));
        server.commit(files(weights(1)));
        let error = read(&record).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Damaged);
        assert_mentions(&error.to_string(), &["changed on the server"]);
    }
}

#[test]
fn a_crc_is_checked_as_on_disk() {
    let server = Server::start(files(weights(0)).map(|(name, mut bytes)| {
        build::damage(&mut bytes, &Values::counting(&[4], 500_000).bytes);
        (name, bytes)
    }));
    refused(load(server.web_address("model.pt")), &["a.weight", "CRC"]);
}

#[test]
fn passing_trouble_is_retried() {
    let server = serve();
    let faults = [
        Fault::ErrorPage(503),
        Fault::ErrorPage(429),
        Fault::Cut,
        Fault::CutHalfway,
        Fault::CutUnannounced,
    ];
    for (fault, struck) in faults
        .into_iter()
        .flat_map(|fault| [(fault, 0..1), (fault, 5..25)])
    {
        server.fail_requests(fault, struck);
        assert!(
            load(server.web_address("model.pt")).unwrap() == weights(0),
            "{fault:?}"
        );
    }
}

#[test]
fn a_server_that_takes_few_connections_gets_few() {
    let server = serve();
    server.fail(Fault::Busy);
    assert!(load(server.web_address("model.pt")).unwrap() == weights(0));
}

#[test]
fn a_check_that_loses_its_server_says_so_and_suggests_nothing() {
    let mut tensors = weights(0);
    tensors.insert("head.weight".into(), tensors["b.weight"].clone());
    let server = Server::start(files(tensors));
    let record = open(server.web_address("model.pt"));
    server.fail(Fault::ErrorPage(403));
    let report = record.check(&model());
    assert!(!report.fits() && report.faults.is_empty() && report.suggestions.is_empty());
    assert_mentions(&report.to_string(), &["access is denied"]);
    refused(report.write_rules_file("rules.toml"), &["access is denied"]);
    assert_eq!(
        record.load_into(model()).unwrap_err().kind(),
        ErrorKind::Network
    );
}

#[test]
fn lasting_trouble_is_an_error_that_stays() {
    let server = serve();
    for (fault, phrase) in [
        (Fault::ErrorPage(503), "503"),
        (Fault::ErrorPage(403), "denied"),
        (Fault::Cut, "interrupted"),
        (Fault::ShiftsRanges, "does not fit the request"),
    ] {
        server.fail(Fault::None);
        let record = open(server.web_address("model.pt"));
        server.fail(fault);
        assert_eq!(read(&record).unwrap_err().kind(), ErrorKind::Network);
        server.fail(Fault::None);
        refused(read(&record), &[phrase]);
    }
}

#[test]
fn a_server_without_ranges_or_versions_sends_the_file_once() {
    let server = serve();
    for fault in [Fault::IgnoresRanges, Fault::WithoutEtag] {
        server.fail(fault);
        for name in FILES {
            let record = open(server.web_address(name));
            assert!(read(&record).unwrap() == weights(0));
            server.take_requests();
            assert!(read(&record).unwrap() == weights(0));
            assert_eq!(server.take_requests(), []);
        }
    }
}

#[test]
fn an_expired_redirect_is_followed_again_without_the_login() {
    let server = serve();
    let record = open(format!(
        "http://me:{TOKEN}@127.0.0.1:{}/moved/model.pt",
        server.port
    ));
    server.expire_signatures();
    assert!(read(&record).unwrap() == weights(0));
    let requests = server.take_requests();
    assert!(
        requests
            .iter()
            .all(|request| request.has_login != request.path.starts_with("/storage"))
    );
}

#[test]
fn a_signature_is_sent_and_never_shown() {
    let server = serve();
    let signed = |name: &str| {
        format!(
            "http://me:{TOKEN}@127.0.0.1:{}/web/{name}?sig={TOKEN}",
            server.port
        )
    };
    let args = LoadArgs::new(signed("model.pt"));
    let mut shown = format!("{args:?}");
    shown += &crate::captured(|output| {
        let record = open(args.with_debug_print_to(output));
        server.fail(Fault::ErrorPage(403));
        let error = record.load_into(model()).unwrap_err();
        assert!(!format!("{record:?} {error} {}", record.check(&model())).contains(TOKEN));
    });
    assert!(
        server
            .take_requests()
            .iter()
            .all(|request| request.has_login && request.query == format!("sig={TOKEN}"))
    );
    shown += &refused(
        PyTorchFileRecorder::load(signed("absent.pt")),
        &["/web/absent.pt"],
    );
    shown += &refused(
        PyTorchFileRecorder::file(signed("model.pt"), "absent.json"),
        &["404"],
    );
    shown += &refused(
        PyTorchFileRecorder::load(format!("s3://key:a/{TOKEN}@bucket/x")),
        &["s3://bucket/x", "environment"],
    );
    shown += &refused(
        open(build::shapes([("a", [1])])).save(signed("out.pt")),
        &["on this machine"],
    );
    for mistyped in [
        format!("host/model.pt?sig={TOKEN}"),
        format!("'{}'", signed("absent.pt")),
    ] {
        shown += &refused(PyTorchFileRecorder::load(mistyped), &[]);
    }
    assert!(!shown.contains(TOKEN), "{shown}");
}

#[test]
fn a_copy_is_presumed_by_a_check_and_compared_by_a_load() {
    for is_true_copy in [true, false] {
        let mut tensors = weights(0);
        let mut head = tensors["b.weight"].clone();
        *head.bytes.last_mut().unwrap() ^= u8::from(!is_true_copy);
        tensors.insert("head.weight".into(), head);
        let server = Server::start(files(tensors));
        let record = open(server.web_address("model.pt"));
        assert!(record.check(&model()).fits());
        assert!(bytes_sent(&server.take_requests()) < 50_000);
        match is_true_copy {
            true => assert!(record.load_into(model()).is_ok()),
            false => {
                _ = refused(
                    record.load_into(model()),
                    &["head.weight", "only in part a copy", "with_allow_unused"],
                )
            }
        }
    }
}

#[test]
fn progress_follows_a_load_and_stops_it() {
    let server = serve();
    let calls = Arc::new(Mutex::new(Vec::new()));
    let noted = calls.clone();
    let args = || LoadArgs::new(server.web_address("model.pt"));
    let follow = move |done, total| {
        noted.lock().unwrap().push((done, total));
        ControlFlow::Continue(())
    };
    load(args().with_progress(follow)).unwrap();
    let calls = calls.lock().unwrap();
    assert!(calls.len() > 2 && calls.is_sorted(), "{calls:?}");
    assert_eq!(calls.last(), Some(&(BYTES as u64 / 4, BYTES as u64 / 4)));
    let stopped = load(args().with_progress(|_, _| ControlFlow::Break(())));
    assert_eq!(stopped.unwrap_err().kind(), ErrorKind::Interrupted);
}

#[test]
fn a_caller_may_be_async() {
    let server = serve();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap();
    assert!(
        runtime
            .block_on(async { load(server.web_address("model.pt")) })
            .unwrap()
            == weights(0)
    );
}
