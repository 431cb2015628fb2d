//! Reading a request's body within limits of type, size, time and memory.

use std::sync::Arc;
use std::time::Duration;

use axum::body::HttpBody;
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, header};
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time;

use crate::MAX_BODY_BYTES;
use crate::error::{ApiError, Result};

/// Each connection may hold this much, so that clients with large bodies cannot shut out the others.
const OWN_BYTES: usize = 256 << 10;

/// What all bodies together may hold beyond that.
const SHARED_BYTES: usize = 16 * MAX_BODY_BYTES;

pub(super) struct BodyReader {
    shared: Arc<Semaphore>,
    timeout: Duration,
}

/// A body, whose memory is counted until it is dropped.
pub(super) struct Body {
    pub(super) bytes: Vec<u8>,
    shared: Vec<OwnedSemaphorePermit>,
}

impl BodyReader {
    pub(super) fn new(timeout: Duration) -> Self {
        Self { shared: Arc::new(Semaphore::new(SHARED_BYTES / OWN_BYTES)), timeout }
    }

    pub(super) async fn read(&self, request: Request) -> Result<Body> {
        // Any web page can post a form or plain text here without asking first, but not JSON.
        if !is_json(request.headers()) {
            let message = "the body must be JSON, sent with `Content-Type: application/json`";
            return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "not_json", message));
        }
        if request.body().size_hint().lower() > MAX_BODY_BYTES as u64 {
            return Err(ApiError::too_large());
        }
        time::timeout(self.timeout, self.collect(request)).await.unwrap_or_else(|_| {
            let message = format!("the body did not arrive within {:?}", self.timeout);
            Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "client_timeout", message))
        })
    }

    async fn collect(&self, request: Request) -> Result<Body> {
        let mut pieces = request.into_body().into_data_stream();
        let mut body = Body { bytes: Vec::new(), shared: Vec::new() };
        while let Some(piece) = pieces.next().await {
            let piece = piece
                .map_err(|error| ApiError::invalid(format!("the body is cut off: {error}")))?;
            let len = body.bytes.len() + piece.len();
            if len > MAX_BODY_BYTES {
                return Err(ApiError::too_large());
            }
            while len > (1 + body.shared.len()) * OWN_BYTES {
                let busy =
                    |_| ApiError::unavailable("busy", "too many large requests are arriving");
                body.shared.push(self.shared.clone().try_acquire_owned().map_err(busy)?);
            }
            body.bytes.extend_from_slice(&piece);
        }
        Ok(body)
    }
}

fn is_json(headers: &HeaderMap) -> bool {
    let content_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let essence = content_type.and_then(|value| value.split(';').next());
    essence.is_some_and(|essence| essence.trim().eq_ignore_ascii_case("application/json"))
}
