//! From prompts and options to a request. This is slow, so it runs on the caller's thread.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use crate::grammar::{Compiler, Grammar};
use crate::scheduler::{Goal, Task};
use crate::stream::Decoder;
use crate::tokenizer::Transcript;
use crate::writer::{Place, Rules, Writer};
use crate::{Chat, Error, Format, Limits, Message, Options, Prompt, TextFiles};

/// OpenAI's limit.
const MAX_CHOICES: usize = 128;

/// Makes the requests for one [`Scheduler`](crate::Scheduler): it renders, tokenizes, checks the
/// options and compiles any grammar. Its clones are cheap, and work on any thread.
#[derive(Debug, Clone)]
pub struct Intake {
    files: Arc<TextFiles>,
    limits: Limits,
    embedding_width: usize,
    compiler: Arc<OnceLock<Compiler>>,
}

/// Work that is ready to be [submitted](crate::Scheduler::submit).
#[derive(Debug)]
pub struct Request {
    pub(crate) tasks: Vec<Task>,
    /// Whether the replies end where the cache does, since they were promised no length.
    pub(crate) is_open_ended: bool,
}

impl Request {
    /// The number of its replies or embeddings.
    pub fn results(&self) -> usize {
        self.tasks.len()
    }

    /// The tokens that the cache must be able to hold: the longest prompt with its `max_tokens`.
    pub fn cache_tokens(&self) -> usize {
        let growth = |task: &Task| if self.is_open_ended { 0 } else { task.growth() };
        self.tasks.iter().map(|task| task.tokens.len() + growth(task)).max().unwrap_or(0)
    }
}

impl Intake {
    pub(crate) fn new(files: TextFiles, limits: Limits, embedding_width: usize) -> Self {
        Self { files: Arc::new(files), limits, embedding_width, compiler: Arc::default() }
    }

    /// The tokenizer and the template.
    pub fn files(&self) -> &TextFiles {
        &self.files
    }

    /// A prompt as the model will see it.
    ///
    /// # Errors
    /// If it is empty or too long, or the model lacks the tokenizer or template that it needs.
    pub fn tokenize(&self, prompt: &Prompt, options: &Options) -> Result<Vec<u32>, Error> {
        self.tokens(prompt, options, &mut Transcript::default())
    }

    /// A request for the replies to some prompts.
    ///
    /// # Errors
    /// If any prompt, an option or the format is wrong.
    pub fn replies(&self, prompts: &[Prompt], options: &Options) -> Result<Request, Error> {
        let mut transcript = Transcript::default();
        let tokenized = prompts.iter().map(|prompt| self.tokens(prompt, options, &mut transcript));
        let tokenized = tokenized.collect::<Result<Vec<_>, _>>()?;
        let choices = options.choices.unwrap_or(1);
        if !(1..=MAX_CHOICES).contains(&choices) {
            let (option, expected) = ("the number of choices", "from 1 to 128");
            return Err(Error::Option { option, expected, value: choices.to_string() });
        }
        let mut rules = Rules::new(options, &self.files, self.limits.vocabulary)?;
        if let Some(format) = &options.format {
            rules.grammar = Some(self.compile(format, rules.sampler.below)?);
        }

        let (rules, mut copies, mut tasks) = (Arc::new(rules), HashMap::new(), Vec::new());
        for (prompt, tokens) in tokenized.iter().enumerate() {
            // The last token of a reply is never fed, so it needs no place.
            let room = (self.limits.context - tokens.len()).saturating_add(1);
            let max_tokens = options.max_tokens.map_or(room, |max| max.min(room));
            let decoder = match (&prompts[prompt], &self.files.tokenizer) {
                (Prompt::Raw(_) | Prompt::Tokens(_), Some(t)) => Decoder::after(tokens, t)?,
                _ => Decoder::default(),
            };
            for choice in 0..choices {
                let copy = *copies.entry(tokens).and_modify(|copy| *copy += 1).or_insert(0);
                let place = Place { prompt, choice, copy };
                let writer = Writer::new(&rules, tokens, place, max_tokens, decoder.clone());
                tasks.push(Task::new(tokens.clone(), Goal::Reply(Box::new(writer))));
            }
        }
        Ok(Request { tasks, is_open_ended: options.max_tokens.is_none() })
    }

    /// A request for an [`Embedding`](crate::Embedding) of each input, cut to `dimensions`.
    ///
    /// # Errors
    /// If any input is wrong, or the model's hidden states are narrower than `dimensions`.
    pub fn embeddings(
        &self,
        inputs: &[Prompt],
        dimensions: Option<usize>,
    ) -> Result<Request, Error> {
        let width = self.embedding_width;
        let dimensions = dimensions.unwrap_or(width);
        if width == 0 {
            return Err(Error::NoHiddenStates);
        } else if !(1..=width).contains(&dimensions) {
            let (option, expected) = ("the number of dimensions", "from 1 to the model's width");
            return Err(Error::Option {
                option,
                expected,
                value: format!("{dimensions} of {width}"),
            });
        }
        let task = |(input, prompt)| {
            let goal = Goal::Embedding { input, dimensions, result: None };
            Ok(Task::new(self.tokenize(prompt, &Options::default())?, goal))
        };
        let tasks = inputs.iter().enumerate().map(task).collect::<Result<_, Error>>()?;
        Ok(Request { tasks, is_open_ended: false })
    }

    /// Encodes only what differs from the last conversation that `transcript` saw.
    pub(crate) fn chat_tokens(
        &self,
        messages: &[Message],
        options: &Options,
        transcript: &mut Transcript,
    ) -> Result<Vec<u32>, Error> {
        let chat = Chat::new(messages).thinking(options.thinking);
        let tokens = transcript.update(&self.files, &chat, self.limits.context)?.tokens;
        self.limits.check(&tokens).map(|()| tokens)
    }

    fn tokens(
        &self,
        prompt: &Prompt,
        options: &Options,
        transcript: &mut Transcript,
    ) -> Result<Vec<u32>, Error> {
        let tokens = match prompt {
            Prompt::Chat(messages) => return self.chat_tokens(messages, options, transcript),
            Prompt::Tokens(tokens) | Prompt::ChatTokens(tokens) => tokens.clone(),
            Prompt::Raw(text) => {
                let tokenizer = self.files.tokenizer()?;
                tokenizer.check_size(text, 0, self.limits.context)?;
                tokenizer.encode(text)?
            }
        };
        self.limits.check(&tokens).map(|()| tokens)
    }

    fn compile(&self, format: &Format, vocabulary: usize) -> Result<Grammar, Error> {
        if let Some(compiler) = self.compiler.get() {
            return compiler.compile(format);
        }
        let compiler = Compiler::new(self.files.tokenizer()?, vocabulary, &self.files.end_ids)?;
        self.compiler.get_or_init(|| compiler).compile(format)
    }
}
