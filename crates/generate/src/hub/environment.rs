//! The variables of `huggingface_hub`, with their older names.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use super::Hub;
use super::http::HUB;
use super::proxy::Proxies;

const DEFAULT_TIMEOUT_SECONDS: u32 = 30;
const WITHHOLD: &str = "HF_HUB_DISABLE_IMPLICIT_TOKEN";

/// A token that the environment holds, remembered to explain a refusal.
#[derive(Clone)]
pub(super) struct FoundToken {
    value: String,
    /// A variable or a file.
    source: String,
    is_withheld: bool,
}

pub(super) fn read(lookup: &dyn Fn(&str) -> Option<String>) -> Hub {
    let var = |name: &str| lookup(name).filter(|value| !value.is_empty());
    let user = env::home_dir().unwrap_or_default();
    let path = |name| {
        let path = PathBuf::from(expand(&var(name)?, lookup));
        Some(path.strip_prefix("~").map_or(path.clone(), |rest| user.join(rest)))
    };
    let is_on = |value: String| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase());

    let caches = path("XDG_CACHE_HOME").unwrap_or(user.join(".cache"));
    let home = path("HF_HOME").unwrap_or(caches.join("huggingface"));
    let is_withheld = var(WITHHOLD).is_some_and(is_on);
    let token = |value: String, source: String| {
        let value =
            value.replace(['\r', '\n'], "").trim_matches([' ', '\t', '\u{feff}']).to_owned();
        (!value.is_empty()).then_some(FoundToken { value, source, is_withheld })
    };
    let in_variable = |name: &str| token(var(name)?, name.into());
    let in_file =
        |file: PathBuf| token(fs::read_to_string(&file).ok()?, file.display().to_string());
    let found_token = in_variable("HF_TOKEN")
        .or_else(|| in_variable("HUGGING_FACE_HUB_TOKEN"))
        .or_else(|| in_file(path("HF_TOKEN_PATH").unwrap_or(home.join("token"))));
    let seconds = var("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
    Hub {
        endpoint: var("HF_ENDPOINT").unwrap_or(HUB.into()),
        cache: path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")).unwrap_or(home.join("hub")),
        token: found_token.as_ref().filter(|_| !is_withheld).map(|token| token.value.clone()),
        offline: var("HF_HUB_OFFLINE").or(var("TRANSFORMERS_OFFLINE")).is_some_and(is_on),
        timeout: Duration::from_secs(seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS).max(1).into()),
        found_token,
        proxies: Proxies::read(&var),
    }
}

/// Replaces `$NAME` and `${NAME}` where that variable is set, so that Python's cache is found.
fn expand(path: &str, lookup: &dyn Fn(&str) -> Option<String>) -> String {
    let mut pieces = path.split('$');
    let mut expanded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let end = piece.find(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
        let braced = piece.strip_prefix('{').and_then(|piece| piece.split_once('}'));
        let (name, rest) = braced.unwrap_or(piece.split_at(end.unwrap_or(piece.len())));
        expanded += &lookup(name).map_or(format!("${piece}"), |value| value + rest);
    }
    expanded
}

impl Hub {
    /// Where the token came from, or why it is not sent. `None` if there is no token.
    pub(super) fn token_source(&self) -> Option<String> {
        match (&self.token, &self.found_token) {
            (Some(token), Some(found)) if *token == found.value => {
                Some(format!("the token came from {}", found.source))
            }
            (Some(_), _) => Some("the program gave the token".into()),
            (None, Some(FoundToken { source, is_withheld: true, .. })) => {
                Some(format!("the token in {source} was not sent, since {WITHHOLD} is set"))
            }
            (None, _) => None,
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// The hub of an environment that holds only these `NAME=value` pairs.
    pub(in crate::hub) fn hub(variables: &[&str]) -> Hub {
        let value = |name: &str| {
            let mut pairs = variables.iter().chain(&["HF_HOME=/nowhere"]);
            pairs.find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        };
        read(&value)
    }

    #[test]
    fn older_names_count_unless_the_newer_are_set() {
        let old =
            ["TRANSFORMERS_OFFLINE=1", "HUGGINGFACE_HUB_CACHE=/a", "HUGGING_FACE_HUB_TOKEN=a"];
        let new = ["HF_HUB_OFFLINE=0", "HF_HUB_CACHE=/b", "HF_TOKEN=b\r\n"];
        let settings = |hub: Hub| (hub.offline, hub.cache, hub.token);
        assert_eq!(settings(hub(&old)), (true, "/a".into(), Some("a".into())));
        assert_eq!(settings(hub(&[old, new].concat())), (false, "/b".into(), Some("b".into())));
        assert_eq!(settings(hub(&[])), (false, "/nowhere/hub".into(), None));
    }

    #[test]
    fn a_token_knows_its_source_and_can_be_withheld() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "\u{feff}saved\r\n").unwrap();
        let saved = hub(&[&format!("HF_TOKEN_PATH={}", file.path().display())]);
        assert_eq!(saved.token.as_deref(), Some("saved"));
        assert!(saved.token_source().unwrap().ends_with(file.path().to_str().unwrap()));
        let withheld = hub(&["HF_TOKEN=a", "HF_HUB_DISABLE_IMPLICIT_TOKEN=TRUE"]);
        assert_eq!(withheld.token, None);
        assert!(withheld.token_source().unwrap().contains("HF_TOKEN was not sent"));
    }

    #[test]
    fn paths_are_expanded_as_python_does() {
        let cache = hub(&["HF_HUB_CACHE=$SCRATCH/${WHO}s/$UNSET/$", "SCRATCH=/s", "WHO=me"]).cache;
        assert_eq!(cache, PathBuf::from("/s/mes/$UNSET/$"));
        assert_eq!(hub(&["HF_HOME=~"]).cache, env::home_dir().unwrap().join("hub"));
    }
}
