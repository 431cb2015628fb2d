//! Downloads through a network that misbehaves, and into a cache that others use.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use headspan_generate::hub::{Hub, HubError};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use tempfile::TempDir;

use crate::assert_refused;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const TOKENIZER: &str = r#"{"a tokenizer": "of forty bytes or more"}"#;
const FILES: [(&str, &str); 5] = [
    ("Q4/a b-1.gguf", "GGUF, the first part"),
    ("Q4/a b-2.gguf", "GGUF, the second part"),
    ("config.json", "{}"),
    ("model.safetensors", "the weights"),
    ("tokenizer.json", TOKENIZER),
];

#[derive(Clone)]
struct Request {
    is_get: bool,
    path: String,
    has_token: bool,
    range: Option<String>,
}

impl Request {
    fn gets(&self, file: &str) -> bool {
        self.is_get && self.path.ends_with(file)
    }
}

/// A status with headers, and a body. An empty status drops the connection.
type Response = (String, String);

fn status(head: &str) -> Option<Response> {
    Some((head.into(), String::new()))
}

fn git_hash(content: &str) -> String {
    let blob = format!("blob {}\0{content}", content.len());
    let hash = digest(&SHA1_FOR_LEGACY_USE_ONLY, blob.as_bytes());
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// What the hub answers about `owner/model`.
fn healthy(request: &Request) -> Response {
    if request.path.starts_with("/api/models/owner/model/revision/") {
        let siblings = FILES.map(|(file, _)| serde_json::json!({ "rfilename": file }));
        return ("200 OK".into(), serde_json::json!({ "siblings": siblings }).to_string());
    }
    let path = request.path.replace("%20", " ");
    let Some((_, content)) = FILES.iter().find(|(file, _)| path.ends_with(&format!("/{file}")))
    else {
        return ("404 No\r\nx-error-code: EntryNotFound".into(), String::new());
    };
    let about = format!("x-repo-commit: {COMMIT}\r\netag: \"{}\"", git_hash(content));
    let Some((first, last)) = request.range.as_ref().and_then(|range| range.split_once('-')) else {
        return (format!("200 OK\r\n{about}"), content.to_string());
    };
    let (first, last) = (first.parse().unwrap(), last.parse().unwrap_or(content.len() - 1));
    let range = format!("content-range: bytes {first}-{last}/{}", content.len());
    (format!("206 Part\r\n{about}\r\n{range}"), content[first..=last].into())
}

type Fault = Box<dyn FnMut(&Request) -> Option<Response> + Send>;

/// A hub on the loopback address, which is healthy wherever its fault gives no answer.
struct Mock {
    hub: Hub,
    fault: Arc<Mutex<Fault>>,
    requests: Arc<Mutex<Vec<Request>>>,
    _cache: TempDir,
}

impl Mock {
    fn new(fault: impl FnMut(&Request) -> Option<Response> + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (cache, mut hub) = (tempfile::tempdir().unwrap(), Hub::from_env());
        hub.endpoint = format!("http://{}", listener.local_addr().unwrap());
        (hub.cache, hub.token, hub.offline) = (cache.path().into(), Some("secret".into()), false);
        // The pauses between tries are at most a quarter of this.
        hub.timeout = Duration::from_millis(500);
        let fault: Arc<Mutex<Fault>> = Arc::new(Mutex::new(Box::new(fault)));
        let mock = Self { hub, fault: fault.clone(), requests: Arc::default(), _cache: cache };
        let requests = mock.requests.clone();
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let header = |name| lines.iter().find_map(|line| line.strip_prefix(name));
                let Some(path) = lines.first().and_then(|line| line.split(' ').nth(1)) else {
                    continue;
                };
                let request = Request {
                    is_get: lines[0].starts_with("GET"),
                    path: path.into(),
                    has_token: header("authorization: Bearer secret").is_some(),
                    range: header("range: bytes=").map(String::from),
                };
                requests.lock().unwrap().push(request.clone());
                let (head, body) = fault.lock().unwrap()(&request).unwrap_or(healthy(&request));
                let (length, body) = (body.len(), if request.is_get { &*body } else { "" });
                if !head.is_empty() {
                    let head = format!("{head}\r\ncontent-length: {length}\r\nconnection: close");
                    let _ = write!(stream, "HTTP/1.1 {head}\r\n\r\n{body}");
                }
            }
        });
        mock
    }

    fn recover(&self) {
        *self.fault.lock().unwrap() = Box::new(|_| None);
    }

    fn fetch(&self) -> Result<PathBuf, HubError> {
        self.hub.fetch("owner/model", "main", &mut |_| ())
    }

    fn tokenizer(&self) -> String {
        fs::read_to_string(self.fetch().unwrap().join("tokenizer.json")).unwrap()
    }

    fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }

    fn path(&self, path: &str) -> PathBuf {
        self.hub.cache.join("models--owner--model").join(path)
    }

    fn is_marked_absent(&self, file: &str) -> bool {
        self.path(&format!(".no_exist/{COMMIT}/{file}")).exists()
    }
}

