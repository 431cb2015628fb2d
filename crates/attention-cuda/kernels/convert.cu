// Kernels that copy tokens from type FROM to type TO.

#include "common.cuh"

// The whole block copies the heads of one token, and packs them.
INLINE void copy_token(TO* to, const FROM* from, i64 head_stride, int heads, int width) {
  for (int i = threadIdx.x; i < heads * width; i += blockDim.x) narrow(to[i], widen(from[i / width * head_stride + i % width]));
}

INLINE const FROM* token_of(const Operand& operand, const Plan& plan, const Query& query) {
  return operand.start<FROM>(query.sequence, plan.sequences[query.sequence].first_query) + query.token * operand.token;
}

// One block per query from first_query on.
extern "C" __global__ void pack_queries(const Plan plan, int first_query, const Operand q, TO* to) {
  const Heads heads = plan.heads;
  to += i64(blockIdx.x) * heads.query * heads.key_dim;
  copy_token(to, token_of(q, plan, plan.queries[first_query + blockIdx.x]), q.head, heads.query, heads.key_dim);
}

// The grid is (queries, 2): keys, then values.
extern "C" __global__ void append(const Plan plan, const Operand k, const Operand v, const Source cache) {
  const Heads heads = plan.heads;
  const Query query = plan.queries[blockIdx.x];
  if (query.slot < 0) return;
  const KeysAndValues<TO> to = cache.of<TO>(plan, query.sequence);
  if (blockIdx.y == 0) copy_token(to.keys + query.slot * cache.k.token, token_of(k, plan, query), k.head, heads.kv, heads.key_dim);
  else copy_token(to.values + query.slot * cache.v.token, token_of(v, plan, query), v.head, heads.kv, heads.value_dim);
}

// The grid is (sequences, any number of blocks, which take the keys in turn).
extern "C" __global__ void export_keys(const Plan plan, const Source cache, TO* k, TO* v) {
  const Heads heads = plan.heads;
  const Sequence& sequence = plan.sequences[blockIdx.x];
  const KeysAndValues<FROM> from = cache.of<FROM>(plan, blockIdx.x);
  for (i64 key = blockIdx.y; key < sequence.keys; key += gridDim.y) {
    const i64 to = sequence.first_key + key;
    copy_token(k + to * cache.k.token, from.keys + key * cache.k.token, cache.k.head, heads.kv, heads.key_dim);
    copy_token(v + to * cache.v.token, from.values + key * cache.v.token, cache.v.head, heads.kv, heads.value_dim);
  }
}
