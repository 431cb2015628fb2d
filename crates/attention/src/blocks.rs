use std::sync::Arc;

use headspan_tensor::{Cpu, Device};

use crate::{Error, Result};

/// A block-sparse mask: which square blocks of the score matrix are visible, in every head and
/// sequence. Blocks are counted from query 0 and key 0.
///
/// The pattern builders add to what is visible. They measure from the diagonal that ends in the
/// bottom-right block.
///
/// ```
/// use headspan_attention::{BlockLayout, Mask};
///
/// let layout = BlockLayout::empty(64, 1024, 1024)?.local(1).strided(4).global(1);
/// assert!(layout.is_visible(700, 10) && !layout.is_visible(700, 70));
/// let mask = Mask::causal().with_blocks(layout);
/// # Ok::<(), headspan_attention::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BlockLayout {
    block: usize,
    shape: [usize; 2],
    visible: Arc<Vec<u8>>,
}

impl BlockLayout {
    /// Blocks of `block` tokens, enough for `queries` by `keys`, none of them visible.
    pub fn empty(block: usize, queries: usize, keys: usize) -> Result<Self> {
        if block == 0 {
            return Err(Error::Zero("the size of a block"));
        }
        let shape = [queries.div_ceil(block), keys.div_ceil(block)];
        let visible = Cpu::single_threaded().zeros(shape[0].saturating_mul(shape[1]))?;
        Ok(Self { block, shape, visible: Arc::new(visible) })
    }

    /// Adds each block for which `visible(query_block, key_block)` holds.
    pub fn with(mut self, visible: impl Fn(usize, usize) -> bool) -> Self {
        let columns = self.shape[1];
        for (index, flag) in Arc::make_mut(&mut self.visible).iter_mut().enumerate() {
            *flag |= u8::from(visible(index / columns, index % columns));
        }
        self
    }

    /// Adds the diagonal and `radius` blocks on either side of it.
    pub fn local(self, radius: usize) -> Self {
        self.by_distance(|distance| distance <= radius)
    }

    /// Adds the diagonal and every `stride`th block from it.
    pub fn strided(self, stride: usize) -> Self {
        self.by_distance(|distance| distance.is_multiple_of(stride))
    }

    /// Adds the first `blocks` blocks of the sequence: all see them, and they see all.
    pub fn global(self, blocks: usize) -> Self {
        let [rows, columns] = self.shape;
        self.with(|row, column| column < blocks || row + columns < rows.saturating_add(blocks))
    }

    fn by_distance(self, visible: impl Fn(usize) -> bool) -> Self {
        let [rows, columns] = self.shape;
        self.with(|row, column| visible((row + columns).abs_diff(column + rows)))
    }

    /// The tokens along each side of a block.
    pub const fn block(&self) -> usize {
        self.block
    }

    /// The number of query blocks and of key blocks.
    pub const fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// 1 for each visible block and 0 for the others, a row of key blocks per query block.
    pub fn flags(&self) -> &[u8] {
        &self.visible
    }

    /// Whether the query at one global position sees the key at another.
    #[inline]
    pub fn is_visible(&self, query: usize, key: usize) -> bool {
        let (row, column) = (query / self.block, key / self.block);
        row < self.shape[0]
            && column < self.shape[1]
            && self.visible[row * self.shape[1] + column] != 0
    }

    pub(crate) fn check_covers(&self, queries: usize, keys: usize) -> Result<()> {
        let [rows, columns] = [queries, keys].map(|tokens| tokens.div_ceil(self.block));
        Error::check_eq("the layout's number of query blocks", self.shape[0].min(rows), rows)?;
        Error::check_eq("the layout's number of key blocks", self.shape[1].min(columns), columns)
    }
}
