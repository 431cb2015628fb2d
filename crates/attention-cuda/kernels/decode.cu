// Split-KV decode for compute capability 8.0 and later: one query per sequence against a long cache.
//
// The keys of a KV head are dealt to its blocks in turn, 128 at a time, and each block writes a partial result
// for merge_splits. Lengths and addresses are read from the plan and the grid does not depend on them, so a
// recorded graph stays valid as the cache grows.
//
// The work is bound by memory, so K and V go from global memory straight into mma fragments, 16 bytes per load,
// and never touch shared memory. That works because a product does not care in which order it visits the
// head dimension: each lane takes whichever columns its load brought.

#include "splits.cuh"

constexpr int WARPS = 8;        // each keeps 16 keys in flight; fewer warps or a second block did not help
constexpr int STEP = 16;        // keys per warp and step: the depth of one mma
constexpr int BLOCK_HEADS = 8;  // query heads that share one pass over K and V: the width of one mma

struct Chunk { u32 pair[4]; };  // 8 elements

// Gives zeros and reads nothing unless valid, which keeps whatever lies past the last key out of P V.
INLINE Chunk load(const ELEMENT* from, bool valid) {
  Chunk c = {};
  load_if(c.pair, from, valid);
  return c;
}
// Rounding queries here saves a model one launch a layer.
INLINE Chunk load(const f32* from, bool valid) {
  Chunk c = {};
  UNROLL for (int i = 0; i < 4; ++i) c.pair[i] = valid ? pack(from[2 * i], from[2 * i + 1]) : 0;
  return c;
}

INLINE u32 lows(u32 a, u32 b) { return __byte_perm(a, b, 0x5410); }
INLINE u32 highs(u32 a, u32 b) { return __byte_perm(a, b, 0x7632); }

