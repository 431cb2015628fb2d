//! A set of digests in a temporary file, so that memory does not grow with the number of rows.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use ring::digest::{Context, SHA256};

/// Enough bits that no two rows of any file share one.
pub(super) type Digest = u128;

const SLOT_BYTES: u64 = size_of::<Digest>() as u64;
const EMPTY: Digest = 0;
const FIRST_SLOTS: u64 = 1 << 12;

/// The digest of some byte strings. Results carry these, so they must stay the same in every release.
pub(super) fn digest(parts: &[&[u8]]) -> Digest {
    let mut hash = Context::new(&SHA256);
    for part in parts {
        hash.update(&(part.len() as u64).to_le_bytes());
        hash.update(part);
    }
    let bytes = *hash.finish().as_ref().first_chunk().expect("SHA-256 has 32 bytes");
    Digest::from_le_bytes(bytes).max(EMPTY + 1)
}

/// A hash table with linear probing, at most half full.
pub(super) struct DiskSet {
    file: File,
    slots: u64,
    len: u64,
}

impl DiskSet {
    pub(super) fn new() -> io::Result<Self> {
        Self::with_slots(FIRST_SLOTS)
    }

    fn with_slots(slots: u64) -> io::Result<Self> {
        let file = tempfile::tempfile()?;
        file.set_len(slots * SLOT_BYTES)?;
        Ok(Self { file, slots, len: 0 })
    }

    pub(super) fn contains(&self, digest: Digest) -> io::Result<bool> {
        Ok(self.free_slot_for(digest)?.is_none())
    }

    /// Adds a digest, and says whether it is new.
    pub(super) fn insert(&mut self, digest: Digest) -> io::Result<bool> {
        let Some(slot) = self.free_slot_for(digest)? else { return Ok(false) };
        self.file.write_all_at(&digest.to_le_bytes(), slot * SLOT_BYTES)?;
        self.len += 1;
        if self.len > self.slots / 2 {
            let mut larger = Self::with_slots(self.slots * 4)?;
            for slot in 0..self.slots {
                match self.read(slot)? {
                    EMPTY => {}
                    held => _ = larger.insert(held)?,
                }
            }
            *self = larger;
        }
        Ok(true)
    }

    /// Where a digest belongs, unless it is there already.
    fn free_slot_for(&self, digest: Digest) -> io::Result<Option<u64>> {
        let mut slot = digest as u64 % self.slots;
        loop {
            match self.read(slot)? {
                EMPTY => return Ok(Some(slot)),
                held if held == digest => return Ok(None),
                _ => slot = (slot + 1) % self.slots,
            }
        }
    }

    fn read(&self, slot: u64) -> io::Result<Digest> {
        let mut bytes = [0; SLOT_BYTES as usize];
        self.file.read_exact_at(&mut bytes, slot * SLOT_BYTES)?;
        Ok(Digest::from_le_bytes(bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_what_it_holds_as_it_grows() {
        let mut set = DiskSet::with_slots(2).unwrap();
        let numbered = |number: u32| digest(&[&number.to_le_bytes()]);
        assert!((0..300).all(|number| set.insert(numbered(number)).unwrap()));
        assert!((0..300).all(|number| !set.insert(numbered(number)).unwrap()));
        assert!((0..600).all(|number| set.contains(numbered(number)).unwrap() == (number < 300)));
    }
}
