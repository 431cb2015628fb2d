// The k largest of each row, for any k, in two launches. Each tile of a row is sorted and keeps its
// best. Then each of those finds its place by counting the better ones in every tile.

#include "common.cuh"

// Orders logits, with NaN largest and the lower column first among equals. So no two keys of a row
// are equal, and zero is below them all.
using Key = unsigned long long;

__device__ inline Key key_of(float logit, Size column) {
    const unsigned bits = logit == 0.0f ? 0 : __float_as_uint(logit);
    const unsigned ordered = logit != logit ? 0xffffffff : bits >> 31 ? ~bits : bits | 0x80000000;
    return Key(ordered) << 32 | ~unsigned(column);
}

// One block of TILE / 2 threads for each tile of each token. `best` is [tokens, tiles, kept].
extern "C" __global__ void __launch_bounds__(TILE / 2)
    sort_tiles(const float* __restrict__ logits, Size width, Size tiles, Size kept, Key* __restrict__ best) {
    __shared__ Key keys[TILE];
    const Size token = blockIdx.x / tiles, first = blockIdx.x % tiles * TILE;
    for (unsigned i = threadIdx.x; i < TILE; i += TILE / 2) {
        keys[i] = first + i < width ? key_of(logits[token * width + first + i], first + i) : 0;
    }
    // A bitonic sort, with one pair for each thread.
    for (unsigned run = 2; run <= TILE; run *= 2) {
        for (unsigned distance = run / 2; distance > 0; distance /= 2) {
            __syncthreads();
            const unsigned low = 2 * threadIdx.x - (threadIdx.x & (distance - 1));
            const Key a = keys[low], b = keys[low + distance];
            if ((a < b) == ((low & run) == 0)) keys[low] = b, keys[low + distance] = a;
        }
    }
    __syncthreads();
    for (unsigned i = threadIdx.x; i < kept; i += TILE / 2) best[blockIdx.x * kept + i] = keys[i];
}

// One thread for each element of `best`.
extern "C" __global__ void place_best(const Key* __restrict__ best, Size tokens, Size tiles, Size kept,
                                      const float* __restrict__ logits, Size width, Size k,
                                      float* __restrict__ values, unsigned* __restrict__ columns) {
    const Size token = grid_thread() / (tiles * kept);
    if (token >= tokens) return;
    const Key key = best[grid_thread()];
    Size place = 0;
    for (Size tile = 0; tile < tiles && place < k; ++tile) {
        const Key* sorted = best + (token * tiles + tile) * kept;
        unsigned better = 0;
        for (unsigned end = kept; better < end;) {
            const unsigned middle = (better + end) / 2;
            if (sorted[middle] > key) better = middle + 1;
            else end = middle;
        }
        place += better;
    }
    // Padding never gets here, since at least k real keys were kept.
    if (place < k) {
        const unsigned column = ~unsigned(key);
        values[token * k + place] = logits[token * width + column];
        columns[token * k + place] = column;
    }
}
