//! Times this library against its peers. `cargo xtask bench` runs it.
//!
//! `run DATA PYTHON [FILTER]` drives the benchmark; `once CASE LOADER DATA` is one load, in a
//! process of its own.

mod cases;
mod chart;
mod dense;
mod driver;
mod loaders;
mod models;
mod relay;

use std::path::Path;

use anyhow::{Result, bail};

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["once", case, loader, data] => {
            let elapsed = loaders::run(
                cases::find(case)?,
                cases::Loader::find(loader)?,
                Path::new(data),
            )?;
            report(elapsed);
            Ok(())
        }
        ["dense", folder, into] => dense::load(folder, into).map(report),
        ["share", source, dim, ranks] => {
            loaders::share(source, dim.parse()?, ranks.parse()?).map(report)
        }
        ["serve", folder, s3_port] => relay::serve(Path::new(folder), s3_port.parse()?),
        ["run", data, python, filter @ ..] => {
            driver::run(Path::new(data), Path::new(python), filter.first().copied())
        }
        _ => bail!("use `cargo xtask bench [FILTER]`"),
    }
}

fn report(elapsed: std::time::Duration) {
    println!(
        "{} {}",
        elapsed.as_secs_f64() * 1e3,
        pytorch_record_bench::memory_megabytes("VmHWM")
    );
}
