//! The listener and its connections.
//!
//! One thread moves all the bytes, and never waits for anything else. Parsing, templates, tokenizing
//! and grammars run on a few others, and the model on the engine's.

mod body;
mod guard;
mod log;
mod routes;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time;
use tokio_io_timeout::TimeoutStream;

use crate::Api;
pub use guard::ApiKey;

/// With the spare ones, this stays under the 1,024 files that a process may usually open.
const DEFAULT_CONNECTIONS: usize = 900;

/// Connections past the limit that may live long enough for a 503, or for a probe's answer.
const SPARE_CONNECTIONS: usize = 64;
const SPARE_TIME: Duration = Duration::from_secs(1);

const MAX_HEADER_BYTES: usize = 64 << 10;

/// Enough that one huge request holds up no other, and few enough to leave the cores to the model.
const PARSING_THREADS: usize = 4;

/// Compiling a schema recurses along its nesting and its references.
const PARSING_STACK_BYTES: usize = 64 << 20;

/// How often the stop flag and the engine are looked at.
const TICK: Duration = Duration::from_millis(100);

/// How long clients have to read their errors once the engine has failed.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// How to serve.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ServerOptions {
    /// What every route but `/health` and `/metrics` asks for, as a bearer token.
    pub api_key: Option<ApiKey>,
    /// The origins whose pages may call the server, or `*`. With none, it sends no CORS header.
    pub allowed_origins: Vec<String>,
    /// The most connections at once. Further ones get a 503.
    pub max_connections: usize,
    /// How long a client may take to send its headers, to send its body, or to read any of a reply.
    pub client_timeout: Duration,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self {
            api_key: None,
            allowed_origins: Vec::new(),
            max_connections: DEFAULT_CONNECTIONS,
            client_timeout: Duration::from_secs(60),
        }
    }
}

impl ServerOptions {
    /// Fails as [`serve`] would, so that a mistake can show before a model is loaded.
    ///
    /// # Errors
    ///
    /// If an allowed origin is not one.
    pub fn check(&self) -> io::Result<()> {
        guard::cors(&self.allowed_origins).map(drop)
    }
}

/// Serves on this thread until `stop` is set or the engine ends, and the requests that it has taken
/// have their responses. Closing the engine afterwards tells whether a rank failed.
///
/// # Errors
///
/// If an allowed origin is not one, or the system refuses the listener or a runtime.
pub fn serve(
    listener: std::net::TcpListener,
    api: Api,
    options: &ServerOptions,
    stop: &AtomicBool,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .max_blocking_threads(PARSING_THREADS)
        .thread_stack_size(PARSING_STACK_BYTES)
        .thread_name("request parser")
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let listener = TcpListener::from_std(listener)?;
        let routers = routes::routers(api.clone(), options)?;
        let regular = Lane::new(routers.regular, options.max_connections, None);
        let spare = Lane::new(routers.crowded, SPARE_CONNECTIONS, Some(SPARE_TIME));
        let open = GracefulShutdown::new();
        let mut ticks = time::interval(TICK);
        while api.engine.is_running() && !stop.load(Ordering::Relaxed) {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                _ = ticks.tick() => continue,
            };
            match accepted {
                Ok((stream, _)) => {
                    if let Some(place) = regular.enter().or_else(|| spare.enter()) {
                        place.serve(stream, options.client_timeout, &open);
                    }
                }
                // Most likely the process is out of files, until some connection closes.
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    time::sleep(TICK).await;
                }
            }
        }
        drop(listener);
        let engine_failed = async {
            while api.engine.is_running() {
                ticks.tick().await;
            }
            time::sleep(LAST_WORDS).await;
        };
        tokio::select! {
            () = open.shutdown() => {}
            () = engine_failed => {}
        }
        Ok(())
    })
}

/// Room for some connections, and what they are served.
struct Lane {
    router: Router,
    room: Arc<Semaphore>,
    /// With this, a connection has one request and that much time.
    lifetime: Option<Duration>,
}

/// One connection's place in a lane.
struct Place<'a> {
    lane: &'a Lane,
    permit: OwnedSemaphorePermit,
}

impl Lane {
    fn new(router: Router, connections: usize, lifetime: Option<Duration>) -> Self {
        let room = Arc::new(Semaphore::new(connections.min(Semaphore::MAX_PERMITS)));
        Self { router, room, lifetime }
    }

    fn enter(&self) -> Option<Place<'_>> {
        Some(Place { lane: self, permit: self.room.clone().try_acquire_owned().ok()? })
    }
}

impl Place<'_> {
    fn serve(self, stream: TcpStream, client_timeout: Duration, open: &GracefulShutdown) {
        // Without this, a token would wait for the acknowledgement of the one before it.
        stream.set_nodelay(true).ok();
        let mut stream = TimeoutStream::new(stream);
        stream.set_write_timeout(Some(client_timeout));
        let (lifetime, permit) = (self.lane.lifetime, self.permit);
        let service = TowerToHyperService::new(self.lane.router.clone());
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(client_timeout)
            .max_buf_size(MAX_HEADER_BYTES)
            .keep_alive(lifetime.is_none())
            .serve_connection(TokioIo::new(Box::pin(stream)), service);
        let connection = open.watch(connection);
        tokio::spawn(async move {
            // A connection fails by its client's doing, and its request is logged in any case.
            drop(time::timeout(lifetime.unwrap_or(Duration::MAX), connection).await);
            drop(permit);
        });
    }
}
