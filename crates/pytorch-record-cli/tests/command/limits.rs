//! Hostile files under a memory cap, and what each rank reads.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use pytorch_record_tests::*;
use zip::CompressionMethod;

use crate::{Run, command, shell, with_view};

/// Converts a file with 256 MB of memory, and expects a refusal that leaves nothing behind.
#[track_caller]
fn assert_refused(file: &[u8], phrase: &str) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("in"), file).unwrap();
    Run::of(&mut shell(
        folder.path(),
        "ulimit -d 250000; exec \"$0\" convert in out",
    ))
    .expect(2, &[phrase]);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn lengths_beyond_the_file() {
    assert_refused(
        b"\x80\x04\x8e\xff\xff\xff\xff\xff\xff\xff\x3fabc.",
        "truncated",
    );
    assert_refused(b"\xff\xff\xff\xff\xff\0\0\0{}", "truncated");
    let header = r#"{"w":{"dtype":"U8","shape":[1000000000000],"data_offsets":[0,1000000000000]}}"#;
    assert_refused(
        &[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat(),
        "truncated",
    );
    assert_refused(&build::torch_zip(b"Nr\xff\xff\xff\xff", b""), "memo");
}

#[test]
fn impossible_views() {
    assert_refused(&with_view(&[1 << 40, 1 << 40], &[0, 0]), "overflows");
    assert_refused(
        &with_view(&[4, 4], &[1 << 62, 1 << 62]),
        "outside its storage",
    );
    assert_refused(&with_view(&[5], &[1]), "outside its storage");
    assert_refused(&with_view(&[1 << 20, 1 << 20], &[0, 0]), "over the limit");
    assert_refused(&with_view(&[1; 65], &[1; 65]), "dimensions");
}

#[test]
fn references_that_double_and_nesting_without_end() {
    let tensor = build::view("Float", 0, &[1], &[1]);
    assert_refused(
        &build::torch_zip(&[&tensor[..], &b"2\x86".repeat(60)].concat(), &[0; 4]),
        "over the limit",
    );
    assert_refused(
        &build::torch_zip(&[&tensor[..], &b"\x85".repeat(500_000)].concat(), &[0; 4]),
        "levels deep",
    );
    assert_refused(
        &build::torch_zip(&b"(".repeat(3_000_000), b""),
        "nested too deeply",
    );
}

#[test]
fn inflate_bombs() {
    let zeros = vec![0; 16 << 20];
    let mut member = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    member.write_all(&zeros).unwrap();
    assert_refused(&member.finish().unwrap().repeat(30), "would inflate");

    let bomb = build::zip(
        &[("a/data.pkl", &zeros), ("a/version", b"3")],
        CompressionMethod::DEFLATE,
    );
    assert_refused(&bomb, "would inflate");
    let mut declared = bomb.clone();
    let directory = declared
        .windows(4)
        .position(|window| window == b"PK\x01\x02")
        .unwrap();
    declared[directory + 24..][..4].copy_from_slice(&4_000_000_000u32.to_le_bytes());
    assert_refused(&declared, "would inflate");

    let nested = (0..4).fold(with_view(&[1], &[1]), |inner, _| {
        build::zip(&[("inner", &inner)], CompressionMethod::STORE)
    });
    assert_refused(&nested, "nested");
}

/// Runs the command on `in` with 256 MB of memory.
fn run_capped(file: &[u8], rules: &str, arguments: &str) -> Run {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("in"), file).unwrap();
    fs::write(folder.path().join("rules"), rules).unwrap();
    let script = format!("ulimit -d 250000; exec \"$0\" {arguments} --rules rules");
    Run::of(&mut shell(folder.path(), &script))
}

/// A tensor beside other content.
fn beside_a_tensor(content: &[u8]) -> Vec<u8> {
    let tensor = build::view("Float", 0, &[1], &[1]);
    build::torch_zip(
        &build::dict(&[("w", &tensor), ("log", content), ("epoch", b"K\x07")]),
        &[0; 4],
    )
}

#[test]
fn long_chains_of_steps_are_refused() {
    let first = [&build::view("Float", 0, &[1], &[1])[..], b"q\x00"].concat();
    let cast = |dtype: &str| {
        format!(
            "ctorch._utils\n_rebuild_device_tensor_from_cpu_tensor\n(h\x00ctorch\n{dtype}\nVcpu\nI00\ntRq\x00"
        )
    };
    let casts = (cast("float16") + &cast("float32")).repeat(1500);
    assert_refused(
        &build::torch_zip(
            &[b"(", &first[..], casts.as_bytes(), b"l"].concat(),
            &[0; 4],
        ),
        "chain of steps",
    );

    let rules = "[[rule]]\ntranspose = ''\n[[rule]]\nreshape = ''\nshape = [2, 2]\n".repeat(2500);
    run_capped(&with_view(&[2, 2], &[2, 1]), &rules, "convert in out")
        .expect(2, &["chain of steps"]);
}

#[test]
fn ties_cannot_double_past_the_limit() {
    let folder = tempfile::tempdir().unwrap();
    let tensors = [
        b"(",
        &build::view("Float", 0, &[1], &[1])[..],
        &b"2".repeat(1_000_000),
        b"t",
    ]
    .concat();
    fs::write(
        folder.path().join("in"),
        build::torch_zip(&tensors, &[0; 4]),
    )
    .unwrap();
    fs::write(folder.path().join("rules"), "[[rule]]\ntie = '$'\nto = 'a'").unwrap();
    Run::of(&mut command(
        folder.path(),
        ["convert", "in", "out", "--rules", "rules"],
    ))
    .expect(2, &["rule 1", "2,000,000 tensors"]);
}

