#include "common.cuh"

// exp(x - top) for x <= top, where an empty part (x = -inf) weighs nothing even if all parts are empty.
INLINE float weight(float x, float top) { return x == NEG_INF ? 0.0f : __expf(x - top); }
