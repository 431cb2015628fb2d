//! Prefetching one tile while another is being used.

use headspan_simd::{Widen, prefetch};

use crate::TILE;
use crate::aligned::LINE;
use crate::source::{FETCH_STREAMS, Tile};

/// Goes through a tile's rows in step with a pass, [`FETCH_STREAMS`] lines at a time. Rows at an
/// even pace come far faster than the same lines in bursts, or column by column.
#[derive(Clone, Copy)]
pub(super) struct Lookahead {
    /// The row that it has reached in the first of the tile's streams, and how far along.
    row: *const u8,
    column: usize,
    row_bytes: usize,
    row_stride: isize,
    /// The lines of the whole tile.
    lines: usize,
    /// The lines to fetch for each beat and those that are owed, both in 256ths.
    pace: usize,
    owed: usize,
}

const FRACTION: usize = 256;

impl Lookahead {
    pub(super) fn new<E: Widen>(tile: &Tile<E>) -> Self {
        let (row_bytes, row_stride) = (tile.dim() * size_of::<E>(), tile.stride_bytes());
        let (row, lines) = (tile.row(0).stored().as_ptr().cast(), TILE * row_bytes.div_ceil(LINE));
        Self { row, column: 0, row_bytes, row_stride, lines, pace: 0, owed: 0 }
    }

    /// Spreads one of so many `parts` of the tile over the next `beats`.
    pub(super) fn pace(&mut self, parts: usize, beats: usize) {
        self.pace = (FRACTION * self.lines).div_ceil(parts * beats);
    }

    #[inline(always)]
    pub(super) fn beat(&mut self) {
        self.owed += self.pace;
        while self.owed >= FRACTION * FETCH_STREAMS {
            self.owed -= FRACTION * FETCH_STREAMS;
            let first = self.row.wrapping_add(self.column);
            for stream in 0..FETCH_STREAMS {
                let rows = (stream * TILE / FETCH_STREAMS) as isize;
                prefetch(first.wrapping_offset(rows.wrapping_mul(self.row_stride)));
            }
            self.column += LINE;
            if self.column >= self.row_bytes {
                (self.row, self.column) = (self.row.wrapping_offset(self.row_stride), 0);
            }
        }
    }
}
