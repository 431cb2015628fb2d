use std::ops::Range;
use std::time::Instant;

use headspan_comm::conformance::Pattern;
use headspan_comm::{Comm, Counts, Error, Op, Result};
use headspan_tensor::{Block, Device, Element};

use super::collective::Shape;
use super::{Collective, Measurement, Row, Step, Sweep, Timing};

/// Buffers are filled and read back this many elements at a time, so the host needs no third copy.
const CHUNK: usize = 1 << 16;

/// One call to make.
#[derive(Clone, Copy)]
struct Case {
    shape: Shape,
    op: Op,
    root: usize,
    in_place: bool,
}

/// A rank's buffers for one element type.
pub(super) struct Bench<'a, D: Device, C, T: Element> {
    sweep: &'a Sweep,
    comm: &'a C,
    device: &'a D,
    input: D::Buffer<T>,
    output: D::Buffer<T>,
    capacity: usize,
}

impl<'a, D: Device, C: Comm<D>, T: Element> Bench<'a, D, C, T> {
    pub(super) fn new(sweep: &'a Sweep, comm: &'a C, device: &'a D) -> Result<Self> {
        let capacity = sweep.sizes(sweep.step).last().unwrap_or(0) / size_of::<T>();
        let (mut input, mut output) = (device.zeros::<T>(capacity)?, device.zeros::<T>(capacity)?);
        // Pages that were never written would all be the same one.
        for buffer in [&mut input, &mut output] {
            fill::<D, T>(device, buffer, 0..capacity, |_| T::from_f64(1.0))?;
        }
        Ok(Self { sweep, comm, device, input, output, capacity })
    }

    pub(super) fn sweep<E: From<Error>>(
        mut self,
        report: &mut dyn FnMut(Row) -> Result<(), E>,
    ) -> Result<(), E> {
        let (sweep, ranks) = (self.sweep, self.comm.size());
        let collective = sweep.collective;
        let ops = if collective.reduces() { &sweep.ops[..] } else { &[Op::Sum] };
        let roots = match sweep.root {
            _ if !collective.has_root() => 0..=0,
            Some(root) => root..=root,
            None => 0..=ranks - 1,
        };
        for (&op, root) in ops.iter().flat_map(|op| roots.clone().map(move |root| (op, root))) {
            let case = |bytes, in_place| Case {
                shape: collective.shape(bytes, size_of::<T>(), ranks),
                op,
                root,
                in_place,
            };
            let largest = self.capacity * size_of::<T>();
            for bytes in sweep.sizes(Step::Factor(2)).take_while(|&bytes| bytes <= largest) {
                self.repeat(case(bytes, false), sweep.warmups)?;
            }
            for bytes in sweep.sizes(sweep.step) {
                let Shape { count, whole } = case(bytes, false).shape;
                report(Row {
                    size: whole * size_of::<T>(),
                    count,
                    dtype: T::DTYPE,
                    op: collective.reduces().then_some(op),
                    root: collective.has_root().then_some(root),
                    out_of_place: self.measure(case(bytes, false))?,
                    in_place: self.measure(case(bytes, true))?,
                })?;
            }
        }
        Ok(())
    }

    fn measure(&mut self, case: Case) -> Result<Measurement> {
        let (sweep, ranks) = (self.sweep, self.comm.size());
        self.repeat(case, 1)?;
        self.comm.barrier()?;
        self.comm.wait()?;
        let (calls, start) = (sweep.iterations.saturating_mul(sweep.batch), Instant::now());
        self.repeat(case, calls)?;
        let seconds = start.elapsed().as_secs_f64() / calls.max(1) as f64;

        let verifiable = !case.in_place || sweep.collective.has_in_place_form();
        let checks = if verifiable { sweep.checks } else { 0 };
        let mut wrong = 0;
        for pass in 0..checks {
            wrong = wrong.max(self.verify(case, pass as u64)?);
        }

        let own = self.device.buffer(&[seconds, wrong as f64])?;
        let mut all = self.device.zeros::<f64>(2 * ranks)?;
        self.comm.all_gather::<f64>(Some(&own), &mut all, Counts::Equal)?;
        self.comm.wait()?;
        let all = self.device.to_vec::<f64>(&all)?;
        let (times, wrongs) = (all.iter().copied().step_by(2), all[1..].iter().step_by(2));
        let seconds = match sweep.timing {
            Timing::First => all[0],
            Timing::Mean => times.sum::<f64>() / ranks as f64,
            Timing::Min => times.fold(f64::INFINITY, f64::min),
            Timing::Max => times.fold(0.0, f64::max),
        };
        let bytes = case.shape.whole * size_of::<T>();
        let (algbw, busbw) = sweep.collective.bandwidths(bytes, seconds, ranks);
        let wrong = (checks > 0).then(|| wrongs.clone().sum::<f64>() as u64);
        let failed_ranks = wrongs.filter(|&&wrong| wrong > 0.0).count();
        Ok(Measurement { seconds, algbw, busbw, wrong, failed_ranks })
    }

