//! One reply in the making: from the model's outputs to tokens, text and the end.

use std::borrow::Cow;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use headspan_feed::{Values, Want};

use crate::grammar::Grammar;
use crate::logprobs::LogSoftmax;
use crate::sampling::{Noise, Penalties, Sampler, candidates};
use crate::stream::{Decoder, StopFilter};
use crate::{Error, Event, FinishReason, Options, Reply, TextFiles, Tokenizer};

/// OpenAI's limit.
const MAX_TOP_LOGPROBS: usize = 20;

/// The options of a request, checked, which all its replies share.
#[derive(Debug)]
pub(crate) struct Rules {
    files: Arc<TextFiles>,
    pub(crate) sampler: Sampler,
    seed: u64,
    end_ids: Vec<u32>,
    stop: Vec<String>,
    logprobs: Option<usize>,
    prompt_logprobs: Option<usize>,
    penalties: Option<Penalties>,
    pub(crate) grammar: Option<Grammar>,
}

impl Rules {
    /// Without the grammar, which is slow to compile and so comes after these checks.
    pub(crate) fn new(
        options: &Options,
        files: &Arc<TextFiles>,
        vocabulary: usize,
    ) -> Result<Self, Error> {
        let with_text = files.tokenizer.as_ref().map_or(usize::MAX, Tokenizer::vocabulary);
        let sampler = Sampler::new(options.sampling, files, with_text.min(vocabulary))?;
        let mut end_ids = if options.ignore_eos { Vec::new() } else { files.end_ids.clone() };
        for stop in &options.stop {
            if stop.is_empty() {
                let (option, expected) = ("a stop string", "some text");
                return Err(Error::Option { option, expected, value: "empty".into() });
            }
            // Special tokens never reach the text.
            end_ids.extend(files.tokenizer()?.special_id(stop));
        }
        let Options { logprobs, prompt_logprobs, .. } = *options;
        if let Some(top) = logprobs.max(prompt_logprobs).filter(|&top| top > MAX_TOP_LOGPROBS) {
            let (option, expected) = ("the number of top log-probabilities", "at most 20");
            return Err(Error::Option { option, expected, value: top.to_string() });
        }
        Ok(Self {
            files: files.clone(),
            sampler,
            seed: options.seed.unwrap_or_else(|| RandomState::new().hash_one(0)),
            end_ids,
            stop: options.stop.clone(),
            logprobs,
            prompt_logprobs,
            penalties: Penalties::new(options, files, vocabulary)?,
            grammar: None,
        })
    }
}

/// Which reply of a request one is.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Place {
    pub(crate) prompt: usize,
    pub(crate) choice: usize,
    /// How many earlier replies of the request follow the same tokens.
    pub(crate) copy: usize,
}

/// Writes one reply.
#[derive(Debug)]
pub(crate) struct Writer {
    pub(crate) rules: Arc<Rules>,
    pub(crate) reply: Reply,
    pub(crate) max_tokens: usize,
    pub(crate) noise: Noise,
    pub(crate) has_ended: bool,
    place: Place,
    penalties: Option<Penalties>,
    grammar: Option<Grammar>,
    decoder: Decoder,
    stop_filter: StopFilter,
}

impl Writer {
    pub(crate) fn new(
        rules: &Arc<Rules>,
        prompt: &[u32],
        place: Place,
        max_tokens: usize,
        decoder: Decoder,
    ) -> Self {
        let grammar = rules.grammar.as_ref().zip(rules.files.tokenizer.as_ref());
        Self {
            rules: rules.clone(),
            reply: Reply::to(prompt.to_vec()),
            max_tokens,
            noise: Noise::new(rules.seed, place.copy),
            has_ended: max_tokens == 0 && rules.prompt_logprobs.is_none(),
            place,
            penalties: rules.penalties.as_ref().map(|penalties| penalties.after(prompt)),
            grammar: grammar.map(|(grammar, tokenizer)| grammar.after(prompt, tokenizer)),
            decoder,
            stop_filter: StopFilter::default(),
        }
    }

    /// The position of the first token whose output is still needed.
    pub(crate) fn next_position(&self) -> usize {
        let Reply { prompt_tokens, tokens, prompt_logprobs, .. } = &self.reply;
        match self.is_scoring() {
            true => prompt_logprobs.len(),
            false => prompt_tokens.len() + tokens.len() - 1,
        }
    }

