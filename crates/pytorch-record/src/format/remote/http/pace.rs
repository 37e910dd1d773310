//! How many requests a server is given at once, and when to try one again.

use std::hash::{BuildHasher, RandomState};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};

use super::Trouble;
use crate::io::remote::CONNECTIONS;
use crate::sync::lock;

/// Before each further attempt.
const PAUSES: [Duration; 3] = [
    Duration::from_millis(200),
    Duration::from_millis(800),
    Duration::from_millis(2000),
];
/// A server that asks for a longer pause is not waited for.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// So many transfers must go well before a connection that was given up is used again.
const SUCCESSES_PER_CONNECTION: usize = 4;

/// A server that says it is busy gets one connection less.
pub struct Pace {
    connections: Semaphore,
    given_up: Mutex<GivenUp>,
    /// Counts the parts of bodies that have come in.
    arrivals: AtomicU64,
}

#[derive(Default)]
struct GivenUp {
    connections: usize,
    successes_since: usize,
}

/// The attempts at one thing.
pub struct Attempts {
    failed: usize,
    /// For a server that does not answer at all.
    silences_left: usize,
    arrivals_seen: u64,
}

impl Pace {
    pub fn new() -> Self {
        Self {
            connections: Semaphore::new(CONNECTIONS),
            given_up: Mutex::default(),
            arrivals: 0.into(),
        }
    }

    /// Runs one request once a connection is free.
    pub async fn run<T>(
        &self,
        request: impl Future<Output = Result<T, Trouble>>,
    ) -> Result<T, Trouble> {
        let connection = self
            .connections
            .acquire()
            .await
            .expect("it is never closed");
        let outcome = request.await;
        match &outcome {
            Ok(_) => self.note_success(),
            Err(trouble) if trouble.is_busy() => self.give_up(connection),
            Err(_) => {}
        }
        outcome
    }

    pub fn note_arrival(&self) {
        self.arrivals.fetch_add(1, Relaxed);
    }

    fn give_up(&self, connection: SemaphorePermit<'_>) {
        let mut given_up = lock(&self.given_up);
        if given_up.connections + 1 < CONNECTIONS {
            connection.forget();
            given_up.connections += 1;
            given_up.successes_since = 0;
        }
    }

    fn note_success(&self) {
        let mut given_up = lock(&self.given_up);
        given_up.successes_since += 1;
        if given_up.connections > 0 && given_up.successes_since >= SUCCESSES_PER_CONNECTION {
            self.connections.add_permits(1);
            given_up.connections -= 1;
            given_up.successes_since = 0;
        }
    }
}

impl Attempts {
    pub fn new() -> Self {
        Self::with_silences(usize::MAX)
    }

    /// Until a server has answered, waiting for it again mostly delays the error, or the cache.
    pub fn with_silences(silences_left: usize) -> Self {
        Self {
            failed: 0,
            silences_left,
            arrivals_seen: 0,
        }
    }

    /// Gives the trouble back unless another attempt is worth making.
    pub fn pause_after(&mut self, trouble: Trouble, pace: &Pace) -> Result<(), Trouble> {
        let asked = match &trouble {
            Trouble::Cut => None,
            Trouble::NoConnection(_) | Trouble::TimedOut if self.silences_left > 0 => {
                self.silences_left -= 1;
                None
            }
            Trouble::Refused(refusal) if refusal.is_transient() => refusal.pause,
            _ => return Err(trouble),
        };
        let arrivals = pace.arrivals.load(Relaxed);
        // A server that is busy with our other requests will get to this one.
        if std::mem::replace(&mut self.arrivals_seen, arrivals) < arrivals && trouble.is_busy() {
            self.failed = 0;
        }
        let pause = PAUSES
            .get(self.failed)
            .map(|&own| own.max(asked.unwrap_or_default()));
        let pause = pause
            .filter(|&pause| pause <= LONGEST_PAUSE)
            .ok_or(trouble)?;
        // Requests that failed together should not come back together.
        let jitter = RandomState::new().hash_one(()) as f64 / u64::MAX as f64;
        std::thread::sleep(pause.mul_f64(1.0 + jitter / 4.0));
        self.failed += 1;
        Ok(())
    }
}
