//! The tensors that a configuration implies, as `transformers` and GGUF name them.

use crate::Config;
use crate::layer::Layer;

pub(super) const EMBEDDINGS: &str = "embed_tokens.weight";
pub(super) const OUTPUT: &str = "lm_head.weight";

/// Llama 3's RoPE scaling as GGUF has it: what each frequency is divided by.
pub(super) const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// GGUF's names for the parts of a model, and for those of a layer.
const GGUF_NAMES: [(&str, &str); 15] = [
    ("embed_tokens", "token_embd"),
    ("norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.o_proj", "attn_output"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

pub(super) struct Expected {
    /// Its name in `transformers`, without `model.`.
    pub(super) name: String,
    pub(super) gguf_name: String,
    pub(super) shape: Vec<usize>,
}

pub(super) fn expected(config: &Config) -> Vec<Expected> {
    let table = || vec![config.vocabulary, config.hidden];
    let mut whole = vec![(EMBEDDINGS, table()), ("norm.weight", vec![config.hidden])];
    whole.extend((!config.tied_embeddings).then(|| (OUTPUT, table())));
    let whole = whole.into_iter().map(|(name, shape)| Expected {
        name: name.into(),
        gguf_name: gguf_name(name),
        shape,
    });
    let layers = (0..config.layers).flat_map(|index| {
        Layer::of(config, index).tensors().into_iter().map(move |(name, shape)| Expected {
            name: format!("layers.{index}.{name}"),
            gguf_name: format!("blk.{index}.{}", gguf_name(&name)),
            shape,
        })
    });
    whole.chain(layers).collect()
}

fn gguf_name(name: &str) -> String {
    let (part, kind) = name.rsplit_once('.').unwrap_or((name, ""));
    if let Some((_, part)) = part.strip_prefix("mlp.experts.").and_then(|rest| rest.split_once('.'))
    {
        return format!("ffn_{}_exps.{kind}", part.trim_end_matches("_proj"));
    }
    let known = GGUF_NAMES.iter().find(|&&(own, _)| own == part);
    known.map_or(name.into(), |(_, part)| format!("{part}.{kind}"))
}
