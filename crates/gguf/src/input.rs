//! Reading a header without believing it: nothing is allocated for bytes that the file lacks.

use std::io::Read;

use crate::Fault;

/// The largest vocabularies, of 262,144 tokens with their merges, take about 16 MB.
pub(crate) const MAX_HEADER_BYTES: u64 = 64 << 20;

/// The format's own limit on a key, which serves for a tensor's name too.
const MAX_NAME_BYTES: u64 = u16::MAX as u64;

pub(crate) struct Input<R> {
    reader: R,
    size: u64,
    position: u64,
}

impl<R: Read> Input<R> {
    pub(crate) fn new(reader: R, size: u64) -> Self {
        Self { reader, size, position: 0 }
    }

    pub(crate) fn position(&self) -> u64 {
        self.position
    }

    /// Fails unless the header can go on for this many bytes.
    pub(crate) fn expect(&self, bytes: u64) -> Result<(), Fault> {
        let end = self.position.saturating_add(bytes);
        at_most("bytes of header", end, MAX_HEADER_BYTES)?;
        match end <= self.size {
            true => Ok(()),
            false => Err(Fault::CutOff { what: "its header".into(), size: self.size }),
        }
    }

    pub(crate) fn array<const N: usize>(&mut self) -> Result<[u8; N], Fault> {
        let mut bytes = [0; N];
        self.expect(N as u64)?;
        self.fill(&mut bytes).map(|()| bytes)
    }

    pub(crate) fn u32(&mut self) -> Result<u32, Fault> {
        self.array().map(u32::from_le_bytes)
    }

    pub(crate) fn u64(&mut self) -> Result<u64, Fault> {
        self.array().map(u64::from_le_bytes)
    }

    /// Appends the next `len` bytes to `out`.
    pub(crate) fn append(&mut self, len: u64, out: &mut Vec<u8>) -> Result<(), Fault> {
        self.expect(len)?;
        let start = out.len();
        out.resize(start + len as usize, 0);
        self.fill(&mut out[start..])
    }

    /// A key or a tensor's name. It is shown in errors, so it may hold no control character.
    pub(crate) fn name(&mut self) -> Result<String, Fault> {
        let (at, mut bytes) = (self.position, Vec::new());
        let len = at_most("bytes in a name", self.u64()?, MAX_NAME_BYTES)?;
        self.append(len, &mut bytes)?;
        let name = String::from_utf8(bytes).ok().filter(|name| !name.contains(char::is_control));
        name.ok_or_else(|| Fault::Damaged(format!("the name at byte {at} is not text")))
    }

    fn fill(&mut self, out: &mut [u8]) -> Result<(), Fault> {
        self.position += out.len() as u64;
        self.reader.read_exact(out).map_err(Fault::Io)
    }
}

pub(crate) fn at_most(what: &'static str, claimed: u64, limit: u64) -> Result<u64, Fault> {
    if claimed <= limit { Ok(claimed) } else { Err(Fault::Limit { what, claimed, limit }) }
}
