use std::ops::{Deref, DerefMut};

use memmap2::MmapMut;

use crate::{Error, Result};

/// Zeroed host memory straight from the system: aligned for any vector, committed only as it is
/// written, and given back when dropped.
///
/// It does not ask for huge pages. They barely speed up streaming reads, and a virtual machine that
/// returns free memory to its host takes seconds per gigabyte to fault them in.
#[derive(Debug)]
pub struct Pages(MmapMut);

impl Pages {
    /// So many 32-bit words.
    pub fn new(words: usize) -> Result<Self> {
        let needed = words.saturating_mul(size_of::<u32>());
        MmapMut::map_anon(needed).map(Self).map_err(|_| Error::OutOfMemory { needed, free: None })
    }
}

impl Deref for Pages {
    type Target = [u32];

    #[inline]
    fn deref(&self) -> &[u32] {
        bytemuck::cast_slice(&self.0)
    }
}

impl DerefMut for Pages {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u32] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}
