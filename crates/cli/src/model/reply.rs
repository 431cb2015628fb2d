//! What `generate` and `chat` share: the options of a reply, and its printing.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::Result;
use headspan_engine::text::{Event, FinishReason, Message, Options, Reply, Role};
use headspan_engine::{Engine, Generation};
use serde::Serialize;

use crate::output;

#[derive(clap::Args)]
#[command(next_help_heading = "Replies")]
pub(super) struct ReplyArgs {
    /// A system message, in place of the template's own
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Ask a reasoning model to answer at once
    #[arg(long)]
    no_think: bool,
    /// The most tokens in a reply [default: until the context is full]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// How freely to sample; 0 is greedy [default: the model's]
    #[arg(long, value_name = "T", value_parser = |text: &str| number_up_to(f32::MAX, text))]
    temperature: Option<f32>,
    /// Sample from the K likeliest tokens; 0 is all [default: the model's]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Sample from the likeliest tokens whose probabilities reach P [default: the model's]
    #[arg(long, value_name = "P", value_parser = |text: &str| number_up_to(1.0, text))]
    top_p: Option<f32>,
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
        options.seed = self.seed;
        options.stop.clone_from(&self.stop);
        options.thinking = self.no_think.then_some(false);
        options
    }

    /// What a conversation starts with.
    pub(super) fn opening(&self) -> Vec<Message> {
        self.system.iter().map(|text| Message::new(Role::System, text)).collect()
    }

    pub(super) fn style(&self, engine: &Engine) -> Style {
        match engine.files().tokenizer() {
            _ if self.json => Style::Json,
            Ok(_) => Style::Text,
            Err(_) => Style::Ids,
        }
    }
}

fn number_up_to(max: f32, text: &str) -> Result<f32, String> {
    match text.parse::<f32>().map_err(|error| error.to_string())? {
        number if (0.0..=max).contains(&number) => Ok(number),
        number if number > max => Err(format!("it must be at most {max}")),
        _ => Err("it must be 0 or more".into()),
    }
}

/// Prints a batch's replies in the order of their prompts: the first unfinished one as it comes,
/// and the others when their turn comes. Gives the last.
pub(super) fn print(generation: Generation<'_>, style: Style) -> Result<Option<Reply>> {
    #[derive(Default)]
    struct Backlog {
        unprinted: String,
        started: bool,
        reply: Option<Reply>,
    }

    let (mut backlogs, mut printed, mut last) = (VecDeque::<Backlog>::new(), 0, None);
    for event in generation {
        let event = event?;
        let prompt = event.prompt();
        backlogs.resize_with(backlogs.len().max(prompt - printed + 1), Backlog::default);
        let backlog = &mut backlogs[prompt - printed];
        if style == Style::Text && !backlog.started && prompt > 0 {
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
            finish(&reply, style)?;
            backlogs.pop_front();
            (printed, last) = (printed + 1, Some(reply));
        }
    }
    Ok(last)
}

fn finish(reply: &Reply, style: Style) -> Result<()> {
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
