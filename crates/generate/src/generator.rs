//! From prompts and options to a running generation.

use crate::generation::Generation;
use crate::tokenizer::Transcript;
use crate::{Chat, Error, Message, Model, Role, Sampling, TextFiles};

/// What a reply follows.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Prompt {
    /// A conversation, which the model's chat template writes out.
    Chat(Vec<Message>),
    /// Text to continue.
    Raw(String),
    /// Token ids to continue. This needs no tokenizer.
    Tokens(Vec<u32>),
}

impl From<&str> for Prompt {
    /// A conversation of one message from the user.
    fn from(message: &str) -> Self {
        Self::Chat(vec![Message::new(Role::User, message)])
    }
}

/// How to reply. The default is the model's own.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Options {
    /// The most tokens in a reply. Without it, a reply may fill the context.
    pub max_tokens: Option<usize>,
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// Makes sampling repeat. A prompt's reply does not depend on the other prompts of its batch,
    /// except that copies of one prompt are sampled independently. Every CPU draws the same.
    pub seed: Option<u64>,
    /// A reply ends just before the first of these.
    pub stop: Vec<String>,
    /// Turns a reasoning model's reasoning on or off.
    pub thinking: Option<bool>,
}

/// A model with its tokenizer, and a record of what its caches hold.
#[derive(Debug)]
pub struct Generator<M> {
    pub(crate) model: M,
    pub(crate) files: TextFiles,
    /// The tokens in each sequence that has been used.
    pub(crate) cached: Vec<Vec<u32>>,
    transcript: Transcript,
}

impl<M: Model> Generator<M> {
    /// Takes a model whose sequences are empty.
    pub fn new(model: M, files: TextFiles) -> Self {
        Self { model, files, cached: Vec::new(), transcript: Transcript::default() }
    }

    /// Starts replies to a batch of prompts, from empty caches.
    pub fn generate(
        &mut self,
        prompts: &[Prompt],
        options: &Options,
    ) -> Result<Generation<'_, M>, M::Error> {
        let prompts = prompts.iter().map(|prompt| self.tokens(prompt, options));
        let prompts = prompts.collect::<Result<_, _>>()?;
        self.clear()?;
        Ok(Generation::new(self, prompts, options)?)
    }

    /// Starts the next reply of a conversation, computing only what the cache does not hold.
    ///
    /// A template may rewrite earlier turns, as Qwen3's does by dropping their reasoning, so what
    /// is kept is the longest prefix of tokens that is still the same.
    pub fn converse(
        &mut self,
        messages: &[Message],
        options: &Options,
    ) -> Result<Generation<'_, M>, M::Error> {
        let prompt = self.chat_tokens(messages, options)?;
        // The last token is computed in any case, for its logits.
        let reusable = &prompt[..prompt.len() - 1];
        let cached = self.cached.first().into_iter().flatten();
        self.truncate(0, cached.zip(reusable).take_while(|(a, b)| a == b).count())?;
        Ok(Generation::new(self, vec![prompt], options)?)
    }

    /// The tokenizer and the template.
    pub fn files(&self) -> &TextFiles {
        &self.files
    }

    /// The model.
    pub fn model(&self) -> &M {
        &self.model
    }

    /// Empties every sequence and lends out the model, which must be left as empty.
    pub fn clear(&mut self) -> Result<&mut M, M::Error> {
        (0..self.cached.len()).try_for_each(|sequence| self.truncate(sequence, 0))?;
        Ok(&mut self.model)
    }

    pub(crate) fn truncate(&mut self, sequence: usize, len: usize) -> Result<(), M::Error> {
        if let Some(cached) = self.cached.get_mut(sequence).filter(|cached| cached.len() > len) {
            self.model.truncate(sequence, len)?;
            cached.truncate(len);
        }
        Ok(())
    }

    fn tokens(&mut self, prompt: &Prompt, options: &Options) -> Result<Vec<u32>, Error> {
        let limits = self.model.limits();
        let tokens = match prompt {
            Prompt::Chat(messages) => return self.chat_tokens(messages, options),
            Prompt::Tokens(tokens) => tokens.clone(),
            Prompt::Raw(text) => {
                let tokenizer = self.files.tokenizer()?;
                tokenizer.check_size(text, 0, limits.context)?;
                tokenizer.encode(text)?
            }
        };
        limits.check(&tokens).map(|()| tokens)
    }

    fn chat_tokens(&mut self, messages: &[Message], options: &Options) -> Result<Vec<u32>, Error> {
        let (chat, limits) = (Chat::new(messages).thinking(options.thinking), self.model.limits());
        let tokens = self.transcript.update(&self.files, &chat, limits.context)?.tokens;
        limits.check(&tokens).map(|()| tokens)
    }
}
