use headspan_gke::{Checker, Finding, Job, Report, Setup, Severity, Stack};
use proptest::test_runner::{Config, RngSeed};
use saphyr_parser::{Event, Parser, ScalarStyle};
use serde_json::Value;

/// Pods written out from Google's settings, independently of the crate's tables.
pub(crate) const TCPX_POD: &str = include_str!("tcpx-pod.yaml");
pub(crate) const TCPXO_POD: &str = include_str!("tcpxo-pod.yaml");

pub(crate) const LAUNCHER: &str = "/spec/mpiReplicaSpecs/Launcher/template";
pub(crate) const WORKER: &str = "/spec/mpiReplicaSpecs/Worker/template";

/// Arguments that a shell, YAML or Kubernetes might take for something else.
pub(crate) const AWKWARD: [&str; 14] = [
    "two words",
    "it's \"quoted\"",
    "$(HF_TOKEN) $(touch x) `id` ${HOME} $$ $",
    "one\ntwo: 2\n",
    "\n---\nkind: Secret\n",
    " # not a comment",
    "yes",
    "010",
    "1e3",
    "null",
    "",
    "back\\slash\ttab\r\u{85}\u{2028}\u{feff}空🌍",
    "*alias",
    "a;b",
];

pub(crate) fn job(stack: Stack) -> Job {
    Job::new(stack, 2, "us-docker.pkg.dev/my-project/images/headspan:1")
}

/// A job with every option that changes its objects.
pub(crate) fn full_job(stack: Stack) -> Job {
    let mut job = job(stack);
    job.namespace = Some("default".into());
    job.zone = Some("us-central1-c".into());
    job.placement_group = Some("close".into());
    job.spot = true;
    job.model_volume = Some("weights".into());
    job.token_secret = Some("hub".into());
    job.env = vec![("NOTE".into(), AWKWARD[2].into())];
    job.command = ["headspan", "generate"].into_iter().chain(AWKWARD).map(String::from).collect();
    job
}

pub(crate) fn setup(stack: Stack) -> Setup {
    Setup::new(stack, "my-project", "us-central1", "a3", "gpu")
}

pub(crate) fn check(text: &str) -> Report {
    Checker::default().check(text)
}

#[track_caller]
pub(crate) fn assert_clean(text: &str) {
    assert_eq!(check(text).findings, []);
}

/// The finding of this severity whose cause holds `words`.
#[track_caller]
pub(crate) fn finding(text: &str, severity: Severity, words: &str) -> Finding {
    let report = check(text);
    let found = report.findings.iter().find(|f| f.severity == severity && f.cause.contains(words));
    found
        .unwrap_or_else(|| panic!("no {severity:?} says {words:?}: {:#?}", report.findings))
        .clone()
}

/// Replaces the first `from`, which must be there.
#[track_caller]
pub(crate) fn edit(text: &str, from: &str, to: &str) -> String {
    assert!(text.contains(from), "{from:?} is not in the text");
    text.replacen(from, to, 1)
}

/// Removes the lines from the first that holds `first` up to, and without, the next that holds `next`.
#[track_caller]
pub(crate) fn cut(text: &str, first: &str, next: &str) -> String {
    let line_start = |at: usize| text[..at].rfind('\n').map_or(0, |end| end + 1);
    let start = text.find(first).unwrap();
    let end = start + text[start..].find(next).unwrap();
    format!("{}{}", &text[..line_start(start)], &text[line_start(end)..])
}

/// The first document of a YAML text without aliases.
pub(crate) fn parse(text: &str) -> Value {
    fn node<'a>(events: &mut impl Iterator<Item = Event<'a>>) -> Option<Value> {
        Some(match events.next()? {
            Event::Scalar(text, ScalarStyle::Plain, ..) => {
                text.parse().unwrap_or_else(|_| text.into())
            }
            Event::Scalar(text, ..) => text.into(),
            Event::SequenceStart(..) => std::iter::from_fn(|| node(events)).collect(),
            Event::MappingStart(..) => {
                std::iter::from_fn(|| Some((node(events)?.as_str()?.to_owned(), node(events)?)))
                    .collect()
            }
            _ => return None,
        })
    }
    node(&mut Parser::new_from_str(text).map(|event| event.unwrap().0).skip(2)).unwrap()
}

pub(crate) fn strings(list: &Value) -> Vec<String> {
    serde_json::from_value(list.clone()).unwrap()
}

pub(crate) fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Overwrites short stretches of an ASCII text.
pub(crate) fn damage(text: &str, edits: &[(usize, usize, String)]) -> String {
    let mut bytes = text.as_bytes().to_vec();
    for (at, length, with) in edits {
        let at = at % bytes.len();
        bytes.splice(at..bytes.len().min(at + length), with.bytes());
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
