// Attention for every type, width and mask, without tensor cores: the rung that the others are checked against.
// QUERY and KEY are the stored types, and REAL is that of the sums and the result.
//
// A warp takes one row of the result, and 32 keys a step. Each lane scores one key, and then adds every visible
// key's share to its own columns. A hidden key is never read.

#include "common.cuh"

constexpr int WARPS = 4;
constexpr int LANE_COLUMNS = 4;  // a wider row takes several blocks, each of which computes the scores

// What refines a query's interval, and its scores. Positions and heads are global.
struct Refinements {
  const unsigned char* blocks;  // or null
  i64 block, block_columns;
  const void* dense;  // or null
  i64 dense_bytes;    // of one value: 1 for flags, 4 or 8 for biases
  i64 strides[4], first_head;
  const f64* slopes;  // of ALiBi, or null
  f64 softcap;        // or 0

  INLINE REAL capped(REAL score) const { return softcap == 0 ? score : REAL(softcap) * tanh(score / REAL(softcap)); }

  // What is added to a score: -inf if the key is hidden.
  INLINE f64 bias(const Sequence& sequence, int head, i64 query, int key_index) const {
    if (!blocks && !dense && !slopes) return 0;
    const i64 key = sequence.key_position(key_index), ahead = key - (sequence.diagonal + query);
    if (blocks && !blocks[query / block * block_columns + key / block]) return NEG_INF;
    const f64 alibi = slopes ? slopes[first_head + head] * f64(ahead < 0 ? -ahead : ahead) : 0;
    return dense_bias(sequence, head, query, key) - alibi;
  }

  INLINE f64 dense_bias(const Sequence& sequence, int head, i64 query, i64 key) const {
    if (!dense) return 0;
    const i64 at = sequence.id * strides[0] + (first_head + head) * strides[1] + query * strides[2] + key * strides[3];
    if (dense_bytes == 1) return ((const unsigned char*)dense)[at] ? 0 : NEG_INF;
    return dense_bytes == 4 ? ((const f32*)dense)[at] : ((const f64*)dense)[at];
  }
};

INLINE REAL weight(REAL x, REAL top) { return x == NEG_INF ? 0 : exp(x - top); }

// The grid is (rows / WARPS, columns / (32 LANE_COLUMNS)), for the queries from first_query on.
// Asking for one block a multiprocessor keeps the assembler from spilling registers to fit more.
extern "C" __global__ void __launch_bounds__(WARPS * 32, 1)
plain(const Plan plan, int first_query, int count, const Operand queries, const Source source, const Refinements mask,
      REAL* values, REAL* log_sum_exp, int head_major, f64 scale) {
  const Heads heads = plan.heads;
  const i64 task = i64(blockIdx.x) * WARPS + threadIdx.x / 32;
  if (task >= i64(count) * heads.query) return;
  const int lane = threadIdx.x % 32, first_column = blockIdx.y * 32 * LANE_COLUMNS + lane;
  const int head = task % heads.query, kv_head = head / (heads.query / heads.kv);
  const Query query = plan.queries[first_query + task / heads.query];
  const Sequence& sequence = plan.sequences[query.sequence];
  const QUERY* q = queries.start<QUERY>(query.sequence, sequence.first_query);
  q += head * queries.head + query.token * queries.token;
  const KeysAndValues<KEY> stored = source.of<KEY>(plan, query.sequence);

  const int candidates = query.sinks + query.end - query.start;
  auto key_of = [&](int candidate) { return candidate < query.sinks ? candidate : candidate - query.sinks + query.start; };

  REAL o[LANE_COLUMNS] = {}, top = NEG_INF, sum = 0;
  for (int first = 0; first < candidates; first += 32) {
    const int key = key_of(first + lane);
    const f64 bias = first + lane < candidates ? mask.bias(sequence, head, query.position, key) : NEG_INF;
    REAL score = NEG_INF;
    if (bias != NEG_INF) {
      const KEY* k = stored.keys + kv_head * source.k.head + key * source.k.token;
      REAL dot = 0;
      for (int i = 0; i < heads.key_dim; ++i) dot += widen(q[i]) * widen(k[i]);
      score = mask.capped(REAL(scale) * dot) + REAL(bias);
    }
    REAL new_top = fmax(top, score);
    UNROLL for (int hop = 16; hop; hop /= 2) new_top = fmax(new_top, __shfl_xor_sync(~0u, new_top, hop));
    const REAL factor = weight(top, new_top), own_weight = weight(score, new_top);

    // Summing a step apart keeps the rounding error of a long row small.
    REAL step_o[LANE_COLUMNS] = {}, step_sum = 0;
    for (u32 visible = __ballot_sync(~0u, bias != NEG_INF); visible; visible &= visible - 1) {
      const int owner = __ffs(visible) - 1;
      const REAL share = __shfl_sync(~0u, own_weight, owner);
      const KEY* v = stored.values + kv_head * source.v.head + key_of(first + owner) * source.v.token;
      step_sum += share;
      UNROLL for (int c = 0; c < LANE_COLUMNS; ++c)
        if (first_column + 32 * c < heads.value_dim) step_o[c] += share * widen(v[first_column + 32 * c]);
    }
    top = new_top, sum = sum * factor + step_sum;
    UNROLL for (int c = 0; c < LANE_COLUMNS; ++c) o[c] = o[c] * factor + step_o[c];
  }

  const i64 row = sequence.first_query * heads.query +
                  (head_major ? head * sequence.queries + query.token : i64(query.token) * heads.query + head);
  UNROLL for (int c = 0; c < LANE_COLUMNS; ++c)
    if (first_column + 32 * c < heads.value_dim)
      values[row * heads.value_dim + first_column + 32 * c] = sum == 0 ? 0 : o[c] / sum;
  if (log_sum_exp && first_column == 0) log_sum_exp[row] = top + log(sum);
}
