// The kernels that read only activations, which are dense [tokens, width] floats.

#include "common.cuh"

// A thread of an element-wise kernel takes RUN elements, a block's width apart, so that enough
// loads are in flight to fill the memory bus.
template <typename Load, typename Store>
__device__ inline void for_each_element(Size len, Load load, Store store) {
    const Size first = Size(blockIdx.x) * blockDim.x * RUN + threadIdx.x;
    float values[RUN];
#pragma unroll
    for (unsigned i = 0; i < RUN; ++i) {
        if (const Size at = first + i * blockDim.x; at < len) values[i] = load(at);
    }
#pragma unroll
    for (unsigned i = 0; i < RUN; ++i) {
        if (const Size at = first + i * blockDim.x; at < len) store(at, values[i]);
    }
}

extern "C" __global__ void narrow_to_bf16(const float* from, Bf16* to, Size len) {
    for_each_element(len, [&](Size at) { return from[at]; }, [&](Size at, float x) { to[at] = to_bf16(x); });
}

extern "C" __global__ void round_to_bf16(const float* from, float* to, Size len) {
    for_each_element(len, [&](Size at) { return from[at]; }, [&](Size at, float x) { to[at] = widen(to_bf16(x)); });
}

extern "C" __global__ void apply_gate(const float* gate, float* up, Size len) {
    for_each_element(len, [&](Size at) { return silu(gate[at]) * up[at]; }, [&](Size at, float x) { up[at] = x; });
}

__device__ inline float inverse_rms(float squares, Size width, float epsilon) {
    return 1.0f / sqrtf(squares / float(width) + epsilon);
}

// One block for each token. `update` may be null.
extern "C" __global__ void rms_norm(float* __restrict__ residual, const float* __restrict__ update,
                                    const float* __restrict__ gains, float epsilon, Size width,
                                    float* __restrict__ out) {
    const Size row = blockIdx.x * width;
    float squares[1] = {};
#pragma unroll 4
    for (Size i = threadIdx.x; i < width; i += blockDim.x) {
        float x = residual[row + i];
        if (update) residual[row + i] = x += update[row + i];
        squares[0] = fmaf(x, x, squares[0]);
    }
    block_sums(squares);
    const float factor = inverse_rms(squares[0], width, epsilon);
#pragma unroll 4
    for (Size i = threadIdx.x; i < width; i += blockDim.x) out[row + i] = residual[row + i] * factor * gains[i];
}

// One warp for each query or key head of each token. The gains are both null, or neither is.
extern "C" __global__ void rope(float* __restrict__ qkv, const float* __restrict__ angles, Size tokens,
                                Size query_heads, Size kv_heads, Size dim, const float* __restrict__ query_gains,
                                float query_epsilon, const float* __restrict__ key_gains, float key_epsilon) {
    const Size warp = grid_thread() / WARP, lane = threadIdx.x % WARP, half = dim / 2;
    const Size token = warp / (query_heads + kv_heads), index = warp % (query_heads + kv_heads);
    if (token >= tokens) return;
    float* head = qkv + (token * (query_heads + 2 * kv_heads) + index) * dim;
    const float* gains = index < query_heads ? query_gains : key_gains;

    float factor = 1.0f;
    if (gains) {
        float squares = 0.0f;
        // A lane reads only the pairs that it writes below.
        for (Size i = lane; i < half; i += WARP) squares += head[i] * head[i] + head[half + i] * head[half + i];
        factor = inverse_rms(warp_sum(squares), dim, index < query_heads ? query_epsilon : key_epsilon);
    }
    for (Size i = lane; i < half; i += WARP) {
        const float x = gains ? head[i] * factor * gains[i] : head[i];
        const float y = gains ? head[half + i] * factor * gains[half + i] : head[half + i];
        const float cosine = angles[token * dim + i], sine = angles[token * dim + half + i];
        head[i] = x * cosine - y * sine;
        head[half + i] = y * cosine + x * sine;
    }
}
