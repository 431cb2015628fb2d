// The instructions that have no C++ form, up to compute capability 8.0, and nothing else: the emulator in
// tests/emulator replaces this file. ELEMENT, bf16 or f16, is what the tensor cores take.

INLINE float from_half(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
INLINE u16 to_half(float x) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

#ifdef ELEMENT
#define QUOTE(x) #x
#define QUOTE_VALUE(x) QUOTE(x)
#define ELEM QUOTE_VALUE(ELEMENT)

// The start of dynamic shared memory. Swizzles work on address bits, and repeat every 1024 bytes.
INLINE u32 shared_start() {
  extern __shared__ __align__(1024) char shared[];
  return __cvta_generic_to_shared(shared);
}

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn." ELEM "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Loads 16 bytes, or reads nothing and leaves x as it is.
INLINE void load_if(u32 (&x)[4], const void* from, bool valid) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.nc.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4]; }"
               : "+r"(x[0]), "+r"(x[1]), "+r"(x[2]), "+r"(x[3]) : "l"(from), "r"(int(valid)));
}

// Starts a copy of 16 bytes into shared memory, or reads nothing and writes zeros.
INLINE void copy_async(u32 to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid ? 16 : 0) : "memory");
}
INLINE void await_own_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Loads four 8 x 8 matrices. Lanes 8 i to 8 i + 7 give the addresses of the rows of x[i].
template <bool TRANSPOSE> INLINE void load_fragments(u32* x, u32 address) {
#define LDMATRIX(mode) asm volatile("ldmatrix.sync.aligned.m8n8.x4" mode ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                                    : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(address) : "memory")
  if constexpr (TRANSPOSE) LDMATRIX(".trans"); else LDMATRIX("");
}

// d (16 x 8) += a (16 x 16) * b (16 x 8). With g = lane / 4 and t = lane % 4, a lane holds
//   a0, a2: row g;  a1, a3: row g + 8;  b0, b1: column g;
//   a0, a1, b0: depths 2t and 2t + 1;  a2, a3, b1: those plus 8;
//   d[0], d[1]: row g, columns 2t and 2t + 1;  d[2], d[3]: the same of row g + 8.
INLINE void mma(float* d, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEM "." ELEM ".f32"
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
#endif
