//! A tiny model that chats, a server process, and just enough of an HTTP client.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::{Map, Value, json};
use tempfile::TempDir;

pub(crate) const HEADSPAN: &str = env!("CARGO_BIN_EXE_headspan");
pub(crate) const CHAT: &str = "/v1/chat/completions";
pub(crate) const COMPLETIONS: &str = "/v1/completions";
pub(crate) const EMBEDDINGS: &str = "/v1/embeddings";

/// The tiny model's tokens are the printable ASCII characters from the space on, and then these.
pub(crate) const LINE_FEED: u32 = 95;
pub(crate) const END: u32 = 96;
pub(crate) const THINK_END: u32 = 99;

/// Longer than anything takes on a busy machine. Only a failing test waits for it.
const PATIENCE: Duration = Duration::from_secs(120);

pub(crate) const TEMPLATE: &str = include_str!("chat_template.jinja");

pub(crate) fn tiny_model() -> TempDir {
    let fixture =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../qwen3/tests/fixtures/qwen3-16-heads");
    let folder = tempfile::tempdir().unwrap();
    for file in ["config.json", "model.safetensors"] {
        fs::copy(fixture.join(file), folder.path().join(file)).unwrap();
    }
    // A byte-level vocabulary has its own letters for the space and the line feed.
    let letters = ['Ġ'].into_iter().chain('!'..='~').chain(['Ċ']).zip(0..);
    let vocabulary: Map<_, _> = letters.map(|(letter, id)| (letter.into(), id.into())).collect();
    let added = ["<|im_end|>", "<|im_start|>", "<think>", "</think>", "<tool_call>"];
    let added = added.iter().zip(END..).map(|(content, id)| {
        json!({"id": id, "content": content, "special": content.contains('|'), "single_word": false,
            "lstrip": false, "rstrip": false, "normalized": false})
    });
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false,
        "use_regex": false});
    let tokenizer = json!({"added_tokens": added.collect::<Value>(), "pre_tokenizer": bytes,
        "decoder": bytes, "model": {"type": "BPE", "vocab": vocabulary, "merges": []}});
    for (name, text) in [
        ("tokenizer.json", tokenizer.to_string()),
        ("tokenizer_config.json", json!({"eos_token": "<|im_end|>"}).to_string()),
        ("chat_template.jinja", TEMPLATE.into()),
    ] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    folder
}

/// Adds these words to a command, and a model to run on one thread a rank.
pub(crate) fn on_model(mut command: Command, model: &Path, words: &str) -> Command {
    command.args(words.split_whitespace()).args(["--threads", "1", "--model"]).arg(model);
    command
        .env("HEADSPAN_MACHINE", "builtin")
        .env_remove("HEADSPAN_API_KEY")
        .env_remove("RUST_LOG");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub(crate) fn serve(model: &Path, options: &str) -> Command {
    on_model(
        Command::new(HEADSPAN),
        model,
        &format!("serve --port 0 --served-model-name m {options}"),
    )
}

#[track_caller]
pub(crate) fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

pub(crate) fn signal(process: u32, signal: i32) {
    // SAFETY: `kill` takes no pointers.
    assert_eq!(unsafe { libc::kill(process as i32, signal) }, 0);
}

/// `base` with the fields of `more`.
pub(crate) fn with(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

/// A short chat request with these further fields.
pub(crate) fn chat(more: Value) -> Value {
    with(json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}), more)
}

/// A streamed request that runs for longer than any test waits.
pub(crate) fn endless() -> Value {
    chat(json!({"max_tokens": 40_000, "ignore_eos": true, "stream": true, "logprobs": true}))
}

pub(crate) struct Server {
    pub(crate) process: Child,
    pub(crate) address: String,
    log: Arc<Mutex<String>>,
    _model: Option<TempDir>,
}

impl Server {
    pub(crate) fn tiny(options: &str) -> Self {
        let model = tiny_model();
        let mut server = Self::start(serve(model.path(), options));
        server._model = Some(model);
        server
    }

    pub(crate) fn start(mut command: Command) -> Self {
        let mut process = command.spawn().unwrap();
        let mut lines =
            BufReader::new(process.stderr.take().unwrap()).lines().map_while(Result::ok);
        let mut log = String::new();
        let address = lines.find_map(|line| {
            log += &format!("{line}\n");
            Some(line.strip_prefix("listening on http://")?.to_owned())
        });
        let address = address.unwrap_or_else(|| panic!("the server did not start: {log}"));
        let log = Arc::new(Mutex::new(log));
        let written = log.clone();
        thread::spawn(move || {
            lines.for_each(|line| *written.lock().unwrap() += &format!("{line}\n"))
        });
        Self { process, address, log, _model: None }
    }

