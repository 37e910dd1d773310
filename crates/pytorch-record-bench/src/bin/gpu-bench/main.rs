//! Times loads onto the device that this program was built for, and checks every value.
//! `cargo xtask bench --gpu` runs it.

mod burn_side;
mod candle_side;
mod weights;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use pytorch_record::DType;
use pytorch_record_bench::memory_megabytes;

use crate::weights::Llama;

#[derive(Parser)]
#[command(args_override_self = true)]
struct Arguments {
    /// Where the files are written.
    data: PathBuf,
    #[command(flatten)]
    model: Llama,
    /// What the files hold.
    #[arg(long, default_value = "bf16")]
    stored: DType,
    /// What the model holds.
    #[arg(long, default_value = "bf16")]
    dtype: DType,
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// Leaves out the frameworks' own loaders; burn-store takes ten seconds for each GB.
    #[arg(long)]
    no_peers: bool,
    /// For a stand-in driver that keeps no values.
    #[arg(long)]
    no_values: bool,
    /// One load in this process.
    #[arg(long, hide = true, requires = "file")]
    once: Option<Loader>,
    #[arg(long, hide = true)]
    file: Option<PathBuf>,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
enum Loader {
    CandleTensors,
    CandleModel,
    /// Candle's mapped `VarBuilder`.
    Candle,
    LoadInto,
    BurnStore,
}

/// One load.
struct Job<'a> {
    loader: Loader,
    file: &'a Path,
    model: Llama,
    dtype: DType,
    checks_values: bool,
}

/// What a load took. A figure that the device does not give is NaN.
struct Measure {
    milliseconds: f64,
    host_megabytes: f64,
    device_megabytes: f64,
    /// Over 1 and 128 tokens.
    forward_milliseconds: [f64; 2],
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    match (arguments.once, &arguments.file) {
        (Some(loader), Some(file)) => once(&Job {
            loader,
            file,
            model: arguments.model,
            dtype: arguments.dtype,
            checks_values: !arguments.no_values,
        }),
        _ => compare(&arguments),
    }
}

fn once(job: &Job<'_>) -> Result<()> {
    let Measure {
        milliseconds,
        host_megabytes,
        device_megabytes,
        forward_milliseconds: [one, many],
    } = match job.loader {
        Loader::LoadInto | Loader::BurnStore => burn_side::run(job)?,
        _ => candle_side::run(job)?,
    };
    println!("{milliseconds} {host_megabytes} {device_megabytes} {one} {many}");
    Ok(())
}

fn compare(arguments: &Arguments) -> Result<()> {
    let files = arguments.model.write(&arguments.data, arguments.stored)?;
    let weights = (arguments.model.count() * arguments.dtype.size()) as f64 / 1e6;
    println!("{weights:.0} MB of {} weights", arguments.dtype);
    let loaders: &[Loader] = if cfg!(feature = "candle-cuda") {
        &[Loader::CandleTensors, Loader::CandleModel, Loader::Candle]
    } else {
        &[Loader::LoadInto, Loader::BurnStore]
    };
    println!("| Loader | File | ms | Host MB added | Device MB | Forward, 1 token | 128 tokens |");
    println!("|---|---|--:|--:|--:|--:|--:|");
    #[cfg(feature = "candle-cuda")]
    println!(
        "| the bus | | {:.0} | | | | |",
        weights / candle_side::bus_megabytes_per_millisecond()?
    );
    for &loader in loaders {
        let is_peer = matches!(loader, Loader::Candle | Loader::BurnStore);
        // The peers get the format that suits them, and burn-store cannot cast.
        let files = match is_peer {
            true if arguments.no_peers => &[],
            true if loader == Loader::BurnStore && arguments.dtype != arguments.stored => &[],
            true => &files[..1],
            false => &files[..],
        };
        for file in files {
            let runs = (0..arguments.rounds).map(|_| in_fresh_process(loader, file));
            let cells = medians(&runs.collect::<Result<Vec<_>>>()?);
            let format = file.extension().unwrap_or_default().display();
            println!("| {loader:?} | {format} | {} |", cells.join(" | "));
        }
    }
    Ok(())
}

fn in_fresh_process(loader: Loader, file: &Path) -> Result<Vec<f64>> {
    let name = loader.to_possible_value().expect("no loader is hidden");
    let output = Command::new(std::env::current_exe()?)
        .args(std::env::args_os().skip(1))
        .args(["--once", name.get_name(), "--file"])
        .arg(file)
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(
        output.status.success(),
        "{loader:?} failed on {}",
        file.display()
    );
    let figures = String::from_utf8(output.stdout)?;
    Ok(figures
        .split_whitespace()
        .map(str::parse)
        .collect::<Result<_, _>>()?)
}

fn medians(runs: &[Vec<f64>]) -> Vec<String> {
    let median = |column: usize| {
        let mut values: Vec<_> = runs.iter().map(|run| run[column]).collect();
        values.sort_by(f64::total_cmp);
        match values[values.len() / 2] {
            value if value.is_nan() => String::new(),
            value => format!("{value:.*}", usize::from(value < 10.0)),
        }
    };
    (0..runs[0].len()).map(median).collect()
}

impl Measure {
    /// The clock runs from the path to weights that the device has finished with.
    fn of<T>(load: impl FnOnce() -> Result<T>) -> Result<(Self, T)> {
        let (before, start) = (memory_megabytes("VmRSS"), Instant::now());
        let loaded = load()?;
        let measure = Self {
            milliseconds: start.elapsed().as_secs_f64() * 1e3,
            host_megabytes: memory_megabytes("VmHWM") - before,
            device_megabytes: f64::NAN,
            forward_milliseconds: [f64::NAN; 2],
        };
        Ok((measure, loaded))
    }
}
