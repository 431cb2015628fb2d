//! One file's header: the magic, a version, two counts, the keys, and a record for each tensor.

use std::io::{BufReader, Read};
use std::path::Path;

use crate::input::{Input, at_most};
use crate::{Encoding, Error, Fault, Metadata};

/// A model has a few dozen keys.
const MAX_KEYS: u64 = 1 << 16;

/// Room for thousands of layers.
pub(crate) const MAX_TENSORS: u64 = 1 << 16;

const MAX_DIMENSIONS: u64 = 4;
const DEFAULT_ALIGNMENT: u32 = 32;

/// GGML's other types, by id, so that a refusal can name them.
const OTHER_TYPES: [(u32, &str); 23] = [
    (9, "Q8_1"),
    (15, "Q8_K"),
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (18, "IQ3_XXS"),
    (19, "IQ1_S"),
    (21, "IQ3_S"),
    (22, "IQ2_S"),
    (24, "I8"),
    (25, "I16"),
    (26, "I32"),
    (27, "I64"),
    (28, "F64"),
    (29, "IQ1_M"),
    (31, "Q4_0_4_4"),
    (32, "Q4_0_4_8"),
    (33, "Q4_0_8_8"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (39, "MXFP4"),
    (40, "NVFP4"),
    (41, "Q1_0"),
    (42, "Q2_0"),
];

/// Where a tensor lies, and what it holds. It lies wholly inside its file.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorInfo {
    /// Its name, such as `blk.0.attn_q.weight`.
    pub name: String,
    /// Its sizes, outermost first as in PyTorch. The file lists them the other way round.
    pub shape: Vec<usize>,
    /// How its rows are stored. Each is a whole number of blocks.
    pub encoding: Encoding,
    /// The index of its file in [`Gguf::files`](crate::Gguf::files).
    pub file: usize,
    /// Where it starts, from the start of that file.
    pub offset: u64,
    /// Its length.
    pub bytes: u64,
}

pub(crate) struct Header {
    pub(crate) metadata: Metadata,
    pub(crate) tensors: Vec<TensorInfo>,
}

impl Header {
    pub(crate) fn read(path: &Path, reader: impl Read, size: u64) -> Result<Self, Error> {
        let in_file = |fault| Error { path: path.into(), fault };
        let mut input = Input::new(BufReader::new(reader), size);
        let Counts { tensors, keys } = Counts::read(&mut input).map_err(in_file)?;
        let metadata = Metadata::read(&mut input, keys, path).map_err(in_file)?;
        let alignment = metadata.integer("general.alignment")?.unwrap_or(DEFAULT_ALIGNMENT);
        if !alignment.is_power_of_two() {
            let reason = format!("its alignment, {alignment}, is not a power of two");
            return Err(in_file(Fault::Damaged(reason)));
        }
        let tensors = (0..tensors).map(|_| TensorInfo::read(&mut input, alignment.into()));
        let mut tensors: Vec<_> = tensors.collect::<Result<_, _>>().map_err(in_file)?;
        let data_start = input.position().next_multiple_of(alignment.into());
        place(&mut tensors, data_start, size).map_err(in_file)?;
        Ok(Self { metadata, tensors })
    }
}

struct Counts {
    tensors: u64,
    keys: u64,
}

impl Counts {
    fn read(input: &mut Input<impl Read>) -> Result<Self, Fault> {
        if &input.array()? != b"GGUF" {
            return Err(Fault::NotGguf);
        }
        match input.u32()? {
            2 | 3 => {}
            version if matches!(version.swap_bytes(), 1..=3) => {
                return Err(Fault::Version("big-endian GGUF".into()));
            }
            version => return Err(Fault::Version(format!("GGUF version {version}"))),
        }
        Ok(Self {
            tensors: at_most("tensors", input.u64()?, MAX_TENSORS)?,
            keys: at_most("keys", input.u64()?, MAX_KEYS)?,
        })
    }
}

impl TensorInfo {
    /// The offset is left as the record has it, from the start of the data.
    fn read(input: &mut Input<impl Read>, alignment: u64) -> Result<Self, Fault> {
        let name = input.name()?;
        let dimensions = at_most("dimensions in a tensor", input.u32()?.into(), MAX_DIMENSIONS)?;
        let size = |_| Ok(usize::try_from(input.u64()?).unwrap_or(usize::MAX));
        let mut shape = (0..dimensions).map(size).collect::<Result<Vec<_>, _>>()?;
        shape.reverse();
        let (id, offset) = (input.u32()?, input.u64()?);
        let Some(encoding) = Encoding::from_id(id) else {
            let known = OTHER_TYPES.iter().find(|&&(other, _)| other == id);
            let type_name = known.map_or(format!("of type {id}"), |&(_, name)| name.into());
            return Err(Fault::Type { tensor: name, name: type_name });
        };

        let damaged = |what: &str| Fault::Damaged(format!("the tensor `{name}` {what}"));
        // A size of 0 must not hide the others, and decoding makes each element an f32.
        let grow = |bytes: usize, &size: &usize| bytes.checked_mul(size.max(1));
        if shape.iter().try_fold(size_of::<f32>(), grow).is_none() {
            return Err(damaged(&format!("has the shape {shape:?}, whose size overflows")));
        }
        let (&columns, outer) = shape.split_last().unwrap_or((&1, &[]));
        let row_bytes = encoding.row_bytes(columns).ok_or_else(|| {
            damaged(&format!("has rows of {columns}, which are not whole blocks of {encoding}"))
        })?;
        if !offset.is_multiple_of(alignment) {
            return Err(damaged(&format!("is not aligned to {alignment} bytes")));
        }
        let bytes = (row_bytes * outer.iter().product::<usize>()) as u64;
        Ok(Self { name, shape, encoding, file: 0, offset, bytes })
    }
}

/// Makes the offsets count from the start of the file, and checks that each tensor has its own
/// bytes there.
fn place(tensors: &mut [TensorInfo], data_start: u64, size: u64) -> Result<(), Fault> {
    tensors.sort_by_key(|tensor| (tensor.offset, tensor.bytes));
    let mut end = data_start;
    for TensorInfo { name, offset, bytes, .. } in tensors {
        *offset = offset.saturating_add(data_start);
        if *offset < end {
            return Err(Fault::Damaged(format!("the tensor `{name}` overlaps another")));
        }
        end = offset.saturating_add(*bytes);
        if end > size {
            return Err(Fault::CutOff { what: format!("the tensor `{name}`"), size });
        }
    }
    Ok(())
}
