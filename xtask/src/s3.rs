//! MinIO on the loopback address, as a real S3-compatible server for tests and the benchmark.

use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use crate::{Result, cargo, run, target};

const PACKAGE: &str = "minio-server=2025.01.20.14.49.07";
const USER: &str = "pytorch-record";
const PASSWORD: &str = "for-tests-only";
const BUCKET: &str = "tests";
const PAUSE: Duration = Duration::from_millis(100);
const MOST_PAUSES: usize = 600;

/// It stops, and its data goes, when this is dropped.
pub struct Server {
    process: Child,
    port: u16,
    data: PathBuf,
}

pub fn test() -> Result {
    run(cargo().args(["test", "--test", "library", "--no-run"]))?;
    let server = Server::start()?;
    run(server.configure(cargo().args(["test", "--test", "library", "buckets", "--", "--ignored"])))
}

impl Server {
    pub fn start() -> Result<Self> {
        let data = target().join("s3-data");
        fs::remove_dir_all(&data).ok();
        // MinIO takes a folder for a bucket.
        fs::create_dir_all(data.join(BUCKET)).map_err(|error| error.to_string())?;
        let free = TcpListener::bind("127.0.0.1:0").and_then(|listener| listener.local_addr());
        let address = free.map_err(|error| error.to_string())?;
        let process = Command::new(minio()?)
            .args([
                "server",
                "--quiet",
                "--address",
                &address.to_string(),
                "--certs-dir",
            ])
            .args([&target().join("s3-certs"), &data])
            .envs([("MINIO_ROOT_USER", USER), ("MINIO_ROOT_PASSWORD", PASSWORD)])
            .envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off")])
            .stdout(Stdio::null())
            .spawn()
            .map_err(|error| format!("cannot run MinIO: {error}"))?;
        let server = Self {
            process,
            port: address.port(),
            data,
        };
        // Until it is ready it answers 503, which clients retry.
        for _ in 0..MOST_PAUSES {
            if TcpStream::connect(address).is_ok() {
                return Ok(server);
            }
            thread::sleep(PAUSE);
        }
        Err("MinIO did not start".into())
    }

    /// Points a client at this server, and at nothing of the user's own.
    pub fn configure<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("AWS_")) {
            command.env_remove(name);
        }
        command
            .env(
                "AWS_ENDPOINT_URL",
                format!("http://127.0.0.1:{}", self.port),
            )
            .envs([
                ("AWS_ACCESS_KEY_ID", USER),
                ("AWS_SECRET_ACCESS_KEY", PASSWORD),
            ])
            .env("XDG_CACHE_HOME", self.data.join(".cache"))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).ok();
        fs::remove_dir_all(&self.data).ok();
    }
}

/// `$MINIO`, or else conda-forge's build, which is installed under `target` if need be.
fn minio() -> Result<PathBuf> {
    if let Some(own) = std::env::var_os("MINIO") {
        return Ok(own.into());
    }
    let environment = target().join("minio");
    let program = environment.join("bin/minio");
    if !program.exists() {
        let mut install = Command::new("micromamba");
        install.args([
            "create",
            "--yes",
            "--quiet",
            "--override-channels",
            "--channel",
            "conda-forge",
            PACKAGE,
            "--prefix",
        ]);
        run(install.arg(&environment)).map_err(|error| {
            format!("{error}; install micromamba, or set MINIO to a MinIO server program")
        })?;
    }
    Ok(program)
}
