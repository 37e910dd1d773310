//! The project's own tasks: `cargo xtask TASK`.

mod gpu;
mod ports;
mod s3;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

const USAGE: &str = "\
cargo xtask gen-fixtures [GROUP...]   write tests/fixtures with the pinned PyTorch (needs Python 3.11)
cargo xtask parity [--no-python]      compare the five ports with PyTorch's outputs, and load what they save in PyTorch
cargo xtask parity --traces           compare them layer by layer
cargo xtask parity --torch-save       compare MiniLM, loaded from a torch.save
cargo xtask parity --wgpu             compare MiniLM on a wgpu device
cargo xtask ports [NAME...]           generate crates from the exported fixtures, then lint and test them
cargo xtask ports --small|--real [NAME...]  the same for other architectures, or for models from the Hub (needs Python)
cargo xtask ports --speed             after --real, time three of them beside the hand-written examples
cargo xtask s3                        run the tests that need an S3 server, against MinIO (needs micromamba)
cargo xtask bench [FILTER]            time this library against its peers
cargo xtask bench --quantized [NAME...]  time dequantization beside each format's library
cargo xtask bench --remote [FILTER]   time loads from the Hub, the web and S3 over a slow network
cargo xtask bench --scale             time the command on 500,000 tensors and on 10 GB
cargo xtask bench --gpu [wgpu|stand-in] time loads onto a GPU, by default with CUDA, and check their values";

/// Scripts of `xtask/python`, in the order that they depend on each other.
const FIXTURE_GROUPS: [&str; 15] = [
    "formats",
    "corners",
    "torchscript",
    "layers",
    "rules",
    "adapters",
    "training",
    "casts",
    "traces",
    "exports",
    "old_exports",
    "quantized",
    "ranks",
    "containers",
    "ports",
];

/// The order of Python's sets, and sums whose order depends on the processor and its cores.
const REPEATABLE: [(&str, &str); 5] = [
    ("PYTHONHASHSEED", "0"),
    ("OMP_NUM_THREADS", "1"),
    ("ATEN_CPU_CAPABILITY", "avx2"),
    ("ONEDNN_MAX_CPU_ISA", "AVX2"),
    ("MKL_CBWR", "COMPATIBLE"),
];

type Result<T = ()> = std::result::Result<T, String>;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let outcome = match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["gen-fixtures"] => gen_fixtures(&FIXTURE_GROUPS),
        ["gen-fixtures", groups @ ..]
            if groups.iter().all(|group| FIXTURE_GROUPS.contains(group)) =>
        {
            gen_fixtures(groups)
        }
        ["parity"] => parity_in_rust()
            .and_then(|()| parity_in_python())
            .and_then(|()| parity_by_layer()),
        ["parity", "--traces"] => parity_by_layer(),
        ["parity", "--no-python"] => parity_in_rust(),
        ["parity", "--torch-save"] => parity_from_torch_save(),
        ["parity", "--wgpu"] => run(cargo().args([
            "run",
            "--bin",
            "parity",
            "--features",
            "pytorch-record-examples/wgpu",
        ])),
        ["ports", "--small", names @ ..] => ports::of_architectures("small", names),
        ["ports", "--speed"] => ports::speed(),
        ["ports", "--real", names @ ..] => ports::of_architectures("real", names),
        ["ports", names @ ..] => ports::of_fixtures(names),
        ["s3"] => s3::test(),
        ["bench", "--quantized", names @ ..] => quantized(names),
        ["bench", "--remote", filter @ ..] => remote(filter),
        ["bench", "--scale"] => scale(),
        ["bench", "--gpu", arguments @ ..] => gpu::bench(arguments),
        ["bench", filter @ ..] => bench(filter),
        _ => Err(format!(
            "usage:\n{USAGE}\ngroups: {}",
            FIXTURE_GROUPS.join(", ")
        )),
    };
    outcome
        .map_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn gen_fixtures(groups: &[&str]) -> Result {
    for group in groups {
        let python = match *group {
            "torchscript" => python("python-1.13", "requirements-torchscript.txt"),
            "old_exports" => python("python-2.6", "requirements-old-exports.txt"),
            "quantized" | "ranks" | "containers" => python_with_quantizers(),
            _ => current_python(),
        }?;
        println!("writing {group}");
        run(Command::new(python)
            .envs(REPEATABLE)
            .args(["-B", "-W", "ignore"])
            .arg(root().join(format!("xtask/python/{group}.py"))))?;
    }
    Ok(())
}

fn parity_in_rust() -> Result {
    run(&mut release("parity"))?;
    run(release("roundtrip").arg(target().join("roundtrip")))
}

