//! One try of one request: its proxy, its token, its redirects, and what its status means.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use ureq::http::{HeaderMap, HeaderValue, Method, Request, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::error::network;
use super::retry::Failure;
use super::{Hub, HubError};

pub(super) const HUB: &str = "https://huggingface.co";
/// A mirror, a renamed repository, the hub's cache and its storage take one each.
const MAX_REDIRECTS: usize = 10;
/// How much of a server's explanation is shown.
const MAX_REASON_BYTES: u64 = 1000;

#[derive(Clone)]
pub(super) struct Http<'a> {
    agent: Agent,
    pub(super) hub: &'a Hub,
}

/// The end of a chain of redirects: a success, a 404, or a redirect that describes the file.
pub(super) struct Answer {
    pub(super) response: Response<Body>,
    /// The headers of the redirects before it.
    earlier: Vec<HeaderMap>,
}

impl Answer {
    pub(super) fn status(&self) -> u16 {
        self.response.status().as_u16()
    }

    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.response.headers().get(name)?.to_str().ok()
    }

    /// A header that the hub sets, and that its storage does not repeat.
    pub(super) fn hub_header(&self, name: &str) -> Option<&str> {
        let earlier = self.earlier.iter().find_map(|headers| headers.get(name)?.to_str().ok());
        earlier.or(self.header(name))
    }
}

