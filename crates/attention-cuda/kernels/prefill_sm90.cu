// Flash attention for Hopper, on wgmma and TMA.
//
// A block stays on its multiprocessor and works through a list of items, each 128 queries of one head on one
// split of their keys. Warpgroup 0 only starts TMA loads. Warpgroups 1 and 2 own 64 queries each and repeat one
// step: start S = Q K^T for the next key tile and O += P V for the previous one, then turn S into P while the
// tensor cores work.

#include "flash.cuh"
#include "ptx_sm90.cuh"

constexpr int TILE = 128;          // queries per item and keys per step
constexpr int PANEL_COLUMNS = 64;  // the 128-byte swizzle spans 64 elements, so a tile is stored in panels
constexpr int PANELS = HEAD_DIM / PANEL_COLUMNS;
constexpr int PANEL_BYTES = TILE * 128;
constexpr int TILE_BYTES = PANELS * PANEL_BYTES;
constexpr int STAGES = 2;  // of K and of V
constexpr int MATH_WARPS = 8;

// A queue of tiles in shared memory, from one loading thread to the math warps.
// Both sides count the tiles that have passed; the count gives the stage and the barrier's phase.
template <int DEPTH> struct Ring {
  u32 tiles, barriers;
  INLINE u32 tile(u32 n) const { return tiles + n % DEPTH * TILE_BYTES; }
  INLINE u32 full(u32 n) const { return barriers + n % DEPTH * 16; }
  INLINE u32 empty(u32 n) const { return full(n) + 8; }

  INLINE void init() const {
    for (int n = 0; n < DEPTH; ++n) barrier_init<1>(full(n)), barrier_init<MATH_WARPS>(empty(n));
  }
  // Rows past the tensor map's extent arrive as zeros, which keeps whatever lies there out of P V.
  INLINE void load(u32 n, const TensorMap& map, int head, int token) const {
    barrier_wait(empty(n), (n / DEPTH & 1) ^ 1);  // passes at once on the first lap
    barrier_arrive_expecting<TILE_BYTES>(full(n));
    UNROLL for (int panel = 0; panel < PANELS; ++panel)
      load_box(tile(n) + panel * PANEL_BYTES, map, panel * PANEL_COLUMNS, head, token, full(n));
  }
  INLINE void wait(u32 n) const { barrier_wait(full(n), n / DEPTH & 1); }
  INLINE void release(u32 n) const {
    if (threadIdx.x % 32 == 0) barrier_arrive(empty(n));
  }
};

// This lane's offset for ldmatrix on the 16 x 16 block of a tile at first_row and column 16 k.
// TMA's 128-byte swizzle XORs the index of a 16-byte chunk with the row.
INLINE u32 matrix_row(u32 first_row, int k) {
  const u32 lane = threadIdx.x % 32, chunk = k % 4 * 2 + lane / 16;
  return k / 4 * PANEL_BYTES + (first_row + lane % 16) * 128 + (chunk ^ lane % 8) * 16;
}

// 128-byte swizzle, 1024 bytes from one group of 8 rows to the next, PANEL_BYTES from one panel to the next.
// Only the transposed operand, V, uses the last. Adding bytes / 16 moves the start.
INLINE u64 descriptor(u32 address) {
  return 1ull << 62 | u64(1024 / 16) << 32 | (PANEL_BYTES / 16 << 16 | (address & 0x3ffff) / 16);
}

struct Item { int head, split, first_query, first_tile, end_tile; };  // end_tile == 0 ends the list

// Items are dealt longest first, to the blocks in alternating direction, which evens out causal work without
// an atomic counter. Neighbouring blocks get heads that read the same K and V.
INLINE Item item_of(int round, const Sight& sight, u32 heads, u32 splits) {
  const u32 query_tiles = (sight.queries + TILE - 1) / TILE;
  const u32 index = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  if (index >= query_tiles * splits * heads) return {};
  const int head = index % heads, split = index / heads % splits;
  const int first_query = (query_tiles - 1 - index / heads / splits) * TILE;
  // A split with nothing to see still takes one fully masked tile, so it needs no path of its own.
  const int first = sight.start(first_query) / TILE;
  const u32 tiles = max(int(splits), (sight.end(first_query + TILE - 1) + TILE - 1) / TILE - first);
  return {head, split, first_query, first + int(tiles * split / splits), first + int(tiles * (split + 1) / splits)};
}

