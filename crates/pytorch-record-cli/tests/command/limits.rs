//! Hostile files under a memory cap, interrupted writes, and what each rank reads.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use pytorch_record_tests::*;
use zip::CompressionMethod;

use crate::{BINARY, Run, command};

/// Runs a shell script in which `$0` is the command.
fn shell(folder: &Path, script: &str) -> Command {
    let mut shell = Command::new("sh");
    shell
        .current_dir(folder)
        .env("RAYON_NUM_THREADS", "2")
        .args(["-c", script, BINARY]);
    shell
}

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

fn with_view(shape: &[usize], strides: &[usize]) -> Vec<u8> {
    build::torch_zip(&build::view("Float", 0, shape, strides), &[0; 16])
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
    assert_refused(&member.finish().unwrap().repeat(1000), "would inflate");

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

/// A tiny source of a 3 GB tensor, and an old output.
fn long_conversion() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("in"), with_view(&[3 << 26, 4], &[0, 1])).unwrap();
    fs::write(folder.path().join("out"), "old").unwrap();
    folder
}

#[test]
fn a_full_disk_leaves_the_old_output() {
    let folder = long_conversion();
    Run::of(&mut shell(
        folder.path(),
        "trap '' XFSZ; ulimit -f 4096; exec \"$0\" convert in out",
    ))
    .expect(2, &["cannot write out"]);
    assert_eq!(
        (
            fs::read(folder.path().join("out")).unwrap(),
            fs::read_dir(&folder).unwrap().count()
        ),
        (b"old".to_vec(), 2)
    );
}

#[test]
fn a_signal_leaves_the_old_output() {
    for signal in ["INT", "TERM", "KILL"] {
        let folder = long_conversion();
        let mut child = command(folder.path(), ["convert", "in", "out"])
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        while fs::read_dir(&folder).unwrap().count() == 2 {
            assert!(child.try_wait().unwrap().is_none());
            std::thread::yield_now();
        }
        assert!(
            shell(folder.path(), &format!("kill -{signal} {}", child.id()))
                .status()
                .unwrap()
                .success()
        );
        assert!(!child.wait().unwrap().success());
        assert_eq!(
            fs::read(folder.path().join("out")).unwrap(),
            b"old",
            "{signal}"
        );
        assert!(
            signal == "KILL" || fs::read_dir(&folder).unwrap().count() == 2,
            "{signal} left a partial file"
        );
    }
}

/// Converts in one process for each rank, all at once. Gives each one's output and the bytes that it read.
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
