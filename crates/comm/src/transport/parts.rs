use std::ops::Range;

use crate::{Counts, Error, Result};

/// Where each rank's part lies in a whole buffer, in elements.
#[derive(Debug, Clone, Copy)]
pub struct Parts<'a> {
    counts: Counts<'a>,
    size: usize,
    total: usize,
}

impl<'a> Parts<'a> {
    /// The parts of a buffer that must be the whole.
    pub(crate) fn of_whole(
        operation: &'static str,
        what: &'static str,
        len: usize,
        counts: Counts<'a>,
        size: usize,
    ) -> Result<Self> {
        if counts == Counts::Equal && !len.is_multiple_of(size) {
            return Err(Error::Indivisible { operation, len, size });
        }
        let parts = Self::new(operation, len / size, counts, size)?;
        check_len(operation, what, len, parts.total)?;
        Ok(parts)
    }

    /// The parts that `counts` gives, with `each` elements if they are equal.
    pub(super) fn new(
        operation: &'static str,
        each: usize,
        counts: Counts<'a>,
        size: usize,
    ) -> Result<Self> {
        let total = match counts {
            Counts::Equal => each.saturating_mul(size),
            Counts::PerRank(counts) => {
                check_len(operation, "the list of counts", counts.len(), size)?;
                counts.iter().fold(0, |sum: usize, &count| sum.saturating_add(count))
            }
        };
        // A rank that does not hold the whole has no buffer to check this against.
        check_len(operation, "the longest buffer", total.min(isize::MAX as usize), total)?;
        Ok(Self { counts, size, total })
    }

    /// The length of the whole.
    pub fn total(&self) -> usize {
        self.total
    }

    /// The length of one rank's part.
    pub fn count(&self, rank: usize) -> usize {
        match self.counts {
            Counts::Equal => self.total / self.size,
            Counts::PerRank(counts) => counts[rank],
        }
    }

    /// The length of every part, if there is only one.
    pub fn equal_count(&self) -> Option<usize> {
        let first = self.count(0);
        (1..self.size).all(|rank| self.count(rank) == first).then_some(first)
    }

    /// Where one rank's part lies.
    pub fn range(&self, rank: usize) -> Range<usize> {
        let start = match self.counts {
            Counts::Equal => rank * self.count(rank),
            Counts::PerRank(counts) => counts[..rank].iter().sum(),
        };
        start..start + self.count(rank)
    }

    /// Where each part lies, in rank order.
    pub fn ranges(self) -> impl Iterator<Item = Range<usize>> + Clone {
        (0..self.size).scan(0, move |end, rank| {
            let start = std::mem::replace(end, *end + self.count(rank));
            Some(start..*end)
        })
    }

    /// A digest of the counts, which is zero if they are equal.
    pub(super) fn digest(&self) -> u64 {
        const FNV_PRIME: u64 = 0x100_0000_01b3;
        match (self.counts, self.equal_count()) {
            (Counts::PerRank(counts), None) => {
                counts.iter().fold(1, |hash, &count| (hash ^ count as u64).wrapping_mul(FNV_PRIME))
            }
            _ => 0,
        }
    }
}

pub(super) fn check_len(
    operation: &'static str,
    what: &'static str,
    actual: usize,
    expected: usize,
) -> Result<()> {
    if actual == expected {
        Ok(())
    } else {
        Err(Error::Length { operation, what, expected, actual })
    }
}
