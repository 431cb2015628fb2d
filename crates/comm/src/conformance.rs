//! One test suite for every transport and device.
//!
//! Each rank of a communicator calls [`run`]. It covers every method, in place and out of place,
//! with equal and unequal counts, at lengths from zero to past where transports change algorithm,
//! and again on communicators split from that one. Outputs start out poisoned, and each call is
//! held to its share of [`Comm::bytes_sent`].

mod collectives;
mod pattern;
mod transfers;

use std::fmt;

use headspan_tensor::{Device, Element, bf16, f16};

use self::collectives::Source;
pub use self::pattern::Pattern;
use crate::{Comm, Counts, Error, Op};

/// Enough elements that no transport treats the message as small. It divides by no rank count.
const LARGE: usize = 20_011;

/// How a communicator failed the suite.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// A call failed.
    #[error(transparent)]
    Comm(#[from] Error),
    /// A call gave the wrong result.
    #[error("rank {rank} of {size}: {finding}")]
    Wrong {
        /// The rank that saw it, in the communicator under test or in one split from that.
        rank: usize,
        /// That communicator's size.
        size: usize,
        /// The call, and what it gave.
        finding: String,
    },
}

impl From<headspan_tensor::Error> for Failure {
    fn from(error: headspan_tensor::Error) -> Self {
        Self::Comm(error.into())
    }
}

type Checked = Result<(), Failure>;

/// Runs this rank's side of the suite, and stops at the first failure.
pub fn run<D: Device, C: Comm<D>>(comm: &C, device: &D) -> Result<(), Failure> {
    let suite = Suite { comm, device };
    let size = comm.size();
    suite.places()?;
    suite.refusals()?;
    for len in [0, 1, size - 1, 2 * size + 1, LARGE] {
        suite.everything::<f32>(len, Op::Sum)?;
    }
    suite.everything::<u8>(size + 2, Op::Max)?;
    suite.everything::<bf16>(LARGE, Op::Average)?;
    macro_rules! every_operation_on {
        ($($type:ty),*) => { $(suite.operations::<$type>()?;)* };
    }
    every_operation_on!(f64, f32, f16, bf16, i8, u8, i16, u16, i32, u32, i64, u64);
    suite.splits(2)
}

struct Suite<'a, D, C> {
    comm: &'a C,
    device: &'a D,
}

