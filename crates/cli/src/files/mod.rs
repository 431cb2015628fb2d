//! The array formats of `attend` and `logits`. `docs/attention-files.md` describes them.

mod array;
pub(crate) mod case;
pub(crate) mod npy;
mod npz;
pub(crate) mod safetensors;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

pub(crate) use self::array::{Array, Kind};
use crate::exit::usage;

/// What an input of `attend` holds.
#[derive(Debug, PartialEq)]
pub(crate) struct Inputs {
    pub(crate) q: Array,
    pub(crate) k: Array,
    pub(crate) v: Array,
    pub(crate) mask: Option<Array>,
    pub(crate) expected: Option<Array>,
}

impl Inputs {
    const NAMES: [&str; 5] = ["q", "k", "v", "mask", "expected"];

    /// Reads a file in the format that its name gives.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let parse = match extension(path).as_str() {
            "bin" => case::parse,
            "npz" => npz::parse,
            "safetensors" => safetensors::parse,
            _ => {
                let path = path.display();
                return Err(usage(format!("{path} must end in .bin, .npz or .safetensors")));
            }
        };
        let read = || {
            // A device or a pipe may never end.
            ensure!(fs::metadata(path)?.is_file(), "it is not a regular file");
            parse(&fs::read(path)?)
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    /// Picks the arrays from an archive by name, in any letter case. Others are never loaded.
    fn pick(names: &[String], mut load: impl FnMut(&str) -> Result<Array>) -> Result<Self> {
        let [q, k, v, mask, expected] = Self::NAMES.map(|wanted| {
            let mut found = names.iter().filter(|name| name.eq_ignore_ascii_case(wanted));
            match (found.next(), found.next()) {
                (None, _) => Ok(None),
                (Some(name), None) => load(name).map(Some).with_context(|| format!("array {name}")),
                (Some(one), Some(other)) => bail!("it holds both {one} and {other}"),
            }
        });
        let required = |array: Result<Option<Array>>, name| {
            array?.with_context(|| format!("it has no array named {name}, only {names:?}"))
        };
        let (q, k, v) = (required(q, "q")?, required(k, "k")?, required(v, "v")?);
        let inputs = Self { q, k, v, mask: mask?, expected: expected? };
        // An `attn_mask` that is left out in silence would give a plausible, wrong result.
        for name in names {
            if !Self::NAMES.iter().any(|known| name.eq_ignore_ascii_case(known)) {
                crate::output::warn(format_args!("the array {name:?} is not used"));
            }
        }
        Ok(inputs)
    }
}

/// The extension in lower case; empty if there is none.
pub(crate) fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    type Parser = fn(&[u8]) -> Result<Inputs>;

    const SAMPLES: [(Parser, &[u8]); 4] = [
        (case::parse, include_bytes!("../../tests/fixtures/attend/numpy.bin")),
        (npz::parse, include_bytes!("../../tests/fixtures/attend/plain.npz")),
        (npz::parse, include_bytes!("../../tests/fixtures/attend/compressed.npz")),
        (safetensors::parse, include_bytes!("../../tests/fixtures/attend/plain.safetensors")),
    ];

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_damaged_file_never_panics(
            sample in 0..SAMPLES.len(),
            edits in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
            near_start: bool,
        ) {
            let (parse, bytes) = SAMPLES[sample];
            let mut bytes = bytes.to_vec();
            let reach = if near_start { 200 } else { bytes.len() };
            for (at, byte) in edits {
                bytes[at.index(reach)] = byte;
            }
            drop(parse(&bytes));
        }

        #[test]
        fn a_cut_off_file_is_refused(sample in 0..SAMPLES.len(), at: prop::sample::Index) {
            let (parse, bytes) = SAMPLES[sample];
            // A case may end just before its expected result.
            let cut = parse(&bytes[..at.index(bytes.len())]);
            prop_assert!(!cut.is_ok_and(|inputs| inputs.expected.is_some() || sample != 0));
        }
    }
}