fn parity_in_python() -> Result {
    let folder = target().join("roundtrip");
    let logits =
        std::fs::File::create(folder.join("tuned.json")).map_err(|error| error.to_string())?;
    run(release("finetune").arg(folder.join("tuned")).stdout(logits))?;
    run(cargo().args(["build", "--bin", "pytorch-record"]))?;
    let script = root().join("xtask/python/roundtrip.py");
    run(Command::new(current_python()?)
        .args(["-B", "-W", "ignore"])
        .args([script, folder, target().join("debug/pytorch-record")]))
}

fn parity_by_layer() -> Result {
    let folder = target().join("traces");
    std::fs::create_dir_all(&folder).map_err(|error| error.to_string())?;
    let script = root().join("xtask/python/port_traces.py");
    run(Command::new(current_python()?)
        .args(["-B", "-W", "ignore"])
        .args([&script, &folder]))?;
    run(release("traces").arg(folder))
}

fn parity_from_torch_save() -> Result {
    let folder = target().join("minilm-torch-save");
    run(Command::new(current_python()?)
        .arg("-B")
        .arg(root().join("xtask/python/ports.py"))
        .arg(&folder))?;
    run(release("parity").arg("--source").arg(folder))
}

fn bench(filter: &[&str]) -> Result {
    const BINARY: &str = "pytorch-record-bench";
    run(cargo().args(["build", "--bin", BINARY]))?;
    run(release(BINARY)
        .arg("run")
        .arg(target().join("bench"))
        .arg(current_python()?)
        .args(filter))
}

fn scale() -> Result {
    run(cargo().args(["build", "--release", "--bin", "pytorch-record"]))?;
    let (binary, data) = (
        target().join("release/pytorch-record"),
        target().join("scale"),
    );
    run(Command::new(current_python()?).arg("-B").args([
        root().join("xtask/python/scale.py"),
        binary,
        data,
    ]))
}

fn remote(filter: &[&str]) -> Result {
    build_bench_and_command()?;
    let (python, scripts) = (current_python()?, root().join("xtask/python"));
    let arguments = [
        "release/pytorch-record-bench",
        "release/pytorch-record",
        "bench",
    ]
    .map(|path| target().join(path));
    run(Command::new(&python)
        .arg("-B")
        .arg(scripts.join("bench.py"))
        .arg("write")
        .arg(&arguments[2]))?;
    let server = s3::Server::start()?;
    run(server
        .configure(&mut Command::new(python))
        .arg("-B")
        .arg(scripts.join("bench_remote.py"))
        .args(arguments)
        .args(filter))
}

fn build_bench_and_command() -> Result {
    run(cargo().args([
        "build",
        "--release",
        "--bin",
        "pytorch-record",
        "--bin",
        "pytorch-record-bench",
    ]))
}

fn quantized(names: &[&str]) -> Result {
    build_bench_and_command()?;
    let arguments = [
        "release/pytorch-record-bench",
        "release/pytorch-record",
        "quantized",
    ]
    .map(|path| target().join(path));
    let script = root().join("xtask/python/bench_quantized.py");
    run(Command::new(python_with_quantizers()?)
        .arg("-B")
        .arg(script)
        .args(arguments)
        .args(names))
}

fn python_with_quantizers() -> Result<PathBuf> {
    python("python-quantizers", "requirements-quantizers.txt")
}

fn current_python() -> Result<PathBuf> {
    python("python", "requirements.txt")
}

/// The interpreter of an environment under `target`, which is made and filled if need be.
fn python(name: &str, requirements: &str) -> Result<PathBuf> {
    let environment = target().join(name);
    let interpreter = environment.join(if cfg!(windows) {
        "Scripts/python.exe"
    } else {
        "bin/python"
    });
    if !interpreter.exists() {
        run(
            Command::new(std::env::var_os("PYTHON").unwrap_or("python3".into()))
                .args(["-m", "venv"])
                .arg(&environment),
        )?;
    }
    run(Command::new(&interpreter)
        .args(["-m", "pip", "install", "--quiet", "-r"])
        .arg(root().join("xtask/python").join(requirements)))?;
    Ok(interpreter)
}

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("xtask lies in the workspace")
}

fn target() -> PathBuf {
    root().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// Without `--package`, every build has the workspace's one set of features.
fn cargo() -> Command {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    // Build scripts that watch these would rerun, since they describe this crate.
    let own = |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    std::env::vars()
        .filter(|(name, _)| own(name))
        .for_each(|(name, _)| _ = cargo.env_remove(name));
    cargo.current_dir(root());
    cargo
}

fn release(binary: &str) -> Command {
    let mut command = cargo();
    command.args(["run", "--release", "--bin", binary, "--"]);
    command
}

fn run(command: &mut Command) -> Result {
    match command.status() {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => Err(format!("{:?} ended with {status}", command.get_program())),
        Err(error) => Err(format!("cannot run {:?}: {error}", command.get_program())),
    }
}
