use std::ops::{Deref, DerefMut};

use memmap2::MmapMut;

use crate::{Error, Result};

const HUGE_PAGE: usize = 2 << 20;

/// Zeroed host memory straight from the system: aligned for any vector, committed only as it is
/// written, and given back when dropped.
#[derive(Debug)]
pub struct Pages {
    memory: MmapMut,
    start: usize,
    words: usize,
}

impl Pages {
    /// Memory that may be written only here and there.
    pub fn sparse(words: usize) -> Result<Self> {
        Self::aligned(words, 1)
    }

    /// Memory that will all be written. It lies on huge pages where the system has them, so it
    /// fills with a five-hundredth of the faults, and streams with as few misses of the TLB.
    pub fn dense(words: usize) -> Result<Self> {
        // Only whole huge pages, so that none is committed for a remainder.
        let huge_bytes = words.saturating_mul(size_of::<u32>()) / HUGE_PAGE * HUGE_PAGE;
        let pages = Self::aligned(words, if huge_bytes > 0 { HUGE_PAGE } else { 1 })?;
        // A refusal only costs speed.
        #[cfg(target_os = "linux")]
        let _ = pages.memory.advise_range(memmap2::Advice::HugePage, pages.start, huge_bytes);
        Ok(pages)
    }

    fn aligned(words: usize, alignment: usize) -> Result<Self> {
        let needed = words.saturating_mul(size_of::<u32>());
        let memory = MmapMut::map_anon(needed.saturating_add(alignment))
            .map_err(|_| Error::OutOfMemory { needed, free: None })?;
        Ok(Self { start: memory.as_ptr().addr().wrapping_neg() % alignment, memory, words })
    }
}

impl Deref for Pages {
    type Target = [u32];

    #[inline]
    fn deref(&self) -> &[u32] {
        bytemuck::cast_slice(&self.memory[self.start..][..self.words * size_of::<u32>()])
    }
}

impl DerefMut for Pages {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u32] {
        bytemuck::cast_slice_mut(&mut self.memory[self.start..][..self.words * size_of::<u32>()])
    }
}