#[test]
fn a_passing_failure_is_tried_again() {
    for head in ["429 Slow", "503 Down", "404 Bare", ""] {
        for is_get in [false, true] {
            let mut is_first = true;
            let mock = Mock::new(move |request| {
                let is_hit = request.is_get == is_get && request.path.ends_with("/tokenizer.json");
                status(head).filter(|_| is_hit && std::mem::take(&mut is_first))
            });
            assert_eq!(mock.tokenizer(), TOKENIZER, "{head}");
        }
    }
}

#[test]
fn the_pause_that_a_server_asks_for_is_kept() {
    for header in ["retry-after: 1", "ratelimit: \"resolvers\";r=0;t=1"] {
        let mut first = None;
        let mock = Mock::new(move |_| {
            let is_early = first.get_or_insert(Instant::now()).elapsed() < Duration::from_secs(1);
            status(&format!("429 Slow\r\n{header}")).filter(|_| is_early)
        });
        mock.hub.list_files("owner/model", "main").unwrap();
        assert_eq!(mock.take_requests().len(), 2);
    }
    assert_refused(Mock::new(|_| status("429 No\r\nretry-after: 86400")).fetch(), "86400 s");
    assert_refused(Mock::new(|_| status("503 Down")).fetch(), "status 503");
}

#[test]
fn a_bare_404_is_remembered_only_where_the_list_of_files_confirms_it() {
    for lists in [true, false] {
        let mock = Mock::new(move |request| {
            let is_lost = request.path.ends_with("/tokenizer.json")
                || healthy(request).0.starts_with("404")
                || !lists && request.path.starts_with("/api");
            status("404 Bare").filter(|_| is_lost)
        });
        assert_eq!(mock.fetch().is_err(), lists);
        assert!(!mock.is_marked_absent("tokenizer.json"));
        assert_eq!(mock.is_marked_absent("generation_config.json"), lists);
        mock.recover();
        assert_eq!(mock.tokenizer(), TOKENIZER);
    }
}

#[test]
fn a_login_page_never_enters_the_cache() {
    let page = |length| format!("{:length$}", "<html>Log in</html>");
    for (length, on_head) in [(20, false), (TOKENIZER.len(), false), (900, false), (900, true)] {
        let mock = Mock::new(move |request| {
            let is_hit = (request.is_get || on_head) && request.path.ends_with("/tokenizer.json");
            is_hit.then(|| ("200 OK".into(), page(length)))
        });
        assert_refused(mock.fetch(), "cannot download");
        assert!(!mock.path("blobs").join(git_hash(TOKENIZER)).exists());
        mock.recover();
        assert_eq!(mock.tokenizer(), TOKENIZER);
    }
}

#[test]
fn a_cache_that_is_already_spoilt_is_mended() {
    let mock = Mock::new(|_| None);
    let (folder, blob) = (mock.fetch().unwrap(), mock.path("blobs").join(git_hash(TOKENIZER)));
    fs::write(&blob, format!("{:1$}", "<!DOCTYPE html>", TOKENIZER.len())).unwrap();
    fs::remove_file(folder.join("model.safetensors")).unwrap();
    fs::write(mock.path(&format!(".no_exist/{COMMIT}/model.safetensors")), "").unwrap();
    assert_eq!(mock.tokenizer(), TOKENIZER);
    assert!(folder.join("model.safetensors").exists());
    assert!(!mock.is_marked_absent("model.safetensors"));
    // The start of a download that was something else.
    fs::remove_file(&blob).unwrap();
    fs::write(blob.with_extension("incomplete"), "{wrong").unwrap();
    assert_eq!(mock.tokenizer(), TOKENIZER);
}

#[test]
fn a_mirror_may_make_up_its_etags() {
    let mock = Mock::new(|request| {
        let (head, body) = healthy(request);
        Some((head.replace(&git_hash(TOKENIZER), &"7".repeat(40)), body))
    });
    assert_eq!(mock.tokenizer(), TOKENIZER);
}

#[test]
fn redirects_are_followed_and_the_token_stays_with_the_endpoint() {
    let other = Mock::new(|_| None);
    let mirror = Mock::new(|_| None);
    for target in [format!("{}/moved", mirror.hub.endpoint), other.hub.endpoint.clone()] {
        *mirror.fault.lock().unwrap() = Box::new(move |Request { path, .. }| {
            status(&format!("308 Go\r\nlocation: {target}{path}"))
                .filter(|_| !path.starts_with("/moved"))
        });
        assert_eq!(mirror.tokenizer(), TOKENIZER);
        fs::remove_dir_all(mirror.path("")).unwrap();
    }
    assert!(mirror.take_requests().iter().all(|request| request.has_token));
    let elsewhere = other.take_requests();
    assert!(!elsewhere.is_empty() && elsewhere.iter().all(|request| !request.has_token));
    assert_refused(Mock::new(|_| status("302 Go\r\nlocation: /again")).fetch(), "too often");
}

