//! What was fetched for reads that nobody announced, such as a parser's.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::{EDGE_BYTES, copy_from};
use crate::error::Result;
use crate::io::Blob;

/// A zip entry's header with its first values, and no more than a request itself takes.
const LEAST_BYTES: u64 = 512;
const MOST_AHEAD: u64 = 8 << 20;
/// Beyond this, a file's oldest scraps are forgotten.
const MOST_KEPT: usize = 16 << 20;

#[derive(Default)]
pub struct Scraps {
    /// None lies wholly inside another, so a later start means a later end.
    by_start: BTreeMap<u64, Vec<u8>>,
    starts_by_age: VecDeque<u64>,
    bytes: usize,
    pub ever_added: u64,
}

impl Scraps {
    /// `None` if the first byte is not here.
    pub fn read(&self, position: u64, out: &mut [u8]) -> Option<usize> {
        let scrap = self.before(position).filter(|scrap| scrap.end > position)?;
        Some(copy_from(
            &self.by_start[&scrap.start],
            position - scrap.start,
            out,
        ))
    }

    pub fn hold(&self, range: &Range<u64>) -> bool {
        self.before(range.start)
            .is_some_and(|scrap| scrap.end >= range.end)
    }

    /// More than is wanted: a file's edges hold its headers, and a reader who goes on where the last
    /// scrap ended gets twice as much.
    pub fn worth_fetching(&self, wanted: Range<u64>, file_len: u64) -> Range<u64> {
        let ahead = match self.before(wanted.start) {
            _ if wanted.start == 0 => EDGE_BYTES,
            Some(last) if last.end == wanted.start => (2 * (last.end - last.start)).min(MOST_AHEAD),
            _ => 0,
        };
        let start = wanted.start.min(file_len.saturating_sub(EDGE_BYTES));
        let end = match start < wanted.start {
            true => file_len,
            false => file_len.min(start + ahead.max(LEAST_BYTES)),
        };
        start..end.max(wanted.end)
    }

    pub fn add(&mut self, start: u64, bytes: Vec<u8>) {
        let end = start + bytes.len() as u64;
        self.ever_added += end - start;
        if bytes.len() > MOST_KEPT || self.hold(&(start..end)) {
            return;
        }
        let inside: Vec<_> = self
            .by_start
            .range(start..)
            .take_while(|(start, bytes)| **start + bytes.len() as u64 <= end)
            .map(|(start, _)| *start)
            .collect();
        inside.into_iter().for_each(|start| self.remove(start));
        self.bytes += bytes.len();
        while self.bytes > MOST_KEPT
            && let Some(oldest) = self.starts_by_age.pop_front()
        {
            self.remove(oldest);
        }
        self.by_start.insert(start, bytes);
        self.starts_by_age.push_back(start);
    }

    pub fn agree_with(&self, whole: &Blob) -> Result<bool> {
        for (&start, bytes) in &self.by_start {
            let len = bytes.len() as u64;
            if whole.slice(start, len)?.head(len)? != *bytes {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The scrap that starts last, up to `position`.
    fn before(&self, position: u64) -> Option<Range<u64>> {
        let (&start, bytes) = self.by_start.range(..=position).next_back()?;
        Some(start..start + bytes.len() as u64)
    }

    fn remove(&mut self, start: u64) {
        self.bytes -= self.by_start.remove(&start).map_or(0, |bytes| bytes.len());
    }
}
