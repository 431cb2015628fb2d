// What the kernels of a transformer layer share. NVRTC has no toolkit headers, so the 16-bit types
// are bits with conversions.

using Size = unsigned long long;

constexpr unsigned WARP = 32;

struct Bf16 {
    unsigned short bits;
};

struct F16 {
    unsigned short bits;
};

__device__ inline float widen(float x) { return x; }

__device__ inline float widen(Bf16 x) { return __uint_as_float(unsigned(x.bits) << 16); }

__device__ inline float widen(F16 x) {
    // With its fields in a float's places, a half is short by the difference of the biases, 2^112.
    const unsigned fields = unsigned(x.bits & 0x7fff) << 13, sign = unsigned(x.bits & 0x8000) << 16;
    const bool is_finite = (x.bits & 0x7c00) != 0x7c00;
    return __uint_as_float(sign | fields | (is_finite ? 0 : 0x7f800000)) * 0x1p112f;
}

// To nearest, and to even on a tie.
__device__ inline Bf16 to_bf16(float x) {
    const unsigned bits = __float_as_uint(x);
    return {(unsigned short)(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

__device__ inline float silu(float x) { return x / (1.0f + expf(-x)); }

// This thread's index in a one-dimensional grid.
__device__ inline Size grid_thread() { return Size(blockIdx.x) * blockDim.x + threadIdx.x; }

// Every lane gets the sum.
__device__ inline float warp_sum(float x) {
#pragma unroll
    for (unsigned distance = WARP / 2; distance > 0; distance /= 2) {
        x += __shfl_xor_sync(0xffffffff, x, distance);
    }
    return x;
}

// Every thread of a block of whole warps gets each of the N sums. A kernel calls it once.
template <unsigned N>
__device__ inline void block_sums(float (&x)[N]) {
    __shared__ float of_warps[N][WARP];
#pragma unroll
    for (unsigned i = 0; i < N; ++i) {
        x[i] = warp_sum(x[i]);
        if (threadIdx.x % WARP == 0) of_warps[i][threadIdx.x / WARP] = x[i];
    }
    __syncthreads();
#pragma unroll
    for (unsigned i = 0; i < N; ++i) {
        x[i] = 0.0f;
        for (unsigned warp = 0; warp < blockDim.x / WARP; ++warp) x[i] += of_warps[i][warp];
    }
}
