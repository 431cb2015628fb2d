// What the two prefill kernels share. Each takes one sequence a launch, and a positive scale times log2(e).
//
// A warp holds accumulators of 16 rows, and element i of a lane lies at
//   row = lane / 4 + 8 * (i / 2 % 2),  column = 8 * (i / 4) + 2 * (lane % 4) + i % 2.
// Packed in pairs, the same order is the layout of the A operand, so S becomes P without leaving its lane.

#include "common.cuh"

constexpr float RESCALE_SLACK = 8.0f;  // in powers of two: weights reach at most 256, which f16 holds too

// The keys [start, end) that each query sees. Both bounds rise with the query. Keys count from the first that
// any query sees, and `keys` stops at the last, so no tile holds a key that is hidden from all.
struct Sight {
  const Query* table;  // null unless the bounds rise unevenly, as on an interleaved shard
  int origin;          // the table's index of key 0
  int start_offset, end_offset, queries, keys;

  INLINE int start(int query) const {
    return table ? table[min(query, queries - 1)].start - origin : max(0, query + start_offset);
  }
  INLINE int end(int query) const {
    return table ? table[min(query, queries - 1)].end - origin : min(keys, query + end_offset);
  }

  // Hides the scores that two rows, `query` and the eighth after it, may not see from `first_key` on.
  template <int N> INLINE void mask(float (&s)[N], int query, int first_key) const {
    UNROLL for (int r = 0; r < 2; ++r) {
      const int from = start(query + 8 * r), skipped = first_key + threadIdx.x % 4 * 2 - from;
      const u32 count = max(0, end(query + 8 * r) - from);
      UNROLL for (int i = 0; i < N; ++i)
        if (i / 2 % 2 == r) s[i] = u32(skipped + i / 4 * 8 + i % 2) < count ? s[i] : NEG_INF;
    }
  }
};

// The running softmax of a lane's two rows. A weight is 2^(score - base). The base follows the row's maximum
// only when that has risen by more than RESCALE_SLACK, so most steps skip the shuffles and the rescaling of O.
struct Softmax {
  float base[2] = {NEG_INF, NEG_INF};
  float sum[2] = {0, 0};  // this lane's columns only

  // Returns whether O must be multiplied by factor, the same for the whole warp.
  template <int N> INLINE bool follow_maximum(const float (&s)[N], float scale_log2, float (&factor)[2]) {
    float top[2] = {s[0], s[2]};
    UNROLL for (int i = 0; i < N; ++i) top[i / 2 % 2] = fmaxf(top[i / 2 % 2], s[i]);
    UNROLL for (int r = 0; r < 2; ++r) top[r] *= scale_log2;
    const bool rescale = __any_sync(~0u, top[0] > base[0] + RESCALE_SLACK || top[1] > base[1] + RESCALE_SLACK);
    if (rescale) {
      UNROLL for (int r = 0; r < 2; ++r) {
        top[r] = fmaxf(top[r], __shfl_xor_sync(~0u, top[r], 1));
        top[r] = fmaxf(top[r], __shfl_xor_sync(~0u, top[r], 2));
        const bool moves = top[r] > base[r] + RESCALE_SLACK;  // per row: no row's bits depend on its neighbours
        factor[r] = moves ? fast_exp2(base[r] - top[r]) : 1.0f;
        base[r] = moves ? top[r] : base[r];
        sum[r] *= factor[r];
      }
    }
    return rescale;
  }

  INLINE float weight(int r, float score, float scale_log2) const {
    const float shift = base[r] == NEG_INF ? 0 : base[r];  // or a row with no key so far computes -inf - -inf
    return fast_exp2(fmaf(score, scale_log2, -shift));
  }

  // Normalises and writes the rows of `query` and the eighth after it. Four lanes fill a sector of 32 bytes.
  INLINE void store(const float (&o)[HEAD_DIM / 2], const Results& out, int query, int queries, int head, int split) const {
    UNROLL for (int r = 0; r < 2; ++r) {
      float total = sum[r] + __shfl_xor_sync(~0u, sum[r], 1);
      total += __shfl_xor_sync(~0u, total, 2);
      if (query + 8 * r < queries) {
        const i64 row = out.row(query + 8 * r, head, split);
        if (out.log_sum_exp && threadIdx.x % 4 == 0) out.log_sum_exp[row] = (base[r] + __log2f(total)) * 0.69314718056f;
        const float inverse = __fdividef(1.0f, total);
        float2* to = (float2*)(out.values + row * HEAD_DIM) + threadIdx.x % 4;
        UNROLL for (int j = 0; j < HEAD_DIM / 8; ++j)
          to[4 * j] = total == 0 ? float2{0, 0} : float2{o[4 * j + 2 * r] * inverse, o[4 * j + 2 * r + 1] * inverse};
      }
    }
  }
};