#[test]
fn a_refusal_is_denied_although_there_is_a_token() {
    let mock = Mock::new(|_| status("403 No\r\nx-error-message: Your request awaits a review."));
    assert!(matches!(mock.fetch(), Err(HubError::Denied { status: 403, .. })));
    assert_eq!(mock.take_requests().len(), 1);
    let listed = Mock::new(|_| status("401 Who")).hub.list_files("owner/model", "main");
    assert!(matches!(listed, Err(HubError::Denied { status: 401, .. })));
}

#[test]
fn a_download_by_python_is_awaited_and_one_that_has_stopped_is_not() {
    for finishes in [true, false] {
        let mut mock = Mock::new(|_| None);
        mock.fetch().unwrap();
        let etag = git_hash(TOKENIZER);
        let blob = mock.path("blobs").join(&etag);
        fs::remove_file(&blob).unwrap();
        let lock = mock.hub.cache.join(format!(".locks/models--owner--model/{etag}.lock"));
        let lock = File::open(lock).unwrap();
        lock.lock().unwrap();
        mock.take_requests();
        // The writer takes longer than four of these.
        mock.hub.timeout = Duration::from_millis(300);
        thread::scope(|scope| {
            let waiter = scope.spawn(|| mock.tokenizer());
            if finishes {
                let partial = blob.with_extension("1a2b3c4d.incomplete");
                for length in 1..=TOKENIZER.len() {
                    fs::write(&partial, &TOKENIZER[..length]).unwrap();
                    thread::sleep(Duration::from_millis(45));
                }
                fs::rename(partial, &blob).unwrap();
                lock.unlock().unwrap();
            }
            assert_eq!(waiter.join().unwrap(), TOKENIZER);
        });
        let downloaded = mock.take_requests().iter().any(|request| request.gets("tokenizer.json"));
        assert_eq!(downloaded, !finishes);
    }
}

#[test]
fn named_files_are_listed_peeked_at_and_fetched() {
    let mut mock = Mock::new(|_| None);
    let (name, parts) = ("owner/model", [FILES[0].0, FILES[1].0]);
    assert_eq!(mock.hub.list_files(name, "main").unwrap(), FILES.map(|(file, _)| file));
    let peek = |hub: &Hub| {
        let (mut stream, mut start) = (hub.open_file(name, "main", parts[0]).unwrap(), [0; 4]);
        stream.read_exact(&mut start).unwrap();
        assert_eq!((&start, stream.size()), (b"GGUF", 20));
    };
    peek(&mock.hub);
    assert!(mock.hub.cached_files(name, "main").unwrap().is_empty());
    assert_refused(mock.hub.fetch_files(name, "main", &["x.gguf"], &mut |_| ()), "no x.gguf in");
    assert_refused(mock.hub.open_file(name, "main", "../x"), "not a valid name");
    for offline in [false, true] {
        mock.hub.offline = offline;
        let folder = mock.hub.fetch_files(name, "main", &parts, &mut |_| ()).unwrap();
        assert_eq!(fs::read_to_string(folder.join(parts[1])).unwrap(), FILES[1].1);
        assert_eq!(mock.hub.cached_files(name, "main").unwrap(), parts);
        peek(&mock.hub);
    }
    assert_refused(mock.hub.list_files(name, "main"), "HF_HUB_OFFLINE");
}

#[test]
fn a_stream_goes_on_where_its_connection_ended() {
    let content = FILES[0].1;
    let mut is_first = true;
    // The second answer starts over, as from a server that cannot resume.
    let mock = Mock::new(move |request| match request.is_get {
        true if std::mem::take(&mut is_first) => Some(("206 Part".into(), content[..7].into())),
        true => Some(("200 OK".into(), content.into())),
        false => None,
    });
    let stream = mock.hub.open_file("owner/model", "main", FILES[0].0).unwrap();
    assert_eq!(std::io::read_to_string(stream).unwrap(), content);
}

#[test]
fn a_listed_name_that_is_too_long_is_left_out() {
    let siblings = [1024, 1025].map(|len| serde_json::json!({ "rfilename": "a".repeat(len) }));
    let listing = serde_json::json!({ "siblings": siblings }).to_string();
    let mock = Mock::new(move |_| Some(("200 OK".into(), listing.clone())));
    assert_eq!(mock.hub.list_files("owner/model", "main").unwrap(), ["a".repeat(1024)]);
}
