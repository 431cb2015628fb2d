//! The loop that feeds a batch its own samples.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::mem;
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::sampling::{Noise, Sampler};
use crate::stream::{Decoder, StopFilter};
use crate::{Error, Feed, Generator, Model, Options, Tokenizer, Wanted};

/// Why a reply ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FinishReason {
    /// At an end token or a stop string.
    Stop,
    /// At the most tokens allowed, or at the end of the context.
    Length,
}

/// A finished reply.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Reply {
    /// The prompt, as the model saw it.
    pub prompt_tokens: Vec<u32>,
    /// How many of those were in the cache already.
    pub cached_tokens: usize,
    /// Every token that was sampled, those of the end or the stop string included.
    pub tokens: Vec<u32>,
    /// The text, without special tokens or the stop string. Empty if there is no tokenizer.
    pub text: String,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// The time to the first token.
    pub prefill_time: Duration,
    /// The time from the first token to the last.
    pub decode_time: Duration,
}

/// Progress on the reply to one prompt.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// One more token.
    #[non_exhaustive]
    Token {
        /// The prompt's index.
        prompt: usize,
        /// The token.
        id: u32,
        /// The text that it settles, often its own and sometimes none. These join to the whole.
        text: String,
    },
    /// The reply has ended.
    #[non_exhaustive]
    Done {
        /// The prompt's index.
        prompt: usize,
        /// All of it.
        reply: Reply,
    },
}

impl Event {
    /// The index of the prompt that this is about.
    pub const fn prompt(&self) -> usize {
        match *self {
            Self::Token { prompt, .. } | Self::Done { prompt, .. } => prompt,
        }
    }
}

/// Replies in the making, as an iterator of events. Work is done only on demand, so dropping it
/// cancels the rest.
#[derive(Debug)]
#[must_use = "a generation does nothing until it is iterated"]
pub struct Generation<'a, M> {
    generator: &'a mut Generator<M>,
    rules: Rules,
    waiting: VecDeque<Draft>,
    /// By sequence.
    running: Vec<Option<Draft>>,
    events: VecDeque<Event>,
}

#[derive(Debug)]
struct Rules {
    sampler: Sampler,
    end_ids: Vec<u32>,
    stop: Vec<String>,
}

#[derive(Debug)]
struct Draft {
    prompt: usize,
    reply: Reply,
    max_tokens: usize,
    noise: Noise,
    decoder: Decoder,
    stop_filter: StopFilter,
}

impl<'a, M: Model> Generation<'a, M> {
    /// Each sequence's cache must hold a proper prefix of the first prompt that it will get.
    pub(crate) fn new(
        generator: &'a mut Generator<M>,
        prompts: Vec<Vec<u32>>,
        options: &Options,
    ) -> Result<Self, Error> {
        let (files, limits) = (&generator.files, generator.model.limits());
        let with_text = files.tokenizer.as_ref().map_or(usize::MAX, Tokenizer::vocabulary);
        let sampler = Sampler::new(options.sampling, files, with_text.min(limits.vocabulary))?;
        let mut end_ids = files.end_ids.clone();
        for stop in &options.stop {
            if stop.is_empty() {
                let (option, expected) = ("a stop string", "some text");
                return Err(Error::Option { option, expected, value: "empty".into() });
            }
            // Special tokens never reach the text.
            end_ids.extend(files.tokenizer()?.special_id(stop));
        }

        let seed = options.seed.unwrap_or_else(|| RandomState::new().hash_one(0));
        let mut copies = HashMap::new();
        let mut waiting = VecDeque::new();
        for (index, prompt) in prompts.iter().enumerate() {
            let copy = *copies.entry(prompt).and_modify(|copy| *copy += 1).or_insert(0);
            // The last token of a reply is never fed, so it needs no place.
            let room = limits.context - prompt.len() + 1;
            let decoder = files.tokenizer.as_ref().map(|t| Decoder::after(prompt, t));
            waiting.push_back(Draft {
                prompt: index,
                reply: Reply::to(prompt.clone()),
                max_tokens: options.max_tokens.map_or(room, |max| max.min(room)),
                noise: Noise::new(seed, copy),
                decoder: decoder.transpose()?.unwrap_or_default(),
                stop_filter: StopFilter::default(),
            });
        }
        let mut events = VecDeque::new();
        if options.max_tokens == Some(0) {
            events.extend(waiting.drain(..).map(Draft::done));
        }

        let sequences = prompts.len().min(limits.sequences.max(1));
        generator.cached.resize(generator.cached.len().max(sequences), Vec::new());
        let rules = Rules { sampler, end_ids, stop: options.stop.clone() };
        let running = (0..sequences).map(|_| None).collect();
        Ok(Self { generator, rules, waiting, running, events })
    }

