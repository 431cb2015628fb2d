//! Joining partial results up the tree of [`streams`](headspan_attention::streams).

use headspan_attention::streams::Node;
use headspan_attention::{Attention, Output, PartialResult, partial_len};
use headspan_tensor::{Device, Slice};

use crate::Result;

/// The partial results of some rows. Two siblings are joined as soon as both are there, so the
/// result does not depend on the order in which the nodes come.
pub(super) struct Tree<D: Device> {
    value_dim: usize,
    /// The elements of one partial result.
    len: usize,
    /// Nodes that wait for their siblings.
    waiting: Vec<(Node, D::Buffer<f32>)>,
    spare: Vec<D::Buffer<f32>>,
}

impl<D: Device> Tree<D> {
    pub(super) const fn new(value_dim: usize) -> Self {
        Self { value_dim, len: 0, waiting: Vec::new(), spare: Vec::new() }
    }

    /// Starts afresh, on so many rows. Returns the length of a partial result.
    pub(super) fn start(&mut self, rows: usize) -> usize {
        self.spare.extend(self.waiting.drain(..).map(|(_, buffer)| buffer));
        self.len = partial_len(rows, self.value_dim);
        self.len
    }

    /// Adds the partial result of `node`, which `write` puts into the buffer that it is given.
    pub(super) fn add<A: Attention<D>>(
        &mut self,
        kernel: &mut A,
        mut node: Node,
        write: impl FnOnce(&mut A, &mut D::Slice<f32>) -> Result<()>,
    ) -> Result<()> {
        let device = kernel.device().clone();
        let mut buffer = self.spare.pop().map_or_else(|| device.zeros(0), Ok)?;
        write(kernel, device.scratch::<f32>(&mut buffer, self.len)?)?;
        while let Some((index, parent)) = self.find_sibling(node) {
            let (_, mut sibling) = self.waiting.swap_remove(index);
            kernel.join_partials(&mut self.view(&mut buffer), &self.view(&mut sibling))?;
            self.spare.push(sibling);
            node = parent;
        }
        self.waiting.push((node, buffer));
        Ok(())
    }

    /// Writes the result, once the nodes that were added cover the whole tree.
    pub(super) fn finish(
        &mut self,
        kernel: &mut impl Attention<D>,
        out: &mut D::Slice<f32>,
    ) -> Result<()> {
        let (node, mut root) = self.waiting.pop().expect("the spans' nodes cover the tree");
        debug_assert_eq!(node, Node::ROOT);
        kernel.finish_partial(&self.view(&mut root), Output::new(out))?;
        self.spare.push(root);
        Ok(())
    }

    /// Its index among the waiting nodes, and the parent of both.
    fn find_sibling(&self, node: Node) -> Option<(usize, Node)> {
        let mut waiting = self.waiting.iter().enumerate();
        waiting.find_map(|(index, (other, _))| Some((index, node.joined(*other)?)))
    }

    fn view<'a>(&self, buffer: &'a mut D::Buffer<f32>) -> PartialResult<'a, D, f32> {
        PartialResult::within(buffer.split_at_mut(self.len).0, self.value_dim)
    }
}
