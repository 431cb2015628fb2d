//! `headspan batch`: the server's requests from a file, and its responses into another.
//!
//! Each of some threads takes the next row, waits for its answer and appends it, so only those rows
//! are in memory. The output is the only record of what is done.

mod disk_set;
mod results;
mod rows;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use headspan_engine::{Error as EngineError, SharedEngine};
use headspan_server::Api;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::ModelArgs;
use crate::{input, output};
use results::{Outcome, Results};
use rows::{Row, Rows};

/// Rows beyond the engine's sequences, which are tokenized and ready when one of those ends.
const ROWS_AHEAD: usize = 4;

/// Compiling a schema recurses along its nesting and its references.
const STACK_BYTES: usize = 16 << 20;

/// How often progress is printed where there is no terminal for a bar.
const REPORT_EVERY: Duration = Duration::from_secs(10);

const EXAMPLES: &str = r#"Examples:
  headspan batch requests.jsonl --output results.jsonl

Each line is a request in OpenAI's batch format, or just its body:
  {"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": [...]}}
  {"messages": [{"role": "user", "content": "Name a fruit."}], "temperature": 0}
  {"prompt": "The sky is", "max_tokens": 8}

Results come in the order that they end. Run again, it does only the rows that have none."#;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// The requests, one JSON object a line, or - for standard input
    #[arg(value_name = "INPUT.jsonl")]
    input: PathBuf,
    /// Where a line is added for each request
    #[arg(long, short, value_name = "OUTPUT.jsonl")]
    output: PathBuf,
    #[command(flatten)]
    model: ModelArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let prepare = || {
        let reading = || format!("cannot read {}", input::name(&args.input));
        let total = rows::count(&args.input).with_context(reading)?;
        let rows = Rows::open(&args.input).with_context(reading)?;
        Ok((rows, Results::open(&args.output)?, total))
    };
    args.model.run_shared(
        args.model.source(),
        usize::MAX,
        prepare,
        |engine, (rows, results, total)| {
            let batch = Batch {
                api: Api::new(engine.clone(), &args.model.model),
                engine,
                rows: Mutex::new(rows),
                results,
                progress: Mutex::new(Progress::new(total)),
                failed: AtomicBool::new(false),
            };
            batch.run()?;
            output::note(lock(&batch.progress).summary());
            Ok(())
        },
    )
}

struct Batch<'a> {
    api: Api,
    engine: &'a SharedEngine,
    rows: Mutex<Rows>,
    results: Results,
    progress: Mutex<Progress>,
    /// One thread has met an error that is no row's own, so the others take no more rows.
    failed: AtomicBool,
}

impl Batch<'_> {
    fn run(&self) -> Result<()> {
        let work = || self.work().inspect_err(|_| self.failed.store(true, Ordering::Relaxed));
        thread::scope(|scope| {
            let start =
                |_| thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
            let threads = (0..self.engine.limits().sequences + ROWS_AHEAD).map(start);
            let threads =
                threads.collect::<Result<Vec<_>, _>>().context("cannot start a thread")?;
            threads.into_iter().try_for_each(|thread| thread.join().expect("a row does not panic"))
        })
    }

    fn work(&self) -> Result<()> {
        while let Some(row) = self.next_missing_row()? {
            let outcome = match &row.request {
                Ok(request) => Outcome::from(self.api.answer(&request.url, &request.body)),
                Err(fault) => Outcome::unreadable(fault),
            };
            // A rank's failure is not this row's result. Closing the engine reports it.
            ensure!(outcome.status < 500 || self.engine.is_running(), EngineError::Ended);
            self.results.append(&row, &outcome)?;
            lock(&self.progress).count_new(outcome.is_error());
        }
        Ok(())
    }

    fn next_missing_row(&self) -> Result<Option<Row>> {
        let mut rows = lock(&self.rows);
        while !self.failed.load(Ordering::Relaxed)
            && let Some(row) = rows.next_row().context("cannot read the input")?
        {
            if !self.results.has(&row)? {
                return Ok(Some(row));
            }
            lock(&self.progress).count_earlier();
        }
        Ok(None)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A bar, or off a terminal a line now and then.
struct Progress {
    bar: ProgressBar,
    reported: Instant,
    earlier: u64,
    errors: u64,
}

impl Progress {
    fn new(total: Option<u64>) -> Self {
        let (bar, template) = match total {
            Some(total) => (ProgressBar::new(total), "{wide_bar} {pos}/{len} rows, {eta} left"),
            None => (ProgressBar::no_length(), "{pos} rows in {elapsed}"),
        };
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let bar = bar.with_style(style).with_finish(ProgressFinish::AndClear);
        Self { bar, reported: Instant::now(), earlier: 0, errors: 0 }
    }

    fn count_earlier(&mut self) {
        self.earlier += 1;
        self.bar.inc(1);
        self.bar.reset_eta();
    }

    fn count_new(&mut self, is_error: bool) {
        self.errors += u64::from(is_error);
        self.bar.inc(1);
        if self.bar.is_hidden() && self.reported.elapsed() >= REPORT_EVERY {
            self.reported = Instant::now();
            let of_total =
                self.bar.length().map(|total| format!(" of {total}")).unwrap_or_default();
            output::note(format_args!("{}{of_total} rows", self.bar.position()));
        }
    }

    fn summary(&self) -> String {
        let Self { earlier, errors, .. } = self;
        let rows = self.bar.position();
        self.bar.finish_and_clear();
        let answered = rows - earlier - errors;
        format!("{rows} rows: {answered} answered, {errors} with an error, {earlier} done before")
    }
}
