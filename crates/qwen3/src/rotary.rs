//! The rotary embedding's angles. They come from `libm`, since platforms round sines differently.

use crate::Checkpoint;

pub(crate) struct Rotary {
    frequencies: Vec<f32>,
    gain: f32,
}

impl Rotary {
    pub(crate) fn new(checkpoint: &Checkpoint) -> Self {
        let gain = checkpoint.config().rope.attention_factor();
        Self { frequencies: checkpoint.frequencies(), gain }
    }

    /// Appends one position's cosines and then its sines, as `Rotation::angles` has them.
    pub(crate) fn push_angles(&self, position: usize, out: &mut Vec<f32>) {
        // The product is rounded to f32, as it was when the model was trained.
        let angles = self.frequencies.iter().map(|frequency| position as f32 * frequency);
        out.extend(angles.clone().map(|angle| self.gain * libm::cosf(angle)));
        out.extend(angles.map(|angle| self.gain * libm::sinf(angle)));
    }
}
