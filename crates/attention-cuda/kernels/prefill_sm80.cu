// Flash attention for compute capability 8.0 and later, on mma.sync.
//
// A block takes 128 queries of one head, 32 per warp, and walks one split of their key tiles from the last to the
// first. K and V have one buffer each: V loads during Q K^T, and the next K during the softmax and P V.

#include "flash.cuh"

constexpr int THREADS = 128;
constexpr int BANDS = 2;  // of 16 rows, per warp: with two, each fragment of K or V feeds twice the products
constexpr int QUERY_TILE = THREADS / 32 * BANDS * 16;
constexpr int KEY_TILE = 64;
constexpr int ROW_BYTES = HEAD_DIM * 2;
constexpr int ROW_CHUNKS = ROW_BYTES / 16;
constexpr int COPY_ROWS = THREADS / ROW_CHUNKS;  // rows that the block copies with one instruction

// Offset of a row's 16-byte chunk in a tile. The XOR puts the eight rows of one ldmatrix in different banks.
INLINE u32 swizzled(u32 row, u32 chunk) { return row * ROW_BYTES + (chunk ^ row % 8) * 16; }

// Starts a copy of ROWS rows. Those from valid_rows on become zeros, which keeps whatever lies there out of P V.
template <int ROWS> INLINE void start_copy(u32 tile, const ELEMENT* from, int stride, int valid_rows) {
  const int row = threadIdx.x / ROW_CHUNKS, chunk = threadIdx.x % ROW_CHUNKS;
  tile += swizzled(row, chunk);
  from += i64(row) * stride + chunk * 8;
  UNROLL for (int r = 0; r < ROWS; r += COPY_ROWS)
    copy_async(tile + r * ROW_BYTES, from + i64(r) * stride, valid_rows >= ROWS || row + r < valid_rows);
}
// Also proves that every warp has finished with the other buffer.
INLINE void finish_copies() {
  await_own_copies();
  __syncthreads();
}

// d (16 x 16) += a (16 x 16) * b (16 x 16), as two products of 8 columns.
INLINE void multiply(float* d, const u32* a, const u32* b) {
  UNROLL for (int half = 0; half < 2; ++half) mma(d + 4 * half, a[0], a[1], a[2], a[3], b[2 * half], b[2 * half + 1]);
}

// The running result of 16 rows, two of them in each lane.
struct Band {
  float o[HEAD_DIM / 2] = {};
  Softmax softmax;

  INLINE void follow_maximum(const float (&s)[KEY_TILE / 2], float scale_log2) {
    float factor[2];
    if (!softmax.follow_maximum(s, scale_log2, factor)) return;
    UNROLL for (int i = 0; i < HEAD_DIM / 2; ++i) o[i] *= factor[i / 2 % 2];
  }
  // Turns the scores of 16 keys into an A operand.
  INLINE void weigh(u32 (&p)[4], const float* s, float scale_log2) {
    UNROLL for (int j = 0; j < 4; ++j) {
      const float a = softmax.weight(j % 2, s[2 * j], scale_log2), b = softmax.weight(j % 2, s[2 * j + 1], scale_log2);
      softmax.sum[j % 2] += a + b;
      p[j] = pack(a, b);
    }
  }
};

// One sequence's rows. Strides count elements.
struct Rows { const ELEMENT* start; i64 head; int token, tokens; };

