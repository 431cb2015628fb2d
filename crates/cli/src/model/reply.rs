//! What `generate` and `chat` share: the options of a reply, and its printing.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use headspan_engine::text::{Event, FinishReason, Logprobs, Message, Options, Reply, Role};
use headspan_engine::{Engine, Generation};
use serde::Serialize;

use super::prompts;
use crate::output;

#[derive(clap::Args)]
#[command(next_help_heading = "Replies")]
pub(super) struct ReplyArgs {
    /// A system message, in place of the template's own
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// A file that holds the system message
    #[arg(long, value_name = "FILE", conflicts_with = "system")]
    system_file: Option<PathBuf>,
    /// Ask a reasoning model to answer at once
    #[arg(long)]
    no_think: bool,
    /// The most tokens in a reply [default: until the context is full]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// How freely to sample; 0 is greedy [default: the model's]
    #[arg(long, value_name = "T", value_parser = |text: &str| number_in(0.0..=f32::MAX, text))]
    temperature: Option<f32>,
    /// Sample from the K likeliest tokens; 0 is all [default: the model's]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Sample from the likeliest tokens whose probabilities reach P [default: the model's]
    #[arg(long, value_name = "P", value_parser = |text: &str| number_in(0.0..=1.0, text))]
    top_p: Option<f32>,
    /// Sample from the tokens that have P times the likeliest's probability [default: the model's]
    #[arg(long, value_name = "P", value_parser = |text: &str| number_in(0.0..=1.0, text))]
    min_p: Option<f32>,
    /// Above 1, discourage the tokens of the prompt and the reply [default: the model's]
    #[arg(long, value_name = "X", value_parser = |text: &str| number_in(0.01..=100.0, text))]
    repetition_penalty: Option<f32>,
    /// Take X off the logit of each token that the reply has
    #[arg(long, value_name = "X", allow_negative_numbers = true,
        value_parser = |text: &str| number_in(-2.0..=2.0, text))]
    presence_penalty: Option<f32>,
    /// Take X off a token's logit for each time that the reply has it
    #[arg(long, value_name = "X", allow_negative_numbers = true,
        value_parser = |text: &str| number_in(-2.0..=2.0, text))]
    frequency_penalty: Option<f32>,
    /// Add X, from -100 to 100, to a token's logit; may be repeated
    #[arg(long, value_name = "ID=X", value_parser = logit_bias)]
    logit_bias: Vec<(u32, f32)>,
    /// Make sampling repeat
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// End a reply just before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true,
        value_parser = clap::builder::NonEmptyStringValueParser::new())]
    stop: Vec<String>,
    /// Print one JSON object for each reply
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Record<'a> {
    prompt_tokens: &'a [u32],
    tokens: &'a [u32],
    text: &'a str,
    finish_reason: FinishReason,
    cached_tokens: usize,
    prefill_seconds: f64,
    decode_seconds: f64,
    index: usize,
    choice: usize,
    drafted_tokens: usize,
    accepted_tokens: usize,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    logprobs: &'a [Logprobs],
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    prompt_logprobs: &'a [Logprobs],
}

/// How replies are shown as they come.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Style {
    Text,
    Ids,
    Json,
}

impl ReplyArgs {
    pub(super) fn options(&self) -> Options {
        let mut options = Options::default();
        options.max_tokens = self.max_tokens;
        options.sampling.temperature = self.temperature;
        options.sampling.top_k = self.top_k;
        options.sampling.top_p = self.top_p;
        options.sampling.min_p = self.min_p;
        options.sampling.repetition_penalty = self.repetition_penalty;
        options.sampling.presence_penalty = self.presence_penalty;
        options.sampling.frequency_penalty = self.frequency_penalty;
        options.logit_bias.clone_from(&self.logit_bias);
        options.seed = self.seed;
        options.stop.clone_from(&self.stop);
        options.thinking = self.no_think.then_some(false);
        options
    }

    /// What a conversation starts with.
    pub(super) fn opening(&self) -> Result<Vec<Message>> {
        let from_file = self.system_file.as_deref().map(prompts::read).transpose()?;
        Ok(self
            .system
            .iter()
            .chain(&from_file)
            .map(|text| Message::new(Role::System, text))
            .collect())
    }

