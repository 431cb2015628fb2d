//! From a file's rows to a panel.

use bytemuck::cast_slice_mut;
use headspan_gguf::block::{Block, MAX_GROUPS};

use super::layout::{Layout, Planes, SLICE, SLICE_QUADS};

/// Packs up to `lanes` stored rows into a panel that is all zeros.
pub(super) fn pack<const TYPE: usize>(stored: &[u8], lanes: usize, panel: &mut [u32]) {
    let layout = const { &Layout::ALL[TYPE] };
    let (block_bytes, block_words) = (layout.encoding.block_bytes(), layout.block_words(lanes));
    let row_bytes = panel.len() / block_words * block_bytes;
    let mut block = Block::default();
    for (index, packed) in panel.chunks_exact_mut(block_words).enumerate() {
        let (factors, packed) = packed.split_at_mut(layout.scales_at(lanes));
        let (scales, codes) = packed.split_at_mut(layout.scales.words() * lanes);
        let factors = cast_slice_mut(factors);
        for (lane, row) in stored.chunks_exact(row_bytes).enumerate() {
            (layout.scheme.read)(&row[index * block_bytes..], &mut block);
            factors[lane] = block.scale;
            if layout.scheme.offsets {
                factors[lanes + lane] = block.offset;
            }
            if layout.scales.words() > 0 {
                let mut both = [0; 2 * MAX_GROUPS];
                both[..MAX_GROUPS].copy_from_slice(&block.scales);
                both[layout.groups..][..MAX_GROUPS].copy_from_slice(&block.offsets);
                stack(layout.scales, &both, &mut scales[lane..], lanes);
            }
            for (slice, bytes) in block.codes[..layout.scheme.len].chunks_exact(SLICE).enumerate() {
                let first = slice * layout.codes.words() * lanes + lane;
                stack(layout.codes, bytes, &mut codes[first..], lanes);
            }
        }
    }
}

/// Writes the planes of `bytes` to every `lanes`th word of `lane`.
#[inline(always)]
fn stack(planes: Planes, bytes: &[u8], lane: &mut [u32], lanes: usize) {
    let mut words = [0; SLICE_QUADS];
    for quad in 0..planes.quads {
        let value = u32::from_le_bytes(bytes.as_chunks().0[quad]);
        for field in planes.fields(quad) {
            if field.mask != 0 {
                words[field.word] |= (value & field.mask) >> field.used_at << field.stored_at;
            }
        }
    }
    for index in 0..planes.words() {
        lane[index * lanes] = words[index];
    }
}
