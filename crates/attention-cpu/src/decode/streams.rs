//! A group's rows on each stream, and the join of them all.

use headspan_attention::streams::STREAMS;
use headspan_simd::Target;

use crate::aligned::Aligned;
use crate::call::{Call, Group};
use crate::partial::Rows;
use crate::source::Number;

/// A group's rows on the keys of a stream so far.
#[derive(Default)]
pub(super) struct Running<R> {
    /// `[rows, padded value_dim]`
    pub(super) values: Aligned<R>,
    pub(super) max: Vec<R>,
    pub(super) sum: Vec<R>,
    is_used: bool,
}

impl<R: Number> Running<R> {
    fn rows(&self) -> Rows<&[R]> {
        Rows { values: &self.values, max: &self.max, sum: &self.sum }
    }

    /// Joins in `other`, which is left unused.
    fn absorb(&mut self, target: Target, other: &mut Self) {
        if !self.is_used && other.is_used {
            std::mem::swap(self, other);
        } else if std::mem::take(&mut other.is_used) {
            let ours = Rows { values: &mut *self.values, max: &mut self.max, sum: &mut self.sum };
            ours.join(target, other.rows(), 0);
        }
    }
}

/// With few rows there is room for every stream's result at once, so tiles can be read in the order
/// of their addresses.
#[derive(Default)]
pub(super) struct Streams<R>([Running<R>; STREAMS]);

impl<R: Number> Streams<R> {
    /// One stream's result, which starts empty.
    pub(super) fn get(&mut self, call: &Call<R>, group: Group, stream: usize) -> &mut Running<R> {
        let (running, rows) = (&mut self.0[stream], call.rows(group));
        if !std::mem::replace(&mut running.is_used, true) {
            running.values.resize(rows * call.padded(call.problem.heads.value_dim)).fill(R::ZERO);
            for (part, empty) in [(&mut running.max, R::NEG_INFINITY), (&mut running.sum, R::ZERO)]
            {
                part.clear();
                part.resize(rows, empty);
            }
        }
        running
    }

    /// Takes over the streams that `other` has used, of which this has none.
    pub(super) fn take_from(&mut self, other: &mut Self) {
        for (ours, theirs) in
            self.0.iter_mut().zip(&mut other.0).filter(|(_, theirs)| theirs.is_used)
        {
            std::mem::swap(ours, theirs);
        }
    }

    /// Joins the streams up the tree and writes the rows out, which leaves every stream unused.
    ///
    /// # Safety
    /// No other thread may be writing the group's rows.
    pub(super) unsafe fn finish(&mut self, call: &Call<R>, group: Group) {
        // At the lowest level stream `s` meets `s + 8`, and at the top the even ones meet the odd.
        for level in 0..STREAMS.ilog2() {
            let (left, right) = self.0[..STREAMS >> level].split_at_mut(STREAMS >> (level + 1));
            left.iter_mut().zip(right).for_each(|(left, right)| left.absorb(call.target, right));
        }
        let (root, dim) = (self.get(call, group, 0), call.padded(call.problem.heads.value_dim));
        for row in 0..call.rows(group) {
            // SAFETY: the caller vouches for the rows.
            unsafe { call.write(group, row, root.rows().row(row, dim)) };
        }
        root.is_used = false;
    }

    pub(super) fn bytes(&self) -> usize {
        self.0.iter().map(|running| running.values.bytes()).sum()
    }
}
