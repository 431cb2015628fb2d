//! Inputs that are rounded before their product, so that fewer bytes travel between ranks.
//!
//! The forms are the same on every instruction set: two bf16 to a word, or a [`Run`] of bytes. The
//! words lie in slices of `f32`, where they are only ever copied.

use std::ops::Range;

use bytemuck::{cast, cast_slice, cast_slice_mut};
use headspan_simd::{dispatch, round_to_bf16};
use headspan_tensor::{Device, Error as DeviceError, quantise};

use super::linear::direct;
use super::weight::{Kernels, Packing, Rounding};
use super::{Activations, CpuOps, CpuWeight, blocks};
use crate::{Error, Result};

/// The values that share a scale.
pub(super) const RUN: usize = 32;
/// A [`Run`] as it travels: the scale, and then the bytes.
type Words = [u32; 1 + RUN / 4];

/// The values in a task. One token of a decode step has fewer, and so stays on one thread.
const TASK_VALUES: usize = 1024 * RUN;

/// Some neighbouring values of an input, as `scale · byte`.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub(super) scale: f32,
    pub(super) bytes: [i8; RUN],
}

impl Run {
    /// Fewer `values` are followed by zeros.
    #[inline(always)]
    pub(super) fn round(values: &[f32], scale: f32) -> Self {
        let mut bytes = [0; RUN];
        quantise::round(values, scale, &mut bytes);
        Self { scale, bytes }
    }
}

/// The input of a product, or one token of it.
#[derive(Clone, Copy)]
pub(super) enum Input<'a> {
    Plain(&'a [f32]),
    Runs(&'a [Words]),
}

impl Input<'_> {
    /// The number of values.
    pub(super) const fn len(self) -> usize {
        match self {
            Self::Plain(values) => values.len(),
            Self::Runs(runs) => runs.len() * RUN,
        }
    }

    pub(super) fn token(self, index: usize, columns: usize) -> Self {
        match self {
            Self::Plain(values) => Self::Plain(&values[index * columns..][..columns]),
            Self::Runs(runs) => Self::Runs(&runs[index * columns / RUN..][..columns / RUN]),
        }
    }

    /// One of its whole runs. If that is not rounded yet, `scale` says how.
    #[inline(always)]
    pub(super) fn run(self, index: usize, scale: impl Fn(&[f32; RUN]) -> f32) -> Run {
        match self {
            Self::Plain(values) => {
                let values = &values.as_chunks().0[index];
                Run::round(values, scale(values))
            }
            Self::Runs(runs) => {
                let [scale, bytes @ ..] = runs[index];
                Run { scale: f32::from_bits(scale), bytes: cast(bytes) }
            }
        }
    }
}

/// So many `values` take so many `words`.
#[derive(Clone, Copy)]
pub(super) struct Form {
    values: usize,
    words: usize,
}

impl Form {
    pub(super) fn words(self, values: usize) -> Option<usize> {
        values.is_multiple_of(self.values).then(|| values / self.values * self.words)
    }
}

const NO_FORM: Error = Error::Shape("this weight takes no rounded input of that length");

impl CpuOps {
    /// `None` if a product with `weight` takes only plain inputs.
    pub(super) fn form(&self, weight: &CpuWeight) -> Option<Form> {
        let form = match weight.packing.rounding {
            Rounding::None => return None,
            // This choice follows the CPU, so another rank may have made the other.
            Rounding::Bf16 if self.activations == Activations::Auto => return None,
            Rounding::Bf16 => Form { values: 2, words: 1 },
            Rounding::Bytes => Form { values: RUN, words: size_of::<Words>() / size_of::<f32>() },
        };
        form.words(weight.packing.columns).map(|_| form)
    }

    pub(super) fn round(&self, weight: &CpuWeight, input: &[f32], out: &mut [f32]) -> Result<()> {
        let (form, packing) = (self.form(weight).ok_or(NO_FORM)?, weight.packing);
        let words = |values| form.words(values).ok_or(NO_FORM);
        DeviceError::check_len("the rounded input", out.len(), words(input.len())?)?;
        self.cpu.for_each_chunk(out, words(TASK_VALUES)?, |task, out| {
            dispatch!(packing.target(), |_simd| round(packing, &input[task * TASK_VALUES..], out));
        });
        Ok(())
    }

    pub(super) fn multiply_rounded(
        &mut self,
        weight: &CpuWeight,
        rows: Range<usize>,
        input: &[f32],
        out: &mut [f32],
    ) -> Result<()> {
        self.form(weight).ok_or(NO_FORM)?;
        if weight.packing.rounding == Rounding::Bytes {
            let (runs, []) = cast_slice(input).as_chunks() else { return Err(NO_FORM) };
            return self.multiply(weight, None, rows, Input::Runs(runs), out);
        }
        // Rounding to bf16 twice changes nothing.
        let (halves, mut memory) = (cast_slice::<_, u16>(input), std::mem::take(&mut self.widened));
        let widened = self.cpu.scratch::<f32>(&mut memory, halves.len())?;
        self.cpu.for_each_chunk(widened, TASK_VALUES, |task, widened| {
            for (to, &from) in widened.iter_mut().zip(&halves[task * TASK_VALUES..]) {
                *to = f32::from_bits(u32::from(from) << 16);
            }
        });
        self.multiply(weight, None, rows, Input::Plain(widened), out)?;
        self.widened = memory;
        Ok(())
    }
}

/// Fills `out` from the start of `input`.
#[inline(always)]
fn round(packing: Packing, input: &[f32], out: &mut [f32]) {
    if packing.rounding == Rounding::Bf16 {
        for (to, &from) in cast_slice_mut::<_, u16>(out).iter_mut().zip(input) {
            *to = (round_to_bf16(from) >> 16) as u16;
        }
        return;
    }
    let out: &mut [Words] = cast_slice_mut(out).as_chunks_mut().0;
    for ([scale, bytes @ ..], values) in out.iter_mut().zip(input.as_chunks::<RUN>().0) {
        let run = match packing.kernels {
            Kernels::Panel(_) => Run::round(values, direct::input_scale(values)),
            Kernels::Blocks(kernel) => {
                Run::round(values, blocks::input_scale(values, kernel.has_wide_levels()))
            }
        };
        (*scale, *bytes) = (run.scale.to_bits(), cast(run.bytes));
    }
}
