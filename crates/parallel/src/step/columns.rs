use std::marker::PhantomData;
use std::ops::Range;

use headspan_comm::{Comm, Counts};
use headspan_tensor::{Block, Device, Slice};

use crate::{Error, Result};

/// Shortens activations before they are gathered, by rounding them as the product that takes them
/// next would. All ranks must round alike.
pub trait Rounder<D: Device> {
    /// Why rounding, or the work around it, failed.
    type Error: From<Error>;

    /// The words that so many neighbouring values become, or `None` if they have no shorter form.
    fn rounded_len(&self, values: usize) -> Option<usize>;

    /// Writes the words of `values`.
    fn round(&mut self, values: &D::Slice<f32>, out: &mut D::Slice<f32>)
    -> Result<(), Self::Error>;
}

/// Leaves activations as they are.
pub(super) struct Plain<E>(pub(super) PhantomData<E>);

impl<D: Device, E: From<Error>> Rounder<D> for Plain<E> {
    type Error = E;

    fn rounded_len(&self, _: usize) -> Option<usize> {
        None
    }

    fn round(&mut self, _: &D::Slice<f32>, _: &mut D::Slice<f32>) -> Result<(), E> {
        unreachable!("nothing has a rounded length")
    }
}

/// Gathers a matrix whose columns the ranks compute in parts of any widths.
///
/// An all-gather is rank-major, so each rank writes its part straight into its place in a staging
/// buffer, and the parts are interleaved afterwards.
pub(super) struct Columns<D: Device> {
    device: D,
    staged: D::Buffer<f32>,
    /// This rank's columns before they are rounded. They are lent out during a gather.
    unrounded: Option<D::Buffer<f32>>,
    counts: Vec<usize>,
}

impl<D: Device> Columns<D> {
    pub(super) fn new(device: &D) -> Result<Self> {
        Ok(Self {
            device: device.clone(),
            staged: device.zeros(0)?,
            unrounded: None,
            counts: Vec::new(),
        })
    }

    /// Like [`gather`](Self::gather), but rounded if every rank's columns can be. It then returns the
    /// words that start `out`.
    pub(super) fn gather_rounded<R: Rounder<D>>(
        &mut self,
        comm: &impl Comm<D>,
        width: usize,
        columns_of: impl Fn(usize) -> Range<usize>,
        rounder: &mut R,
        out: &mut D::Slice<f32>,
        compute: impl FnOnce(&mut R, Range<usize>, &mut D::Slice<f32>) -> Result<(), R::Error>,
    ) -> Result<Option<usize>, R::Error> {
        let has_form = |rank| rounder.rounded_len(columns_of(rank).len()).is_some();
        let rounds = comm.size() > 1 && width > 0 && (0..comm.size()).all(has_form);
        let Some(words) = rounder.rounded_len(width).filter(|_| rounds) else {
            self.gather(comm, width, columns_of, out, |own, part| compute(rounder, own, part))?;
            return Ok(None);
        };
        let (tokens, own) = (out.len() / width, columns_of(comm.rank()));
        let memory = self.unrounded.take().map_or_else(|| self.device.zeros(0), Ok);
        let mut memory = memory.map_err(Error::from)?;
        let unrounded =
            self.device.scratch::<f32>(&mut memory, tokens * own.len()).map_err(Error::from)?;
        compute(rounder, own, unrounded)?;
        let words_of = |rank| {
            let Range { start, end } = columns_of(rank);
            start * words / width..end * words / width
        };
        let out = &mut out[0..tokens * words];
        self.gather(comm, words, words_of, out, |_, part| rounder.round(unrounded, part))?;
        self.unrounded = Some(memory);
        Ok(Some(tokens * words))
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
