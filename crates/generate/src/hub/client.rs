//! The hub's `resolve` requests.

use std::io::Read;
use std::sync::Arc;

use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder};

use super::{Hub, HubError, check_name, is_commit};

/// Redirects within the hub, which it uses for renamed repositories and for small files.
const MAX_REDIRECTS: usize = 5;

pub(super) struct Client<'a> {
    agent: Agent,
    pub(super) hub: &'a Hub,
    repository: &'a str,
}

/// A file on the hub.
pub(super) struct Remote {
    pub(super) url: String,
    /// Names the content: its SHA-256 for a large file, and its Git hash for a small one.
    pub(super) etag: String,
    pub(super) size: u64,
}

impl<'a> Client<'a> {
    pub(super) fn new(hub: &'a Hub, repository: &'a str) -> Self {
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
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_recv_response(timeout)
            .timeout_per_read(timeout);
        Self { agent: config.build().into(), hub, repository }
    }

    /// The commit that a revision names now, learnt by asking for one of its files.
    pub(super) fn commit(&self, revision: &str, file: &str) -> Result<String, HubError> {
        let url = self.url(revision, file);
        let response = self.head(&url)?.ok_or_else(|| {
            HubError::NotFound(format!("model {} at the revision {revision}", self.repository))
        })?;
        let commit = header(&response, "x-repo-commit").filter(|commit| is_commit(commit));
        Ok(commit.ok_or_else(|| network(&url, "the server named no commit"))?.into())
    }

    pub(super) fn find(&self, commit: &str, file: &str) -> Result<Option<Remote>, HubError> {
        let url = self.url(commit, file);
        let Some(response) = self.head(&url)? else { return Ok(None) };
        // The `linked` headers describe the file, and on a redirect the plain ones do not.
        let describe = |linked, plain| {
            header(&response, linked)
                .or(header(&response, plain).filter(|_| response.status() == 200))
        };
        let etag = describe("x-linked-etag", "etag").unwrap_or_default();
        let etag = etag.trim_start_matches("W/").trim_matches('"').to_owned();
        if etag.contains('/') || check_name(&etag).is_err() {
            return Err(network(&url, "the server sent no usable ETag"));
        }
        let size = describe("x-linked-size", "content-length").and_then(|size| size.parse().ok());
        // Without it, a dropped connection could pass for the end of the file.
        let size = size.ok_or_else(|| network(&url, "the server did not say how large it is"))?;
        Ok(Some(Remote { url, etag, size }))
    }

    /// The file's bytes and where they start: at `from` if the server can resume, and else at 0.
    pub(super) fn open(&self, url: &str, from: u64) -> Result<(impl Read, u64), HubError> {
        let mut request = self.authorised(self.agent.get(url));
        if from > 0 {
            request = request.header("range", format!("bytes={from}-"));
        }
        let response = request.call().map_err(|error| network(url, error))?;
        match response.status().as_u16() {
            200 => Ok((response.into_body().into_reader(), 0)),
            206 => Ok((response.into_body().into_reader(), from)),
            status => Err(refused(url, status)),
        }
    }

    /// Follows redirects only within the hub, since its storage does not know the commit.
    fn head(&self, url: &str) -> Result<Option<Response<Body>>, HubError> {
        let origin = url.split('/').take(3).collect::<Vec<_>>().join("/");
        let mut next = url.to_owned();
        for _ in 0..MAX_REDIRECTS {
            let request = self.authorised(self.agent.head(&next)).config().max_redirects(0).build();
            let response = request.call().map_err(|error| network(url, error))?;
            let location = header(&response, "location").unwrap_or_default();
            match response.status().as_u16() {
                300..400 if location.starts_with('/') => next = format!("{origin}{location}"),
                300..400 if header(&response, "x-repo-commit").is_none() => {
                    return Err(network(url, format!("it redirects to {location}")));
                }
                200..400 => return Ok(Some(response)),
                404 => return Ok(None),
                status => return Err(refused(url, status)),
            }
        }
        Err(network(url, "it redirects too often"))
    }

    fn url(&self, revision: &str, file: &str) -> String {
        let (endpoint, revision) =
            (self.hub.endpoint.trim_end_matches('/'), revision.replace('/', "%2F"));
        format!("{endpoint}/{}/resolve/{revision}/{file}", self.repository)
    }

    fn authorised<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        // Compression would hide a file's size.
        let request = request.header("accept-encoding", "identity");
        match &self.hub.token {
            Some(token) => request.header("authorization", format!("Bearer {token}")),
            None => request,
        }
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn refused(url: &str, status: u16) -> HubError {
    match status {
        401 | 403 => HubError::Denied { url: url.into(), status },
        _ => network(url, format!("the server answered with status {status}")),
    }
}

pub(super) fn network(url: &str, reason: impl ToString) -> HubError {
    HubError::Network { url: url.into(), reason: reason.to_string() }
}
