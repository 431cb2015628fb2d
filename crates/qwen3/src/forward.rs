//! The forward pass: one for every device, strategy and rank count, on a flat token axis.

use headspan_attention::Attention;
use headspan_comm::Comm;
use headspan_ops::{Norm, Ops, Rotation};
use headspan_parallel::Step;
use headspan_tensor::{Device, Slice};
use tracing::debug_span;

use crate::buffers::Tensors;
use crate::layer::FeedForward;
use crate::mixture::Mixture;
use crate::next::Next;
use crate::qkv::{Stacked, add_bias, multiply};
use crate::weights::Weights;
use crate::{Config, Result};

/// Takes a step through this rank's layers. Afterwards `residual` is what a next stage starts from,
/// and `normed` has the final hidden states.
///
/// Each call on `step` is where the ranks meet: every one of them ends in a collective.
pub(crate) fn forward<D: Device, O: Ops<D>, A: Attention<D>, C: Comm<D>>(
    config: &Config,
    weights: &Weights<D, O>,
    ops: &mut O,
    step: &mut Step<D, A, C>,
    mixture: &mut Option<Mixture<D>>,
    activations: Tensors<D>,
) -> Result<()> {
    let Tensors { tokens, angles, residual, update, normed, qkv, attended, gated } = activations;
    let Config { head_dim: dim, norm_epsilon: epsilon, multipliers, .. } = *config;
    let (query_heads, kv_heads) = (step.heads().query, step.heads().kv);
    let (partition, rank) = (step.grid().partition(), step.grid().rank());
    let norm = |weight| Norm::<D> { weight, epsilon };

    if partition.stage(rank) == 0 {
        let first_token = partition.held_rows(rank, config.vocabulary).start;
        ops.embed(&weights.embeddings.weight, first_token, tokens, residual)?;
        step.sum_over_heads(residual)?;
        scale::<D>(ops, residual, multipliers.embedding)?;
    }

    for (index, layer) in weights.layers.iter().enumerate() {
        let _layer = debug_span!("layer", index).entered();

        let phase = debug_span!("qkv").entered();
        ops.rms_norm(residual, (index > 0).then_some(update), norm(&layer.attention_norm), normed)?;
        step.head_product((query_heads + 2 * kv_heads) * dim, qkv, |rows, out| {
            multiply(ops, &layer.qkv, Stacked::<D> { rows, input: normed, out, spare: gated })
        })?;
        if let Some(bias) = &layer.qkv_bias {
            add_bias::<D>(ops, bias, qkv, gated)?;
        }
        let norms = layer.head_norms.as_ref().map(|[q, k]| [norm(q), norm(k)]);
        ops.rope(qkv, Rotation { query_heads, kv_heads, dim, angles, norms })?;
        drop(phase);

        let mut next = Next::<D, O> { ops, weight: &layer.attention_output.weight };
        let rounded = debug_span!("attention")
            .in_scope(|| step.attend_for(&mut next, index, qkv, attended))?;

        let phase = debug_span!("attention_output").entered();
        step.product(layer.attention_output.width, update, |rows, out| {
            next.linear(rows, attended, rounded, out)
        })?;
        scale::<D>(ops, update, multipliers.residual)?;
        drop(phase);

        let _phase = debug_span!("mlp").entered();
        ops.rms_norm(residual, Some(update), norm(&layer.mlp_norm), normed)?;
        let FeedForward { router, gate, up, down } = &layer.mlp;
        if let (Some(router), Some(mixture)) = (router, &mut *mixture) {
            mixture.route(ops, step, router, normed)?;
            mixture.run(ops, step, &layer.mlp, normed, update)?;
        } else {
            let gated = &mut gated[0..tokens.len() * gate.width];
            let mut next = Next::<D, O> { ops, weight: &down.weight };
            let rounded = step.product_for(&mut next, gate.width, gated, |next, rows, out| {
                Ok(next.ops.swiglu(&gate.weight, &up.weight, rows, normed, out)?)
            })?;
            step.product(down.width, update, |rows, out| next.linear(rows, gated, rounded, out))?;
        }
        scale::<D>(ops, update, multipliers.residual)?;
    }
    let update = (!weights.layers.is_empty()).then_some(&*update);
    Ok(ops.rms_norm(residual, update, norm(&weights.norm), normed)?)
}

/// Most models have no multipliers, and pay nothing for them.
pub(crate) fn scale<D: Device>(
    ops: &mut impl Ops<D>,
    values: &mut D::Slice<f32>,
    factor: f32,
) -> Result<()> {
    if factor != 1.0 {
        ops.scale(values, factor)?;
    }
    Ok(())
}
