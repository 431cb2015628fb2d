//! The routes, and a request's way from its body to its response.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, header};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router, middleware};
use futures_util::stream;
use headspan_engine::Error as EngineError;
use headspan_engine::text::Event;
use serde_json::json;
use tokio::sync::{mpsc, oneshot};
use tokio::task;

use super::body::BodyReader;
use super::log::{self, ErrorCode, Log};
use super::{ServerOptions, guard};
use crate::api::{self, Api, ROUTES, Reader, Running};
use crate::error::{ApiError, Result};
use crate::metrics::{self, Metrics};

pub(super) const HEALTH: &str = "/health";
pub(super) const METRICS: &str = "/metrics";
pub(super) const MODELS: &str = "/v1/models";

struct Shared {
    api: Api,
    metrics: Metrics,
    bodies: BodyReader,
}

pub(super) struct Routers {
    pub(super) regular: Router,
    /// For connections past the limit: the probes, and a refusal of all else.
    pub(super) crowded: Router,
}

pub(super) fn routers(api: Api, options: &ServerOptions) -> io::Result<Routers> {
    let (metrics, bodies) = (Metrics::new(&api), BodyReader::new(options.client_timeout));
    let shared = Arc::new(Shared { api, metrics, bodies });
    let mut regular = Router::new()
        .route(MODELS, get(models))
        .route(&format!("{MODELS}/{{*name}}"), get(model))
        .fallback(async || api::no_route());
    for (path, read) in ROUTES {
        let handler =
            move |State(shared), Extension(log), request| answer(shared, read, log, request);
        regular = regular.route(path, post(handler));
    }
    regular = regular.method_not_allowed_fallback(async || {
        let message = "this route does not take that method";
        ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
    });
    if let Some(key) = &options.api_key {
        regular = regular.layer(middleware::from_fn_with_state(key.clone(), guard::check_key));
    }
    let crowded = Router::new().fallback(async || {
        ApiError::unavailable("too_many_connections", "the server has too many connections")
    });

    let complete = |router: Router<Arc<Shared>>| -> io::Result<Router> {
        let mut router = router.route(HEALTH, get(health)).route(METRICS, get(metrics_page));
        if !options.allowed_origins.is_empty() {
            router = router.layer(guard::cors(&options.allowed_origins)?);
        }
        Ok(router.layer(middleware::from_fn(log::log)).with_state(shared.clone()))
    };
    Ok(Routers { regular: complete(regular)?, crowded: complete(crowded)? })
}

async fn health(State(shared): State<Arc<Shared>>) -> Result<Response> {
    match shared.api.engine.is_running() {
        true => Ok(json_response(json!({"status": "ok"}).to_string())),
        false => Err(EngineError::Ended.into()),
    }
}

async fn metrics_page(State(shared): State<Arc<Shared>>) -> Response {
    ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], shared.metrics.text()).into_response()
}

async fn models(State(shared): State<Arc<Shared>>) -> Response {
    json_response(json!({"object": "list", "data": [shared.api.model_card()]}).to_string())
}

async fn model(State(shared): State<Arc<Shared>>, Path(name): Path<String>) -> Result<Response> {
    shared.api.check_model(&name)?;
    Ok(json_response(shared.api.model_card().to_string()))
}

/// When a client goes away, hyper drops this future or its stream, which cancels the work.
async fn answer(shared: Arc<Shared>, read: Reader, log: Log, request: Request) -> Result<Response> {
    let body = shared.bodies.read(request).await?;
    let mut observe = shared.metrics.observer(log.line().arrived);
    // Unbounded, so that the engine never waits for a client. The length of the replies bounds it.
    let (sender, events) = mpsc::unbounded_channel();
    let running = off_thread(move || {
        // Moved here whole, so that its memory is counted until it is parsed.
        let body = body;
        let job = read(&shared.api, &mut shared.api.fields(&body.bytes)?)?;
        shared.api.start(job, move |event| {
            event.iter().for_each(&mut observe);
            drop(sender.send(event));
        })
    });
    let mut exchange = Exchange { running: running.await?, events, log };
    if exchange.running.streams {
        return Ok(exchange.stream());
    }
    while !exchange.running.is_finished() {
        exchange.next().await?;
    }
    let mut running = exchange.running;
    off_thread(move || Ok(json_response(running.writer.finish(running.usage).unwrap_or_default())))
        .await
}

/// Runs `work` on a parsing thread, unless its client has gone by the time that one is free.
async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, result) = oneshot::channel();
    task::spawn_blocking(move || {
        if !sender.is_closed() {
            drop(sender.send(work()));
        }
    });
    result.await.unwrap_or_else(|_| Err(ApiError::internal("handling this request crashed")))
}

/// A running request, and the events that it has not read yet.
struct Exchange {
    running: Running,
    events: mpsc::UnboundedReceiver<Result<Event, EngineError>>,
    log: Log,
}

impl Exchange {
    async fn next(&mut self) -> Result<Vec<String>> {
        let chunks = self.running.push(self.events.recv().await);
        self.log.line().usage = self.running.usage;
        chunks
    }

    fn stream(mut self) -> Response {
        self.log.line().streaming = true;
        let unsent = VecDeque::from(self.running.writer.open());
        let chunks = stream::unfold((Some(self), unsent), |(mut exchange, mut unsent)| async {
            while unsent.is_empty() {
                exchange = exchange?.refill(&mut unsent).await;
            }
            let chunk = sse::Event::default().data(unsent.pop_front()?);
            Some((Ok::<_, Infallible>(chunk), (exchange, unsent)))
        });
        Sse::new(chunks).keep_alive(KeepAlive::new()).into_response()
    }

    /// Adds the chunks of the next event, and returns itself unless they are the last.
    async fn refill(mut self, unsent: &mut VecDeque<String>) -> Option<Self> {
        match self.next().await {
            Ok(chunks) => {
                unsent.extend(chunks);
                if !self.running.is_finished() {
                    return Some(self);
                }
                unsent.extend(self.running.writer.finish(self.running.usage));
            }
            Err(error) => {
                self.log.line().error = Some(error.code);
                unsent.push_back(error.body());
            }
        }
        unsent.push_back("[DONE]".into());
        self.log.line().streaming = false;
        None
    }
}

fn json_response(body: String) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body).into_response()
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let retry = (self.status == StatusCode::SERVICE_UNAVAILABLE)
            .then_some([(header::RETRY_AFTER, "1")]);
        (self.status, retry, Extension(ErrorCode(self.code)), json_response(self.body()))
            .into_response()
    }
}