    /// Makes `calls` calls, each further along the buffers, and waits for them.
    fn repeat(&mut self, case: Case, calls: usize) -> Result<()> {
        let places = (self.capacity / case.shape.whole.max(1)).max(1);
        for place in (0..places).cycle().take(calls) {
            self.call(case, place * case.shape.whole)?;
        }
        self.comm.wait()
    }

    /// Where a call's input and output lie. In place, both lie in the output buffer.
    fn places(&self, case: Case) -> (Range<usize>, Range<usize>) {
        let Shape { count, whole } = case.shape;
        let start = if case.in_place { self.comm.rank() * count } else { 0 };
        match self.sweep.collective {
            Collective::AllGather | Collective::Gather => (start..start + count, 0..whole),
            Collective::ReduceScatter | Collective::Scatter => (0..whole, start..start + count),
            _ => (0..whole, 0..whole),
        }
    }

    fn call(&mut self, case: Case, offset: usize) -> Result<()> {
        let Case { op, root, in_place, shape } = case;
        let (comm, rank, ranks) = (self.comm, self.comm.rank(), self.comm.size());
        let (from, to) = self.places(case);
        let separate = &self.input[offset..offset + from.len()];
        let input = (!in_place).then_some(separate);
        let output =
            &mut self.output[offset..offset + if in_place { shape.whole } else { to.len() }];
        match self.sweep.collective {
            Collective::AllReduce => comm.all_reduce::<T>(input, output, op),
            Collective::AllGather => comm.all_gather::<T>(input, output, Counts::Equal),
            Collective::ReduceScatter => comm.reduce_scatter::<T>(input, output, Counts::Equal, op),
            Collective::Broadcast => {
                if let Some(input) = input.filter(|_| rank == root) {
                    self.device.copy::<T>(input, output, Block::run(shape.whole))?;
                }
                comm.broadcast::<T>(output, root)
            }
            Collective::Reduce => comm.reduce::<T>(input, output, op, root),
            Collective::Gather => comm.gather::<T>(input, output, Counts::Equal, root),
            Collective::Scatter => comm.scatter::<T>(input, output, Counts::Equal, root),
            Collective::AllToAll => {
                comm.all_to_all::<T>(separate, Counts::Equal, output, Counts::Equal)
            }
            Collective::SendReceive => comm.send_receive::<T>(
                separate,
                (rank + 1) % ranks,
                output,
                (rank + ranks - 1) % ranks,
            ),
        }
    }

    /// Makes a call on fresh inputs, and counts the wrong elements of this rank's output.
    fn verify(&mut self, case: Case, seed: u64) -> Result<usize> {
        let (rank, ranks, collective) = (self.comm.rank(), self.comm.size(), self.sweep.collective);
        let pattern = Pattern::new(collective.reduces().then_some(case.op), ranks, seed);
        let (from, to) = self.places(case);
        fill::<D, T>(self.device, &mut self.output, 0..case.shape.whole, |_| Pattern::poison())?;
        let input = if case.in_place { &mut self.output } else { &mut self.input };
        fill::<D, T>(self.device, input, from, |index| pattern.input(rank, index))?;
        self.repeat(case, 1)?;

        let (count, root) = (case.shape.count, case.root);
        let is_right = |index: usize, value: T| match collective {
            Collective::Reduce | Collective::Gather if rank != root => true,
            Collective::AllReduce | Collective::Reduce => pattern.is_reduction(index, value),
            Collective::ReduceScatter => pattern.is_reduction(rank * count + index, value),
            Collective::AllGather | Collective::Gather => {
                value == pattern.input(index / count, index % count)
            }
            Collective::Broadcast => value == pattern.input(root, index),
            Collective::Scatter => value == pattern.input(root, rank * count + index),
            Collective::AllToAll => {
                value == pattern.input(index / count, rank * count + index % count)
            }
            Collective::SendReceive => value == pattern.input((rank + ranks - 1) % ranks, index),
        };
        let mut wrong = 0;
        for chunk in chunks(to.clone()) {
            let values = self.device.to_vec::<T>(&self.output[chunk.clone()])?;
            let indexed = (chunk.start - to.start..).zip(values);
            wrong += indexed.filter(|&(index, value)| !is_right(index, value)).count();
        }
        Ok(wrong)
    }
}

fn chunks(range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(CHUNK).map(move |start| start..range.end.min(start + CHUNK))
}

/// Sets the elements in `range` to their `value`, counting from its start.
fn fill<D: Device, T: Element>(
    device: &D,
    buffer: &mut D::Slice<T>,
    range: Range<usize>,
    value: impl Fn(usize) -> T,
) -> Result<()> {
    for chunk in chunks(range.clone()) {
        let values: Vec<T> = chunk.clone().map(|index| value(index - range.start)).collect();
        device.upload::<T>(&values, &mut buffer[chunk])?;
    }
    Ok(())
}
