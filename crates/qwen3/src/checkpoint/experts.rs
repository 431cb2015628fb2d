//! Files that stack a layer's experts into one tensor. Each expert's rows are neighbours there, so
//! it becomes a tensor of its own, as in the files that `transformers` writes by default.

use std::collections::BTreeMap;

use super::CheckpointError;
use super::stored::Stored;
use crate::Config;
use crate::layer::{ROUTER, expert_name};

const GATE_AND_UP: &[&str] = &["gate_proj", "up_proj"];
const DOWN: &[&str] = &["down_proj"];

/// The stacked tensors of Qwen3 and Granite, and of GGUF, with the parts that each expert has in them.
const STACKS: [(&str, &[&str]); 10] = [
    ("mlp.experts.gate_up_proj", GATE_AND_UP),
    ("mlp.experts.down_proj", DOWN),
    ("block_sparse_moe.experts.gate_up_proj", GATE_AND_UP),
    ("block_sparse_moe.experts.down_proj", DOWN),
    ("block_sparse_moe.input_linear.weight", GATE_AND_UP),
    ("block_sparse_moe.output_linear.weight", DOWN),
    ("ffn_gate_up_exps.weight", GATE_AND_UP),
    ("ffn_gate_exps.weight", &["gate_proj"]),
    ("ffn_up_exps.weight", &["up_proj"]),
    ("ffn_down_exps.weight", DOWN),
];

/// Granite's names for the router.
const ROUTERS: [&str; 2] =
    ["block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"];

/// Moves a layer's stacked experts out of `stored`, where its names start with `prefix`. Returns
/// them under the names that [`Checkpoint::tensor`](super::Checkpoint::tensor) takes.
pub(super) fn unstack(
    stored: &mut BTreeMap<String, Stored>,
    prefix: &str,
    layer: usize,
    config: &Config,
) -> Result<Vec<(String, Stored)>, CheckpointError> {
    let Some(experts) = config.experts_of(layer) else { return Ok(Vec::new()) };
    let full_name = |name: &str| format!("layers.{layer}.{name}.weight");
    let routers = ROUTERS.iter().filter_map(|name| stored.remove(&format!("{prefix}{name}")));
    let mut tensors: Vec<_> = routers.map(|router| (full_name(ROUTER), router)).collect();

    for (name, parts) in STACKS {
        let name = format!("{prefix}{name}");
        let Some(stack) = stored.remove(&name) else { continue };
        let [rows, columns] = match parts == DOWN {
            true => [config.hidden, experts.intermediate],
            false => [experts.intermediate, config.hidden],
        };
        let expected = vec![experts.count, parts.len() * rows, columns];
        if stack.shape != expected {
            return Err(CheckpointError::Shape { name, expected, actual: stack.shape });
        }
        // A type that is not supported is reported when it is read.
        let row_bytes = stack.encoding.as_ref().ok().and_then(|known| known.row_bytes(columns));
        let names = (0..experts.count)
            .flat_map(|expert| parts.iter().map(move |part| expert_name(expert, part)));
        tensors.extend(names.enumerate().map(|(index, name)| {
            let offset = stack.offset + (index * rows * row_bytes.unwrap_or(0)) as u64;
            (full_name(&name), Stored { offset, shape: vec![rows, columns], ..stack.clone() })
        }));
    }
    Ok(tensors)
}
