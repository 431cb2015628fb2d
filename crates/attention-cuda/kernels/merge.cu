// Merges one partial result of type REAL into another. Whatever an empty side holds is ignored.

#include "common.cuh"

// One block per row.
extern "C" __global__ void merge(REAL* values, REAL* log_sum_exp, const REAL* other_values,
                                 const REAL* other_log_sum_exp, i64 width) {
  const i64 row = blockIdx.x;
  const REAL ours = log_sum_exp[row], theirs = other_log_sum_exp[row];
  __syncthreads();  // all have read what thread 0 overwrites
  if (theirs == NEG_INF) return;
  const REAL top = fmax(ours, theirs), our_mass = exp(ours - top), their_mass = exp(theirs - top);
  const REAL mass = our_mass + their_mass, our_share = our_mass / mass, their_share = their_mass / mass;
  for (i64 i = row * width + threadIdx.x; i < (row + 1) * width; i += blockDim.x)
    values[i] = ours == NEG_INF ? other_values[i] : values[i] * our_share + other_values[i] * their_share;
  if (threadIdx.x == 0) log_sum_exp[row] = top + log(mass);
}
