//! One log line for each request. It holds nothing that a client wrote.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use axum::extract::Request;
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;

use super::routes::{HEALTH, METRICS, MODELS};
use crate::api::ROUTES;
use crate::wire::Usage;

/// What nginx logs when a client leaves before the end of its response.
const CLIENT_LEFT: u16 = 499;

/// A request's line, which is written when its last holder drops it: at the end of the response, or
/// when the client goes away.
#[derive(Clone)]
pub(super) struct Log(Arc<Mutex<Line>>);

pub(super) struct Line {
    method: &'static str,
    route: &'static str,
    pub(super) arrived: Instant,
    /// How the response began, if it has.
    status: Option<u16>,
    /// Its stream has begun and not ended.
    pub(super) streaming: bool,
    pub(super) error: Option<&'static str>,
    pub(super) usage: Usage,
}

/// The code of the error in a response.
#[derive(Clone, Copy)]
pub(super) struct ErrorCode(pub(super) &'static str);

impl Log {
    pub(super) fn line(&self) -> MutexGuard<'_, Line> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) async fn log(mut request: Request, next: Next) -> Response {
    let method = match *request.method() {
        Method::GET => "GET",
        Method::POST => "POST",
        Method::OPTIONS => "OPTIONS",
        Method::HEAD => "HEAD",
        _ => "-",
    };
    let mut routes = ROUTES.iter().map(|&(route, _)| route).chain([HEALTH, METRICS, MODELS]);
    let route = routes.find(|&route| request.uri().path().starts_with(route)).unwrap_or("-");
    let log = Log(Arc::new(Mutex::new(Line {
        method,
        route,
        arrived: Instant::now(),
        status: None,
        streaming: false,
        error: None,
        usage: Usage::default(),
    })));
    request.extensions_mut().insert(log.clone());
    let response = next.run(request).await;
    let mut line = log.line();
    line.status = Some(response.status().as_u16());
    line.error = response.extensions().get::<ErrorCode>().map(|code| code.0);
    drop(line);
    response
}

impl Drop for Line {
    fn drop(&mut self) {
        let Self { method, route, error, usage, .. } = *self;
        let status = self.status.filter(|_| !self.streaming).unwrap_or(CLIENT_LEFT);
        let seconds = self.arrived.elapsed().as_secs_f64();
        // Probes come every few seconds for ever.
        if [HEALTH, METRICS].contains(&route) && status == 200 {
            return tracing::debug!(target: "headspan_server", "{method} {route} {status}");
        }
        let Usage { prompt_tokens, cached_tokens, completion_tokens } = usage;
        tracing::info!(
            target: "headspan_server",
            prompt_tokens,
            cached_tokens,
            completion_tokens,
            error,
            "{method} {route} {status} {seconds:.3}s"
        );
    }
}
