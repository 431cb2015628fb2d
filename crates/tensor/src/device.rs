use std::ops::{DerefMut, IndexMut, Range};

use crate::{Element, Error, Result};

/// Where buffers live and kernels run. A value is a cheap handle to one stream of work.
///
/// Work is ordered on that stream: a call may return before its work is done, and only
/// [`download`](Self::download) and [`synchronize`](Self::synchronize) wait. Neither has a
/// deadline, so after a collective call the communicator's `wait` comes first.
pub trait Device: Clone + 'static {
    /// A borrowed run of elements: `[T]` on the CPU, and opaque elsewhere.
    type Slice<T: Element>: Slice + ?Sized;

    /// An owned run of elements.
    type Buffer<T: Element>: DerefMut<Target = Self::Slice<T>>;

    /// Allocates `len` zeros.
    fn zeros<T: Element>(&self, len: usize) -> Result<Self::Buffer<T>>;

    /// Copies from the host. The lengths must be equal, and `from` may change on return.
    fn upload<T: Element>(&self, from: &[T], to: &mut Self::Slice<T>) -> Result<()>;

    /// Waits for the stream and copies to the host. The lengths must be equal.
    fn download<T: Element>(&self, from: &Self::Slice<T>, to: &mut [T]) -> Result<()>;

    /// Copies a block of rows from the start of one slice to the start of another.
    fn copy<T: Element>(
        &self,
        from: &Self::Slice<T>,
        to: &mut Self::Slice<T>,
        block: Block,
    ) -> Result<()>;

    /// Waits for the stream.
    fn synchronize(&self) -> Result<()>;

    /// Runs one step of many short operations at the least overhead that the device allows: the
    /// CPU holds its threads ready, and a GPU may replay a recording in place of calling `work`.
    ///
    /// With a `replay` key the caller promises that `work` only queues device work, and that steps
    /// with equal keys queue the same operations on the same buffers.
    fn step<E: From<Error>>(
        &self,
        replay: Option<u64>,
        work: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E>;

    /// Runs `work`, and calls `poll` now and then wherever the device's kernels would keep this
    /// thread busy. Some transports advance a transfer only while they are polled.
    fn polling<R>(&self, poll: &dyn Fn(), work: impl FnOnce() -> R) -> R;

    /// Allocates a copy of `values`.
    fn buffer<T: Element>(&self, values: &[T]) -> Result<Self::Buffer<T>> {
        let mut buffer = self.zeros(values.len())?;
        self.upload::<T>(values, &mut buffer)?;
        Ok(buffer)
    }

    /// Waits for the stream and copies `from` into a new vector.
    fn to_vec<T: Element>(&self, from: &Self::Slice<T>) -> Result<Vec<T>> {
        let mut values = crate::cpu::zeros(from.len())?;
        self.download(from, &mut values)?;
        Ok(values)
    }

    /// The first `len` elements of a scratch buffer, which is replaced if it is too short.
    fn scratch<'a, T: Element>(
        &self,
        buffer: &'a mut Self::Buffer<T>,
        len: usize,
    ) -> Result<&'a mut Self::Slice<T>> {
        if buffer.len() < len {
            // Free the old one first, so that the two never coexist.
            *buffer = self.zeros(0)?;
            *buffer = self.zeros(len)?;
        }
        Ok(&mut buffer[0..len])
    }
}

/// What can be done to a device's slice without touching its elements.
pub trait Slice: IndexMut<Range<usize>, Output = Self> {
    /// The number of elements.
    fn len(&self) -> usize;

    /// Whether there are no elements.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The elements before `mid`, and the rest. Panics past the end, as indexing does.
    fn split_at_mut(&mut self, mid: usize) -> (&mut Self, &mut Self);
}

impl<T> Slice for [T] {
    fn len(&self) -> usize {
        <[T]>::len(self)
    }

    fn split_at_mut(&mut self, mid: usize) -> (&mut Self, &mut Self) {
        <[T]>::split_at_mut(self, mid)
    }
}

/// The shape of a [`Device::copy`], in elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Block {
    /// The number of rows.
    pub rows: usize,
    /// The length of each row.
    pub width: usize,
    /// The distance between rows of the source.
    pub from_stride: usize,
    /// The distance between rows of the destination.
    pub to_stride: usize,
}

impl Block {
    /// One run of `len` elements.
    pub const fn run(len: usize) -> Self {
        Self { rows: 1, width: len, from_stride: len, to_stride: len }
    }

    /// Whether there is nothing to copy.
    pub const fn is_empty(self) -> bool {
        self.rows == 0 || self.width == 0
    }

    /// Fails unless the block lies inside slices of these lengths.
    pub fn check(self, from_len: usize, to_len: usize) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let extent =
            |stride: usize| stride.saturating_mul(self.rows - 1).saturating_add(self.width);
        Error::check_room("the source of a copy", from_len, extent(self.from_stride))?;
        Error::check_room("the destination of a copy", to_len, extent(self.to_stride))
    }
}