    pub(crate) fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    /// Opens a connection, and sends these bytes.
    pub(crate) fn send(&self, bytes: impl AsRef<[u8]>) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        // A server that refuses early need not read the rest.
        stream.write_all(bytes.as_ref()).ok();
        stream
    }

    /// Starts a request. In HTTP/1.0 a body simply ends with its connection.
    pub(crate) fn begin(&self, route: &str, headers: &str, body: impl AsRef<[u8]>) -> TcpStream {
        let body = body.as_ref();
        let head = format!("{route} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n", body.len());
        self.send([head.as_bytes(), body].concat())
    }

    pub(crate) fn begin_post(&self, route: &str, body: impl AsRef<[u8]>) -> TcpStream {
        self.begin(&format!("POST {route}"), "Content-Type: application/json\r\n", body)
    }

    pub(crate) fn post(&self, route: &str, body: &Value) -> Response {
        Response::read(self.begin_post(route, body.to_string()))
    }

    pub(crate) fn get(&self, route: &str) -> Response {
        Response::read(self.begin(&format!("GET {route}"), "", ""))
    }

    /// The body of a request that succeeds.
    #[track_caller]
    pub(crate) fn answer(&self, route: &str, body: &Value) -> Value {
        let response = self.post(route, body);
        let status = response.status;
        let body = response.json();
        assert_eq!(status, 200, "{body}");
        body
    }

    pub(crate) fn metric(&self, name: &str) -> f64 {
        let page = self.get("/metrics").text();
        let samples = page.lines().filter(|line| line.starts_with(&format!("vllm:{name}{{")));
        let values = samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
        values.reduce(|a, b| a + b).unwrap_or_else(|| panic!("no {name} in {page}"))
    }

    pub(crate) fn wait_until_idle(&self) {
        let gauges = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"];
        wait_until("the server is idle", || gauges.iter().all(|name| self.metric(name) == 0.0));
    }

    pub(crate) fn exit_status(&mut self) -> ExitStatus {
        wait_until("the server exits", || self.process.try_wait().unwrap().is_some());
        self.process.wait().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

pub(crate) struct Response {
    pub(crate) status: u16,
    /// In lower case.
    pub(crate) headers: String,
    body: BufReader<TcpStream>,
}

impl Response {
    pub(crate) fn read(stream: TcpStream) -> Self {
        let (mut body, mut head) = (BufReader::new(stream), String::new());
        while !head.ends_with("\r\n\r\n") {
            assert!(body.read_line(&mut head).unwrap() > 0, "no response but {head:?}");
        }
        Self { status: head[9..12].parse().unwrap(), headers: head.to_lowercase(), body }
    }

    pub(crate) fn text(mut self) -> String {
        let mut text = Vec::new();
        // A server that has refused early resets the connection after its answer.
        self.body.read_to_end(&mut text).ok();
        String::from_utf8(text).unwrap()
    }

    pub(crate) fn json(self) -> Value {
        let text = self.text();
        serde_json::from_str(&text).unwrap_or_else(|error| panic!("{error} in {text:?}"))
    }

    /// The data of each further event of a stream.
    pub(crate) fn events(&mut self) -> impl Iterator<Item = String> {
        let lines = (&mut self.body).lines().map_while(Result::ok);
        lines.filter_map(|line| Some(line.strip_prefix("data: ")?.to_owned()))
    }

    /// The further chunks of a stream that ends properly.
    pub(crate) fn chunks(mut self) -> Vec<Value> {
        let mut events: Vec<_> = self.events().collect();
        assert_eq!((self.status, events.pop().as_deref()), (200, Some("[DONE]")));
        events.iter().map(|event| serde_json::from_str(event).unwrap()).collect()
    }

    /// Holds this to be a refusal whose message says `cause`, and gives the error.
    #[track_caller]
    pub(crate) fn refusal(self, status: u16, cause: &str) -> Value {
        let (actual, error) = (self.status, self.json()["error"].take());
        let says_it = error["message"].as_str().is_some_and(|message| message.contains(cause));
        assert!(
            actual == status && says_it,
            "not {status} and `{cause}`, but {actual} and {error}"
        );
        error
    }
}

/// The texts at `pointer` in some chunks, joined.
pub(crate) fn joined<'a>(chunks: impl IntoIterator<Item = &'a Value>, pointer: &str) -> String {
    chunks.into_iter().filter_map(|chunk| chunk.pointer(pointer)?.as_str()).collect()
}
