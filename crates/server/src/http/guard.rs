//! Who may call: the key, and the origins of web pages.

use std::{fmt, io};

use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, StatusCode, Uri, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::error::ApiError;

/// A secret that clients send as a bearer token. It does not print.
#[derive(Clone)]
pub struct ApiKey(String);

impl ApiKey {
    /// The key, unless it is empty or has anything but the visible ASCII that a header can carry.
    pub fn new(key: &str) -> Option<Self> {
        let is_token = !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
        is_token.then(|| Self(key.to_owned()))
    }

    fn admits(&self, authorization: &HeaderValue) -> bool {
        let (scheme, key) =
            authorization.to_str().ok().and_then(|a| a.split_once(' ')).unwrap_or_default();
        scheme.eq_ignore_ascii_case("bearer")
            && key.trim().as_bytes().ct_eq(self.0.as_bytes()).into()
    }
}

impl fmt::Debug for ApiKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ApiKey(..)")
    }
}

pub(super) async fn check_key(State(key): State<ApiKey>, request: Request, next: Next) -> Response {
    if request.headers().get(header::AUTHORIZATION).is_some_and(|given| key.admits(given)) {
        return next.run(request).await;
    }
    let message = "the API key is missing or wrong: send it as `Authorization: Bearer KEY`";
    let refusal = ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message);
    ([(header::WWW_AUTHENTICATE, "Bearer")], refusal).into_response()
}

/// Lets in the pages of some origins.
pub(super) fn cors(origins: &[String]) -> io::Result<CorsLayer> {
    let allowed = match origins.iter().any(|origin| origin == "*") {
        true => AllowOrigin::any(),
        false => AllowOrigin::list(
            origins.iter().map(|text| origin(text)).collect::<io::Result<Vec<_>>>()?,
        ),
    };
    let layer = CorsLayer::new().allow_origin(allowed).allow_methods([Method::GET, Method::POST]);
    Ok(layer.allow_headers(AllowHeaders::mirror_request()))
}

/// An origin as a browser writes it, which has no path.
fn origin(text: &str) -> io::Result<HeaderValue> {
    let uri = text.parse::<Uri>().ok().filter(|uri| uri.scheme().is_some() && uri.path() == "/");
    let origin = uri.and_then(|_| text.trim_end_matches('/').to_ascii_lowercase().parse().ok());
    let message = || format!("`{text}` is not an origin, such as https://chat.example.com");
    origin.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidInput, message()))
}
