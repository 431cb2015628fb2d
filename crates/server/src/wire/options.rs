//! The fields that chat completions and completions share.

use std::collections::BTreeMap;

use headspan_engine::text::{Format, Options};
use serde_json::{Map, Number, Value};

use super::Fields;
use crate::error::{ApiError, Result};
use crate::limits::{
    self, MAX_CHOICES, MAX_LOGIT_BIASES, MAX_SCHEMA_BYTES, MAX_STOP_BYTES, MAX_STOPS,
};

/// What vLLM and llama-server would act on, each with the value that asks for nothing.
const LACKING: &[(&str, &str)] = &[
    ("allowed_token_ids", "null"),
    ("bad_words", "null"),
    ("cache_salt", "null"),
    ("dry_multiplier", "0"),
    ("grammar", "null"),
    ("guided_choice", "null"),
    ("guided_grammar", "null"),
    ("guided_json", "null"),
    ("guided_regex", "null"),
    ("include_stop_str_in_output", "false"),
    ("json_schema", "null"),
    ("length_penalty", "1"),
    ("logits_processors", "null"),
    ("lora", "null"),
    ("min_tokens", "0"),
    ("mirostat", "0"),
    ("n_predict", "-1"),
    ("prompt_logprobs", "null"),
    ("repeat_penalty", "1"),
    ("skip_special_tokens", "true"),
    ("stop_token_ids", "null"),
    ("structured_outputs", "null"),
    ("truncate_prompt_tokens", "null"),
    ("typical_p", "1"),
    ("use_beam_search", "false"),
    ("xtc_probability", "0"),
];

pub(super) fn read(fields: &mut Fields) -> Result<Options> {
    fields.refuse(LACKING)?;
    let mut options = Options::default();
    let sampling = &mut options.sampling;
    sampling.temperature = fields.within("temperature", 0.0..=100.0)?;
    sampling.top_p = fields.within("top_p", 0.0..=1.0)?;
    sampling.min_p = fields.within("min_p", 0.0..=1.0)?;
    // Both 0 and -1 keep all.
    let top_k = fields.within("top_k", -1..=i32::MAX)?;
    sampling.top_k = top_k.map(|k| k.try_into().unwrap_or(0));
    sampling.presence_penalty = fields.within("presence_penalty", -2.0..=2.0)?;
    sampling.frequency_penalty = fields.within("frequency_penalty", -2.0..=2.0)?;
    sampling.repetition_penalty = fields.within("repetition_penalty", 0.01..=100.0)?;

    let max_tokens = fields.take("max_tokens")?;
    options.max_tokens = fields.take("max_completion_tokens")?.or(max_tokens);
    options.choices = fields.within("n", 1..=MAX_CHOICES)?;
    if fields
        .take::<usize>("best_of")?
        .is_some_and(|best_of| best_of > options.choices.unwrap_or(1))
    {
        return Err(ApiError::unsupported("best_of", "over `n` is not supported"));
    }
    options.ignore_eos = fields.flag("ignore_eos")?;
    options.seed = seed(fields)?;
    options.stop = stop(fields)?;
    options.logit_bias = logit_bias(fields)?;
    options.format = format(fields)?;
    Ok(options)
}

fn seed(fields: &mut Fields) -> Result<Option<u64>> {
    let Some(seed) = fields.take::<Number>("seed")? else { return Ok(None) };
    let bits = seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned));
    bits.map(Some).ok_or_else(|| fields.wrong("seed", "must be an integer of 64 bits"))
}

fn stop(fields: &mut Fields) -> Result<Vec<String>> {
    let mut stops: Vec<String> = match fields.peek("stop") {
        Value::String(stop) => vec![stop.clone()],
        _ => fields.take("stop")?.unwrap_or_default(),
    };
    // Some clients say "" for none.
    stops.retain(|stop| !stop.is_empty());
    limits::check("stop", stops.len(), MAX_STOPS, "strings")?;
    let longest = stops.iter().map(String::len).max().unwrap_or(0);
    limits::check("stop", longest, MAX_STOP_BYTES, "bytes in one string")?;
    Ok(stops)
}

fn logit_bias(fields: &mut Fields) -> Result<Vec<(u32, f32)>> {
    let biases: BTreeMap<u32, f32> = fields.take("logit_bias")?.unwrap_or_default();
    limits::check("logit_bias", biases.len(), MAX_LOGIT_BIASES, "tokens")?;
    match biases.values().find(|bias| bias.abs() > 100.0) {
        Some(bias) => {
            Err(fields.wrong("logit_bias", format!("must be from -100 to 100, not {bias}")))
        }
        None => Ok(biases.into_iter().collect()),
    }
}

fn format(fields: &mut Fields) -> Result<Option<Format>> {
    let Some(mut format) = fields.object("response_format")? else { return Ok(None) };
    let schema: Option<Map<_, _>> = match format.require::<String>("type")?.as_str() {
        "text" => return Ok(None),
        // llama-server's clients put a schema here.
        "json_object" => format.take("schema")?,
        "json_schema" => format.require_object("json_schema")?.take("schema")?,
        _ => return Err(format.wrong("type", "must be `text`, `json_object` or `json_schema`")),
    };
    let Some(schema) = schema.map(Value::Object) else { return Ok(Some(Format::Json)) };
    limits::check(
        "response_format",
        schema.to_string().len(),
        MAX_SCHEMA_BYTES,
        "bytes of schema",
    )?;
    Ok(Some(Format::JsonSchema(schema)))
}
