use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, thread};

use headspan_generate::hub::{Hub, HubError, Progress};
use ring::digest::{SHA256, digest};
use tempfile::TempDir;

use crate::assert_refused;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const WEIGHTS: &str = "the weights, or at least forty bytes of them";
const INDEX: &str = r#"{"weight_map": {"a": "part-1.safetensors", "b": "part-2.safetensors"}}"#;

/// A hub with the one repository `owner/model`, which redirects to its storage as the real one does.
#[derive(Default)]
struct Server {
    files: HashMap<&'static str, &'static str>,
    token: Option<&'static str>,
    /// Cuts off every body of weights after this many bytes.
    cut_after: Option<usize>,
    corrupts: bool,
    ignores_ranges: bool,
    hides_sizes: bool,
    requests: usize,
}

impl Server {
    fn answer(&mut self, mut stream: TcpStream) {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let header = |name| lines.iter().find_map(|line| line.strip_prefix(name));
        let (path, is_get) = (lines[0].split(' ').nth(1).unwrap(), lines[0].starts_with("GET"));
        let (folder, file) = path.rsplit_once('/').unwrap();
        let revision = folder.strip_prefix("/owner/model/resolve/");
        self.requests += 1;
        let (head, body) = match self.files.get(file) {
            _ if header("authorization: Bearer ") != self.token => ("401 Who".into(), vec![]),
            Some(content) if folder == "/storage" => {
                let range =
                    header("range: bytes=").and_then(|r| r.trim_end_matches('-').parse().ok());
                let range = range.filter(|_| !self.ignores_ranges);
                let mut body = content.as_bytes()[range.unwrap_or(0)..].to_vec();
                let status = if range.is_some() { 206 } else { 200 };
                let head = format!("{status} Here\r\ncontent-length: {}", body.len());
                if file.ends_with(".safetensors") {
                    body[0] ^= u8::from(self.corrupts);
                    body.truncate(self.cut_after.unwrap_or(usize::MAX));
                }
                (head, body)
            }
            Some(content) if [Some("main"), Some(COMMIT)].contains(&revision) => {
                let hash = digest(&SHA256, content.as_bytes());
                let etag: String = hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
                let head = format!(
                    "302 Found\r\nlocation: http://{}/storage/{file}\r\nx-repo-commit: {COMMIT}\r\n\
                    x-linked-etag: \"{etag}\"\r\nx-linked-size: {}\r\ncontent-length: 0",
                    stream.local_addr().unwrap(),
                    if self.hides_sizes { "unknown".into() } else { content.len().to_string() }
                );
                (head, vec![])
            }
            None if revision.is_some() => ("404 No\r\nx-error-code: EntryNotFound".into(), vec![]),
            _ => ("404 None".into(), vec![]),
        };
        let head = format!("HTTP/1.1 {head}\r\nconnection: close\r\n\r\n");
        let _ = stream.write_all(&[head.as_bytes(), if is_get { &body } else { &[] }].concat());
    }
}

struct Setup {
    hub: Hub,
    server: Arc<Mutex<Server>>,
    _cache: TempDir,
}

impl Setup {
    fn new(weights: &[(&'static str, &'static str)]) -> Self {
        let files = [("config.json", "{}"), ("tokenizer.json", "[]")].iter().chain(weights);
        let server = Server { files: files.copied().collect(), ..Server::default() };
        let server = Arc::new(Mutex::new(server));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let cache = tempfile::tempdir().unwrap();
        let mut hub = Hub::from_env();
        hub.endpoint = format!("http://{}", listener.local_addr().unwrap());
        (hub.cache, hub.token, hub.offline) = (cache.path().into(), None, false);
        hub.timeout = Duration::from_secs(20);
        let shared = server.clone();
        thread::spawn(move || {
            listener.incoming().for_each(|stream| shared.lock().unwrap().answer(stream.unwrap()));
        });
        Self { hub, server, _cache: cache }
    }

    fn single() -> Self {
        Self::new(&[("model.safetensors", WEIGHTS)])
    }

