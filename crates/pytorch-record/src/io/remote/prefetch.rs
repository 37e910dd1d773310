//! Fetches a pass's pieces ahead of its reads, on many connections and in bounded memory.
//!
//! The announced ranges and their order are only a forecast. A read that departs from it is slower,
//! and gets the same bytes.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;

use memmap2::MmapMut;

use super::pieces::{self, MOST_PIECE_BYTES, NEAR_BYTES, Piece, Span};
use super::{CONNECTIONS, RemoteFile, copy_from, side_by_side};
use crate::error::{Result, io_error};
use crate::sync::lock;

/// Up to this much is fetched at once, and kept as scraps.
const LITTLE_BYTES: u64 = 1 << 20;
/// On their way or unread.
const AHEAD_BYTES: u64 = (CONNECTIONS as u64 + 4) * MOST_PIECE_BYTES;
/// Begun and not read to their ends.
const BEGUN_BYTES: u64 = 32 * MOST_PIECE_BYTES;
/// Read, as far as a count can tell.
const FINISHED_BYTES: u64 = 3 * MOST_PIECE_BYTES;
/// Pieces after the one being read that go first, since several threads read at several places.
const FOLLOWERS: usize = 3;

/// The fetching stops when this is dropped.
pub struct Prefetch(Arc<Shared>);

pub(super) struct Shared {
    /// In the order of their places.
    pieces: Vec<Piece>,
    state: Mutex<State>,
    arrival: Condvar,
    room: Condvar,
    is_over: AtomicBool,
}

#[derive(Default)]
struct State {
    /// For each piece.
    slots: Vec<Slot>,
    /// Pieces by their numbers, the next one first.
    queue: VecDeque<usize>,
    urgent: VecDeque<usize>,
    ahead: Pool,
    begun: Pool,
    finished: Pool,
}

#[derive(Clone)]
enum Slot {
    Waiting,
    Fetching,
    Here { bytes: Arc<MmapMut>, read: u64 },
    Forgotten,
}

/// Pieces, the oldest first, each with its length.
#[derive(Default)]
struct Pool {
    members: VecDeque<(usize, u64)>,
    bytes: u64,
}

impl Prefetch {
    /// `spans` come in the order of reading. A failure shows when its bytes are read.
    pub fn start(spans: Vec<Span>) -> Option<Self> {
        if spans.iter().map(Span::len).sum::<u64>() <= LITTLE_BYTES {
            Self::into_scraps(spans);
            return None;
        }
        let pieces = pieces::cut(spans);
        let mut queue: Vec<_> = (0..pieces.len()).collect();
        queue.sort_by_key(|&number| pieces[number].turn);
        let state = State {
            slots: vec![Slot::Waiting; pieces.len()],
            queue: queue.into(),
            ..State::default()
        };
        let shared = Arc::new(Shared {
            pieces,
            state: Mutex::new(state),
            arrival: Condvar::new(),
            room: Condvar::new(),
            is_over: false.into(),
        });
        for of_one_file in shared
            .pieces
            .chunk_by(|a, b| Arc::ptr_eq(&a.span.file, &b.span.file))
        {
            lock(&of_one_file[0].span.file.prefetches).push(Arc::downgrade(&shared));
        }
        for _ in 0..CONNECTIONS.min(shared.pieces.len()) {
            let shared = shared.clone();
            // Where no thread may start, each reader fetches for itself.
            thread::Builder::new().spawn(move || shared.work()).ok();
        }
        Some(Self(shared))
    }

    /// The same for a read that may be a part of a pass, which has then announced it.
    pub fn unless_provided(mut spans: Vec<Span>) -> Option<Self> {
        spans.retain(|span| !span.file.is_provided(&span.range));
        Self::start(spans)
    }

    /// Fetches many short spans side by side, for a caller who will read them one after the other.
    pub fn into_scraps(mut spans: Vec<Span>) {
        spans.retain(|span| !span.file.is_provided(&span.range));
        let fetch = |Piece { span, .. }: &Piece| {
            if let Some(bytes) = span.file.fetch_scrap(span.range.clone())? {
                lock(&span.file.scraps).add(span.range.start, bytes);
            }
            Ok(())
        };
        side_by_side(&pieces::cut(spans), CONNECTIONS, fetch).ok();
    }
}

impl Drop for Prefetch {
    fn drop(&mut self) {
        let _state = lock(&self.0.state);
        self.0.is_over.store(true, Relaxed);
        self.0.room.notify_all();
    }
}

impl Shared {
    pub fn is_over(&self) -> bool {
        self.is_over.load(Relaxed)
    }

    pub fn includes(&self, file: &RemoteFile, position: u64) -> bool {
        self.number_at(file, position).is_some()
    }

    /// Fills `out` up to the end of the piece at `position`. `None` if no piece lies there, and 0 if
    /// the whole file has come instead.
    pub fn read(&self, file: &RemoteFile, position: u64, out: &mut [u8]) -> Result<Option<usize>> {
        let Some(number) = self.number_at(file, position) else {
            return Ok(None);
        };
        let span = &self.pieces[number].span;
        let mut state = lock(&self.state);
        loop {
            match &state.slots[number] {
                Slot::Here { bytes, .. } => {
                    let bytes = bytes.clone();
                    let len = (out.len() as u64).min(span.range.end - position);
                    self.note_read(&mut state, number, len);
                    drop(state);
                    return Ok(Some(copy_from(&bytes, position - span.range.start, out)));
                }
                Slot::Fetching => {
                    self.hurry_followers(&mut state, number);
                    state = wait(&self.arrival, state);
                }
                Slot::Waiting | Slot::Forgotten => {
                    state.give_up_on_oldest();
                    self.hurry_followers(&mut state, number);
                    state = self.fetch(state, number)?;
                    if file.copy().is_some() {
                        return Ok(Some(0));
                    }
                }
            }
        }
    }

