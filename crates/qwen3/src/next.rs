//! A product whose input the ranks gather. They send it rounded as the product would round it, which
//! gives the same bits for less traffic.

use std::ops::Range;

use headspan_ops::Ops;
use headspan_parallel::Rounder;
use headspan_tensor::Device;

use crate::{Error, Result};

/// The product that takes what is gathered.
pub(crate) struct Next<'a, D: Device, O: Ops<D>> {
    pub(crate) ops: &'a mut O,
    pub(crate) weight: &'a O::Weight,
}

impl<D: Device, O: Ops<D>> Rounder<D> for Next<'_, D, O> {
    type Error = Error;

    fn rounded_len(&self, values: usize) -> Option<usize> {
        self.ops.rounded_len(self.weight, values)
    }

    fn round(&mut self, values: &D::Slice<f32>, out: &mut D::Slice<f32>) -> Result<()> {
        Ok(self.ops.round_input(self.weight, values, out)?)
    }
}

impl<D: Device, O: Ops<D>> Next<'_, D, O> {
    /// Multiplies what was gathered into `input`, which is `rounded` to so many words or else plain.
    pub(crate) fn linear(
        &mut self,
        rows: Range<usize>,
        input: &D::Slice<f32>,
        rounded: Option<usize>,
        out: &mut D::Slice<f32>,
    ) -> Result<()> {
        match rounded {
            Some(words) => self.ops.linear_rounded(self.weight, rows, &input[0..words], out)?,
            None => self.ops.linear(self.weight, rows, input, out)?,
        }
        Ok(())
    }
}
