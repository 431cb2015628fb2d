//! The feed-forward block of a sparse layer.
//!
//! Every rank routes for itself, and holds some rows of every expert. So the load is even whatever
//! the router does, no sum is split, and the block ends in two all-gathers, as a dense one does.

use headspan_attention::Attention;
use headspan_comm::Comm;
use headspan_ops::{ExpertProduct, Ops, Routes};
use headspan_parallel::Step;
use headspan_tensor::{Block, Device, Slice};

use crate::layer::FeedForward;
use crate::next::Next;
use crate::weights::Linear;
use crate::{Experts, Result};

/// What sparse layers work in, kept from step to step.
pub(crate) struct Mixture<D: Device> {
    device: D,
    routes: Routes,
    /// The router's, `[tokens, experts]`.
    logits: D::Buffer<f32>,
    host_logits: Vec<f32>,
    /// A row for each visit: first the experts' inputs, and then this rank's part of their results.
    visits: D::Buffer<f32>,
    gated: D::Buffer<f32>,
}

impl<D: Device> Mixture<D> {
    pub(crate) fn new(device: &D, experts: &Experts) -> Result<Self> {
        Ok(Self {
            device: device.clone(),
            routes: Routes::new(experts.count, experts.active, experts.normalised)?,
            logits: device.zeros(0)?,
            host_logits: Vec::new(),
            visits: device.zeros(0)?,
            gated: device.zeros(0)?,
        })
    }

    /// Chooses the experts of each token in `input`.
    pub(crate) fn route<O: Ops<D>, A: Attention<D>, C: Comm<D>>(
        &mut self,
        ops: &mut O,
        step: &Step<D, A, C>,
        router: &Linear<O::Weight>,
        input: &D::Slice<f32>,
    ) -> Result<()> {
        let logits = self.device.scratch::<f32>(&mut self.logits, step.tokens() * router.width)?;
        ops.linear(&router.weight, 0..router.width, input, logits)?;
        step.grid().world().wait()?;
        self.host_logits.resize(logits.len(), 0.0);
        self.device.download::<f32>(logits, &mut self.host_logits)?;
        Ok(self.routes.choose(&self.host_logits)?)
    }

    /// Takes the tokens that were [routed](Self::route) through their experts.
    pub(crate) fn run<O: Ops<D>, A: Attention<D>, C: Comm<D>>(
        &mut self,
        ops: &mut O,
        step: &mut Step<D, A, C>,
        FeedForward { gate, up, down, .. }: &FeedForward<Linear<O::Weight>>,
        input: &D::Slice<f32>,
        out: &mut D::Slice<f32>,
    ) -> Result<()> {
        let Self { device, routes, visits, gated, .. } = self;
        let (count, hidden) = (routes.visitors().len(), down.width);
        let [up_stride, down_stride] = [up.width, down.width]
            .map(|rows| step.grid().partition().held_rows(step.grid().rank(), rows).len());

        let visits = device.scratch::<f32>(visits, count * hidden)?;
        for (visit, token) in routes.visitors().iter().enumerate() {
            let from = &input[token * hidden..(token + 1) * hidden];
            let to = &mut visits[visit * hidden..(visit + 1) * hidden];
            device.copy::<f32>(from, to, Block::run(hidden))?;
        }
        let gated = device.scratch::<f32>(gated, count * up.width)?;
        let mut next = Next::<D, O> { ops, weight: &down.weight };
        let rounded = step.product_for(&mut next, up.width, gated, |next, rows, out| {
            let product = ExpertProduct::new(&up.weight, up_stride, rows).gated(&gate.weight);
            Ok(next.ops.experts(&product, routes, visits, out)?)
        })?;
        let gated = &gated[0..rounded.unwrap_or(gated.len())];
        step.product(hidden, out, |rows, out| {
            let results = &mut visits[0..count * rows.len()];
            let mut product = ExpertProduct::new(&down.weight, down_stride, rows);
            product.is_rounded = rounded.is_some();
            ops.experts(&product, routes, gated, results)?;
            Ok(ops.mix(routes, results, out)?)
        })
    }
}
