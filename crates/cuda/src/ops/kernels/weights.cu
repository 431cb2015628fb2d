// The kernels that read a row-major matrix of WEIGHT: float, F16 or Bf16.

#include "common.cuh"

// One block for each token.
extern "C" __global__ void embed(const WEIGHT* __restrict__ table, Size first, Size rows, Size columns,
                                 const unsigned* __restrict__ tokens, float* __restrict__ out) {
    const Size token = tokens[blockIdx.x];
    const bool is_held = token >= first && token - first < rows;
    for (Size column = threadIdx.x; column < columns; column += blockDim.x) {
        out[blockIdx.x * columns + column] = is_held ? widen(table[(token - first) * columns + column]) : 0.0f;
    }
}

// One thread for each element.
extern "C" __global__ void widen_weights(const WEIGHT* __restrict__ from, float* __restrict__ to, Size len) {
    if (const Size at = grid_thread(); at < len) to[at] = widen(from[at]);
}

// What a thread loads at once, in 16-byte instructions.
template <typename T>
struct alignas(16) Pack {
    T values[PACK];
};

// Decoding's product, which is bound by reading the weights. A block multiplies one token by
// BLOCK_ROWS rows, and its threads split the columns. So each input is loaded and rounded once for
// all those rows, their loads are in flight together, and even a small matrix fills the GPU.
//
// With `gate`, half of the rows are its, and the block applies SwiGLU. The token varies fastest, so
// blocks that run together share their weights through L2.
extern "C" __global__ void product(const Pack<WEIGHT>* __restrict__ weight, const Pack<WEIGHT>* __restrict__ gate,
                                   Size rows, Size packs, const Pack<float>* __restrict__ input, unsigned tokens,
                                   unsigned rounds_input, float* __restrict__ out) {
    const unsigned outputs = gate ? BLOCK_ROWS / 2 : BLOCK_ROWS;
    const Size token = blockIdx.x % tokens, first = Size(blockIdx.x / tokens) * outputs;

    const Pack<WEIGHT>* sources[BLOCK_ROWS];
#pragma unroll
    for (unsigned i = 0; i < BLOCK_ROWS; ++i) {
        const Size row = first + (i < outputs ? i : i - outputs);
        // Past the end, the last row is computed again and dropped.
        sources[i] = (i < outputs ? weight : gate) + (row < rows ? row : rows - 1) * packs;
    }

    float sums[BLOCK_ROWS] = {};
    for (Size pack = threadIdx.x; pack < packs; pack += blockDim.x) {
        Pack<WEIGHT> w[BLOCK_ROWS];
#pragma unroll
        for (unsigned i = 0; i < BLOCK_ROWS; ++i) w[i] = sources[i][pack];
        const Pack<float> x = input[token * packs + pack];
#pragma unroll
        for (unsigned j = 0; j < PACK; ++j) {
            const float value = rounds_input ? widen(to_bf16(x.values[j])) : x.values[j];
#pragma unroll
            for (unsigned i = 0; i < BLOCK_ROWS; ++i) sums[i] = fmaf(widen(w[i].values[j]), value, sums[i]);
        }
    }
    block_sums(sums);

#pragma unroll
    for (unsigned i = 0; i < BLOCK_ROWS; ++i) {
        if (threadIdx.x == i && i < outputs && first + i < rows) {
            out[token * rows + first + i] = gate ? sums[i] * silu(sums[(i + BLOCK_ROWS / 2) % BLOCK_ROWS]) : sums[i];
        }
    }
}
