//! Runs every loader in fresh processes, interleaved, and prints the medians as Markdown.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::cases::{CASES, Case, LOADERS, Loader, Work};
use crate::{chart, loaders};

const ROUNDS: usize = 5;

/// Medians.
#[derive(Clone, Copy)]
pub struct Measure {
    pub milliseconds: f64,
    megabytes: f64,
}

pub struct Row {
    pub case: &'static Case,
    pub measures: Vec<(Loader, Measure)>,
}

struct Driver<'a> {
    data: &'a Path,
    /// Has torch imported, and forks for each run.
    python: Child,
}

pub fn run(data: &Path, python: &Path, filter: Option<&str>) -> Result<()> {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../xtask/python/bench.py");
    ensure!(
        Command::new(python)
            .args([script, "write"])
            .arg(data)
            .status()?
            .success(),
        "cannot write the files"
    );
    let python = Command::new(python)
        .args([script, "serve"])
        .arg(data)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut driver = Driver { data, python };
    let labels = LOADERS.map(Loader::label).join(" | ");
    println!(
        "| Milliseconds | {labels} | lead |\n|---{}|",
        "|--:".repeat(LOADERS.len() + 1)
    );
    let mut rows = Vec::new();
    for case in CASES.iter().filter(|case| {
        filter.is_none_or(|filter| filter.split('|').any(|part| case.name.contains(part)))
    }) {
        let row = driver.measure(case)?;
        let times = |is_wanted: fn(Loader) -> bool| {
            row.measures
                .iter()
                .filter(move |pair| is_wanted(pair.0))
                .map(|pair| pair.1.milliseconds)
        };
        let best_peer = times(|loader| !loader.is_ours() && loader != Loader::Floor)
            .fold(f64::INFINITY, f64::min);
        println!(
            "{} {:.1}x |",
            row.cells(|measure| measure.milliseconds),
            best_peer / times(Loader::is_ours).fold(0.0, f64::max)
        );
        rows.push(row);
    }
    println!(
        "\n| Peak MB | {labels} |\n|---{}|",
        "|--:".repeat(LOADERS.len())
    );
    rows.iter()
        .filter(|row| matches!(row.case.work, Work::Load | Work::Convert | Work::Save(_)))
        .for_each(|row| println!("{}", row.cells(|measure| measure.megabytes)));
    std::fs::write(data.join("performance.svg"), chart::draw(&rows))?;
    drop(driver.python.stdin.take());
    driver.python.wait()?;
    Ok(())
}

impl Row {
    fn cells(&self, value: impl Fn(&Measure) -> f64) -> String {
        let cell = |loader| {
            self.measures
                .iter()
                .find(|pair| pair.0 == loader)
                .map(|pair| value(&pair.1))
        };
        let cells = LOADERS.map(|loader| {
            cell(loader)
                .map(|value| format!("{value:.*}", usize::from(value < 10.0)))
                .unwrap_or_default()
        });
        format!("| {} | {} |", self.case.name, cells.join(" | "))
    }
}

impl Driver<'_> {
    fn measure(&mut self, case: &'static Case) -> Result<Row> {
        let torch_ways: &[&str] = match case.work {
            Work::Map => &["touch"],
            Work::Convert => &["convert"],
            Work::Save("pt") => &["save"],
            Work::Save(_) => &["save_file"],
            _ => &["load", "mmap"],
        };
        let ways = |&loader: &Loader| {
            if loader == Loader::Torch {
                torch_ways
            } else {
                &[""]
            }
            .iter()
            .map(move |&way| (loader, way, Vec::new()))
        };
        let mut runs: Vec<_> = case.loaders.iter().flat_map(ways).collect();
        for _ in 0..ROUNDS {
            for (loader, way, measures) in &mut runs {
                // On a virtual machine, memory that has lain idle is slow to get. The first run
                // takes that cost.
                self.once(case, *loader, way)?;
                measures.push(self.once(case, *loader, way)?);
            }
        }
        let median = |measures: &[Measure], value: fn(&Measure) -> f64| {
            let mut values: Vec<_> = measures.iter().map(value).collect();
            values.sort_by(f64::total_cmp);
            values[values.len() / 2]
        };
        let summarize = |(loader, _, runs): &(Loader, &str, Vec<Measure>)| {
            (
                *loader,
                Measure {
                    milliseconds: median(runs, |run| run.milliseconds),
                    megabytes: median(runs, |run| run.megabytes),
                },
            )
        };
        let fastest = |ways: &[(Loader, &str, Vec<Measure>)]| {
            ways.iter()
                .map(summarize)
                .min_by(|a, b| a.1.milliseconds.total_cmp(&b.1.milliseconds))
        };
        Ok(Row {
            case,
            measures: runs
                .chunk_by(|a, b| a.0 == b.0)
                .filter_map(fastest)
                .collect(),
        })
    }

    fn once(&mut self, case: &Case, loader: Loader, way: &str) -> Result<Measure> {
        for output in ["out.safetensors", "out.pt"] {
            std::fs::remove_file(self.data.join(output)).ok();
        }
        for file in loaders::files(&self.data.join(case.file))?
            .into_iter()
            .filter(|_| case.work == Work::LoadCold)
        {
            let evicted = Command::new("dd")
                .arg(format!("if={}", file.display()))
                .args(["iflag=nocache", "count=0", "status=none"])
                .status()?;
            ensure!(
                evicted.success(),
                "cannot drop {} from the page cache",
                file.display()
            );
        }
        let mut answer = String::new();
        if loader == Loader::Torch {
            writeln!(
                self.python.stdin.as_ref().context("no pipe")?,
                "{way} {} {}",
                case.file,
                case.dtype
            )?;
            BufReader::new(self.python.stdout.as_mut().context("no pipe")?)
                .read_line(&mut answer)?;
        } else {
            let own = std::env::current_exe()?;
            let unoptimised = own
                .with_file_name("../debug")
                .join(own.file_name().context("no file name")?);
            let mut command = Command::new(if case.work == Work::LoadUnoptimised {
                unoptimised
            } else {
                own
            });
            answer = String::from_utf8(
                command
                    .args(["once", case.name, &format!("{loader:?}")])
                    .arg(self.data)
                    .stderr(Stdio::inherit())
                    .output()?
                    .stdout,
            )?;
        }
        let (milliseconds, megabytes) = answer
            .trim()
            .split_once(' ')
            .with_context(|| format!("{} failed on {}", loader.label(), case.name))?;
        Ok(Measure {
            milliseconds: milliseconds.parse()?,
            megabytes: megabytes.parse()?,
        })
    }
}
