//! Refusing what cannot fit. Linux would grant the memory, and kill a process once it is used.

use anyhow::{Result, ensure};
use headspan_engine::launch::available_memory;
use headspan_tools::attend::Shape;
use indicatif::DecimalBytes;

/// An element of a result is held at least as an f32 and as an f64.
const RESULT_BYTES: usize = 4 + 8;

/// Fails unless `what` can have this many more bytes.
pub(crate) fn ensure_room(what: &str, bytes: u64) -> Result<()> {
    let room = available_memory().unwrap_or(u64::MAX);
    let (needed, available) = (DecimalBytes(bytes), DecimalBytes(room));
    ensure!(bytes <= room, "{what} would take {needed} of memory, but {available} is available");
    Ok(())
}

/// Fails unless there is room for Q, K and V with elements of `size` bytes, and for their result.
pub(crate) fn ensure_room_for_case(shape: Shape, size: usize) -> Result<()> {
    let Shape { batch, heads, kv_heads, queries, keys, key_dim, value_dim, .. } = shape;
    let arrays = [
        [heads, queries, key_dim, size],
        [kv_heads, keys, key_dim, size],
        [kv_heads, keys, value_dim, size],
        [heads, queries, value_dim, RESULT_BYTES],
    ];
    let bytes = arrays.map(|factors| factors.into_iter().fold(batch, usize::saturating_mul));
    let bytes = bytes.into_iter().fold(0, usize::saturating_add);
    ensure_room("q, k, v and their result", bytes as u64)
}
