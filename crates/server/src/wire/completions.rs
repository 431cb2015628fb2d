//! `/v1/completions`.

use std::mem;

use headspan_engine::SharedEngine;
use headspan_engine::text::{Event, Logprob, Logprobs, Prompt};
use serde::{Serialize, Serializer};

use super::{Envelope, Fields, Job, Spelling, Usage, Work, Writer, finish_reason, options};
use crate::Api;
use crate::error::Result;
use crate::limits::{self, MAX_CHOICES, MAX_LOGPROBS, MAX_TOP_LOGPROBS};

/// OpenAI's, for this route alone.
const DEFAULT_MAX_TOKENS: usize = 16;

const LACKING: &[(&str, &str)] =
    &[("add_special_tokens", "true"), ("prompt_embeds", "null"), ("suffix", "null")];

pub(crate) fn read(api: &Api, fields: &mut Fields) -> Result<Job> {
    fields.refuse(LACKING)?;
    let mut options = options::read(fields)?;
    let choices_each = options.choices.unwrap_or(1);
    let given = fields.prompts("prompt", MAX_CHOICES)?;
    limits::check("n", given.len() * choices_each, MAX_CHOICES, "choices over all the prompts")?;
    options.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
    options.logprobs = fields.within("logprobs", 0..=MAX_TOP_LOGPROBS)?;
    let (echo, with_ids) = (fields.flag("echo")?, fields.flag("return_token_ids")?);
    options.prompt_logprobs = options.logprobs.filter(|_| echo);
    let envelope = Envelope::read(api, fields, "cmpl-", "text_completion")?;

    let (mut prompts, mut choices, mut echoed_logprobs) = (Vec::new(), Vec::new(), 0);
    for prompt in given {
        let tokens = api.engine.tokenize(&prompt, &options)?;
        let text = match (prompt, api.engine.files().tokenizer()) {
            (Prompt::Raw(text), _) if echo => text,
            (_, Ok(tokenizer)) if echo => tokenizer.decode_verbatim(&tokens)?,
            _ => String::new(),
        };
        echoed_logprobs += options.prompt_logprobs.map_or(0, |top| (top + 1) * tokens.len());
        for _ in 0..choices_each {
            let unsent = WireChoice {
                index: choices.len(),
                text: text.clone(),
                logprobs: options.logprobs.map(|_| WireLogprobs::default()),
                token_ids: with_ids.then(Vec::new),
                finish_reason: None,
            };
            choices.push(Choice { unsent, first_token: tokens[0], offset: 0 });
        }
        prompts.push(Prompt::Tokens(tokens));
    }
    limits::check("logprobs", echoed_logprobs * choices_each, MAX_LOGPROBS, "entries for `echo`")?;

    let streams = envelope.streams;
    let writer = CompletionWriter { engine: api.engine.clone(), envelope, choices, choices_each };
    let work = Work::Generate { prompts, options: Box::new(options) };
    Ok(Job { work, writer: Box::new(writer), streams })
}

struct CompletionWriter {
    engine: SharedEngine,
    envelope: Envelope,
    /// Those of the first prompt, then those of the second.
    choices: Vec<Choice>,
    choices_each: usize,
}

struct Choice {
    unsent: WireChoice,
    first_token: u32,
    /// Where the next token starts in the text, in characters.
    offset: usize,
}

#[derive(Serialize)]
struct WireChoice {
    index: usize,
    text: String,
    logprobs: Option<WireLogprobs>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
    finish_reason: Option<&'static str>,
}

/// A prompt's first token has no probability, so its entries are null.
#[derive(Default, Serialize)]
struct WireLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<Top>>,
    text_offset: Vec<usize>,
}

/// An object from tokens to log-probabilities, the likeliest first.
struct Top(Vec<(String, f32)>);

impl Serialize for Top {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(token, logprob)| (token, logprob)))
    }
}

impl Writer for CompletionWriter {
    fn push(&mut self, event: Event) -> Vec<String> {
        let (Event::Token { prompt, choice, .. }
        | Event::PromptLogprobs { prompt, choice, .. }
        | Event::Done { prompt, choice, .. }) = event
        else {
            return Vec::new();
        };
        let choice = &mut self.choices[prompt * self.choices_each + choice];
        match event {
            Event::PromptLogprobs { logprobs, .. } => choice.score_prompt(&logprobs, &self.engine),
            Event::Token { id, text, logprobs, .. } => {
                choice.unsent.text += &text;
                choice.unsent.token_ids.iter_mut().for_each(|ids| ids.push(id));
                let spelling = Spelling::of(id, &self.engine);
                let characters = count_characters(&spelling.bytes);
                choice.score(spelling.token, logprobs.as_ref(), &self.engine);
                choice.offset += characters;
            }
            Event::Done { reply, .. } => {
                choice.unsent.finish_reason = Some(finish_reason(reply.finish_reason));
            }
            _ => {}
        }
        self.envelope.streams.then(|| self.envelope.chunk(choice.take())).into_iter().collect()
    }

    fn finish(&mut self, usage: Usage) -> Option<String> {
        let choices: Vec<_> = self.choices.iter_mut().map(Choice::take).collect();
        self.envelope.finish(&choices, usage)
    }
}

impl Choice {
    fn take(&mut self) -> WireChoice {
        let unsent = &mut self.unsent;
        WireChoice {
            text: mem::take(&mut unsent.text),
            logprobs: unsent.logprobs.as_mut().map(mem::take),
            token_ids: unsent.token_ids.as_mut().map(mem::take),
            ..*unsent
        }
    }

    /// Lists the prompt's tokens, while the unsent text is its echo.
    fn score_prompt(&mut self, scored: &[Logprobs], engine: &SharedEngine) {
        let echo = self.unsent.text.clone();
        let length = echo.chars().count();
        let rest = scored.iter().map(|logprobs| (logprobs.id, Some(logprobs)));
        for (id, logprobs) in [(self.first_token, None)].into_iter().chain(rest) {
            let Spelling { token, bytes } = Spelling::of(id, engine);
            self.score(token, logprobs, engine);
            // A beginning-of-sequence token is not in the text.
            if logprobs.is_some() || echo.as_bytes().starts_with(&bytes) {
                self.offset = length.min(self.offset + count_characters(&bytes));
            }
        }
        self.offset = length;
    }

    fn score(&mut self, token: String, logprobs: Option<&Logprobs>, engine: &SharedEngine) {
        let Some(listed) = &mut self.unsent.logprobs else { return };
        listed.top_logprobs.push(logprobs.map(|chosen| {
            let spelt = |other: &Logprob| (Spelling::of(other.id, engine).token, other.logprob);
            let mut top = Vec::<(String, f32)>::new();
            // The chosen token is always listed, and no key twice.
            for entry in chosen.top.iter().map(spelt).chain([(token.clone(), chosen.logprob)]) {
                if top.iter().all(|(listed, _)| *listed != entry.0) {
                    top.push(entry);
                }
            }
            Top(top)
        }));
        listed.token_logprobs.push(logprobs.map(|chosen| chosen.logprob));
        listed.text_offset.push(self.offset);
        listed.tokens.push(token);
    }
}

/// The characters that start in some bytes of UTF-8.
fn count_characters(bytes: &[u8]) -> usize {
    bytes.iter().filter(|byte| !(0x80..0xc0).contains(*byte)).count()
}
