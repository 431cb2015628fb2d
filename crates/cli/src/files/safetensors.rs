//! `.safetensors`.

use std::io::{Read, Seek, SeekFrom, Write};

use anyhow::{Context, Result, bail, ensure};
use headspan_tensor::{DType, Element};
use safetensors::tensor::{Metadata, TensorInfo, TensorView};
use safetensors::{Dtype, serialize};

use super::{Array, Inputs, Kind};

/// The name of the one array in a result.
const OUTPUT: &str = "output";

/// Room for some 40,000 arrays. Parsed, a header takes many times its size.
const MAX_HEADER_BYTES: u64 = 4 << 20;

/// The library checks the header; the lengths are checked here, to say what they should be.
pub(super) fn read(mut file: impl Read + Seek, actual: u64) -> Result<Inputs> {
    let cut_off =
        |needed| format!("its header calls for {needed} bytes, but the file has {actual}");
    let mut len = [0; 8];
    ensure!(actual >= 8, cut_off(8));
    file.read_exact(&mut len)?;
    let len = u64::from_le_bytes(len);
    ensure!(
        len <= MAX_HEADER_BYTES,
        "its header claims {len} bytes, over the limit of {MAX_HEADER_BYTES}: is it a safetensors file?"
    );
    let data_start = 8 + len;
    ensure!(data_start <= actual, cut_off(data_start));
    let mut header = vec![0; len as usize];
    file.read_exact(&mut header)?;
    let header: Metadata = serde_json::from_slice(&header).context("its header is damaged")?;
    let needed = data_start.saturating_add(header.data_len() as u64);
    ensure!(needed == actual, cut_off(needed));

    let size = |info: &TensorInfo| (info.data_offsets.1 - info.data_offsets.0) as u64;
    let sized = |name: String| header.info(&name).map(|info| (name, size(info)));
    let arrays: Vec<_> = header.offset_keys().into_iter().filter_map(sized).collect();
    Inputs::pick(&arrays, |index| {
        let info = header.info(&arrays[index].0).context("it is not in the header")?;
        let kind = match info.dtype {
            Dtype::F64 => Kind::F64,
            Dtype::F32 => Kind::F32,
            Dtype::F16 => Kind::F16,
            Dtype::BF16 => Kind::Bf16,
            Dtype::BOOL => Kind::Bool,
            other => bail!("its type is {other}, but F64, F32, F16, BF16 or BOOL is needed"),
        };
        file.seek(SeekFrom::Start(data_start + info.data_offsets.0 as u64))?;
        Array::read(kind, info.shape.clone(), &mut file, size(info))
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
