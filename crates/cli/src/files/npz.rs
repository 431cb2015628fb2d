//! `.npz`: a ZIP archive of `.npy` files, stored or deflated.

use std::io::Cursor;

use anyhow::{Context, Result};
use zip::ZipArchive;

use super::{Inputs, npy};

pub(super) fn parse(file: &[u8]) -> Result<Inputs> {
    let mut archive = ZipArchive::new(Cursor::new(file)).with_context(|| {
        format!("its {} bytes are not a whole ZIP archive, as numpy.savez writes", file.len())
    })?;
    let names =
        archive.file_names().filter_map(|name| Some(name.ok()?.strip_suffix(".npy")?.into()));
    let names: Vec<String> = names.collect();
    Inputs::pick(&names, |name| npy::read(archive.by_name(&format!("{name}.npy"))?))
}
