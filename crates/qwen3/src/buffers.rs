//! What a step works in, kept so that decoding allocates nothing.

use headspan_comm::Comm;
use headspan_parallel::{Grid, Partition};
use headspan_tensor::{Block, Device, Slice};

use crate::layer::Layer;
use crate::rotary::Rotary;
use crate::{Checkpoint, Result};

/// A step's inputs and activations, each `[tokens, width]`.
pub(crate) struct Tensors<'a, D: Device> {
    pub(crate) tokens: &'a D::Slice<u32>,
    pub(crate) angles: &'a D::Slice<f32>,
    pub(crate) residual: &'a mut D::Slice<f32>,
    /// What the last block adds to the residual. The next norm does the adding.
    pub(crate) update: &'a mut D::Slice<f32>,
    /// After the pass, the final hidden states.
    pub(crate) normed: &'a mut D::Slice<f32>,
    pub(crate) qkv: &'a mut D::Slice<f32>,
    pub(crate) attended: &'a mut D::Slice<f32>,
    /// Also the spare room of [`crate::qkv`], for which it may be wider.
    pub(crate) gated: &'a mut D::Slice<f32>,
}

pub(crate) struct Buffers<D: Device> {
    device: D,
    rotary: Rotary,
    host_tokens: Vec<u32>,
    host_angles: Vec<f32>,
    tokens: D::Buffer<u32>,
    angles: D::Buffer<f32>,
    /// The widths of `normed`, `residual`, `update`, `qkv`, `attended` and `gated`.
    widths: [usize; 6],
    /// Those six, one after another.
    activations: D::Buffer<f32>,
    /// In a pipeline, the residual stream that the stage before has handed on, and its length.
    handed: D::Buffer<f32>,
    handed_len: usize,
}

impl<D: Device> Buffers<D> {
    pub(crate) fn new(
        device: &D,
        checkpoint: &Checkpoint,
        partition: &Partition,
        rank: usize,
    ) -> Result<Self> {
        let config = checkpoint.config();
        let (Layer { qkv, attention_output, .. }, hidden) = (Layer::of(config, 0), config.hidden);
        // Sparse layers have buffers of their own.
        let dense = (0..config.layers).find(|&layer| config.experts_of(layer).is_none());
        let inner = dense.map_or(0, |layer| Layer::of(config, layer).mlp.down.inputs);
        let qkv: usize = qkv.iter().map(|part| part.width(partition, rank)).sum();
        let gated = inner.max(if config.qkv_bias { 2 * qkv } else { qkv });
        Ok(Self {
            device: device.clone(),
            rotary: Rotary::new(checkpoint),
            host_tokens: Vec::new(),
            host_angles: Vec::new(),
            tokens: device.zeros(0)?,
            angles: device.zeros(0)?,
            widths: [hidden, hidden, hidden, qkv, attention_output.inputs, gated],
            activations: device.zeros(0)?,
            handed: device.zeros(0)?,
            handed_len: 0,
        })
    }

    /// Starts a step on these tokens, each with its position.
    pub(crate) fn fill(&mut self, tokens: impl Iterator<Item = (u32, usize)>) {
        self.host_tokens.clear();
        self.host_angles.clear();
        for (token, position) in tokens {
            self.host_tokens.push(token);
            self.rotary.push_angles(position, &mut self.host_angles);
        }
    }

    /// Stands for the addresses of the step's tensors, since buffers move only when they grow.
    pub(crate) fn placement(&self) -> [usize; 2] {
        [self.host_tokens.len(), self.activations.len().max(self.step_len())]
    }

    /// Uploads the step's tokens, and makes room for their activations.
    pub(crate) fn tensors(&mut self) -> Result<Tensors<'_, D>> {
        let (device, count, len) = (&self.device, self.host_tokens.len(), self.step_len());
        let tokens = device.scratch::<u32>(&mut self.tokens, count)?;
        let angles = device.scratch::<f32>(&mut self.angles, self.host_angles.len())?;
        device.upload::<u32>(&self.host_tokens, tokens)?;
        device.upload::<f32>(&self.host_angles, angles)?;

        let mut rest = Some(device.scratch::<f32>(&mut self.activations, len)?);
        let [normed, residual, update, qkv, attended, gated] = self.widths.map(|width| {
            let (part, others) =
                rest.take().expect("each part puts the rest back").split_at_mut(count * width);
            rest = Some(others);
            part
        });
        if self.handed_len > 0 {
            device.copy::<f32>(&self.handed, residual, Block::run(self.handed_len))?;
        }
        Ok(Tensors { tokens, angles, residual, update, normed, qkv, attended, gated })
    }

    /// Starts with the final hidden states of the last step.
    pub(crate) fn states(&self) -> &D::Slice<f32> {
        &self.activations
    }

    /// Hands the last step's residual stream to the next stage if it has `sent` tokens, and takes
    /// that of the next step, of `received` tokens, from the stage before.
    pub(crate) fn relay(
        &mut self,
        grid: &Grid<impl Comm<D>>,
        sent: usize,
        received: usize,
    ) -> Result<()> {
        let [normed, residual, ..] = self.widths;
        self.handed_len = received * residual;
        let handed = self.device.scratch::<f32>(&mut self.handed, self.handed_len)?;
        Ok(grid.relay::<D>(&self.activations[sent * normed..sent * (normed + residual)], handed)?)
    }

    fn step_len(&self) -> usize {
        self.host_tokens.len() * self.widths.iter().sum::<usize>()
    }
}