#[test]
fn a_long_log_is_neither_too_deep_nor_too_large() {
    let flat_tuple = [b"(", &b"K\x01".repeat(2_200_000)[..], b"t"].concat();
    run_capped(&beside_a_tensor(&flat_tuple), "", "inspect in --json")
        .expect(0, &["(and 2199900 more)", "\"epoch\": 7"]);
}

#[test]
fn a_gzip_may_start_with_zeros() {
    let gzip = |bytes: &[u8]| {
        let mut member = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
        member.write_all(bytes).unwrap();
        member.finish().unwrap()
    };
    let mut state = 1u64;
    let mut random = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
        (state >> 56) as u8
    };
    let noise: Vec<u8> = (0..1 << 20).map(|_| random()).collect();
    let len = 20 * (16 << 20) + noise.len();
    let header = format!(r#"{{"w":{{"dtype":"U8","shape":[{len}],"data_offsets":[0,{len}]}}}}"#);
    let start = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
    let file = [
        gzip(&start),
        gzip(&vec![0; 16 << 20]).repeat(20),
        gzip(&noise),
    ]
    .concat();
    run_capped(&file, "", "inspect in").expect(0, &["gzipped"]);
}

#[test]
fn work_goes_on_where_no_thread_can_start() {
    let folder = tempfile::tempdir().unwrap();
    let values = Values::counting(&[1 << 20], 0);
    fs::write(
        folder.path().join("in"),
        build::safetensors([("query.weight", values.clone())]),
    )
    .unwrap();
    let run = |line: &str| {
        Run::of(
            command(folder.path(), line.split(' ')).env("RUST_MIN_STACK", (1u64 << 50).to_string()),
        )
    };
    run("convert in out --remap query q").expect(0, &[]);
    run("check in --against out").expect(1, &[".with_key_remap("]);
    assert_eq!(
        read_all(folder.path().join("out")).unwrap()["q.weight"],
        values
    );
}

#[test]
fn a_header_that_safetensors_would_refuse_is_never_written() {
    let tensors = [
        b"(",
        &build::view("Float", 0, &[1], &[1])[..],
        &b"2".repeat(19),
        b"t",
    ]
    .concat();
    let folder = tempfile::tempdir().unwrap();
    fs::write(
        folder.path().join("in"),
        build::torch_zip(
            &build::dict(&[(&"\u{1}".repeat(1 << 20), &tensors)]),
            &[0; 4],
        ),
    )
    .unwrap();
    Run::of(&mut command(folder.path(), ["convert", "in", "out"])).expect(2, &["limit of 100 MB"]);
}

/// Converts in one process for each rank, all at once. Gives each one's output and the bytes that
/// it read.
fn ranks(
    source: &Path,
    pattern: &str,
    dim: usize,
    world_size: usize,
) -> Vec<(std::collections::BTreeMap<String, Values>, usize)> {
    let folder = tempfile::tempdir().unwrap();
    let start = |rank| {
        let rules = format!(
            "[[rule]]\nshard = '{pattern}'\ndim = {dim}\nrank = {rank}\nworld_size = {world_size}"
        );
        fs::write(folder.path().join(format!("{rank}.toml")), rules).unwrap();
        let script =
            format!("\"$0\" convert \"$1\" {rank} --rules {rank}.toml && grep rchar /proc/$$/io");
        shell(folder.path(), &script)
            .arg(source)
            .stdout(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let processes: Vec<_> = (0..world_size).map(start).collect();
    let finish = |(rank, process): (usize, std::process::Child)| {
        let counter = String::from_utf8(process.wait_with_output().unwrap().stdout).unwrap();
        (
            read_all(folder.path().join(rank.to_string())).unwrap(),
            counter["rchar:".len()..].trim().parse().unwrap(),
        )
    };
    processes.into_iter().enumerate().map(finish).collect()
}

#[test]
fn four_processes_take_torchs_chunks_of_what_three_wrote() {
    let expected = Expected::of("operations").tensors;
    for dim in [0, 1] {
        for (rank, (share, _)) in ranks(&fixture("formats/distributed"), "", dim, 4)
            .into_iter()
            .enumerate()
        {
            assert_eq!(share.len(), 3);
            share.iter().for_each(|(key, values)| {
                assert_eq!(*values, expected[&format!("{key}.dim{dim}.{rank}of4")])
            });
        }
    }
}

#[test]
fn a_rank_reads_little_more_than_its_share() {
    let (file, whole) = (
        tempfile::NamedTempFile::new().unwrap(),
        Values::counting(&[2048, 2048], 0),
    );
    fs::write(
        &file,
        build::torch_zip(
            &build::view("Float", 0, &whole.shape, &[2048, 1]),
            &whole.bytes,
        ),
    )
    .unwrap();
    for dim in [0, 1] {
        for (share, bytes_read) in ranks(file.path(), "tensor", dim, 4) {
            assert_eq!(share["tensor"].bytes.len(), 4 << 20);
            assert!(
                bytes_read < (4 << 20) + (256 << 10),
                "{bytes_read} bytes along dimension {dim}"
            );
        }
    }
}
