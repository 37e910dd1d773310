//! A slow network on the loopback address, for `xtask/python/bench_remote.py`.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use pytorch_record_tests::server::{Server, files_in};

const ROUND_TRIP: Duration = Duration::from_millis(30);
/// For TCP and for TLS.
const ROUND_TRIPS_TO_CONNECT: u32 = 2;
const BYTES_PER_SECOND: f64 = 50e6;

static REQUESTS: AtomicU64 = AtomicU64::new(0);
static BYTES: AtomicU64 = AtomicU64::new(0);

/// Serves a folder as the Hub and the web, and relays to an S3 server. Prints the two ports, and
/// for each line of stdin the requests and bytes since the last.
pub fn serve(folder: &Path, s3_port: u16) -> Result<()> {
    let server = Server::start(files_in(folder));
    server.announce_storage_at(relay_to(server.storage_port)?);
    println!("{} {}", relay_to(server.port)?, relay_to(s3_port)?);
    for _ in io::stdin().lines() {
        server.take_requests();
        println!("{} {}", REQUESTS.swap(0, Relaxed), BYTES.swap(0, Relaxed));
    }
    Ok(())
}

fn relay_to(port: u16) -> io::Result<u16> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let own_port = listener.local_addr()?.port();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            thread::spawn(move || connect(&client, port));
        }
    });
    Ok(own_port)
}

fn connect(client: &TcpStream, port: u16) -> io::Result<()> {
    let server = TcpStream::connect(("127.0.0.1", port))?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    thread::sleep(ROUND_TRIPS_TO_CONNECT * ROUND_TRIP);
    thread::scope(|scope| {
        scope.spawn(|| {
            pass_requests(client, &server).ok();
            server.shutdown(Shutdown::Both)
        });
        pass_responses(&server, client).ok();
        client.shutdown(Shutdown::Both)
    })
}

/// No request has a body, so each comes in one read.
fn pass_requests(mut from: &TcpStream, mut to: &TcpStream) -> io::Result<()> {
    let mut request = vec![0; 16 << 10];
    while let len @ 1.. = from.read(&mut request)? {
        REQUESTS.fetch_add(1, Relaxed);
        thread::sleep(ROUND_TRIP);
        to.write_all(&request[..len])?;
    }
    Ok(())
}

fn pass_responses(mut from: &TcpStream, mut to: &TcpStream) -> io::Result<()> {
    /// So much of a sleep that took too long may be made up for.
    const GRACE: Duration = Duration::from_millis(2);
    let mut chunk = vec![0; 256 << 10];
    let mut free_at = Instant::now();
    while let len @ 1.. = from.read(&mut chunk)? {
        BYTES.fetch_add(len as u64, Relaxed);
        free_at = free_at.max(Instant::now() - GRACE)
            + Duration::from_secs_f64(len as f64 / BYTES_PER_SECOND);
        thread::sleep(free_at.saturating_duration_since(Instant::now()));
        to.write_all(&chunk[..len])?;
    }
    Ok(())
}
