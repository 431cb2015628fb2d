//! `.safetensors`.

use std::io::Write;

use anyhow::{Context, Result, bail, ensure};
use headspan_tensor::{DType, Element};
use safetensors::tensor::{Metadata, TensorView};
use safetensors::{Dtype, serialize};

use super::{Array, Inputs, Kind};

/// The name of the one array in a result.
const OUTPUT: &str = "output";

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// The library checks the header; the lengths are checked here, to say what they should be.
pub(super) fn parse(file: &[u8]) -> Result<Inputs> {
    let actual = file.len();
    let cut_off =
        |needed| format!("its header calls for {needed} bytes, but the file has {actual}");
    let (len, rest) = file.split_first_chunk().with_context(|| cut_off(8))?;
    let len = u64::from_le_bytes(*len);
    ensure!(len <= MAX_HEADER_BYTES, "it is not a safetensors file: its header claims {len} bytes");
    let (header, data) = rest.split_at_checked(len as usize).with_context(|| cut_off(8 + len))?;
    let header: Metadata = serde_json::from_slice(header).context("its header is damaged")?;
    let needed = (8 + len).saturating_add(header.data_len() as u64);
    ensure!(header.data_len() == data.len(), cut_off(needed));

    Inputs::pick(&header.offset_keys(), |name| {
        let info = header.info(name).context("it is not in the header")?;
        let kind = match info.dtype {
            Dtype::F64 => Kind::F64,
            Dtype::F32 => Kind::F32,
            Dtype::F16 => Kind::F16,
            Dtype::BF16 => Kind::Bf16,
            Dtype::BOOL => Kind::Bool,
            other => bail!("its type is {other}, but F64, F32, F16, BF16 or BOOL is needed"),
        };
        let (start, end) = info.data_offsets;
        let bytes = data.get(start..end).context("it lies outside the file")?;
        Array::new(kind, info.shape.clone(), bytes.into())
    })
}

/// Writes one array of f32 or f64.
pub(crate) fn write<T: Element>(out: &mut impl Write, shape: &[usize], values: &[T]) -> Result<()> {
    let dtype = const {
        match T::DTYPE {
            DType::F64 => Dtype::F64,
            DType::F32 => Dtype::F32,
            _ => panic!("results are f32 or f64"),
        }
    };
    let view = TensorView::new(dtype, shape.into(), bytemuck::cast_slice(values))?;
    Ok(out.write_all(&serialize([(OUTPUT, view)], None)?)?)
}
