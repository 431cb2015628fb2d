//! `.safetensors`.

use std::io::{Read, Seek, SeekFrom, Write};

use anyhow::{Context, Result, bail, ensure};
use headspan_files::SafetensorsHeader;
use headspan_tensor::{DType, Element};
use safetensors::tensor::{TensorInfo, TensorView};
use safetensors::{Dtype, serialize};

use super::{Array, Inputs, Kind};

/// The name of the one array in a result.
const OUTPUT: &str = "output";

/// Room for some 40,000 arrays. Parsed, a header takes many times its size.
const MAX_HEADER_BYTES: u64 = 4 << 20;

pub(super) fn read(mut file: impl Read + Seek, actual: u64) -> Result<Inputs> {
    let SafetensorsHeader { metadata: header, data_start, data_end, .. } =
        SafetensorsHeader::read(&mut file, actual, MAX_HEADER_BYTES)?;
    ensure!(data_end == actual, "its header calls for {data_end} bytes, but the file has {actual}");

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
