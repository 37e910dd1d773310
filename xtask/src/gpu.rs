//! `cargo xtask bench --gpu`.

use std::process::Command;

use crate::{Result, cargo, root, run, target};

/// What `cudarc` and Candle's kernels link to.
const LIBRARIES: [&str; 6] = ["cuda", "cudart", "cublas", "cublasLt", "curand", "nvrtc"];

/// `arguments` are a device, if not CUDA, and then the benchmark's own options.
pub fn bench(arguments: &[&str]) -> Result {
    match arguments {
        ["stand-in", options @ ..] => on_stand_in(options),
        ["wgpu", options @ ..] => {
            // It has no bf16.
            let in_f32 = ["--stored", "f32", "--dtype", "f32"];
            on_each(&["wgpu", "wgpu,fusion"], &[&in_f32, options].concat())
        }
        options => on_each(&["candle-cuda", "burn-cuda", "burn-cuda,fusion"], options),
    }
}

fn on_each(builds: &[&str], options: &[&str]) -> Result {
    for features in builds {
        println!("\nWith {features}:");
        let mut command = cargo();
        command.args(["run", "--release", "--bin", "gpu-bench"]);
        for feature in features.split(',') {
            command.arg(format!("--features=pytorch-record-bench/{feature}"));
        }
        run(command.arg("--").arg(target().join("bench")).args(options))?;
    }
    Ok(())
}

/// Lints Candle's CUDA path, and runs it on a driver that needs no card and no toolkit.
fn on_stand_in(options: &[&str]) -> Result {
    let (sources, home) = (root().join("xtask/cuda"), target().join("cuda-stand-in"));
    let libraries = home.join("lib");
    std::fs::create_dir_all(&libraries).map_err(|error| error.to_string())?;
    for library in LIBRARIES {
        // With one name for all, the loader takes one copy.
        run(Command::new("cc")
            .args(["-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so", "-o"])
            .arg(libraries.join(format!("lib{library}.so")))
            .arg(sources.join("driver.c")))?;
    }
    let with_stand_in = |task: &str| {
        let mut command = cargo();
        command
            .args([
                task,
                "--bin",
                "gpu-bench",
                "--features=pytorch-record-bench/candle-cuda",
            ])
            .env("NVCC", sources.join("nvcc"))
            .env("CUDA_HOME", &home)
            .env("CUDA_COMPUTE_CAP", "80")
            .env("CUDARC_CUDA_VERSION", "13000");
        command
    };
    run(with_stand_in("clippy").args(["--", "-D", "warnings"]))?;
    let mut command = with_stand_in("run");
    // Without values it times the host's side. With them its times mean nothing.
    if options.contains(&"--no-values") {
        command.arg("--release").env("STAND_IN_IDLE", "1");
    }
    command.arg("--").arg(target().join("bench")).args(options);
    run(command.env("LD_LIBRARY_PATH", &libraries))
}
