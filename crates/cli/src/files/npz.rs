//! `.npz`: a ZIP archive of `.npy` files, stored or deflated.

use std::io::{Read, Seek};

use anyhow::{Context, Result, ensure};
use zip::ZipArchive;

use super::{Inputs, npy};

/// Deflate takes at least two bits for a run of 258 bytes.
const MAX_INFLATION: u64 = 258 * 4;

pub(super) fn read(file: impl Read + Seek, len: u64) -> Result<Inputs> {
    let mut archive = ZipArchive::new(file).with_context(|| {
        format!("its {len} bytes are not a whole ZIP archive, as numpy.savez writes")
    })?;
    let mut arrays = Vec::new();
    for index in 0..archive.len() {
        let entry = archive.by_index_data(index)?;
        let file_name = entry.name()?;
        let name = file_name.strip_suffix(".npy").unwrap_or(&file_name);
        let (size, stored) = (entry.size(), entry.compressed_size().min(len));
        ensure!(
            size <= stored.saturating_mul(MAX_INFLATION),
            "the array {name:?} claims {size} bytes, which its {stored} stored bytes cannot hold"
        );
        arrays.push((name.to_owned(), size));
    }
    Inputs::pick(&arrays, |index| {
        let entry = archive.by_index(index)?;
        let size = entry.size();
        npy::read(entry, size)
    })
}
