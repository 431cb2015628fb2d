//! Refusals and failures, as OpenAI's clients read them.

use std::fmt::Display;

use axum::http::StatusCode;
use headspan_engine::Error as EngineError;
use headspan_engine::text::Error as TextError;
use serde_json::json;

pub(crate) type Result<T, E = ApiError> = std::result::Result<T, E>;

#[derive(Debug)]
pub(crate) struct ApiError {
    pub(crate) status: StatusCode,
    /// Unlike the message, this never quotes the request, so it may be logged.
    pub(crate) code: &'static str,
    message: String,
    param: Option<String>,
}

impl ApiError {
    pub(crate) fn new(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        Self { status, code, message: message.to_string(), param: None }
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_request", message)
    }

    /// A field of the request is wrong. The `fault` continues a sentence that starts with its name.
    pub(crate) fn field(param: &str, fault: impl Display) -> Self {
        Self { param: Some(param.into()), ..Self::invalid(format!("`{param}` {fault}")) }
    }

    /// A field would change the result, and we lack it.
    pub(crate) fn unsupported(param: &str, why: impl Display) -> Self {
        Self { code: "unsupported_parameter", ..Self::field(param, why) }
    }

    pub(crate) fn unavailable(code: &'static str, message: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, code, message)
    }

    pub(crate) fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", message)
    }

    pub(crate) fn too_large() -> Self {
        let message = format!("the body is over the limit of {} MiB", crate::MAX_BODY_BYTES >> 20);
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message)
    }

    /// Clients know an overflow by its code, or by one of two wordings.
    fn too_long(context: usize, prompt: impl Display) -> Self {
        let message = format!(
            "The prompt is too long: this model's maximum context length is {context} tokens, \
            and the prompt has {prompt}."
        );
        Self::new(StatusCode::BAD_REQUEST, "context_length_exceeded", message)
    }

    fn cache_too_small(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "cache_too_small", message)
    }

    pub(crate) fn body(&self) -> String {
        let kind =
            if self.status.is_server_error() { "server_error" } else { "invalid_request_error" };
        let Self { message, param, code, .. } = self;
        json!({"error": {"message": message, "type": kind, "param": param, "code": code}})
            .to_string()
    }
}

impl From<TextError> for ApiError {
    fn from(error: TextError) -> Self {
        match error {
            TextError::TooLong { tokens, context } => {
                Self::too_long(context, format!("{tokens} tokens"))
            }
            TextError::FarTooLong { bytes, context } => {
                Self::too_long(context, format!("{bytes} bytes"))
            }
            TextError::CacheTooSmall { .. } => Self::cache_too_small(error),
            TextError::NotFinite | TextError::WrongOutput => Self::internal(error),
            error => Self::invalid(error),
        }
    }
}

impl From<EngineError> for ApiError {
    fn from(error: EngineError) -> Self {
        match error {
            EngineError::Text(error) => error.into(),
            EngineError::QueueFull { .. } => Self::unavailable("queue_full", error),
            EngineError::Ended => Self::unavailable("engine_ended", error),
            EngineError::CacheMemory { .. } => Self::cache_too_small(error),
            EngineError::Range { .. } => Self::invalid(error),
            error => Self::internal(error),
        }
    }
}
