//! The start of a `.safetensors` file: the length of its header, and then the header as JSON.

use std::io::Read;

use safetensors::tensor::Metadata;

use crate::Error;

const LENGTH_BYTES: u64 = size_of::<u64>() as u64;

/// The header of a safetensors file. Every tensor that it lists lies inside the file.
#[derive(Debug)]
#[non_exhaustive]
pub struct SafetensorsHeader {
    /// The tensors, whose offsets count from `data_start`.
    pub metadata: Metadata,
    /// Where the first tensor starts in the file.
    pub data_start: u64,
    /// Where the last one ends.
    pub data_end: u64,
}

impl SafetensorsHeader {
    /// Reads a header of at most `max_bytes` from the start of a file of `size` bytes.
    pub fn read(mut file: impl Read, size: u64, max_bytes: u64) -> Result<Self, Error> {
        let within = |expected: u64| match expected <= size {
            true => Ok(expected),
            false => Err(Error::CutOff { expected, actual: size }),
        };
        within(LENGTH_BYTES)?;
        let mut length = [0; LENGTH_BYTES as usize];
        file.read_exact(&mut length)?;
        let length = u64::from_le_bytes(length);
        if length > max_bytes {
            return Err(Error::LongHeader { claimed: length, max: max_bytes });
        }
        let data_start = within(length.saturating_add(LENGTH_BYTES))?;
        let mut text = vec![0; length as usize];
        file.read_exact(&mut text)?;
        // Parsing checks that the tensors follow one another and match their shapes.
        let metadata: Metadata = serde_json::from_slice(&text)
            .map_err(|error| Error::Damaged(format!("in its header, {error}")))?;
        let data_end = within(data_start.saturating_add(metadata.data_len() as u64))?;
        Ok(Self { metadata, data_start, data_end })
    }
}
