//! Which of the GGUF files of a repository or a folder is meant.

use headspan_gguf::Gguf;

/// What a repository gives if no quantisation is named, best first.
pub(super) const DEFAULTS: [&str; 2] = ["Q4_K_M", "Q8_0"];

pub(super) fn is_gguf_name(name: &str) -> bool {
    name.to_ascii_lowercase().ends_with(".gguf")
}

/// The models among some files, each by its first file. Vision projectors and importance matrices
/// are GGUF files too.
pub(super) fn models(files: &[String]) -> Vec<&str> {
    let is_model = |path: &&str| {
        let name = path.rsplit('/').next().unwrap_or(path).to_ascii_lowercase();
        let is_matrix = name.starts_with("imatrix") || name.ends_with(".imatrix.gguf");
        // macOS leaves a `._NAME` beside each file that it copies to another file system.
        let is_other = is_matrix || name.contains("mmproj") || name.starts_with('.');
        is_gguf_name(&name) && !is_other && !Gguf::part_names(path).is_empty()
    };
    files.iter().map(String::as_str).filter(is_model).collect()
}

/// The model whose path has `tag` as whole words, in any letter case. Of several, the shortest path
/// wins, which is the plain file and not `UD-`, a draft model or a split copy.
pub(super) fn choose<'a>(files: &'a [String], tag: &str) -> Option<&'a str> {
    let tag = tag.to_ascii_lowercase();
    let has_tag = |path: &&str| {
        let path = path.to_ascii_lowercase();
        path.match_indices(&tag).any(|(at, _)| {
            let (before, after) = (&path[..at], &path[at + tag.len()..]);
            (before.is_empty() || before.ends_with(['-', '.', '/', '_']))
                && (after.is_empty() || after.starts_with(['-', '.', '/']))
        })
    };
    let models = models(files);
    // The address of any part of a split model stands for the model.
    let has_part =
        |first: &&str| Gguf::part_names(first).iter().any(|part| part.eq_ignore_ascii_case(&tag));
    let named = models.iter().copied().find(has_part);
    named.or_else(|| models.into_iter().filter(has_tag).min_by_key(|&path| (path.len(), path)))
}

/// The first of the [`DEFAULTS`] that there is, or else the only model.
pub(super) fn choose_default(files: &[String]) -> Option<&str> {
    let only = || <[_; 1]>::try_from(models(files)).ok().map(|[only]| only);
    DEFAULTS.iter().find_map(|tag| choose(files, tag)).or_else(only)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_is_matched_as_whole_words() {
        let files = [
            "BF16/m-BF16-00001-of-00002.gguf",
            "BF16/m-BF16-00002-of-00002.gguf",
            "README-Q5_0.md",
            "imatrix.gguf",
            "m-IQ4_XS.gguf",
            "m-Q2_K_L.gguf",
            "m-UD-Q4_K_XL.gguf",
            "m-draft-Q8_0.gguf",
            "m.q8_0.gguf",
            "mmproj-F16.gguf",
        ]
        .map(String::from);
        for (tag, index) in [
            ("bf16", Some(0)),
            ("BF16/m-BF16-00002-of-00002.gguf", Some(0)),
            ("Q4_K_XL", Some(6)),
            ("UD-Q4_K_XL", Some(6)),
            ("m-draft-Q8_0.gguf", Some(7)),
            ("Q8_0", Some(8)),
            ("F16", None),
            ("Q2_K", None),
            ("Q4_XS", None),
            ("Q5_0", None),
            ("", None),
        ] {
            assert_eq!(choose(&files, tag), index.map(|index: usize| &*files[index]), "{tag}");
        }
        assert_eq!(choose_default(&files), Some("m.q8_0.gguf"));
        assert_eq!(choose_default(&files[..4]), Some(&*files[0]));
        assert_eq!(choose_default(&files[..5]), None);
    }
}
