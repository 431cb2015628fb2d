//! Buffers without their element type.

use std::ops::Range;
use std::ptr;

use headspan_tensor::DType;

/// The bytes that are reduced at a time: few enough to stay in the first-level cache until they
/// have gone to every output.
pub(crate) const BLOCK: usize = 4 << 10;

/// A run of bytes that several ranks may read and write in different places at once, as no Rust
/// reference would allow.
#[derive(Clone, Copy)]
pub(crate) struct Bytes {
    start: *mut u8,
    len: usize,
}

// SAFETY: a `Bytes` is only an address; each use of it is `unsafe` and answers for the threads.
unsafe impl Send for Bytes {}

impl Bytes {
    pub(crate) const NONE: Self = Self { start: ptr::dangling_mut(), len: 0 };

    /// Bytes that will only be read.
    pub(crate) fn of<T: bytemuck::Pod>(values: &[T]) -> Self {
        Self { start: values.as_ptr().cast_mut().cast(), len: size_of_val(values) }
    }

    pub(crate) fn of_mut<T: bytemuck::Pod>(values: &mut [T]) -> Self {
        Self { len: size_of_val(values), start: values.as_mut_ptr().cast() }
    }

    pub(crate) fn at(start: *mut u8, len: usize) -> Self {
        Self { start, len }
    }

    pub(crate) fn len(self) -> usize {
        self.len
    }

    /// These elements of `dtype`. Panics if they lie outside.
    #[inline]
    pub(crate) fn part(self, dtype: DType, elements: Range<usize>) -> Self {
        let (start, end) = (elements.start * dtype.size(), elements.end * dtype.size());
        assert!(start <= end && end <= self.len);
        Self { start: self.start.wrapping_add(start), len: end - start }
    }

    /// # Safety
    ///
    /// The bytes are alive, and nobody writes them while the result is in use.
    pub(crate) unsafe fn read<'a>(self) -> &'a [u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    /// Panics unless the lengths are equal. Copying bytes onto themselves does nothing.
    ///
    /// # Safety
    ///
    /// `source` may be [`read`](Self::read). These bytes are alive and writable, nobody else uses
    /// them meanwhile, and they are either the same as `source` or apart from it.
    #[inline]
    pub(crate) unsafe fn copy_from(self, source: Self) {
        assert_eq!(self.len, source.len);
        if self.start != source.start {
            // SAFETY: the caller's promise.
            unsafe { ptr::copy_nonoverlapping(source.start, self.start, self.len) };
        }
    }
}

/// Scratch for one block of a reduction.
#[repr(align(64))]
pub(crate) struct Block(pub(crate) [u8; BLOCK]);

impl Default for Block {
    fn default() -> Self {
        Self([0; BLOCK])
    }
}
