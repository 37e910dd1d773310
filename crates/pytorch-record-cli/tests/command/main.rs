//! The command, run as a process.

#[cfg(unix)]
mod generate;
#[cfg(feature = "hub")]
mod hub;
#[cfg(target_os = "linux")]
mod limits;
#[cfg(target_os = "linux")]
mod outputs;
#[cfg(feature = "hub")]
mod ranges;
mod usage;

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use pytorch_record_tests::{assert_mentions, build};

const BINARY: &str = env!("CARGO_BIN_EXE_pytorch-record");

struct Run {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

fn command(folder: &Path, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Command {
    let mut command = Command::new(BINARY);
    command.current_dir(folder).args(arguments);
    for variable in ["PYTORCH_RECORD_DEBUG", "CLICOLOR_FORCE", "NO_COLOR"] {
        command.env_remove(variable);
    }
    command
}

impl Run {
    fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            status: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    /// Asserts the exit status, and phrases of the result or, for trouble, of the error.
    #[track_caller]
    fn expect(self, status: i32, phrases: &[&str]) -> Self {
        assert_eq!(self.status, Some(status), "{}{}", self.stdout, self.stderr);
        assert_mentions(
            if status == 2 {
                &self.stderr
            } else {
                &self.stdout
            },
            phrases,
        );
        self
    }
}

/// Runs a shell script in which `$0` is the command.
fn shell(folder: &Path, script: &str) -> Command {
    let mut shell = Command::new("sh");
    shell
        .current_dir(folder)
        .env("RAYON_NUM_THREADS", "2")
        .args(["-c", script, BINARY]);
    shell
}

fn with_view(shape: &[usize], strides: &[usize]) -> Vec<u8> {
    build::torch_zip(&build::view("Float", 0, shape, strides), &[0; 16])
}
