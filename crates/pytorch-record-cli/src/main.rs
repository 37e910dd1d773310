//! The `pytorch-record` command: arguments and output only.

mod arguments;
mod progress;
mod signals;
mod warnings;

use std::io::{self, Write};

use std::process::ExitCode;

use arguments::{Arguments, Command};
use clap::{ArgMatches, CommandFactory, FromArgMatches};
use progress::Progress;
use pytorch_record::{Output, Printer, PyTorchFileRecorder, Render, SaveArgs, Tolerances, Trace};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    warnings::show();
    let matches = Arguments::command().get_matches();
    let arguments = Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    match run(
        arguments.command,
        matches
            .subcommand()
            .map_or(&matches, |(_, matches)| matches),
    ) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::from(1),
        Err(error) => {
            writeln!(anstream::stderr(), "\x1b[1;31merror:\x1b[0m {error}").ok();
            ExitCode::from(2)
        }
    }
}

/// Returns whether all is fine, rather than a misfit or a difference.
fn run(command: Command, matches: &ArgMatches) -> Result<bool> {
    match command {
        Command::Inspect {
            source,
            stats,
            json,
        } => {
            let progress = Progress::new("reading");
            let inspection = PyTorchFileRecorder::load(
                progress
                    .watch(source.load_args(matches))
                    .with_quantized_as_stored(),
            )?
            .inspect(stats)?;
            drop(progress);
            show(&inspection, json)?;
        }
        Command::Print {
            source,
            key_regex,
            limit,
        } => {
            let args = source.load_args(matches);
            let mut record = PyTorchFileRecorder::load(args.clone().with_fp8_as_stored())?;
            // The key may be that of a part, such as a scale.
            if record.tensors_matching(&key_regex).is_err() {
                record = PyTorchFileRecorder::load(args.with_quantized_as_stored())?;
            }
            let printer = limit.into_iter().fold(
                Printer::new().with_output(Output::stdout()),
                Printer::with_limit,
            );
            printer.print_all(&record.tensors_matching(&key_regex)?)?;
        }
        Command::Convert {
            source,
            out,
            dtype,
            max_shard_bytes,
        } => {
            let progress = Progress::new("converting");
            let args = progress.watch(source.load_args(matches));
            let record = PyTorchFileRecorder::load(match dtype {
                Some(dtype) => args.with_float_dtype(dtype),
                None => args.with_quantized_as_stored(),
            })?;
            signals::stop_gracefully();
            let args = SaveArgs::new(out);
            record.save(match max_shard_bytes {
                Some(bytes) => args.with_max_shard_bytes(bytes),
                None => args,
            })?;
        }
        Command::Check {
            source,
            against,
            write_rules,
            json,
        } => {
            let report = PyTorchFileRecorder::load(source.load_args(matches))?
                .check_against(&PyTorchFileRecorder::load(against)?);
            if let Some(failure) = report.failure {
                return Err(failure.into());
            }
            if let Some(path) = write_rules {
                report.write_rules_file(path)?;
            }
            show(&report, json)?;
            return Ok(report.fits());
        }
        Command::Diff {
            source,
            b,
            rtol,
            atol,
            json,
        } => {
            let progress = Progress::new("comparing");
            let a = PyTorchFileRecorder::load(progress.watch(source.load_args(matches)))?;
            let diff = a.diff(
                &PyTorchFileRecorder::load(b)?,
                Tolerances {
                    relative: rtol,
                    absolute: atol,
                },
            )?;
            drop(progress);
            show(&diff, json)?;
            return Ok(diff.is_same());
        }
        Command::Generate(options) => {
            let generated = pytorch_record_generate::generate(&options.into())?;
            print(format!("{generated}\n").as_bytes())?;
        }
        Command::TraceScript => print(Trace::SCRIPT.as_bytes())?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(
                shell,
                &mut Arguments::command(),
                "pytorch-record",
                &mut script,
            );
            print(&script)?;
        }
    }
    Ok(true)
}

fn show(report: &(impl Render + serde::Serialize), as_json: bool) -> pytorch_record::Result<()> {
    if as_json {
        Output::stdout().show_json(report)
    } else {
        Output::stdout().show(report)
    }
}

/// A closed pipe is no error, since its reader has seen enough.
fn print(bytes: &[u8]) -> Result<()> {
    match io::stdout()
        .write_all(bytes)
        .and_then(|()| io::stdout().flush())
    {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(format!("cannot write the output: {error}").into())
        }
        _ => Ok(()),
    }
}