// The grid is (heads, query tiles, splits). V has the strides of K.
// Dynamic shared memory: (QUERY_TILE + 2 KEY_TILE) ROW_BYTES.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
prefill_sm80(const Rows q_rows, const Rows k_rows, const ELEMENT* v, const Results out, const Sight sight,
             const Heads heads, float scale_log2) {
  const u32 q_tile = shared_start();
  const u32 k_tile = q_tile + QUERY_TILE * ROW_BYTES, v_tile = k_tile + KEY_TILE * ROW_BYTES;
  // The shuffle tells the compiler that the warp's number is uniform.
  const int lane = threadIdx.x % 32, warp_row = __shfl_sync(~0u, threadIdx.x / 32, 0) * BANDS * 16;
  // The last queries see the most keys, so they start first.
  const int head = blockIdx.x, first_query = (gridDim.y - 1 - blockIdx.y) * QUERY_TILE, split = blockIdx.z;
  const int keys = k_rows.tokens;
  const ELEMENT* k = k_rows.start + head / (heads.query / heads.kv) * k_rows.head;
  v += head / (heads.query / heads.kv) * k_rows.head;
  auto start_kv_copy = [&](u32 tile, const ELEMENT* from, int first_key, int valid_rows) {
    start_copy<KEY_TILE>(tile, from + i64(first_key) * k_rows.token, k_rows.token, valid_rows);
  };

  const int first_tile = sight.start(first_query) / KEY_TILE;
  const u32 tiles = max(0, (sight.end(first_query + QUERY_TILE - 1) + KEY_TILE - 1) / KEY_TILE - first_tile);
  const int lowest_key = (first_tile + int(tiles * split / gridDim.z)) * KEY_TILE;
  int first_key = (first_tile + int(tiles * (split + 1) / gridDim.z) - 1) * KEY_TILE;
  if (first_key >= lowest_key) {
    const ELEMENT* q = q_rows.start + i64(first_query) * q_rows.token + head * q_rows.head;
    start_copy<QUERY_TILE>(q_tile, q, q_rows.token, q_rows.tokens - first_query);
    start_kv_copy(k_tile, k, first_key, keys - first_key);
  }
  // All of this warp's rows see the keys from there up to end_key. One bound, as a second would spill.
  auto clear_from = [&](int end_key) {
    return end_key <= sight.end(first_query + warp_row) ? sight.start(first_query + warp_row + BANDS * 16 - 1) : end_key;
  };
  int mask_below = clear_from(first_key + KEY_TILE);

  // Each lane's row in the first 16 x 16 block of a tile. Within 128 bytes, XOR moves it right and keeps the swizzle.
  const u32 q_lane = swizzled(warp_row + lane % 16, lane / 16);
  const u32 k_lane = swizzled(lane / 16 * 8 + lane % 8, lane / 8 % 2);
  const u32 v_lane = swizzled(lane % 16, lane / 16);
  auto block_at = [](u32 lane_offset, int down, int right) {
    return (lane_offset ^ right % 4 * 32) + right / 4 * 128 + down * 16 * ROW_BYTES;
  };

  Band band[BANDS];
  for (; first_key >= lowest_key; first_key -= KEY_TILE) {
    finish_copies();
    // Only the first tile of the walk can be ragged; a constant count lets the others copy without a test.
    if (first_key + KEY_TILE > keys) start_kv_copy(v_tile, v, first_key, keys - first_key);
    else start_kv_copy(v_tile, v, first_key, KEY_TILE);

    float s[BANDS][KEY_TILE / 2] = {};
    u32 a[BANDS][4], b[4];
    UNROLL for (int depth = 0; depth < HEAD_DIM / 16; ++depth) {
      UNROLL for (int m = 0; m < BANDS; ++m) load_fragments<false>(a[m], q_tile + block_at(q_lane, m, depth));
      UNROLL for (int n = 0; n < KEY_TILE / 16; ++n) {
        load_fragments<false>(b, k_tile + block_at(k_lane, n, depth));
        UNROLL for (int m = 0; m < BANDS; ++m) multiply(s[m] + 8 * n, a[m], b);
      }
    }

    finish_copies();
    if (first_key > lowest_key) start_kv_copy(k_tile, k, first_key - KEY_TILE, KEY_TILE);

    if (first_key < mask_below) {
      mask_below = clear_from(first_key);
      UNROLL for (int m = 0; m < BANDS; ++m) sight.mask(s[m], first_query + warp_row + 16 * m + lane / 4, first_key);
    }
    UNROLL for (int m = 0; m < BANDS; ++m) band[m].follow_maximum(s[m], scale_log2);

    UNROLL for (int depth = 0; depth < KEY_TILE / 16; ++depth) {
      UNROLL for (int m = 0; m < BANDS; ++m) band[m].weigh(a[m], s[m] + 8 * depth, scale_log2);
      UNROLL for (int n = 0; n < HEAD_DIM / 16; ++n) {
        load_fragments<true>(b, v_tile + block_at(v_lane, depth, n));
        UNROLL for (int m = 0; m < BANDS; ++m) multiply(band[m].o + 8 * n, a[m], b);
      }
    }
  }

  UNROLL for (int m = 0; m < BANDS; ++m)
    band[m].softmax.store(band[m].o, out, first_query + warp_row + 16 * m + lane / 4, sight.queries, head, split);
}
