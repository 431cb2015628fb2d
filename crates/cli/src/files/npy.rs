//! `.npy`, as `numpy.lib.format` specifies it: a Python dictionary, then the elements.

use std::io::{Read, Write};

use anyhow::{Context, Result, bail, ensure};
use headspan_tensor::{DType, Element};

use super::{Array, Kind};

const MAGIC: &[u8; 6] = b"\x93NUMPY";

/// NumPy's own limits.
const MAX_HEADER_BYTES: usize = 10_000;
const MAX_AXES: usize = 64;

/// NumPy pads the header so that the elements start at a multiple of this.
const ALIGNMENT: usize = 64;

/// Writes a whole array of f32 or f64.
pub(crate) fn write<T: Element>(out: &mut impl Write, shape: &[usize], values: &[T]) -> Result<()> {
    write_header::<T>(out, shape)?;
    Ok(out.write_all(bytemuck::cast_slice(values))?)
}

/// Starts an array of f32 or f64, for a caller that writes the rows' bytes as they come.
pub(crate) fn write_header<T: Element>(out: &mut impl Write, shape: &[usize]) -> Result<()> {
    const { assert!(matches!(T::DTYPE, DType::F32 | DType::F64)) };
    let axes: String = shape.iter().map(|len| format!("{len}, ")).collect();
    let size = size_of::<T>();
    let text = format!("{{'descr': '<f{size}', 'fortran_order': False, 'shape': ({axes}), }}");
    let before = MAGIC.len() + 4;
    let len = (before + text.len() + 1).next_multiple_of(ALIGNMENT) - before;
    out.write_all(&[&MAGIC[..], &[1, 0], &u16::try_from(len)?.to_le_bytes()].concat())?;
    Ok(writeln!(out, "{text:0$}", len - 1)?)
}

/// Reads an array from a file of `len` bytes.
pub(super) fn read(source: impl Read, len: u64) -> Result<Array> {
    let mut source = source.take(len);
    let header = Header::parse(&header_text(&mut source)?)?;
    let (rest, mut source) = (source.limit(), source.into_inner());
    let mut array = Array::read(header.kind, header.shape, &mut source, rest)?;
    // Reading to the end is also what makes an archive check its checksum.
    ensure!(source.read(&mut [0])? == 0, "it goes on past its {len} bytes");

    if header.big_endian {
        array.swap_bytes();
    }
    if header.fortran_order {
        array.columns_to_rows();
    }
    Ok(array)
}

fn header_text(source: &mut impl Read) -> Result<String> {
    let mut next = |len: usize| {
        let mut bytes = vec![0; len];
        source.read_exact(&mut bytes).context("its header is cut off").map(|()| bytes)
    };
    ensure!(next(MAGIC.len())? == MAGIC, "it is not a NumPy array");
    let len_bytes = match next(2)?[..] {
        [1, _] => 2,
        [2 | 3, _] => 4,
        ref version => bail!("its format has version {}, but 1 to 3 are known", version[0]),
    };
    let len = next(len_bytes)?.iter().rev().fold(0, |len, &byte| len << 8 | usize::from(byte));
    ensure!(
        len <= MAX_HEADER_BYTES,
        "its header has {len} bytes, over the limit of {MAX_HEADER_BYTES}"
    );
    Ok(String::from_utf8_lossy(&next(len)?).into_owned())
}

#[derive(Debug, PartialEq)]
struct Header {
    kind: Kind,
    big_endian: bool,
    fortran_order: bool,
    shape: Vec<usize>,
}

impl Header {
    /// The dictionary of a plain array is flat and has three keys, so no Python parser is needed.
    fn parse(text: &str) -> Result<Self> {
        let text = text.replace('"', "'").replace(char::is_whitespace, "");
        let value = |key: &str, open: &str, close: &[char]| {
            let rest = text.split_once(&format!("'{key}':{open}")).map(|(_, rest)| rest);
            let value = rest.and_then(|rest| rest.split_once(close)).map(|(value, _)| value);
            value.with_context(|| format!("its header has no plain {key}: {text:?}"))
        };

        let descr = value("descr", "'", &['\''])?;
        let kind = match descr.trim_start_matches(['<', '>', '|', '=']) {
            "f8" => Kind::F64,
            "f4" => Kind::F32,
            "f2" => Kind::F16,
            "b1" => Kind::Bool,
            _ => bail!(
                "its type is {descr:?}, but float64, float32, float16 or bool is needed: \
                 convert it with astype"
            ),
        };
        let fortran_order = match value("fortran_order", "", &[',', '}'])? {
            "True" => true,
            "False" => false,
            other => bail!("its fortran_order is {other:?}, but True or False is needed"),
        };
        let axes = value("shape", "(", &[')'])?;
        // Python 2 wrote its integers with an L.
        let shape = axes.split_terminator(',').map(|len| len.trim_end_matches('L').parse());
        let shape: Vec<_> =
            shape.collect::<Result<_, _>>().with_context(|| format!("its shape is {axes:?}"))?;
        ensure!(
            shape.len() <= MAX_AXES,
            "it has {} axes, over the limit of {MAX_AXES}",
            shape.len()
        );
        Ok(Self { kind, big_endian: descr.starts_with('>'), fortran_order, shape })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn what_is_written_is_aligned_and_reads_back() {
        for shape in [&[6][..], &[2, 3], &[1, 2, 1, 3]] {
            let (values, mut file) = ([1.5f32, -2.0, 3.0, 0.0, 5.0, 6.25], Vec::new());
            write(&mut file, shape, &values).unwrap();
            assert_eq!((file.len() - size_of_val(&values)) % ALIGNMENT, 0);
            let array = read(&file[..], file.len() as u64).unwrap();
            assert_eq!((array.shape(), array.to_vec::<f32>()), (shape, values.into()));
        }
    }

    #[test]
    fn a_header_that_claims_too_much_gets_both_sizes() {
        let mut file = Vec::new();
        write(&mut file, &[1 << 40, 4], &[0.0f64; 3]).unwrap();
        let error = read(&file[..], file.len() as u64).unwrap_err().to_string();
        assert!(error.ends_with("take 35184372088832 bytes, but there are 24"), "{error}");
    }

    proptest! {
        #![proptest_config(crate::tests::seeded())]

        #[test]
        fn any_header_gives_an_array_of_its_shape_or_an_error(
            text in r"\{'descr': '[<>]?[fbi][1248]', 'fortran_order': (True|False), 'shape': \((([012]|[0-9]{0,20})L?,){0,3}\)?\}",
            elements in (0..3_usize).prop_map(|count| vec![1; 4 * count]),
        ) {
            let len = (text.len() as u16).to_le_bytes();
            let file = [MAGIC, &[1, 0][..], &len, text.as_bytes(), &elements].concat();
            if let Ok(array) = read(&file[..], file.len() as u64) {
                prop_assert_eq!(array.to_vec::<f32>().len(), array.shape().iter().product::<usize>());
            }
        }
    }
}
