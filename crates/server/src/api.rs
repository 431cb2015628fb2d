//! From a request's bytes to work for the engine, with no HTTP.

use std::sync::mpsc;

use axum::http::StatusCode;
use headspan_engine::text::Event;
use headspan_engine::{Error as EngineError, SharedEngine, Ticket};
use serde_json::{Value, json};

use crate::error::{ApiError, Result};
use crate::limits;
use crate::wire::{self, Fields, Job, Usage, Work, Writer};

/// OpenAI's API on one model. Clones share it, and any number of threads may call it at once.
#[derive(Debug, Clone)]
pub struct Api {
    pub(crate) engine: SharedEngine,
    pub(crate) model: String,
    created: u64,
}

/// A whole response.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Answer {
    /// Its HTTP status.
    pub status: u16,
    /// One line of JSON. Unless the status is 200, it holds OpenAI's `error` object.
    pub body: String,
}

/// What reads the requests of one route.
pub(crate) type Reader = fn(&Api, &mut Fields) -> Result<Job>;

/// The routes that take a body.
pub(crate) const ROUTES: [(&str, Reader); 5] = [
    ("/v1/chat/completions", wire::chat::read),
    ("/v1/completions", wire::completions::read),
    ("/v1/embeddings", wire::embeddings::read),
    ("/tokenize", wire::tokens::tokenize),
    ("/detokenize", wire::tokens::detokenize),
];

/// A request that the engine has taken. Dropping it cancels the rest of its work.
pub(crate) struct Running {
    pub(crate) writer: Box<dyn Writer>,
    pub(crate) streams: bool,
    pub(crate) usage: Usage,
    /// The replies or embeddings that are still to come.
    unfinished: usize,
    logprobs: usize,
    _ticket: Option<Ticket>,
}

impl Api {
    /// Serves `engine` under the name `model`.
    pub fn new(engine: SharedEngine, model: impl Into<String>) -> Self {
        Self { engine, model: model.into(), created: wire::now() }
    }

    /// Answers a `POST` of the JSON `body` to a `route` such as `/v1/chat/completions`, and waits
    /// for the end of the reply. A request to stream is answered whole.
    pub fn answer(&self, route: &str, body: &[u8]) -> Answer {
        match self.try_answer(route, body) {
            Ok(body) => Answer { status: StatusCode::OK.as_u16(), body },
            Err(error) => Answer { status: error.status.as_u16(), body: error.body() },
        }
    }

    fn try_answer(&self, route: &str, body: &[u8]) -> Result<String> {
        let Some(&(_, read)) = ROUTES.iter().find(|(path, _)| *path == route) else {
            return Err(no_route());
        };
        let mut fields = self.fields(body)?;
        fields.remove("stream");
        let (sender, events) = mpsc::channel();
        let mut running =
            self.start(read(self, &mut fields)?, move |event| drop(sender.send(event)))?;
        while !running.is_finished() {
            running.push(events.recv().ok())?;
        }
        Ok(running.writer.finish(running.usage).unwrap_or_default())
    }

    /// The fields of a request for this model.
    pub(crate) fn fields(&self, body: &[u8]) -> Result<Fields> {
        let fields = limits::parse_request(body);
        let mut fields =
            Fields::new(fields.map_err(|fault| ApiError::invalid(format!("the body {fault}")))?);
        if let Some(model) = fields.take::<String>("model")?.filter(|model| !model.is_empty()) {
            self.check_model(&model)?;
        }
        Ok(fields)
    }

    pub(crate) fn check_model(&self, asked: &str) -> Result<()> {
        if asked != self.model {
            let message = format!("the model `{asked}` does not exist: this is `{}`", self.model);
            return Err(ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message));
        }
        Ok(())
    }

    /// The model's entry in `/v1/models`.
    pub(crate) fn model_card(&self) -> Value {
        json!({"id": self.model, "object": "model", "created": self.created, "owned_by": "headspan",
            "max_model_len": self.engine.limits().context})
    }

    /// Queues a job. Its events reach `sink` on the engine's thread, so that must not block.
    pub(crate) fn start(
        &self,
        job: Job,
        sink: impl FnMut(Result<Event, EngineError>) + Send + 'static,
    ) -> Result<Running> {
        let (unfinished, ticket) = match job.work {
            Work::Nothing => (0, None),
            Work::Generate { prompts, options } => {
                let replies = prompts.len() * options.choices.unwrap_or(1);
                (replies, Some(self.engine.submit(&prompts, &options, sink)?))
            }
            Work::Embed { inputs, dimensions } => {
                (inputs.len(), Some(self.engine.submit_embeddings(&inputs, dimensions, sink)?))
            }
        };
        let (writer, streams, usage) = (job.writer, job.streams, Usage::default());
        Ok(Running { writer, streams, usage, unfinished, logprobs: 0, _ticket: ticket })
    }
}

pub(crate) fn no_route() -> ApiError {
    let routes = ROUTES.map(|(path, _)| path).join(", ");
    let message = format!("there is no such route: requests go to {routes}");
    ApiError::new(StatusCode::NOT_FOUND, "route_not_found", message)
}

impl Running {
    pub(crate) fn is_finished(&self) -> bool {
        self.unfinished == 0
    }

    /// Takes the sink's next event, or `None` if it has closed, and gives the chunks to stream.
    pub(crate) fn push(
        &mut self,
        event: Option<Result<Event, EngineError>>,
    ) -> Result<Vec<String>> {
        let event = event.unwrap_or(Err(EngineError::Ended))?;
        match &event {
            Event::Token { logprobs, .. } => {
                self.usage.completion_tokens += 1;
                if !self.streams {
                    self.logprobs += logprobs.as_ref().map_or(0, |token| token.top.len() + 1);
                }
            }
            Event::Done { choice, reply, .. } => {
                self.unfinished -= 1;
                // The choices share their prompt.
                if *choice == 0 {
                    self.usage.prompt_tokens += reply.prompt_tokens.len();
                    self.usage.cached_tokens += reply.cached_tokens;
                }
            }
            Event::Embedding { embedding, .. } => {
                self.unfinished -= 1;
                self.usage.prompt_tokens += embedding.tokens;
            }
            _ => {}
        }
        limits::check("logprobs", self.logprobs, limits::MAX_LOGPROBS, "entries without `stream`")?;
        Ok(self.writer.push(event))
    }
}