// The grid is (KV heads x passes over their group, splits, sequences). V has the strides of K.
extern "C" __global__ void __launch_bounds__(WARPS * 32, 1)
decode(const Plan plan, int first_sequence, int first_query, const Operand queries, const Source source,
       const Results out, float scale) {
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int split = blockIdx.y, splits = gridDim.y, sequence = first_sequence + blockIdx.z;
  const int group = plan.heads.query / plan.heads.kv, kv_head = blockIdx.x % plan.heads.kv;
  const int skipped = blockIdx.x / plan.heads.kv * BLOCK_HEADS;
  const int first_head = kv_head * group + skipped, live_heads = min(BLOCK_HEADS, group - skipped);

  Chunk query[HEAD_DIM / 32];
  const QUERY* q = queries.start<QUERY>(sequence, first_query + blockIdx.z) + (first_head + g) * queries.head + t * 8;
  UNROLL for (int c = 0; c < HEAD_DIM / 32; ++c) query[c] = load(q + c * 32, g < live_heads);

  const Query& seen = plan.queries[first_query + blockIdx.z];
  const int keys = seen.end - seen.start;
  const i64 kv_token_stride = source.k.token, kv_offset = seen.start * kv_token_stride + kv_head * source.k.head;
  const KeysAndValues<ELEMENT> stored = source.of<ELEMENT>(plan, sequence);
  const ELEMENT *k = stored.keys + kv_offset + t * 8, *v = stored.values + kv_offset + g * 8;

  // Scores are Q K^T, so a lane has head g and keys 2t, 2t + 1, 2t + 8 and 2t + 9. That is the layout of a
  // b operand, so the output is computed transposed, as V^T P^T, and no accumulator goes to padding.
  Chunk key[2][HEAD_DIM / 32], value[4][HEAD_DIM / 64];
  auto own_key = [&](int i) { return 2 * t + i % 2 + i / 2 * 8; };
  auto load_keys = [&](int first) {
    UNROLL for (int i = 0; i < 2; ++i)
      UNROLL for (int c = 0; c < HEAD_DIM / 32; ++c)
        key[i][c] = load(k + (first + 8 * i + g) * kv_token_stride + c * 32, first + 8 * i + g < keys);
  };
  auto load_values = [&](int first) {
    UNROLL for (int i = 0; i < 4; ++i)
      UNROLL for (int c = 0; c < HEAD_DIM / 64; ++c)
        value[i][c] = load(v + (first + own_key(i)) * kv_token_stride + c * 64, first + own_key(i) < keys);
  };

  float o[HEAD_DIM / 16][4] = {}, top = NEG_INF, sum = 0;
  const int hop = splits * WARPS * STEP;
  int first = (split * WARPS + warp) * STEP;
  load_keys(first);
  load_values(first);
  for (; first < keys; first += hop) {
    float s[2][4] = {};
    UNROLL for (int i = 0; i < 2; ++i)
      UNROLL for (int c = 0; c < HEAD_DIM / 32; ++c)
        UNROLL for (int j = 0; j < 4; j += 2)
          mma(s[i], query[c].pair[j], 0, query[c].pair[j + 1], 0, key[i][c].pair[j], key[i][c].pair[j + 1]);
    load_keys(first + hop);  // the next step's, into the registers just freed

    float p[4], new_top = top;
    UNROLL for (int i = 0; i < 4; ++i) {
      p[i] = first + own_key(i) < keys ? s[i / 2][i % 2] * scale : NEG_INF;
      new_top = fmaxf(new_top, p[i]);
    }
    new_top = fmaxf(new_top, __shfl_xor_sync(~0u, new_top, 1));
    new_top = fmaxf(new_top, __shfl_xor_sync(~0u, new_top, 2));
    const float factor = weight(top, new_top);
    top = new_top;
    sum *= factor;
    UNROLL for (int i = 0; i < 4; ++i) sum += p[i] = weight(p[i], top);

    // This lane's accumulators belong to heads 2t and 2t + 1, whose factors other lanes computed.
    const float factors[2] = {__shfl_sync(~0u, factor, 8 * t), __shfl_sync(~0u, factor, 8 * t + 4)};
    UNROLL for (int m = 0; m < HEAD_DIM / 16; ++m) {
      u32 x[4];
      UNROLL for (int i = 0; i < 4; ++i) o[m][i] *= factors[i % 2], x[i] = value[i][m / 4].pair[m % 4];
      mma(o[m], lows(x[0], x[1]), highs(x[0], x[1]), lows(x[2], x[3]), highs(x[2], x[3]),
          pack(p[0], p[1]), pack(p[2], p[3]));
    }
    load_values(first + hop);
  }

  // Merge the warps, in order. The padding spreads the four heads of one store over the banks.
  __shared__ float warp_o[WARPS][BLOCK_HEADS][HEAD_DIM + 1];
  __shared__ float warp_top[WARPS][BLOCK_HEADS], warp_sum[WARPS][BLOCK_HEADS];
  sum += __shfl_xor_sync(~0u, sum, 1);
  sum += __shfl_xor_sync(~0u, sum, 2);
  if (t == 0) warp_top[warp][g] = top, warp_sum[warp][g] = sum;
  UNROLL for (int m = 0; m < HEAD_DIM / 16; ++m)
    UNROLL for (int i = 0; i < 4; ++i) warp_o[warp][2 * t + i % 2][m / 4 * 64 + g * 8 + m % 4 * 2 + i / 2] = o[m][i];
  __syncthreads();
  for (int i = threadIdx.x; i < live_heads * HEAD_DIM; i += WARPS * 32) {
    const int head = i / HEAD_DIM, column = i % HEAD_DIM;
    float block_top = NEG_INF, block_sum = 0, block_o = 0;
    UNROLL for (int w = 0; w < WARPS; ++w) block_top = fmaxf(block_top, warp_top[w][head]);
    UNROLL for (int w = 0; w < WARPS; ++w) {
      const float share = weight(warp_top[w][head], block_top);
      block_sum += share * warp_sum[w][head];
      block_o += share * warp_o[w][head][column];
    }
    const i64 row = out.row(blockIdx.z, first_head + head, split);
    out.values[row * HEAD_DIM + column] = block_sum == 0 ? 0 : block_o / block_sum;
    if (column == 0 && out.log_sum_exp) out.log_sum_exp[row] = block_top + __logf(block_sum);
  }
}