    fn fetch(&self) -> Result<PathBuf, HubError> {
        self.hub.fetch("owner/model", "main", &mut |_| ())
    }

    fn root(&self) -> PathBuf {
        self.hub.cache.join("models--owner--model")
    }

    /// Leaves the cache as Ctrl-C would, with the first bytes of the weights. Gives their path.
    fn interrupt(&self) -> PathBuf {
        let link = self.fetch().unwrap().join("model.safetensors");
        let blob = link.canonicalize().unwrap();
        [&link, &blob].into_iter().try_for_each(fs::remove_file).unwrap();
        let partial = blob.with_extension("incomplete");
        fs::write(&partial, &WEIGHTS[..10]).unwrap();
        partial
    }

    fn weights(&self) -> String {
        fs::read_to_string(self.fetch().unwrap().join("model.safetensors")).unwrap()
    }
}

#[test]
fn a_model_lands_in_the_standard_layout_and_is_then_used_without_a_request() {
    let setup = Setup::single();
    let mut reports = Vec::new();
    let folder = setup.hub.fetch("owner/model", "main", &mut |progress| {
        reports.push((progress.file.to_owned(), progress.done, progress.total));
    });
    let root = setup.root();
    assert_eq!(folder.unwrap(), root.join("snapshots").join(COMMIT));
    assert_eq!(fs::read_to_string(root.join("refs/main")).unwrap(), COMMIT);
    assert_eq!(fs::read_dir(root.join("blobs")).unwrap().count(), 3);
    assert_eq!(reports.last(), Some(&("model.safetensors".into(), 44, 44)));
    let requests = setup.server.lock().unwrap().requests;
    assert_eq!(setup.weights(), WEIGHTS);
    assert_eq!(setup.server.lock().unwrap().requests, requests);
}

#[test]
fn offline_only_the_cache_is_used() {
    let mut setup = Setup::single();
    setup.hub.offline = true;
    assert_refused(setup.fetch(), "HF_HUB_OFFLINE");
    assert_eq!(setup.server.lock().unwrap().requests, 0);
    setup.hub.offline = false;
    setup.fetch().unwrap();
    // Other programs do not ask for every optional file.
    fs::remove_dir_all(setup.root().join(".no_exist")).unwrap();
    setup.server.lock().unwrap().files.clear();
    for offline in [true, false] {
        setup.hub.offline = offline;
        assert_eq!(setup.weights(), WEIGHTS);
    }
}

#[test]
fn a_broken_download_never_passes_for_whole_and_is_resumed() {
    let mut setup = Setup::single();
    setup.server.lock().unwrap().cut_after = Some(0);
    // This shortens the pauses between tries too.
    setup.hub.timeout = Duration::from_secs(1);
    assert_refused(setup.fetch(), "cannot download");
    // No single response is whole, so only resuming can finish.
    setup.server.lock().unwrap().cut_after = Some(10);
    setup.server.lock().unwrap().corrupts = true;
    assert_refused(setup.fetch(), "size and hash");
    setup.server.lock().unwrap().corrupts = false;
    assert_eq!(setup.weights(), WEIGHTS);
}

#[test]
fn several_ranks_fetch_the_same_shards_at_once() {
    let shards = [("part-1.safetensors", WEIGHTS), ("part-2.safetensors", "more")];
    let setup = Setup::new(&[shards[0], shards[1], ("model.safetensors.index.json", INDEX)]);
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let folder = setup.fetch().unwrap();
                for (file, content) in shards {
                    assert_eq!(fs::read_to_string(folder.join(file)).unwrap(), content);
                }
            });
        }
    });
}

#[test]
fn a_private_model_takes_a_token() {
    let mut setup = Setup::single();
    setup.server.lock().unwrap().token = Some("open-sesame");
    assert_refused(setup.fetch(), "set HF_TOKEN");
    setup.hub.token = Some("open-sesame".into());
    assert_eq!(setup.weights(), WEIGHTS);
    assert!(!format!("{:?}", setup.hub).contains("sesame"));
}

