use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;

/// An output that the tasks of a parallel loop write in interleaved parts, such as the column
/// tiles of a matrix, which no split into chunks can express.
#[derive(Debug)]
pub struct SharedSlice<'a, T> {
    values: NonNull<[T]>,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: sharing one only lets threads take parts, which is like sending each a `&mut [T]`.
unsafe impl<T: Send> Sync for SharedSlice<'_, T> {}

impl<'a, T> SharedSlice<'a, T> {
    /// Borrows `values` for the length of a loop.
    pub fn new(values: &'a mut [T]) -> Self {
        Self { values: values.into(), borrow: PhantomData }
    }

    /// One task's part. Panics if it is out of bounds.
    ///
    /// # Safety
    /// No two parts that overlap may be alive at once.
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn part(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.values.len());
        // SAFETY: the range is in bounds, and the caller vouches that nobody else holds it.
        unsafe {
            NonNull::slice_from_raw_parts(self.values.cast().add(range.start), range.len()).as_mut()
        }
    }
}
