use std::ops::{Deref, DerefMut};

use bytemuck::Pod;

/// Bytes per cache line.
pub(crate) const LINE: usize = 64;

/// Scratch that starts on a cache line, since a vector that straddles two loads at half speed.
#[derive(Debug, Default)]
pub(crate) struct Aligned<T> {
    storage: Vec<T>,
    start: usize,
    len: usize,
}

impl<T: Pod> Aligned<T> {
    /// Sets the length. The contents are unspecified.
    pub(crate) fn resize(&mut self, len: usize) -> &mut [T] {
        let room = len + LINE / size_of::<T>();
        if self.storage.len() < room {
            self.storage = vec![T::zeroed(); room];
            self.start = self.storage.as_ptr().addr().wrapping_neg() % LINE / size_of::<T>();
        }
        self.len = len;
        self
    }

    pub(crate) fn bytes(&self) -> usize {
        size_of_val(&*self.storage)
    }
}

impl<T> Deref for Aligned<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.storage[self.start..][..self.len]
    }
}

impl<T> DerefMut for Aligned<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.storage[self.start..][..self.len]
    }
}
