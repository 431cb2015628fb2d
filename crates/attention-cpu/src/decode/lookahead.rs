//! Prefetching one tile while another is being used.

use headspan_simd::{Widen, prefetch};

use crate::TILE;
use crate::aligned::LINE;
use crate::source::{FETCH_STREAMS, Tile};

/// Goes through [`FETCH_STREAMS`] parts of a tile side by side, in step with a pass over another.
/// Rows at an even pace come far faster than the same lines in bursts, or column by column.
///
/// All lengths are in bytes.
#[derive(Clone, Copy)]
pub(super) struct Lookahead {
    /// Where it has got to in the first part, and where that run of memory ends.
    next: *const u8,
    run_end: *const u8,
    /// From the end of one run to the start of the next, and to its end.
    gap: isize,
    run_stride: isize,
    part_stride: isize,
    part_len: usize,
    pace: usize,
}

impl Lookahead {
    pub(super) fn new<E: Widen>(tile: &Tile<E>) -> Self {
        const ROWS: usize = TILE / FETCH_STREAMS;
        let (row_len, run_stride) = (tile.dim() * size_of::<E>(), tile.stride_bytes());
        let (gap, part_len) = (run_stride.wrapping_sub_unsigned(row_len), ROWS * row_len);
        let next: *const u8 = tile.row(0).stored().as_ptr().cast();
        let run_end = next.wrapping_add(if gap == 0 { part_len } else { row_len });
        let part_stride = run_stride.wrapping_mul(ROWS as isize);
        Self { next, run_end, gap, run_stride, part_stride, part_len, pace: 0 }
    }

    /// Spreads one of so many `shares` of the tile over the next `beats`.
    pub(super) fn pace(&mut self, shares: usize, beats: usize) {
        self.pace = self.part_len.div_ceil(shares * beats);
    }

    /// Takes one beat of a pass that reads so many bytes in each. To ask for a line twice costs less
    /// than to branch around that.
    #[inline(always)]
    pub(super) fn beat(&mut self, bytes: usize) {
        for line in 0..bytes.div_ceil(FETCH_STREAMS * LINE) {
            for part in 0..FETCH_STREAMS as isize {
                let start = self.next.wrapping_offset(part.wrapping_mul(self.part_stride));
                prefetch(start.wrapping_add(line * LINE));
            }
        }
        self.next = self.next.wrapping_add(self.pace);
        if self.next >= self.run_end {
            self.next = self.next.wrapping_offset(self.gap);
            self.run_end = self.run_end.wrapping_offset(self.run_stride);
        }
    }
}