    /// The least that will do for the `last` tokens of an input.
    pub(crate) fn want(&self, last: usize) -> Want {
        let Sampler { top_k, below, .. } = self.rules.sampler;
        let needs_all = self.is_scoring()
            || self.rules.logprobs.is_some()
            || self.penalties.is_some()
            || self.grammar.is_some();
        match top_k {
            Some(k) if !needs_all => Want::Top { last, k, below },
            _ => Want::Logits { last },
        }
    }

    /// Takes the output at the [next position](Self::next_position). Gives the token that it adds
    /// to the reply, unless it is still in the prompt.
    pub(crate) fn take(
        &mut self,
        values: &Values<'_>,
        events: &mut Vec<Event>,
    ) -> Result<Option<u32>, Error> {
        let (Place { prompt, choice, .. }, position) = (self.place, self.next_position() + 1);
        let sampler = self.rules.sampler;
        let (id, logprobs) = match values {
            Values::Top(top) => (sampler.pick(top.iter().copied(), self.noise, position)?, None),
            Values::Logits(logits) => {
                let logprobs = |id, top| {
                    LogSoftmax::new(logits).map(|all| all.logprobs(id, top, sampler.below))
                };
                if let Some(top) = self.rules.prompt_logprobs.filter(|_| self.is_scoring()) {
                    if let Some(&id) = self.reply.prompt_tokens.get(position) {
                        self.reply.prompt_logprobs.push(logprobs(id, top)?);
                        return Ok(None);
                    }
                    let logprobs = self.reply.prompt_logprobs.clone();
                    events.push(Event::PromptLogprobs { prompt, choice, logprobs });
                    if self.max_tokens == 0 {
                        self.has_ended = true;
                        return Ok(None);
                    }
                }
                let id = self.sample(logits, position)?;
                (id, self.rules.logprobs.map(|top| logprobs(id, top)).transpose()?)
            }
            Values::Chosen(_) | Values::Hidden(_) => return Err(Error::WrongOutput),
        };
        let text = self.push(id)?;
        self.reply.logprobs.extend(logprobs.clone());
        events.push(Event::Token { prompt, choice, id, text, logprobs });
        Ok(Some(id))
    }

    pub(crate) fn done(self) -> Event {
        Event::Done { prompt: self.place.prompt, choice: self.place.choice, reply: self.reply }
    }

    fn is_scoring(&self) -> bool {
        self.rules.prompt_logprobs.is_some() && self.reply.tokens.is_empty()
    }

    fn sample(&mut self, logits: &[f32], position: usize) -> Result<u32, Error> {
        let (sampler, mut logits) = (self.rules.sampler, Cow::Borrowed(logits));
        if let Some(penalties) = &self.penalties {
            penalties.apply(logits.to_mut());
        }
        let all = candidates(&logits).take(sampler.below);
        match self.grammar.as_mut().map(Grammar::allowed).transpose()? {
            Some(mask) => sampler.pick(all.filter(|c| mask.is_allowed(c.id)), self.noise, position),
            None => sampler.pick(all, self.noise, position),
        }
    }

    /// Adds a token, and gives the text that it settles.
    fn push(&mut self, id: u32) -> Result<String, Error> {
        let (rules, reply) = (&self.rules, &mut self.reply);
        reply.tokens.push(id);
        if let Some(penalties) = &mut self.penalties {
            penalties.push(id);
        }
        let is_complete = self.grammar.as_mut().map_or(Ok(false), |grammar| grammar.push(id))?;
        let is_end = rules.end_ids.contains(&id);
        let last = is_end || is_complete || reply.tokens.len() == self.max_tokens;
        let tokenizer = rules.files.tokenizer.as_ref();
        let decoded = tokenizer.map(|t| self.decoder.push((!is_end).then_some(id), last, t));
        let decoded = decoded.transpose()?.unwrap_or_default();
        let (text, stopped) = self.stop_filter.push(&decoded, last, &rules.stop);
        reply.text += &text;
        if is_end || is_complete || stopped {
            reply.finish_reason = FinishReason::Stop;
        }
        self.has_ended = last || stopped;
        Ok(text)
    }
}