// Dynamic shared memory: (1 + 2 STAGES) TILE_BYTES, and 16 bytes of barriers for each of those tiles.
extern "C" __global__ void __launch_bounds__(384, 1)
prefill_sm90(const __grid_constant__ TensorMap q_map, const __grid_constant__ TensorMap k_map,
             const __grid_constant__ TensorMap v_map, const Results out, const Sight sight, const Heads heads,
             int splits, float scale_log2) {
  const u32 shared = shared_start(), barriers = shared + (1 + 2 * STAGES) * TILE_BYTES;
  const Ring<1> q_ring{shared, barriers};  // Q moves on to registers, so one stage is enough
  const Ring<STAGES> k_ring{q_ring.tiles + TILE_BYTES, barriers + 16};
  const Ring<STAGES> v_ring{k_ring.tiles + STAGES * TILE_BYTES, k_ring.barriers + STAGES * 16};
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // the shuffle tells the compiler that it is uniform
  const int lane = threadIdx.x % 32;

  if (threadIdx.x == 0) {
    q_ring.init(), k_ring.init(), v_ring.init();
    publish_barriers();
  }
  __syncthreads();

  if (warp < 4) {
    shrink_registers<24>();
    // One warp per operand, so that a full ring never holds up the other two.
    if (lane == 0 && warp < 3) {
      Item item;
      for (u32 round = 0, n = 0; (item = item_of(round, sight, heads.query, splits)).end_tile; ++round) {
        const int kv_head = item.head / (heads.query / heads.kv);
        if (warp == 0) q_ring.load(round, q_map, item.head, item.first_query);
        else for (int tile = item.end_tile - 1; tile >= item.first_tile; --tile, ++n) {
          if (warp == 1) k_ring.load(n, k_map, kv_head, tile * TILE);
          else v_ring.load(n, v_map, kv_head, tile * TILE);
        }
      }
    }
  } else {
    grow_registers<240>();
    const int warp_row = (warp - 4) * 16, group = warp / 4 - 1;
    u32 q[HEAD_DIM / 4], p[TILE / 4];
    float s[TILE / 2], o[HEAD_DIM / 2], factor[2];
    Softmax softmax;
    Item item{};
    int common_start, common_end;  // the keys that all of this warp's rows see

    // The two warpgroups take turns at the tensor cores, so that one's softmax runs under the other's products.
    auto await_turn = [&] { await_signal(1 + group); };
    auto pass_turn = [&] { send_signal(2 - group); };

    auto fetch_q = [&](u32 round) {
      q_ring.wait(round);
      UNROLL for (int k = 0; k < HEAD_DIM / 16; ++k)
        load_fragments<false>(q + 4 * k, q_ring.tiles + matrix_row(warp_row, k));
    };
    auto start_qk = [&](u32 n) {
      const u64 tile = descriptor(k_ring.tile(n));
      k_ring.wait(n);
      await_turn();
      wgmma_fence();
      UNROLL for (int k = 0; k < HEAD_DIM / 16; ++k)
        wgmma<0>(s, q + 4 * k, tile + (k / 4 * PANEL_BYTES + k % 4 * 32) / 16, k > 0);
      wgmma_commit();
    };
    auto start_pv = [&](u32 n) {
      const u64 tile = descriptor(v_ring.tile(n));
      v_ring.wait(n);
      wgmma_fence();
      UNROLL for (int k = 0; k < TILE / 16; ++k) wgmma<1>(o, p + 4 * k, tile + k * 16 * 128 / 16, true);
      wgmma_commit();
    };
    auto weigh = [&](int tile) {
      if ((tile + 1) * TILE > common_end || tile * TILE < common_start)
        sight.mask(s, item.first_query + warp_row + lane / 4, tile * TILE);
      const bool rescale = softmax.follow_maximum(s, scale_log2, factor);
      UNROLL for (int i = 0; i < TILE / 2; ++i) {
        s[i] = softmax.weight(i / 2 % 2, s[i], scale_log2);
        softmax.sum[i / 2 % 2] += s[i];
      }
      pin(s);
      return rescale;
    };
    auto pack_p = [&] {
      UNROLL for (int i = 0; i < TILE / 4; ++i) p[i] = pack(s[2 * i], s[2 * i + 1]);
      pin(p), pin(o);
    };

    if (group == 1) pass_turn();
    // n counts key tiles over all items. The walk goes from the last tile, which causality masks, to the first.
    for (u32 round = 0, n = 0; (item = item_of(round, sight, heads.query, splits)).end_tile; ++round, ++n) {
      common_start = sight.start(item.first_query + warp_row + 15), common_end = sight.end(item.first_query + warp_row);
      softmax = Softmax();
      fetch_q(round);
      start_qk(n);
      pass_turn();
      wgmma_wait<0>(s);
      q_ring.release(round), k_ring.release(n);  // a finished product proves that the reads of Q are over
      weigh(item.end_tile - 1);
      UNROLL for (int i = 0; i < HEAD_DIM / 2; ++i) o[i] = 0;
      pack_p();
      for (int tile = item.end_tile - 2; tile >= item.first_tile; --tile, ++n) {
        start_qk(n + 1);
        start_pv(n);
        pass_turn();
        wgmma_wait<1>(s);
        k_ring.release(n + 1);
        const bool rescale = weigh(tile);
        wgmma_wait<0>(o);  // ptxas lifts this above the exponentials; preventing that measured no faster
        v_ring.release(n);
        if (rescale) {
          UNROLL for (int i = 0; i < HEAD_DIM / 2; ++i) o[i] *= factor[i / 2 % 2];
        }
        pack_p();
      }
      start_pv(n);
      wgmma_wait<0>(o);
      v_ring.release(n);
      softmax.store(o, out, item.first_query + warp_row + lane / 4, sight.queries, item.head, item.split);
    }
    if (group == 0) await_turn();  // takes up the other warpgroup's last signal
  }
}