impl<'a> Http<'a> {
    pub(super) fn new(hub: &'a Hub) -> Self {
        #[allow(deprecated, reason = "the other provider compiles a large C library for minutes")]
        let cryptography = Arc::new(rustls::crypto::ring::default_provider());
        // The system's certificates, since many networks have an authority of their own.
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(cryptography);
        let timeout = Some(hub.timeout);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("headspan/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // Each address on the way has its own proxy, and may or may not get the token.
            .max_redirects(0)
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_recv_response(timeout)
            .timeout_per_read(timeout);
        Self { agent: config.build().into(), hub }
    }

    pub(super) fn head(&self, url: &str) -> Result<Answer, Failure> {
        self.follow(Method::HEAD, url, None)
    }

    /// `range` is a value of that header.
    pub(super) fn get(&self, url: &str, range: Option<&str>) -> Result<Answer, Failure> {
        self.follow(Method::GET, url, range)
    }

    fn follow(&self, method: Method, url: &str, range: Option<&str>) -> Result<Answer, Failure> {
        let mut uri = parse(url).ok_or_else(|| network(url, "HF_ENDPOINT is no HTTP address"))?;
        let mut earlier = Vec::new();
        for _ in 0..=MAX_REDIRECTS {
            // Compression would hide a file's size.
            let mut request =
                Request::builder().method(&method).uri(&uri).header("accept-encoding", "identity");
            if let Some(range) = range {
                request = request.header("range", range);
            }
            if let Some(token) = self.hub.token.as_ref().filter(|_| self.is_trusted(&uri)) {
                request = request.header("authorization", self.bearer(url, token)?);
            }
            let response =
                self.send(url, request.body(()).map_err(|error| network(url, error))?)?;
            let answer = Answer { response, earlier };
            let is_described = method == Method::HEAD
                && ["x-linked-etag", "x-linked-size"].iter().all(|h| answer.header(h).is_some());
            match (answer.status(), answer.header("location")) {
                (300..400, Some(location)) if !is_described => {
                    let lost = || network(url, "it redirects to something that is no HTTP address");
                    uri = resolve(&uri, location).ok_or_else(lost)?;
                }
                (200..300 | 404, _) | (300..400, Some(_)) => return Ok(answer),
                _ => return Err(self.failure(url, &uri, answer)),
            }
            earlier = answer.earlier;
            earlier.push(answer.response.into_parts().0.headers);
        }
        Err(network(url, "it redirects too often").into())
    }

    fn send(&self, url: &str, request: Request<()>) -> Result<Response<Body>, Failure> {
        let route = self.hub.proxies.route(request.uri()).map_err(|why| network(url, why))?;
        let through = route.as_ref().map(|r| format!(", through the proxy in {}", r.variable));
        let request = self.agent.configure_request(request).proxy(route.map(|route| route.proxy));
        self.agent.run(request.build()).map_err(|error| {
            let reason = format!("{error}{}", through.unwrap_or_default());
            match is_lasting(&error) {
                true => network(url, reason).into(),
                false => Failure::passing(url, reason),
            }
        })
    }

    /// The token goes to the endpoint, and to the hub where a mirror hands over to it.
    fn is_trusted(&self, uri: &Uri) -> bool {
        let mut trusted = [&self.hub.endpoint, HUB].into_iter().filter_map(parse);
        trusted.any(|trusted| origin(&trusted) == origin(uri))
    }

    fn bearer(&self, url: &str, token: &str) -> Result<HeaderValue, HubError> {
        let mut value = HeaderValue::try_from(format!("Bearer {token}")).map_err(|_| {
            let source = self.hub.token_source().unwrap_or_default();
            network(url, format!("a token cannot hold control characters ({source})"))
        })?;
        value.set_sensitive(true);
        Ok(value)
    }

    /// Explains the status with which `last`, the end of the redirects from `url`, answered.
    fn failure(&self, url: &str, last: &Uri, answer: Answer) -> Failure {
        let (status, pause) = (answer.status(), asked_pause(&answer));
        let reason = explanation(answer.response);
        if matches!(status, 401 | 403) && self.is_trusted(last) {
            // Programs match on the fields of `Denied`, so it cannot gain any for these.
            match (reason, self.hub.token_source()) {
                (Some(reason), Some(token)) => tracing::warn!("the hub says: {reason} ({token})"),
                (Some(reason), None) => tracing::warn!("the hub says: {reason}"),
                (None, Some(token)) => tracing::warn!("the hub gives no reason ({token})"),
                (None, None) => {}
            }
            return HubError::Denied { url: url.into(), status }.into();
        }
        let mut text = format!("{} answered with status {status}", origin(last));
        text.extend(reason.map(|reason| format!(": {reason}")));
        text.extend(pause.map(|pause| format!(", and asks for a pause of {} s", pause.as_secs())));
        match status {
            // The last are Cloudflare's for a server that is down, and many mirrors are behind it.
            408 | 429 | 500 | 502..=504 | 520..=524 => {
                Failure::Passing { error: network(url, text), pause }
            }
            _ => network(url, text).into(),
        }
    }
}

/// Whether trying again is pointless, as with a certificate that is not trusted.
fn is_lasting(error: &ureq::Error) -> bool {
    use ureq::Error::{BadUri, Http, Io, Rustls, Tls};
    match error {
        Io(error) => error.get_ref().is_some_and(|cause| cause.is::<rustls::Error>()),
        error => matches!(error, BadUri(_) | Http(_) | Rustls(_) | Tls(_)),
    }
}

/// From the hub's `RateLimit: "api";r=0;t=55` once nothing remains, or else from `Retry-After`.
fn asked_pause(answer: &Answer) -> Option<Duration> {
    let limit = |key| {
        let mut fields = answer.header("ratelimit")?.split(';');
        fields.find_map(|field| field.trim().strip_prefix(key))
    };
    let reset = limit("t=").filter(|_| limit("r=") == Some("0"));
    reset.or(answer.header("retry-after"))?.trim().parse().ok().map(Duration::from_secs)
}

/// What the server says of a failure, as one line that is safe to print.
fn explanation(response: Response<Body>) -> Option<String> {
    let (head, body) = response.into_parts();
    let mut bytes = Vec::new();
    match head.headers.get("x-error-message") {
        Some(message) => message.as_bytes().take(MAX_REASON_BYTES).read_to_end(&mut bytes).ok()?,
        None => body.into_reader().take(MAX_REASON_BYTES).read_to_end(&mut bytes).ok()?,
    };
    let text = String::from_utf8_lossy(&bytes);
    let json = serde_json::from_str::<serde_json::Value>(&text).unwrap_or_default();
    let line = json["error"].as_str().unwrap_or(&text).replace(char::is_control, " ");
    let line = line.trim().trim_end_matches('.');
    (!line.is_empty() && !line.starts_with('<')).then(|| line.into())
}

fn parse(url: &str) -> Option<Uri> {
    let is_http = |uri: &Uri| matches!(uri.scheme_str(), Some("http" | "https"));
    url.parse().ok().filter(is_http)
}

/// The scheme, the host, and the port unless it is the scheme's own.
fn origin(uri: &Uri) -> String {
    let (scheme, host) = (uri.scheme_str().unwrap_or_default(), uri.host().unwrap_or_default());
    match (scheme, uri.port_u16()) {
        ("http", Some(80)) | ("https", Some(443)) | (_, None) => format!("{scheme}://{host}"),
        (_, Some(port)) => format!("{scheme}://{host}:{port}"),
    }
    .to_lowercase()
}

/// Where a `Location` header leads from `base`.
fn resolve(base: &Uri, location: &str) -> Option<Uri> {
    let has_scheme = location.split('/').next().is_some_and(|first| first.ends_with(':'));
    if has_scheme {
        return parse(location);
    } else if location.starts_with("//") {
        return parse(&format!("{}:{location}", base.scheme_str()?));
    } else if location.starts_with('/') {
        return parse(&format!("{}{location}", origin(base)));
    }
    let parent = |path: &'_ str| path.rfind('/').unwrap_or(0);
    let (mut folder, mut rest) = (&base.path()[..parent(base.path())], location);
    while let Some(after) = rest.strip_prefix("../") {
        (folder, rest) = (&folder[..parent(folder)], after);
    }
    parse(&format!("{}{folder}/{}", origin(base), rest.trim_start_matches("./")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hub::environment::tests::hub;

    #[test]
    fn every_form_of_a_location_is_resolved() {
        let base = parse("https://a.test:8/x/y/z?q").unwrap();
        for (location, target) in [
            ("http://b.test/p?u=a://b", "http://b.test/p?u=a://b"),
            ("//b.test/p", "https://b.test/p"),
            ("/p?u=a://b", "https://a.test:8/p?u=a://b"),
            ("p", "https://a.test:8/x/y/p"),
            ("../../../p", "https://a.test:8/p"),
        ] {
            assert_eq!(resolve(&base, location), parse(target));
        }
        assert_eq!(resolve(&base, "file:///p"), None);
    }

    #[test]
    fn only_the_endpoint_and_the_hub_are_trusted() {
        let hub = hub(&["HF_ENDPOINT=https://mirror.test/hf"]);
        let is_trusted = |url| Http::new(&hub).is_trusted(&parse(url).unwrap());
        assert!(is_trusted("https://MIRROR.test:443/x") && is_trusted(HUB));
        for url in ["http://mirror.test", "https://mirror.test:8", "https://cdn.mirror.test"] {
            assert!(!is_trusted(url), "{url}");
        }
    }
}
