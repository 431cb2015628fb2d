use std::ops::Range;

use headspan_comm::{Comm, Counts};
use headspan_tensor::{Block, Device, Slice};

use crate::{Error, Result};

/// Gathers a matrix whose columns the ranks compute in parts of any widths.
///
/// An all-gather is rank-major, so each rank writes its part straight into its place in a staging
/// buffer, and the parts are interleaved afterwards.
pub(super) struct Columns<D: Device> {
    device: D,
    staged: D::Buffer<f32>,
    counts: Vec<usize>,
}

impl<D: Device> Columns<D> {
    pub(super) fn new(device: &D) -> Result<Self> {
        Ok(Self { device: device.clone(), staged: device.zeros(0)?, counts: Vec::new() })
    }

    /// Fills `out`, `[tokens, width]`. `compute` writes this rank's columns, densely.
    pub(super) fn gather<E: From<Error>>(
        &mut self,
        comm: &impl Comm<D>,
        width: usize,
        columns_of: impl Fn(usize) -> Range<usize>,
        out: &mut D::Slice<f32>,
        compute: impl FnOnce(Range<usize>, &mut D::Slice<f32>) -> Result<(), E>,
    ) -> Result<(), E> {
        if comm.size() == 1 {
            return compute(0..width, out);
        }
        let (len, ranks) = (out.len(), 0..comm.size());
        let tokens = len.checked_div(width).unwrap_or(0);
        self.counts.clear();
        self.counts.extend(ranks.clone().map(|rank| tokens * columns_of(rank).len()));
        let start: usize = self.counts[..comm.rank()].iter().sum();
        let exchange = |whole: &mut D::Slice<f32>| {
            compute(columns_of(comm.rank()), &mut whole[start..start + self.counts[comm.rank()]])?;
            let gathered = comm.all_gather::<f32>(None, whole, Counts::PerRank(&self.counts));
            Ok(gathered.map_err(Error::from)?)
        };

        // One token's parts, if they are in rank order, are already interleaved.
        if tokens == 1
            && ranks.clone().skip(1).all(|rank| columns_of(rank - 1).end == columns_of(rank).start)
        {
            return exchange(out);
        }
        let staged = self.device.scratch::<f32>(&mut self.staged, len).map_err(Error::from)?;
        exchange(staged)?;
        let mut from = 0;
        for columns in ranks.map(columns_of).filter(|_| tokens > 0) {
            let block = Block {
                rows: tokens,
                width: columns.len(),
                from_stride: columns.len(),
                to_stride: width,
            };
            self.device
                .copy::<f32>(&staged[from..len], &mut out[columns.start..len], block)
                .map_err(Error::from)?;
            from += tokens * columns.len();
        }
        Ok(())
    }
}
