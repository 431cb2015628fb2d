// Combines the splits of a fast kernel in a fixed order.

#include "splits.cuh"

// The grid is (tokens, heads), with one thread per column. The splits of a row lie side by side.
extern "C" __global__ void __launch_bounds__(HEAD_DIM) merge_splits(const Results parts, const Results out, int splits) {
  constexpr int BATCH = 16;  // this kernel's time is the latency of its loads, so it starts many before it uses one
  const i64 first_part = parts.row(blockIdx.x, blockIdx.y, 0), row = out.row(blockIdx.x, blockIdx.y, 0);
  const float *part_o = parts.values + first_part * HEAD_DIM + threadIdx.x, *part_lse = parts.log_sum_exp + first_part;

  float top = NEG_INF, sum = 0, total = 0;
  for (int first = 0; first < splits; first += BATCH) {
    float batch_o[BATCH], batch_lse[BATCH], new_top = top;
    UNROLL for (int i = 0; i < BATCH; ++i) {
      batch_o[i] = first + i < splits ? part_o[(first + i) * HEAD_DIM] : 0;
      batch_lse[i] = first + i < splits ? part_lse[first + i] : NEG_INF;
      new_top = fmaxf(new_top, batch_lse[i]);
    }
    sum *= weight(top, new_top), total *= weight(top, new_top), top = new_top;
    UNROLL for (int i = 0; i < BATCH; ++i) {
      sum += weight(batch_lse[i], top);
      total += weight(batch_lse[i], top) * batch_o[i];
    }
  }
  out.values[row * HEAD_DIM + threadIdx.x] = sum == 0 ? 0 : total / sum;
  if (out.log_sum_exp && threadIdx.x == 0) out.log_sum_exp[row] = top + __logf(sum);
}