    fn number_at(&self, file: &RemoteFile, position: u64) -> Option<usize> {
        let place = (std::ptr::from_ref(file).addr(), position);
        let after = self
            .pieces
            .partition_point(|piece| piece.span.place() <= place);
        let span = &self.pieces[after.checked_sub(1)?].span;
        (std::ptr::eq(&*span.file, file) && span.range.contains(&position)).then(|| after - 1)
    }

    fn work(&self) {
        let mut state = lock(&self.state);
        while !self.is_over() {
            state = match state.next() {
                Some(number) => match self.fetch(state, number) {
                    Ok(state) => state,
                    Err(_) => return,
                },
                None if state.queue.is_empty() => return,
                None => wait(&self.room, state),
            };
        }
    }

    /// Lets go of the lock while it waits.
    fn fetch<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        number: usize,
    ) -> Result<MutexGuard<'a, State>> {
        let span = &self.pieces[number].span;
        state.slots[number] = Slot::Fetching;
        state.ahead.add(number, span.len());
        drop(state);
        let mut fetched =
            own_pages(span.len()).and_then(|buffer| span.file.fetch(span.range.start, buffer));
        let mut state = lock(&self.state);
        state.slots[number] = match fetched.as_mut().map(Option::take) {
            Ok(Some(bytes)) => Slot::Here {
                bytes: Arc::new(bytes),
                read: 0,
            },
            _ => {
                state.ahead.remove(number);
                Slot::Forgotten
            }
        };
        self.arrival.notify_all();
        fetched.map(|_| state)
    }

    fn note_read(&self, state: &mut State, number: usize, len: u64) {
        let span = &self.pieces[number].span;
        let Slot::Here { read, .. } = &mut state.slots[number] else {
            unreachable!("only a piece that is here is read")
        };
        *read += len;
        let is_finished = *read >= span.wanted;
        if state.ahead.remove(number) {
            self.hurry_followers(state, number);
            self.room.notify_all();
        }
        state.begun.remove(number);
        state.finished.remove(number);
        match is_finished {
            true => state.finished.add(number, span.len()),
            false => state.begun.add(number, span.len()),
        }
        while let Some(oldest) = state
            .finished
            .excess(FINISHED_BYTES)
            .or_else(|| state.begun.excess(BEGUN_BYTES))
        {
            state.slots[oldest] = Slot::Forgotten;
        }
    }

    fn hurry_followers(&self, state: &mut State, number: usize) {
        let turn = self.pieces[number].turn;
        let followers = self
            .pieces
            .iter()
            .enumerate()
            .skip(number + 1)
            .take(FOLLOWERS);
        for (follower, _) in
            followers.take_while(|(_, piece)| (turn..turn + NEAR_BYTES).contains(&piece.turn))
        {
            if matches!(state.slots[follower], Slot::Waiting) && !state.urgent.contains(&follower) {
                state.urgent.push_back(follower);
                self.room.notify_one();
            }
        }
    }
}

impl State {
    /// The piece to fetch now, if there is one and it has room.
    fn next(&mut self) -> Option<usize> {
        for (queue, limit) in [
            (&mut self.urgent, 2 * AHEAD_BYTES),
            (&mut self.queue, AHEAD_BYTES),
        ] {
            while self.ahead.bytes < limit
                && let Some(number) = queue.pop_front()
            {
                if matches!(self.slots[number], Slot::Waiting) {
                    return Some(number);
                }
            }
        }
        None
    }

    /// A reader has overtaken the fetching. If pieces that nobody reads hold that up, one makes room.
    fn give_up_on_oldest(&mut self) {
        if let Some(&(oldest, len)) = self.ahead.members.front()
            && self.ahead.bytes >= AHEAD_BYTES
            && matches!(self.slots[oldest], Slot::Here { .. })
        {
            self.ahead.remove(oldest);
            self.begun.add(oldest, len);
        }
    }
}

impl Pool {
    fn remove(&mut self, number: usize) -> bool {
        let place = self.members.iter().rposition(|member| member.0 == number);
        let removed = place.and_then(|place| self.members.remove(place));
        self.bytes -= removed.map_or(0, |(_, len)| len);
        removed.is_some()
    }

    /// A piece counts as a 32nd of the largest at least, so that a pool stays short.
    fn add(&mut self, number: usize, len: u64) {
        let len = len.max(MOST_PIECE_BYTES / 32);
        self.members.push_back((number, len));
        self.bytes += len;
    }

    /// Takes out the oldest, if there are more than `limit` bytes.
    fn excess(&mut self, limit: u64) -> Option<usize> {
        let (oldest, len) = self.members.pop_front_if(|_| self.bytes > limit)?;
        self.bytes -= len;
        Some(oldest)
    }
}

/// The allocator would keep each thread's freed pieces, on top of the weights that they became.
fn own_pages(len: u64) -> Result<MmapMut> {
    let pages = MmapMut::map_anon(len as usize).map_err(io_error)?;
    #[cfg(target_os = "linux")]
    pages.advise(memmap2::Advice::HugePage).ok();
    Ok(pages)
}

fn wait<'a>(event: &Condvar, state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
    event.wait(state).unwrap_or_else(PoisonError::into_inner)
}
