//! `headspan serve`.

use std::net::TcpListener;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, io};

use anyhow::{Context, Result, ensure};
use headspan_server::{Api, ApiKey, ServerOptions};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use super::ModelArgs;
use crate::{input, output};

const KEY_VARIABLE: &str = "HEADSPAN_API_KEY";
const MAX_KEY_FILE_BYTES: usize = 1 << 20;

const EXAMPLES: &str = "\
Examples:
  headspan serve
  headspan serve --host 0.0.0.0 --api-key-file key.txt --served-model-name qwen
  mpirun -np 4 headspan serve --model Qwen/Qwen3-32B

SIGTERM or Ctrl-C lets the running requests finish. A second Ctrl-C does not wait.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// The address to listen on; 0.0.0.0 opens the server to other machines
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// The model's name in requests [default: --model]
    #[arg(long, value_name = "NAME")]
    served_model_name: Option<String>,
    /// A file with the key that clients must send [default: the variable HEADSPAN_API_KEY]
    #[arg(long, value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    /// Let web pages of this origin, or * for all, call the server; may be repeated
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
    /// The most replies that wait for their turn, before requests get a 503
    #[arg(long, value_name = "N", default_value = "256")]
    max_queue: NonZeroUsize,
    /// The most open connections, before new ones get a 503 [default: 900]
    #[arg(long, value_name = "N")]
    max_connections: Option<NonZeroUsize>,
    /// Drop a client that takes this long to send a request, or reads nothing for this long
    /// [default: 60]
    #[arg(long, value_name = "SECONDS")]
    client_timeout: Option<NonZeroU32>,
    #[command(flatten)]
    model: ModelArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let signals = Signals::catch().context("cannot catch signals")?;
    let prepare = || {
        signals.loading.store(true, Ordering::SeqCst);
        ensure!(!signals.stop.load(Ordering::SeqCst), "interrupted");
        let options = args.options()?;
        Ok((args.listen(&options)?, options))
    };
    let name = args.served_model_name.as_ref().unwrap_or(&args.model.model);
    let source = args.model.source();
    args.model.run_shared(source, args.max_queue.get(), prepare, |engine, (listener, options)| {
        signals.loading.store(false, Ordering::SeqCst);
        output::note(format_args!("listening on http://{}", listener.local_addr()?));
        let api = Api::new(engine.clone(), name);
        Ok(headspan_server::serve(listener, api, &options, &signals.stop)?)
    })
}

impl Args {
    fn options(&self) -> Result<ServerOptions> {
        let mut options = ServerOptions::default();
        options.api_key = self.api_key()?;
        options.allowed_origins.clone_from(&self.allow_origin);
        if let Some(most) = self.max_connections {
            options.max_connections = most.get();
        }
        if let Some(seconds) = self.client_timeout {
            options.client_timeout = Duration::from_secs(seconds.get().into());
        }
        options.check()?;
        Ok(options)
    }

    fn api_key(&self) -> Result<Option<ApiKey>> {
        let (text, place) = match (&self.api_key_file, env::var_os(KEY_VARIABLE)) {
            (Some(path), _) => (input::read_text(path, MAX_KEY_FILE_BYTES)?, input::name(path)),
            (None, Some(text)) => (text.to_string_lossy().into_owned(), KEY_VARIABLE.into()),
            (None, None) => return Ok(None),
        };
        // An empty key is refused, since whoever set it did not mean to go without.
        let wrong = || format!("the key in {place} must be one word of visible ASCII characters");
        ApiKey::new(text.trim()).map(Some).with_context(wrong)
    }

    fn listen(&self, options: &ServerOptions) -> Result<TcpListener> {
        let (host, port) = (self.host.trim_matches(['[', ']']), self.port);
        let listener = TcpListener::bind((host, port));
        let listener =
            listener.with_context(|| format!("cannot listen on port {port} of {host}"))?;
        if options.api_key.is_none() && !listener.local_addr()?.ip().to_canonical().is_loopback() {
            output::warn(format_args!(
                "anyone who can reach {host} can use the model: set --api-key-file or {KEY_VARIABLE}"
            ));
        }
        Ok(listener)
    }
}

/// A launcher signals the process of every rank. Only rank 0's acts on it: the others go on serving
/// until it has finished its requests and ends them.
#[derive(Default)]
struct Signals {
    /// Rank 0 has nothing to finish yet, so a signal ends it at once.
    loading: Arc<AtomicBool>,
    stop: Arc<AtomicBool>,
}

impl Signals {
    fn catch() -> io::Result<Self> {
        let signals = Self::default();
        // A second Ctrl-C is impatience, but supervisors may send SIGTERM twice at once.
        flag::register_conditional_default(SIGINT, signals.stop.clone())?;
        for signal in [SIGINT, SIGTERM] {
            flag::register_conditional_default(signal, signals.loading.clone())?;
            flag::register(signal, signals.stop.clone())?;
        }
        Ok(signals)
    }
}
