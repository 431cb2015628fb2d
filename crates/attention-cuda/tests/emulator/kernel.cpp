// Compiles the kernel ENTRY of the file SOURCE for the host, with CUDA's keywords and built-in functions.

#include <math.h>
#include <string.h>

#include <utility>

#include "block.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __ffs __builtin_ffs

struct alignas(8) float2 { float x, y; };

template <class To, class From> To bits_as(const From& from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}
inline float __int_as_float(int x) { return bits_as<float>(x); }
inline float __uint_as_float(unsigned x) { return bits_as<float>(x); }
inline unsigned __float_as_uint(float x) { return bits_as<unsigned>(x); }
inline float __fdividef(float a, float b) { return a / b; }
template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }

inline unsigned __byte_perm(unsigned a, unsigned b, unsigned picks) {
  const unsigned long long bytes = (unsigned long long)b << 32 | a;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (picks >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline void __syncthreads() { emulator::sync_block(); }
template <class T> T __shfl_sync(unsigned, T x, int lane) { return bits_as<T>(emulator::exchange(&x, sizeof x)[lane]); }
template <class T> T __shfl_xor_sync(unsigned mask, T x, int hop) { return __shfl_sync(mask, x, threadIdx.x % 32 ^ hop); }
inline unsigned __ballot_sync(unsigned, bool vote) {
  const Slot* votes = emulator::exchange(&vote, 1);
  unsigned result = 0;
  for (int lane = 0; lane < 32; ++lane) result |= unsigned(votes[lane].bytes[0]) << lane;
  return result;
}
inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote); }

#include SOURCE

template <class... P, size_t... I> Entry describe(void (*)(P...), std::index_sequence<I...>) {
  return {sizeof...(P), {sizeof(P)...}, [](void** arguments) { ENTRY(bits_as<P>(*(char(*)[sizeof(P)])arguments[I])...); }};
}
template <class... P> Entry describe(void (*kernel)(P...)) { return describe(kernel, std::index_sequence_for<P...>()); }

extern "C" const Entry emulated_entry = describe(ENTRY);
