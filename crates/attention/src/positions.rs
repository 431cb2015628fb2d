use std::ops::Range;

/// The global positions that a shard holds, in rising order: equal runs with equal gaps between.
///
/// That covers a whole sequence, a contiguous part, and one rank's share of an interleaved split.
/// An *index* counts the shard's own elements from 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Positions {
    first: usize,
    len: usize,
    run: usize,
    gap: usize,
    /// How much of the first run lies before `first`.
    skip: usize,
}

impl From<Range<usize>> for Positions {
    fn from(range: Range<usize>) -> Self {
        Self { first: range.start, len: range.len(), run: range.len().max(1), gap: 0, skip: 0 }
    }
}

impl Positions {
    /// The positions in `range` whose remainder by `period` lies in `owned`.
    pub fn interleaved(range: Range<usize>, period: usize, owned: Range<usize>) -> Self {
        let run = owned.end.min(period).saturating_sub(owned.start);
        if run == 0 || range.is_empty() {
            return Self::from(range.start..range.start);
        }
        if run == period {
            return Self::from(range);
        }
        let all = Self { first: owned.start, len: usize::MAX, run, gap: period - run, skip: 0 };
        all.slice(all.count_below(range.start)..all.count_below(range.end))
    }

    /// The elements with these indices, as far as there are any.
    pub fn slice(self, indices: Range<usize>) -> Self {
        let (start, end) = (indices.start.min(self.len), indices.end.min(self.len));
        let len = end.saturating_sub(start);
        Self { first: self.at(start), len, skip: (self.skip + start) % self.run, ..self }
    }

    /// The same elements, counted from `origin`, which is at most the first of them.
    pub fn relative_to(self, origin: usize) -> Self {
        Self { first: self.first.saturating_sub(origin), ..self }
    }

    /// The number of elements.
    pub const fn len(self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub const fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The position of the element with this index.
    #[inline]
    pub const fn at(self, index: usize) -> usize {
        let gaps = if self.gap == 0 { 0 } else { (self.skip + index) / self.run };
        self.first + index + gaps * self.gap
    }

    /// The number of elements before `position`, which is also the index of the next one.
    #[inline]
    pub fn count_below(self, position: usize) -> usize {
        let distance = position.saturating_sub(self.first);
        if self.gap == 0 {
            return distance.min(self.len);
        }
        let (distance, period) = (distance.saturating_add(self.skip), self.run + self.gap);
        let count = distance / period * self.run + (distance % period).min(self.run);
        (count - self.skip).min(self.len)
    }

    /// The index of `position`, if the shard holds it.
    pub fn index_of(self, position: usize) -> Option<usize> {
        let index = self.count_below(position);
        (index < self.len && self.at(index) == position).then_some(index)
    }

    /// Each unbroken run, as the index of its first element and its positions.
    pub fn runs(self) -> impl Iterator<Item = (usize, Range<usize>)> {
        let mut next = 0;
        std::iter::from_fn(move || {
            let index = next;
            let room =
                if self.gap == 0 { self.len } else { self.run - (self.skip + index) % self.run };
            next = self.len.min(index + room);
            (index < next).then(|| (index, self.at(index)..self.at(index) + next - index))
        })
    }

    /// `[first, run, gap, skip]`, for kernels that compute positions on a device. The element with
    /// index `i` is at `first + i + (skip + i) / run * gap`, and `run` is at least 1.
    pub const fn pattern(self) -> [usize; 4] {
        [self.first, self.run, self.gap, self.skip]
    }
}
