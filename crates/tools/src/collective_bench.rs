//! Times and verifies collectives as NVIDIA's nccl-tests does, on any transport and device.

mod collective;
mod measure;

use std::iter;

use headspan_comm::{Comm, Error, Op};
use headspan_tensor::{DType, Device, with_element};

pub use self::collective::Collective;
use self::measure::Bench;

/// What to measure. All ranks give the same.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Sweep {
    /// The operation.
    pub collective: Collective,
    /// The first size, in bytes.
    pub min_bytes: usize,
    /// The upper limit of the sizes, inclusive. Each rank allocates two buffers of the last size.
    pub max_bytes: usize,
    /// How one size leads to the next.
    pub step: Step,
    /// Untimed calls at each doubling of the size, before the sweep.
    pub warmups: usize,
    /// Timed iterations for each result.
    pub iterations: usize,
    /// The calls in each of them.
    pub batch: usize,
    /// Verified calls for each result.
    pub checks: usize,
    /// The element types.
    pub dtypes: Vec<DType>,
    /// The reductions, for a collective that has one.
    pub ops: Vec<Op>,
    /// The root, for a collective that has one; `None` takes each in turn.
    pub root: Option<usize>,
    /// Whose time is reported.
    pub timing: Timing,
}

/// How one size leads to the next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    /// Add this many bytes.
    Bytes(usize),
    /// Multiply by this.
    Factor(usize),
}

/// How the ranks' times become one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Timing {
    /// That of rank 0.
    First,
    /// The mean.
    Mean,
    /// The shortest.
    Min,
    /// The longest.
    Max,
}

/// The results for one size.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Row {
    /// The bytes of the whole buffer.
    pub size: usize,
    /// The elements of a part, or of the whole where there are no parts.
    pub count: usize,
    /// The element type.
    pub dtype: DType,
    /// The reduction.
    pub op: Option<Op>,
    /// The root.
    pub root: Option<usize>,
    /// With separate input and output.
    pub out_of_place: Measurement,
    /// With one buffer. A collective that has no such form runs out of place again, unverified.
    pub in_place: Measurement,
}

/// One form of a collective at one size. Bandwidths are in 10⁹ bytes a second.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Measurement {
    /// The time of one call.
    pub seconds: f64,
    /// The size divided by the time.
    pub algbw: f64,
    /// The bandwidth that each rank's link needs for that.
    pub busbw: f64,
    /// The wrong elements on all ranks, if they were counted.
    pub wrong: Option<u64>,
    /// The ranks that had any.
    pub failed_ranks: usize,
}

/// What a whole sweep comes to.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[non_exhaustive]
pub struct Summary {
    /// Failed verifications, summed over the ranks.
    pub failures: usize,
    /// The mean of all bus bandwidths, out of place and in place.
    pub mean_busbw: f64,
    measurements: usize,
}

impl Summary {
    fn add(&mut self, measurement: &Measurement) {
        self.failures += measurement.failed_ranks;
        self.measurements += 1;
        self.mean_busbw += (measurement.busbw - self.mean_busbw) / self.measurements as f64;
    }
}

impl Sweep {
    /// The defaults of nccl-tests: one verified sum of 32 MiB of `f32`, timed over 20 calls.
    pub fn new(collective: Collective) -> Self {
        Self {
            collective,
            min_bytes: 32 << 20,
            max_bytes: 32 << 20,
            step: Step::Bytes(1 << 20),
            warmups: 1,
            iterations: 20,
            batch: 1,
            checks: 1,
            dtypes: vec![DType::F32],
            ops: vec![Op::Sum],
            root: Some(0),
            timing: Timing::Mean,
        }
    }

    /// Runs this rank's side of the sweep. Every rank's `report` is given the same rows.
    pub fn run<D: Device, C: Comm<D>, E: From<Error>>(
        &self,
        comm: &C,
        device: &D,
        mut report: impl FnMut(&Row) -> Result<(), E>,
    ) -> Result<Summary, E> {
        let mut summary = Summary::default();
        let mut report = |row: Row| {
            summary.add(&row.out_of_place);
            summary.add(&row.in_place);
            report(&row)
        };
        for dtype in &self.dtypes {
            with_element!(dtype, |T| Bench::<D, C, T>::new(self, comm, device)?
                .sweep(&mut report)?);
        }
        Ok(summary)
    }

    /// The sizes from the first to the limit. A step that gets nowhere ends them.
    fn sizes(&self, step: Step) -> impl Iterator<Item = usize> + use<> {
        let next = move |&size: &usize| {
            let next = match step {
                Step::Bytes(bytes) => size.checked_add(bytes)?,
                Step::Factor(factor) => size.checked_mul(factor)?.max(1),
            };
            (next > size).then_some(next)
        };
        let limit = self.max_bytes;
        iter::successors(Some(self.min_bytes), next).take_while(move |&size| size <= limit)
    }
}

#[cfg(test)]
mod tests {
    use headspan_comm::Solo;
    use headspan_tensor::{Block, Cpu, Element, Result};

    use super::*;

    /// A device whose copies spoil one element.
    #[derive(Clone)]
    struct Faulty;

    impl Device for Faulty {
        type Slice<T: Element> = [T];
        type Buffer<T: Element> = Vec<T>;

        fn zeros<T: Element>(&self, len: usize) -> Result<Vec<T>> {
            Cpu::default().zeros(len)
        }

        fn upload<T: Element>(&self, from: &[T], to: &mut [T]) -> Result<()> {
            Cpu::default().upload(from, to)
        }

        fn download<T: Element>(&self, from: &[T], to: &mut [T]) -> Result<()> {
            self.upload(from, to)
        }

        fn copy<T: Element>(&self, from: &[T], to: &mut [T], block: Block) -> Result<()> {
            Cpu::default().copy(from, to, block)?;
            if let Some(element) = to.get_mut(17) {
                *element = T::from_f64(element.to_f64() + 1.0);
            }
            Ok(())
        }

        fn synchronize(&self) -> Result<()> {
            Ok(())
        }

        fn step<E>(&self, _: Option<u64>, work: impl FnOnce() -> Result<(), E>) -> Result<(), E> {
            work()
        }

        fn polling<R>(&self, _: &dyn Fn(), work: impl FnOnce() -> R) -> R {
            work()
        }
    }

    #[test]
    fn a_spoilt_element_is_counted() {
        for collective in Collective::ALL {
            let sweep = Sweep { min_bytes: 256, max_bytes: 256, ..Sweep::new(collective) };
            let summary = sweep.run(&Solo::new(Faulty), &Faulty, |row| {
                assert_eq!(row.out_of_place.wrong, Some(1), "{collective}");
                assert_eq!(row.in_place.wrong.unwrap_or(0), 0, "{collective}");
                Ok::<_, Error>(())
            });
            assert_eq!(summary.unwrap().failures, 1);
        }
    }

    #[test]
    fn sizes_always_end() {
        let sweep = Sweep { min_bytes: 0, max_bytes: 9, ..Sweep::new(Collective::Reduce) };
        assert!(sweep.sizes(Step::Factor(3)).eq([0, 1, 3, 9]));
        assert!(sweep.sizes(Step::Bytes(4)).eq([0, 4, 8]));
        assert!(sweep.sizes(Step::Bytes(0)).eq([0]));
        let sweep = Sweep { min_bytes: 1, max_bytes: usize::MAX, ..sweep };
        assert_eq!(sweep.sizes(Step::Factor(2)).count(), usize::BITS as usize);
    }
}
