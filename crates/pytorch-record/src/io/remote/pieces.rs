//! From the ranges that a pass will read to the requests that fetch them.

use std::ops::Range;
use std::sync::Arc;

use super::{CONNECTIONS, ONE_CONNECTION_BYTES, RemoteFile};
use crate::io::Blob;

/// A longer one would keep readers waiting, and a shorter one spend its time on the round trip.
pub const MOST_PIECE_BYTES: u64 = 4 << 20;
const LEAST_PIECE_BYTES: u64 = 256 << 10;
/// A shorter gap costs no more than the headers of another request.
const FREE_GAP_BYTES: u64 = 2 << 10;
/// A longer gap is fetched too if the span after it is this many times as long.
const SPAN_PER_GAP: u64 = 32;
/// Neighbours in a file share a request only if so few bytes are read between the two.
pub const NEAR_BYTES: u64 = 32 << 20;

/// A range of a file that will be read, perhaps with gaps.
#[derive(Clone)]
pub struct Span {
    pub file: Arc<RemoteFile>,
    pub range: Range<u64>,
    /// How many of its bytes will be read.
    pub wanted: u64,
}

/// What one request fetches.
pub struct Piece {
    pub span: Span,
    /// The bytes that the pass reads before it.
    pub turn: u64,
}

impl Span {
    /// All of a range, if it lies on a server.
    pub fn of(blob: &Blob) -> Option<Self> {
        Some(Self {
            file: blob.remote().filter(|_| blob.len > 0)?.clone(),
            range: blob.start..blob.start + blob.len,
            wanted: blob.len,
        })
    }

    pub fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Orders spans by their files, and within one by their starts.
    pub(super) fn place(&self) -> (usize, u64) {
        (Arc::as_ptr(&self.file).addr(), self.range.start)
    }

    fn wanted_within(&self, range: &Range<u64>) -> u64 {
        let shared = self
            .range
            .end
            .min(range.end)
            .saturating_sub(self.range.start.max(range.start));
        (u128::from(self.wanted) * u128::from(shared) / u128::from(self.len())) as u64
    }
}

/// Takes spans in the order of reading, and gives pieces in the order of their places. No two overlap.
pub fn cut(spans: Vec<Span>) -> Vec<Piece> {
    let mut total = 0;
    let mut needs = Vec::with_capacity(spans.len());
    for span in spans {
        let turn = total;
        total += span.len();
        needs.push(Piece { span, turn });
    }
    needs.sort_by_key(|need| need.span.place());
    let piece_bytes = match total {
        ..=ONE_CONNECTION_BYTES => MOST_PIECE_BYTES,
        _ => (total / (2 * CONNECTIONS as u64)).clamp(LEAST_PIECE_BYTES, MOST_PIECE_BYTES),
    };
    let mut pieces = Vec::new();
    for need in needs {
        extend_to_cover(&mut pieces, &need, piece_bytes);
        let overlaps = |piece: &&mut Piece| {
            Arc::ptr_eq(&piece.span.file, &need.span.file)
                && piece.span.range.end > need.span.range.start
        };
        for piece in pieces.iter_mut().rev().take_while(overlaps) {
            piece.span.wanted += need.span.wanted_within(&piece.span.range);
            if piece.span.range.start < need.span.range.end {
                piece.turn = piece.turn.min(need.turn_at(piece.span.range.start));
            }
        }
    }
    pieces
}

fn extend_to_cover(pieces: &mut Vec<Piece>, need: &Piece, piece_bytes: u64) {
    let Range { mut start, end } = need.span.range;
    if let Some(last) = pieces.last_mut()
        && Arc::ptr_eq(&last.span.file, &need.span.file)
    {
        let full_end = last.span.range.start + piece_bytes;
        let gap = start.saturating_sub(last.span.range.end);
        let is_close = gap <= FREE_GAP_BYTES.max(need.span.len() / SPAN_PER_GAP);
        if is_close && start < full_end && last.turn.abs_diff(need.turn) <= NEAR_BYTES {
            last.span.range.end = last.span.range.end.max(end.min(full_end));
        }
        start = start.max(last.span.range.end);
    }
    for start in (start..end).step_by(piece_bytes as usize) {
        let span = Span {
            file: need.span.file.clone(),
            range: start..end.min(start + piece_bytes),
            wanted: 0,
        };
        pieces.push(Piece {
            span,
            turn: need.turn_at(start),
        });
    }
}

impl Piece {
    fn turn_at(&self, position: u64) -> u64 {
        self.turn + position.saturating_sub(self.span.range.start)
    }
}
