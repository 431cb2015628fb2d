//! The simple way in: one caller, and one batch at a time.

use crate::tokenizer::Transcript;
use crate::{
    Embedding, Event, Generation, Intake, Message, Model, Options, Prompt, Scheduler, TextFiles,
};

/// A model with its tokenizer, for one caller. Several callers share a [`Scheduler`].
#[derive(Debug)]
pub struct Generator<M> {
    scheduler: Scheduler<M>,
    transcript: Transcript,
}

impl<M: Model> Generator<M> {
    /// Takes a model whose sequences are empty.
    pub fn new(model: M, files: TextFiles) -> Self {
        Scheduler::new(model, files).into()
    }

    /// Starts replies to a batch of prompts, from empty caches. What the prompts start with alike
    /// is computed once, if the model can share it.
    pub fn generate(
        &mut self,
        prompts: &[Prompt],
        options: &Options,
    ) -> Result<Generation<'_, M>, M::Error> {
        let request = self.intake().replies(prompts, options)?;
        self.clear()?;
        Ok(Generation::new(&mut self.scheduler, request))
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
        let intake = self.scheduler.intake();
        let tokens = intake.chat_tokens(messages, options, &mut self.transcript)?;
        let request = intake.replies(&[Prompt::ChatTokens(tokens.clone())], options)?;
        self.scheduler.keep_only(&tokens)?;
        Ok(Generation::new(&mut self.scheduler, request))
    }

    /// The embedding of each input, cut to `dimensions`. This empties the cache of a conversation.
    pub fn embed(
        &mut self,
        inputs: &[Prompt],
        dimensions: Option<usize>,
    ) -> Result<Vec<Embedding>, M::Error> {
        let request = self.intake().embeddings(inputs, dimensions)?;
        self.clear()?;
        let mut embeddings = vec![None; inputs.len()];
        for event in Generation::new(&mut self.scheduler, request) {
            if let Event::Embedding { prompt, embedding } = event? {
                embeddings[prompt] = Some(embedding);
            }
        }
        Ok(embeddings.into_iter().flatten().collect())
    }

    /// What tokenizes its prompts.
    pub fn intake(&self) -> &Intake {
        self.scheduler.intake()
    }

    /// The tokenizer and the template.
    pub fn files(&self) -> &TextFiles {
        self.intake().files()
    }

    /// The model.
    pub fn model(&self) -> &M {
        self.scheduler.model()
    }

    /// Empties every sequence and lends out the model, which must be left as empty.
    pub fn clear(&mut self) -> Result<&mut M, M::Error> {
        self.scheduler.clear()
    }

    /// The scheduler underneath, idle, and with all that it has cached.
    pub fn into_scheduler(mut self) -> Scheduler<M> {
        self.scheduler.cancel_all();
        self.scheduler
    }
}

impl<M> From<Scheduler<M>> for Generator<M> {
    fn from(scheduler: Scheduler<M>) -> Self {
        Self { scheduler, transcript: Transcript::default() }
    }
}
