//! The checks of calls that all ranks join.

use std::ops::Range;

use headspan_tensor::{Device, Element};

use super::{Checked, Failure, Pattern, Suite};
use crate::transport::accumulate;
use crate::{Comm, Counts, Op};

/// The rank whose part holds element `index` of a whole.
fn owner(lens: &[usize], index: usize) -> usize {
    let mut ends = lens.iter().scan(0, |end, len| {
        *end += len;
        Some(*end)
    });
    ends.position(|end| index < end).unwrap_or(lens.len())
}

fn part(lens: &[usize], rank: usize) -> Range<usize> {
    let start = lens[..rank].iter().sum();
    start..start + lens[rank]
}

impl<D: Device, C: Comm<D>> Suite<'_, D, C> {
    /// A pattern that differs from that of recent calls, so that stale data is wrong.
    pub(super) fn pattern(&self, op: Option<Op>, seed: usize) -> Pattern {
        Pattern::new(op, self.comm.size(), seed as u64)
    }

    /// A buffer of these elements of this rank's input.
    pub(super) fn input<T: Element>(
        &self,
        pattern: Pattern,
        indices: Range<usize>,
    ) -> Result<D::Buffer<T>, Failure> {
        let values: Vec<T> = indices.map(|index| pattern.input(self.comm.rank(), index)).collect();
        Ok(self.device.buffer(&values)?)
    }

    pub(super) fn broadcast<T: Element>(&self, len: usize, root: usize) -> Checked {
        let (comm, pattern) = (self.comm, self.pattern(None, 1));
        let case = format!("broadcast of {len} from {root}");
        let (mut data, sent) = if comm.rank() == root {
            (self.input::<T>(pattern, 0..len)?, len * (comm.size() - 1))
        } else {
            (self.poisoned::<T>(len)?, 0)
        };
        self.call::<T>(&case, sent, || comm.broadcast::<T>(&mut data, root))?;
        self.verify::<T>(&case, &data, |index, value| value == pattern.input(root, index))
    }

    /// A reduction, which without a root is an all-reduce.
    pub(super) fn reduce<T: Element>(
        &self,
        len: usize,
        op: Op,
        in_place: bool,
        root: Option<usize>,
    ) -> Checked {
        let (comm, pattern) = (self.comm, self.pattern(Some(op), 2 + usize::from(in_place)));
        let case = format!("{op} of {len} (in place: {in_place}, root: {root:?})");
        let receives = root.is_none_or(|root| root == comm.rank());
        let input = self.input::<T>(pattern, 0..len)?;
        let (input, mut output) = match in_place {
            true => (None, input),
            false => (Some(input), self.poisoned::<T>(if receives { len } else { 0 })?),
        };
        let receivers = root.map_or(comm.size(), |_| 1) - usize::from(receives);
        self.call::<T>(&case, len * receivers, || match root {
            Some(root) => comm.reduce::<T>(input.as_deref(), &mut output, op, root),
            None => comm.all_reduce::<T>(input.as_deref(), &mut output, op),
        })?;
        self.verify::<T>(&case, &output, |index, value| match receives {
            true => pattern.is_reduction(index, value),
            false => value == pattern.input(comm.rank(), index),
        })
    }

    /// Integers at the ends of their range wrap, and compare with the right sign.
    pub(super) fn extremes<T: Element>(&self, len: usize) -> Checked {
        let value = |rank: usize| T::from_f64([f64::INFINITY, 3.0, f64::NEG_INFINITY][rank % 3]);
        for op in [Op::Sum, Op::Product, Op::Min, Op::Max] {
            let mut expected = value(0);
            for rank in 1..self.comm.size() {
                let result = bytemuck::bytes_of_mut(&mut expected);
                accumulate(op, T::DTYPE, result, bytemuck::bytes_of(&value(rank)));
            }
            let mut data = self.device.buffer(&vec![value(self.comm.rank()); len])?;
            self.comm.all_reduce::<T>(None, &mut data, op)?;
            self.comm.wait()?;
            self.verify::<T>(&format!("{op} of extremes"), &data, |_, value| value == expected)?;
        }
        Ok(())
    }

    /// A gather, which without a root is an all-gather.
    pub(super) fn gather<T: Element>(
        &self,
        lens: &[usize],
        counts: Counts<'_>,
        in_place: bool,
        root: Option<usize>,
    ) -> Checked {
        let (comm, pattern) = (self.comm, self.pattern(None, 4 + usize::from(in_place)));
        let case = format!("gather of {lens:?} (in place: {in_place}, root: {root:?})");
        let receives = root.is_none_or(|root| root == comm.rank());
        let own = part(lens, comm.rank());
        let mut whole = vec![Pattern::poison::<T>(); lens.iter().sum()];
        let input = if in_place {
            own.clone().for_each(|index| whole[index] = pattern.input(comm.rank(), index));
            None
        } else {
            Some(self.input::<T>(pattern, own.clone())?)
        };
        let mut output = self.device.buffer(if receives || in_place { &whole[..] } else { &[] })?;
        let receivers = root.map_or(comm.size(), |_| 1) - usize::from(receives);
        self.call::<T>(&case, own.len() * receivers, || match root {
            Some(root) => comm.gather::<T>(input.as_deref(), &mut output, counts, root),
            None => comm.all_gather::<T>(input.as_deref(), &mut output, counts),
        })?;
        self.verify::<T>(&case, &output, |index, value| match receives {
            true => value == pattern.input(owner(lens, index), index),
            false => bytemuck::bytes_of(&value) == bytemuck::bytes_of(&whole[index]),
        })
    }

    /// A scatter from a root, or else of a reduction.
    pub(super) fn scatter<T: Element>(
        &self,
        lens: &[usize],
        counts: Counts<'_>,
        in_place: bool,
        source: Source,
    ) -> Checked {
        let comm = self.comm;
        let case = format!("scatter of {lens:?} (in place: {in_place}, source: {source:?})");
        let (op, sends) = match source {
            Source::Root(root) => (None, root == comm.rank()),
            Source::Reduction(op) => (Some(op), true),
        };
        let pattern = self.pattern(op, 6 + usize::from(in_place));
        let (own, total) = (part(lens, comm.rank()), lens.iter().sum());
        let input = match sends {
            true => self.input::<T>(pattern, 0..total)?,
            false => self.poisoned::<T>(if in_place { total } else { 0 })?,
        };
        let (input, mut output, result) = match in_place {
            true => (None, input, own.clone()),
            false => (Some(input), self.poisoned::<T>(own.len())?, 0..own.len()),
        };
        self.call::<T>(&case, if sends { total - own.len() } else { 0 }, || match source {
            Source::Root(root) => comm.scatter::<T>(input.as_deref(), &mut output, counts, root),
            Source::Reduction(op) => {
                comm.reduce_scatter::<T>(input.as_deref(), &mut output, counts, op)
            }
        })?;
        self.verify::<T>(&case, &output[result], |index, value| match source {
            Source::Root(root) => value == pattern.input(root, own.start + index),
            Source::Reduction(_) => pattern.is_reduction(own.start + index, value),
        })
    }

    pub(super) fn all_to_all<T: Element>(&self, len: usize, equal: bool) -> Checked {
        let (comm, rank, pattern) = (self.comm, self.comm.rank(), self.pattern(None, 8));
        let case = format!("all_to_all of {len} (equal: {equal})");
        let count = |from, to| if equal { len } else { len * ((2 * from + to + 1) % 3) / 2 };
        let sent_by = |from| (0..comm.size()).map(|to| count(from, to)).collect::<Vec<usize>>();
        let sent = sent_by(rank);
        let received: Vec<usize> = (0..comm.size()).map(|from| count(from, rank)).collect();
        let counts = |lens| if equal { Counts::Equal } else { Counts::PerRank(lens) };
        let total = sent.iter().sum();
        let input = self.input::<T>(pattern, 0..total)?;
        let mut output = self.poisoned::<T>(received.iter().sum())?;
        self.call::<T>(&case, total - sent[rank], || {
            comm.all_to_all::<T>(&input, counts(&sent), &mut output, counts(&received))
        })?;
        (0..comm.size()).try_for_each(|from| {
            let start = part(&sent_by(from), rank).start;
            self.verify::<T>(&case, &output[part(&received, from)], |index, value| {
                value == pattern.input(from, start + index)
            })
        })
    }
}

/// Where the whole of a scatter comes from.
#[derive(Debug, Clone, Copy)]
pub(super) enum Source {
    Root(usize),
    Reduction(Op),
}
