//! `.bin`: one head of attention in f64, perhaps with its expected result.

use std::io::{Read, Write};

use anyhow::{Result, bail, ensure};

use super::{Array, Inputs, Kind};

const HEADER_BYTES: u64 = 16;

pub(super) fn read(mut file: impl Read, actual: u64) -> Result<Inputs> {
    ensure!(
        actual >= HEADER_BYTES,
        "the header takes {HEADER_BYTES} bytes, but the file has {actual}"
    );
    let mut sizes = [0_i32; 4];
    file.read_exact(bytemuck::bytes_of_mut(&mut sizes))?;
    let [m, n, dk, dv] = sizes;
    let header = format!("the header (m = {m}, n = {n}, dk = {dk}, dv = {dv})");
    ensure!(sizes.iter().all(|&size| size >= 0), "{header} has a negative size");

    let [m, n, dk, dv] = sizes.map(|size| size as usize);
    let bytes = |[rows, width]: [usize; 2]| 8 * rows as u128 * width as u128;
    let without = HEADER_BYTES as u128 + bytes([m, dk]) + bytes([n, dk]) + bytes([n, dv]);
    let with = without + bytes([m, dv]);
    if ![without, with].contains(&(actual as u128)) {
        bail!(
            "{header} calls for {without} bytes, or {with} with an expected result, \
             but the file has {actual}"
        );
    }
    Inputs::ensure_room(actual)?;
    let mut next =
        |shape: [usize; 2]| Array::read(Kind::F64, shape.into(), &mut file, bytes(shape) as u64);
    let (q, k, v) = (next([m, dk])?, next([n, dk])?, next([n, dv])?);
    let expected = (actual as u128 == with).then(|| next([m, dv])).transpose()?;
    Ok(Inputs { q, k, v, mask: None, expected })
}

/// Writes the sizes `m`, `n`, `dk` and `dv`, and then Q, K, V and the expected result.
pub(crate) fn write(out: &mut impl Write, sizes: [i32; 4], matrices: [&[f64]; 4]) -> Result<()> {
    out.write_all(bytemuck::cast_slice(&sizes))?;
    for matrix in matrices {
        out.write_all(bytemuck::cast_slice(matrix))?;
    }
    Ok(())
}