    pub(super) fn style(&self, engine: &Engine) -> Style {
        match engine.files().tokenizer() {
            _ if self.json => Style::Json,
            Ok(_) => Style::Text,
            Err(_) => Style::Ids,
        }
    }
}

fn number_in(range: RangeInclusive<f32>, text: &str) -> Result<f32, String> {
    match text.parse::<f32>().map_err(|error| error.to_string())? {
        number if range.contains(&number) => Ok(number),
        number if number > *range.end() => Err(format!("it must be at most {}", range.end())),
        _ => Err(format!("it must be {} or more", range.start())),
    }
}

fn logit_bias(text: &str) -> Result<(u32, f32), String> {
    let (id, bias) = text.split_once('=').ok_or("expected a token id and a number, as in 13=-5")?;
    let id = id.parse().map_err(|_| format!("`{id}` is not a token id"))?;
    Ok((id, number_in(-100.0..=100.0, bias)?))
}

/// Prints a batch's replies in the order of their prompts: the first unfinished one as it comes,
/// and the others when their turn comes. Each prompt has so many `choices`.
pub(super) fn print(generation: Generation<'_>, style: Style, choices: usize) -> Result<()> {
    #[derive(Default)]
    struct Backlog {
        unprinted: String,
        started: bool,
        reply: Option<Reply>,
    }

    let (mut backlogs, mut printed) = (VecDeque::<Backlog>::new(), 0);
    for event in generation {
        let event = event?;
        let (Event::Token { choice, .. } | Event::Done { choice, .. }) = event else { continue };
        let place = event.prompt() * choices + choice;
        backlogs.resize_with(backlogs.len().max(place - printed + 1), Backlog::default);
        let backlog = &mut backlogs[place - printed];
        if style == Style::Text && !backlog.started && place > 0 {
            backlog.unprinted += "\n";
        }
        match (event, style) {
            (Event::Done { reply, .. }, _) => backlog.reply = Some(reply),
            (Event::Token { text, .. }, Style::Text) => backlog.unprinted += &text,
            (Event::Token { id, .. }, Style::Ids) => {
                backlog.unprinted += &format!("{}{id}", if backlog.started { "," } else { "" });
            }
            _ => {}
        }
        backlog.started = true;

        while let Some(first) = backlogs.front_mut() {
            output::text(first.unprinted.drain(..).as_str())?;
            let Some(reply) = first.reply.take() else { break };
            finish(&reply, style, printed / choices, printed % choices)?;
            backlogs.pop_front();
            printed += 1;
        }
    }
    Ok(())
}

pub(super) fn finish(reply: &Reply, style: Style, index: usize, choice: usize) -> Result<()> {
    match style {
        Style::Text | Style::Ids => output::line("")?,
        Style::Json => output::json(&Record {
            prompt_tokens: &reply.prompt_tokens,
            tokens: &reply.tokens,
            text: &reply.text,
            finish_reason: reply.finish_reason,
            cached_tokens: reply.cached_tokens,
            prefill_seconds: reply.prefill_time.as_secs_f64(),
            decode_seconds: reply.decode_time.as_secs_f64(),
            index,
            choice,
            drafted_tokens: reply.drafted_tokens,
            accepted_tokens: reply.accepted_tokens,
            logprobs: &reply.logprobs,
            prompt_logprobs: &reply.prompt_logprobs,
        })?,
    }
    let rate = |tokens: usize, time: Duration| match time.is_zero() {
        true => String::new(),
        false => format!(" at {:.1}/s", tokens as f64 / time.as_secs_f64()),
    };
    let (new, tokens) = (reply.prompt_tokens.len() - reply.cached_tokens, reply.tokens.len());
    let cached = match reply.cached_tokens {
        0 => String::new(),
        cached => format!(" after {cached} cached"),
    };
    output::note(format_args!(
        "[prompt: {new} tokens{}{cached}; reply: {tokens} tokens{}{}]",
        rate(new, reply.prefill_time),
        rate(tokens.saturating_sub(1), reply.decode_time),
        if reply.finish_reason == FinishReason::Length { ", cut off at the limit" } else { "" },
    ));
    Ok(())
}