    /// Runs to the end, and gives the replies in the order of their prompts.
    pub fn replies(self) -> Result<Vec<Reply>, M::Error> {
        let mut replies = Vec::new();
        for event in self {
            if let Event::Done { prompt, reply } = event? {
                replies.push((prompt, reply));
            }
        }
        replies.sort_by_key(|&(prompt, _)| prompt);
        Ok(replies.into_iter().map(|(_, reply)| reply).collect())
    }

    /// Only the pieces of text, which suits a single prompt.
    pub fn text(self) -> impl Iterator<Item = Result<String, M::Error>> {
        self.filter_map(|event| match event {
            Ok(Event::Token { text, .. }) if !text.is_empty() => Some(Ok(text)),
            Ok(_) => None,
            Err(error) => Some(Err(error)),
        })
    }

    /// Samples one token for each running reply, after giving free sequences to waiting ones.
    fn step(&mut self) -> Result<(), M::Error> {
        for (draft, cached) in self.running.iter_mut().zip(&self.generator.cached) {
            if draft.is_none()
                && let Some(next) = self.waiting.pop_front()
            {
                draft.insert(next).reply.cached_tokens = cached.len();
            }
        }
        let running = self.running.iter().enumerate();
        let feeds: Vec<_> = running
            .filter_map(|(sequence, draft)| {
                Some(Feed { sequence, tokens: draft.as_ref()?.unfed() })
            })
            .collect();
        if feeds.is_empty() {
            return Ok(());
        }
        let start = Instant::now();
        let sampler = self.rules.sampler;
        let candidates =
            self.generator.model.feed(&feeds, Wanted::new(sampler.below, sampler.top_k))?;
        for feed in &feeds {
            self.generator.cached[feed.sequence].extend(feed.tokens);
        }

        let mut candidates = candidates.into_iter();
        for (sequence, place) in self.running.iter_mut().enumerate() {
            let Some(draft) = place else { continue };
            let position = draft.reply.prompt_tokens.len() + draft.reply.tokens.len();
            let id =
                sampler.pick(candidates.next().into_iter().flatten(), draft.noise, position)?;
            let tokenizer = self.generator.files.tokenizer.as_ref();
            let (text, ended) = draft.push(id, start.elapsed(), &self.rules, tokenizer)?;
            self.events.push_back(Event::Token { prompt: draft.prompt, id, text });
            if ended {
                self.events.extend(place.take().map(Draft::done));
                if !self.waiting.is_empty() {
                    self.generator.truncate(sequence, 0)?;
                }
            }
        }
        Ok(())
    }
}

impl<M: Model> Iterator for Generation<'_, M> {
    type Item = Result<Event, M::Error>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.events.is_empty()
            && let Err(error) = self.step()
        {
            mem::take(&mut self.running);
            self.events.clear();
            return Some(Err(error));
        }
        self.events.pop_front().map(Ok)
    }
}

impl Reply {
    fn to(prompt_tokens: Vec<u32>) -> Self {
        Self {
            prompt_tokens,
            cached_tokens: 0,
            tokens: Vec::new(),
            text: String::new(),
            finish_reason: FinishReason::Length,
            prefill_time: Duration::ZERO,
            decode_time: Duration::ZERO,
        }
    }
}

impl Draft {
    fn unfed(&self) -> &[u32] {
        match self.reply.tokens.len() {
            0 => &self.reply.prompt_tokens[self.reply.cached_tokens..],
            len => &self.reply.tokens[len - 1..],
        }
    }

    /// Adds a token, and gives the text that it settles and whether the reply has ended.
    fn push(
        &mut self,
        id: u32,
        took: Duration,
        rules: &Rules,
        tokenizer: Option<&Tokenizer>,
    ) -> Result<(String, bool), Error> {
        let reply = &mut self.reply;
        match reply.tokens.len() {
            0 => reply.prefill_time = took,
            _ => reply.decode_time += took,
        }
        reply.tokens.push(id);
        let is_end = rules.end_ids.contains(&id);
        let last = is_end || reply.tokens.len() == self.max_tokens;
        let decoded = tokenizer.map(|t| self.decoder.push((!is_end).then_some(id), last, t));
        let decoded = decoded.transpose()?.unwrap_or_default();
        let (text, stopped) = self.stop_filter.push(&decoded, last, &rules.stop);
        reply.text += &text;
        if is_end || stopped {
            reply.finish_reason = FinishReason::Stop;
        }
        Ok((text, last || stopped))
    }

    fn done(self) -> Event {
        Event::Done { prompt: self.prompt, reply: self.reply }
    }
}
