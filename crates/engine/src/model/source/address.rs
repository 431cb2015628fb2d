//! The addresses that people paste from the hub's pages.

/// What an address may start with, after `https://`.
const HOSTS: [&str; 3] = ["huggingface.co/", "www.huggingface.co/", "hf.co/"];

#[derive(Debug, PartialEq)]
pub(super) struct Address {
    /// `OWNER/REPO`, and then `:` and a quantisation or a path if the address has one.
    pub(super) name: String,
    pub(super) revision: String,
}

impl Address {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        let bare = text.strip_prefix("https://").or(text.strip_prefix("http://")).unwrap_or(text);
        let path = HOSTS.iter().find_map(|host| bare.strip_prefix(host))?.split('#').next()?;
        let (path, query) = path.split_once('?').unwrap_or((path, ""));
        let mut parts = path.trim_end_matches('/').splitn(5, '/');
        let repository = format!("{}/{}", parts.next()?, parts.next()?);
        let (revision, file) = match (parts.next(), parts.next(), parts.next()) {
            (Some("tree"), Some(revision), folder) => (revision, folder),
            // The page of any other file stands for its repository.
            (Some("blob" | "resolve"), Some(revision), file) => {
                (revision, file.filter(|file| super::variant::is_gguf_name(file)))
            }
            _ => ("main", None),
        };
        let shown = query.split('&').find_map(|pair| pair.strip_prefix("show_file_info="));
        let name = match file.or(shown.filter(|file| super::variant::is_gguf_name(file))) {
            Some(file) => format!("{repository}:{}", decode(file)),
            None => repository,
        };
        Some(Self { name, revision: decode(revision) })
    }
}

fn decode(text: &str) -> String {
    percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pasted_address_gives_its_repository_revision_and_file() {
        for (text, name, revision) in [
            ("https://huggingface.co/o/r", "o/r", "main"),
            (" https://huggingface.co/o/r/?library=transformers#usage\n", "o/r", "main"),
            ("https://huggingface.co/o/r/discussions/3", "o/r", "main"),
            ("hf.co/o/r:Q8_0", "o/r:Q8_0", "main"),
            ("https://huggingface.co/o/r/tree/refs%2Fpr%2F2", "o/r", "refs/pr/2"),
            ("https://huggingface.co/o/r/tree/main/Q6_K", "o/r:Q6_K", "main"),
            ("https://huggingface.co/o/r/blob/v1/config.json", "o/r", "v1"),
            ("https://hf.co/o/r/resolve/v1/a/b%2Bc.gguf?download=true", "o/r:a/b+c.gguf", "v1"),
            ("https://huggingface.co/o/r?show_file_info=a%2Fb.gguf", "o/r:a/b.gguf", "main"),
        ] {
            let expected = Address { name: name.into(), revision: revision.into() };
            assert_eq!(Address::parse(text), Some(expected));
        }
        for other in ["o/r", "https://huggingface.co/o", "https://huggingface.co.example/o/r"] {
            assert_eq!(Address::parse(other), None);
        }
    }
}
