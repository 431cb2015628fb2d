//! How a model wants to be sampled: `generation_config.json`, or the same fields of `config.json`.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{Error, read};

/// The other fields that change what `transformers` generates, with any number that does not.
const UNAPPLIED: [(&str, Option<f64>); 24] = [
    ("num_beams", Some(1.0)),
    ("typical_p", Some(1.0)),
    ("guidance_scale", Some(1.0)),
    ("encoder_repetition_penalty", Some(1.0)),
    ("top_h", Some(0.0)),
    ("epsilon_cutoff", Some(0.0)),
    ("eta_cutoff", Some(0.0)),
    ("penalty_alpha", Some(0.0)),
    ("presence_penalty", Some(0.0)),
    ("frequency_penalty", Some(0.0)),
    ("no_repeat_ngram_size", Some(0.0)),
    ("min_length", Some(0.0)),
    ("min_new_tokens", Some(0.0)),
    ("max_new_tokens", None),
    ("max_time", None),
    ("stop_strings", None),
    ("bad_words_ids", None),
    ("sequence_bias", None),
    ("suppress_tokens", None),
    ("begin_suppress_tokens", None),
    ("forced_bos_token_id", None),
    ("forced_eos_token_id", None),
    ("exponential_decay_length_penalty", None),
    ("watermarking_config", None),
];

/// What `transformers` writes for `max_length` when nobody has set it.
const UNSET_MAX_LENGTH: u64 = 20;

#[derive(Default, Deserialize)]
pub(super) struct Defaults {
    pub(super) eos_token_id: Option<Ids>,
    pub(super) do_sample: Option<bool>,
    pub(super) temperature: Option<f32>,
    /// Some files say -1 for all.
    pub(super) top_k: Option<i64>,
    pub(super) top_p: Option<f32>,
    pub(super) min_p: Option<f32>,
    pub(super) repetition_penalty: Option<f32>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "`eos_token_id` must be a token id or a list of them")]
pub(super) enum Ids {
    One(u32),
    Many(Vec<u32>),
}

impl Defaults {
    /// Adds the end tokens of both files to `end_ids`, since each may list one that the other lacks.
    pub(super) fn read(folder: &Path, end_ids: &mut Vec<u32>) -> Result<Self, Error> {
        let (mut defaults, mut fields, mut context) = (Self::default(), Map::new(), None);
        for path in ["config.json", "generation_config.json"].map(|file| folder.join(file)) {
            let Some(found) = read::json::<Map<_, _>>(&path)? else { continue };
            // Parsed from the text, a wrong field is reported with its line.
            defaults = read::json(&path)?.unwrap_or_default();
            match defaults.eos_token_id.take() {
                Some(Ids::One(id)) => end_ids.push(id),
                Some(Ids::Many(ids)) => end_ids.extend(ids),
                None => {}
            }
            context = context.or(found.get("max_position_embeddings").and_then(Value::as_u64));
            fields = found;
        }
        for field in unapplied(&fields, context) {
            tracing::warn!("the model's `{field}` is not applied");
        }
        Ok(defaults)
    }
}

fn unapplied(fields: &Map<String, Value>, context: Option<u64>) -> impl Iterator<Item = &str> {
    let has_effect = |&(field, neutral): &(&str, Option<f64>)| match fields.get(field) {
        None | Some(Value::Null) => false,
        Some(Value::Array(items)) => !items.is_empty(),
        Some(value) => neutral.is_none() || value.as_f64() != neutral,
    };
    let max_length = fields.get("max_length").and_then(Value::as_u64);
    let cuts = max_length.is_some_and(|max| max != UNSET_MAX_LENGTH && Some(max) < context);
    UNAPPLIED
        .into_iter()
        .filter(has_effect)
        .map(|(field, _)| field)
        .chain(cuts.then_some("max_length"))
}