impl<D: Device, C: Comm<D>> Suite<'_, D, C> {
    fn everything<T: Element>(&self, len: usize, op: Op) -> Checked {
        let size = self.comm.size();
        // One rank in three has nothing.
        let unequal: Vec<usize> = (0..size).map(|rank| len * ((rank + 1) % 3) / 2).collect();
        let equal = vec![len; size];
        for (in_place, root) in [(false, 0), (true, size / 2), (false, size - 1)] {
            self.broadcast::<T>(len, root)?;
            self.reduce::<T>(len, op, in_place, Some(root))?;
            self.reduce::<T>(len, op, in_place, None)?;
            for (lens, counts) in [(&equal, Counts::Equal), (&unequal, Counts::PerRank(&unequal))] {
                self.gather::<T>(lens, counts, in_place, Some(root))?;
                self.gather::<T>(lens, counts, in_place, None)?;
                self.scatter::<T>(lens, counts, in_place, Source::Root(root))?;
                self.scatter::<T>(lens, counts, in_place, Source::Reduction(op))?;
            }
        }
        self.all_to_all::<T>(len, true)?;
        self.all_to_all::<T>(len, false)?;
        self.send_receive::<T>(len, 0)?;
        self.send_receive::<T>(len, 1)?;
        self.overlap::<T>(len)?;
        Ok(self.comm.barrier()?)
    }

    fn operations<T: Element>(&self) -> Checked {
        // Long enough for the vector loops of a transport's library, with a remainder.
        const LEN: usize = 131;
        for &op in Op::ALL {
            self.reduce::<T>(LEN, op, false, None)?;
        }
        if T::DTYPE.is_float() { Ok(()) } else { self.extremes::<T>(LEN) }
    }

    fn places(&self) -> Checked {
        let comm = self.comm;
        let (local_rank, local_size) = (comm.local_rank(), comm.local_size());
        let sound = comm.rank() < comm.size()
            && local_rank < local_size
            && local_rank <= comm.rank()
            && local_size <= comm.size();
        self.require(sound, format_args!("is local rank {local_rank} of {local_size}"))
    }

    /// Bad arguments are refused, and the communicator carries on.
    fn refusals(&self) -> Checked {
        let (comm, size) = (self.comm, self.comm.size());
        let short = self.device.zeros::<f32>(1)?;
        let mut long = self.device.zeros::<f32>(2 * size + 1)?;
        let mut vast = vec![usize::MAX; size];
        vast[comm.rank()] = 1;
        let outcomes = [
            comm.broadcast::<f32>(&mut long, size),
            comm.all_gather::<f32>(Some(&short), &mut long, Counts::Equal),
            comm.all_gather::<f32>(None, &mut long, Counts::PerRank(&[])),
            comm.gather::<f32>(None, &mut long, Counts::PerRank(&vec![usize::MAX; size]), 0),
            comm.gather::<f32>(Some(&short), &mut long, Counts::PerRank(&vast), 0),
            comm.all_reduce::<f32>(Some(&short), &mut long, Op::Sum),
            comm.reduce_scatter::<f32>(Some(&short), &mut long, Counts::Equal, Op::Sum),
            comm.all_to_all::<f32>(&short, Counts::Equal, &mut long, Counts::Equal),
            comm.send_receive::<f32>(&short, size, &mut long, 0),
            comm.send_receive::<f32>(&short, comm.rank(), &mut long, comm.rank()),
        ];
        for (index, outcome) in outcomes.into_iter().enumerate() {
            use Error::{Indivisible, Length, NoSuchRank, Unpaired};
            let refused = matches!(
                outcome,
                Err(NoSuchRank { .. } | Length { .. } | Indivisible { .. } | Unpaired { .. })
            );
            self.require(refused, format_args!("bad call {index} gave {outcome:?}"))?;
        }
        Ok(())
    }

    /// Splits into even and odd ranks, each in reverse order, and again within those.
    fn splits(&self, depth: usize) -> Checked {
        let (comm, rank, size) = (self.comm, self.comm.rank(), self.comm.size());
        // Colours and keys need not be small.
        let child = comm.split(usize::MAX - rank % 2, usize::MAX - rank)?;
        let members: Vec<u32> = (rank as u32 % 2..size as u32).step_by(2).rev().collect();
        let mut gathered = self.poisoned::<u32>(child.size())?;
        let own = self.device.buffer(&[rank as u32])?;
        child.all_gather::<u32>(Some(&own), &mut gathered, Counts::Equal)?;
        child.wait()?;
        let gathered = self.device.to_vec::<u32>(&gathered)?;
        let right = gathered == members && members[child.rank()] == rank as u32;
        self.require(right, format_args!("split gave the members {gathered:?}"))?;

        let suite = Suite { comm: &child, device: self.device };
        suite.places()?;
        suite.everything::<f32>(5, Op::Product)?;
        self.require(child.bytes_sent() == comm.bytes_sent(), "split does not share its count")?;
        if depth > 1 {
            suite.splits(depth - 1)?;
        }
        let copy = comm.split(0, 0)?;
        self.require((copy.rank(), copy.size()) == (rank, size), "equal keys lose their order")?;
        self.broadcast::<f32>(3, 0)
    }

    fn poisoned<T: Element>(&self, len: usize) -> Result<D::Buffer<T>, Failure> {
        Ok(self.device.buffer(&vec![Pattern::poison::<T>(); len])?)
    }

    /// Makes a call, waits for it, and checks the number of elements that it counted as sent.
    fn call<T: Element>(
        &self,
        case: &str,
        sent: usize,
        call: impl FnOnce() -> crate::Result<()>,
    ) -> Checked {
        let before = self.comm.bytes_sent();
        call()?;
        self.comm.wait()?;
        let (actual, expected) = (self.comm.bytes_sent() - before, sent * size_of::<T>());
        self.require(
            actual == expected as u64,
            format_args!("{case} counted {actual} bytes instead of {expected}"),
        )
    }

    /// Fails unless each element of `buffer` is `right` for its index.
    fn verify<T: Element>(
        &self,
        case: &str,
        buffer: &D::Slice<T>,
        right: impl Fn(usize, T) -> bool,
    ) -> Checked {
        let values = self.device.to_vec::<T>(buffer)?;
        match values.iter().enumerate().find(|&(index, &value)| !right(index, value)) {
            Some((index, value)) => {
                self.require(false, format_args!("{case} of {} put {value:?} at {index}", T::DTYPE))
            }
            None => Ok(()),
        }
    }

    fn require(&self, holds: bool, otherwise: impl fmt::Display) -> Checked {
        if holds {
            return Ok(());
        }
        let (rank, size) = (self.comm.rank(), self.comm.size());
        Err(Failure::Wrong { rank, size, finding: otherwise.to_string() })
    }
}
