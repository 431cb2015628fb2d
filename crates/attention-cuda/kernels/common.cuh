// Types that every kernel uses. The structs are laid out like their namesakes in src/arguments.rs.

typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef long long i64;
typedef float f32;
typedef double f64;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NEG_INF __int_as_float(0xff800000)

#include "ptx.cuh"

INLINE f64 widen(f64 x) { return x; }
INLINE f32 widen(f32 x) { return x; }
INLINE f32 widen(f16 x) { return from_half(x.bits); }
INLINE f32 widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }

// To nearest, ties to even. Cards before 8.0 have no instruction for bf16.
INLINE void narrow(f32& to, f32 x) { to = x; }
INLINE void narrow(f16& to, f32 x) { to.bits = to_half(x); }
INLINE void narrow(bf16& to, f32 x) {
  const u32 bits = __float_as_uint(x);
  to.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

struct Heads { int query, kv, key_dim, value_dim; };

// One query token of the plan. It sees its sequence's keys with indices in [0, sinks) and [start, end).
struct Query {
  int sequence, token;
  int position;  // among the sequence's queries on all shards
  int sinks, start, end;
  int slot;  // the index of its own key, or -1 if another shard holds that
};

struct Sequence {
  i64 id, first_query, queries, first_key, keys;
  i64 first_position, run, gap, skip;
  i64 diagonal;  // where query 0 stands among the keys
  INLINE i64 key_position(int key) const { return first_position + key + (skip + key) / run * gap; }
};

// What changes from step to step is read from here, so that a recorded graph stays valid.
struct Plan {
  const Query* queries;
  const Sequence* sequences;
  Heads heads;
};

// Strides count elements. `earlier` is the stride of the tokens of earlier sequences: 0 unless they are packed.
struct Operand {
  void* values;
  i64 sequence, earlier, head, token;
  template <class T> INLINE T* start(int index, i64 first) const { return (T*)values + index * sequence + first * earlier; }
};

// One sequence's part of a cache: keys and values, each as [layers, capacity, KV heads, width].
struct Slab { void *keys, *values; i64 capacity; };

template <class T> struct KeysAndValues { T *keys, *values; };

// Two operands, or with `slabs` one layer of a cache, of which the operands give only the strides.
struct Source {
  Operand k, v;
  const Slab* slabs;
  i64 layer;
  template <class T> INLINE KeysAndValues<T> of(const Plan& plan, int sequence) const {
    if (!slabs) {
      const i64 first = plan.sequences[sequence].first_key;
      return {k.start<T>(sequence, first), v.start<T>(sequence, first)};
    }
    const Slab slab = slabs[sequence];
    return {(T*)slab.keys + layer * slab.capacity * k.token, (T*)slab.values + layer * slab.capacity * v.token};
  }
};

// Rows of f32 results, and their log-sum-exps unless that is null. Strides count rows.
struct Results {
  float *values, *log_sum_exp;
  i64 token, head, split;
  INLINE i64 row(int t, int h, int s) const { return t * token + h * head + s * split; }
};