#[test]
fn what_is_missing_or_misnamed_is_named() {
    assert_refused(Setup::new(&[]).fetch(), "no safetensors weights in owner/model");
    let outside = r#"{"weight_map": {"a": "../../x"}}"#;
    let setup = Setup::new(&[("model.safetensors.index.json", outside)]);
    assert_refused(setup.fetch(), "`../../x` is not a valid name");
    let fetch = |name, revision| setup.hub.fetch(name, revision, &mut |_| ());
    assert_refused(fetch("owner/model", "v9"), "at the revision v9");
    assert_refused(fetch("owner/a model", "main"), "not a valid name");
}

#[test]
fn a_config_can_be_fetched_alone_and_is_then_there_offline() {
    let mut setup = Setup::single();
    for offline in [false, true] {
        setup.hub.offline = offline;
        let config = setup.hub.fetch_config("owner/model", "main").unwrap();
        assert_eq!(fs::read_to_string(config).unwrap(), "{}");
        assert_eq!(fs::read_dir(setup.root().join("blobs")).unwrap().count(), 1);
    }
    assert_refused(setup.fetch(), "or not all of it");
    setup.hub.offline = false;
    assert_eq!(setup.weights(), WEIGHTS);
}

#[test]
fn a_cache_without_a_tokenizer_is_completed_at_its_own_commit() {
    let setup = Setup::single();
    let folder = setup.fetch().unwrap();
    fs::remove_file(folder.join("tokenizer.json").canonicalize().unwrap()).unwrap();
    // The hub no longer knows the name, and the cache has it as `echo` writes.
    fs::write(setup.root().join("refs/old"), format!("{COMMIT}\n")).unwrap();
    assert_eq!(setup.hub.fetch("owner/model", "old", &mut |_| ()).unwrap(), folder);
    assert_eq!(fs::read_to_string(folder.join("tokenizer.json")).unwrap(), "[]");
}

#[test]
fn a_whole_model_is_used_from_a_cache_that_cannot_be_written() {
    let setup = Setup::single();
    setup.fetch().unwrap();
    // Unlike permissions, a file in a folder's place also stops the superuser.
    fs::remove_dir_all(setup.root().join(".no_exist")).unwrap();
    fs::write(setup.root().join(".no_exist"), "").unwrap();
    assert_eq!(setup.weights(), WEIGHTS);
}

#[test]
fn an_interrupted_download_is_finished_by_the_next_run() {
    let setup = Setup::single();
    for (ignores_ranges, start) in [(false, 10), (true, 0)] {
        setup.server.lock().unwrap().ignores_ranges = ignores_ranges;
        let (partial, mut first) = (setup.interrupt(), None);
        setup.hub.fetch("owner/model", "main", &mut |p| first = first.or(Some(p.done))).unwrap();
        assert_eq!((first, partial.exists()), (Some(start), false));
        assert_eq!(setup.weights(), WEIGHTS);
    }
}

#[test]
fn two_writers_without_a_common_lock_leave_the_right_file() {
    let setup = Setup::single();
    setup.interrupt();
    let mut overtake = |progress: Progress<'_>| {
        if progress.done == 10 {
            fs::remove_dir_all(setup.hub.cache.join(".locks")).unwrap();
            assert_eq!(setup.weights(), WEIGHTS);
        }
    };
    setup.hub.fetch("owner/model", "main", &mut overtake).unwrap();
    assert_eq!(setup.weights(), WEIGHTS);
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_is_named_and_leaves_no_weights() {
    let mut setup = Setup::single();
    let partial = setup.interrupt();
    fs::remove_file(&partial).unwrap();
    std::os::unix::fs::symlink("/dev/full", partial).unwrap();
    assert_refused(setup.fetch(), "No space left on device");
    setup.hub.offline = true;
    assert_refused(setup.fetch(), "or not all of it");
}

#[test]
fn a_file_whose_end_cannot_be_told_is_refused() {
    let setup = Setup::single();
    setup.server.lock().unwrap().hides_sizes = true;
    assert_refused(setup.fetch(), "did not say how large");
}
