//! The array formats of `attend` and `logits`. `docs/attention-files.md` describes them.

mod array;
pub(crate) mod case;
pub(crate) mod npy;
mod npz;
pub(crate) mod safetensors;

use std::fs::{self, File};
use std::io::BufReader;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

pub(crate) use self::array::{Array, Kind};
use crate::exit::usage;
use crate::{memory, output};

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
        let read_format = match extension(path).as_str() {
            "bin" => case::read,
            "npz" => npz::read,
            "safetensors" => safetensors::read,
            _ => {
                let path = path.display();
                return Err(usage(format!("{path} must end in .bin, .npz or .safetensors")));
            }
        };
        let read = || {
            // A device or a pipe may never end.
            let metadata = fs::metadata(path)?;
            ensure!(metadata.is_file(), "it is not a regular file");
            read_format(BufReader::new(File::open(path)?), metadata.len())
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    /// Arrays are held twice for a moment: as they are stored, and in the type to compute in.
    fn ensure_room(bytes: u64) -> Result<()> {
        memory::ensure_room("its arrays", bytes.saturating_mul(2))
    }

    /// Picks from the names and sizes of an archive's arrays, in any letter case, and loads by
    /// index. Others are never loaded.
    fn pick(
        arrays: &[(String, u64)],
        mut load: impl FnMut(usize) -> Result<Array>,
    ) -> Result<Self> {
        let (mut indices, mut unused) = ([None::<usize>; 5], Vec::new());
        for (index, (name, _)) in arrays.iter().enumerate() {
            // PyTorch's and ONNX's name for it.
            let role = if name.eq_ignore_ascii_case("attn_mask") { "mask" } else { name };
            match Self::NAMES.iter().position(|known| role.eq_ignore_ascii_case(known)) {
                None => unused.push(name),
                Some(role) => {
                    if let Some(other) = indices[role].replace(index) {
                        bail!("it holds both {} and {name}", arrays[other].0);
                    }
                }
            }
        }
        let required = |role: usize| {
            let all = || listed(arrays.iter().map(|(name, _)| name));
            indices[role].with_context(|| {
                format!("it has no array named {}, only {}", Self::NAMES[role], all())
            })
        };
        let (q, k, v, [.., mask, expected]) = (required(0)?, required(1)?, required(2)?, indices);
        let sizes = indices.into_iter().flatten().map(|index| arrays[index].1);
        Self::ensure_room(sizes.fold(0, u64::saturating_add))?;
        // A `bias` that is left out in silence would give a plausible, wrong result.
        if !unused.is_empty() {
            output::warn(format_args!("the arrays {} are not used", listed(unused.into_iter())));
        }

        let mut load = |index| load(index).with_context(|| format!("array {}", arrays[index].0));
        let (q, k, v) = (load(q)?, load(k)?, load(v)?);
        let (mask, expected) = (mask.map(&mut load).transpose()?, expected.map(load).transpose()?);
        Ok(Self { q, k, v, mask, expected })
    }
}

/// The first few names. A checkpoint that is given by mistake has hundreds.
fn listed<'a>(mut names: impl ExactSizeIterator<Item = &'a String>) -> String {
    let first: Vec<_> = names.by_ref().take(8).collect();
    match names.len() {
        0 => format!("{first:?}"),
        more => format!("{first:?} and {more} more"),
    }
}

/// The extension in lower case; empty if there is none.
pub(crate) fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use proptest::prelude::*;

    use super::*;

    type Reader = fn(Cursor<Vec<u8>>, u64) -> Result<Inputs>;

    const SAMPLES: [(Reader, &[u8]); 4] = [
        (case::read, include_bytes!("../../tests/fixtures/attend/numpy.bin")),
        (npz::read, include_bytes!("../../tests/fixtures/attend/plain.npz")),
        (npz::read, include_bytes!("../../tests/fixtures/attend/compressed.npz")),
        (safetensors::read, include_bytes!("../../tests/fixtures/attend/plain.safetensors")),
    ];

    fn read(sample: usize, bytes: &[u8]) -> Result<Inputs> {
        SAMPLES[sample].0(Cursor::new(bytes.into()), bytes.len() as u64)
    }

    proptest! {
        #![proptest_config(crate::tests::seeded())]

        #[test]
        fn a_damaged_file_never_panics_and_an_archive_never_misleads(
            sample in 0..SAMPLES.len(),
            edits in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
            near_start: bool,
        ) {
            let whole = read(sample, SAMPLES[sample].1).unwrap();
            let mut bytes = SAMPLES[sample].1.to_vec();
            let reach = if near_start { 200 } else { bytes.len() };
            for (at, byte) in edits {
                bytes[at.index(reach)] = byte;
            }
            // Only ZIP has checksums.
            if let (Ok(Inputs { q, k, v, .. }), 1 | 2) = (read(sample, &bytes), sample) {
                prop_assert_eq!([q, k, v], [whole.q, whole.k, whole.v]);
            }
        }

        #[test]
        fn a_cut_off_file_is_refused(sample in 0..SAMPLES.len(), at: prop::sample::Index) {
            let bytes = SAMPLES[sample].1;
            // A case may end just before its expected result.
            let cut = read(sample, &bytes[..at.index(bytes.len())]);
            prop_assert!(!cut.is_ok_and(|inputs| inputs.expected.is_some() || sample != 0));
        }
    }
}
