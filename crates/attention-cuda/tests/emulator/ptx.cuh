// kernels/ptx.cuh on the host, after the PTX manual's fragment layouts. Copies finish at once.

INLINE float from_half(u16 bits) { return bits_as<_Float16>(bits); }
INLINE u16 to_half(float x) { return bits_as<u16>(_Float16(x)); }

#ifdef ELEMENT
INLINE f32 widen(f16), widen(bf16);
INLINE void narrow(f16&, f32), narrow(bf16&, f32);

INLINE u32 shared_start() { return 0; }
INLINE float fast_exp2(float x) { return exp2f(x); }

INLINE u32 pack(float low, float high) {
  ELEMENT pair[2];
  narrow(pair[0], low), narrow(pair[1], high);
  return bits_as<u32>(pair);
}
INLINE float unpack(u32 pair, int half) { return widen(ELEMENT{u16(pair >> 16 * half)}); }

INLINE void copy_16(void* to, const void* from) {
  if (u64(from) % 16) emulator::fail("a load of 16 bytes is not aligned");
  memcpy(to, from, 16);
}
INLINE void load_if(u32 (&x)[4], const void* from, bool valid) {
  if (valid) copy_16(x, from);
}
INLINE void copy_async(u32 to, const void* from, bool valid) {
  if (valid) copy_16(emulator::shared(to, 16), from);
  else memset(emulator::shared(to, 16), 0, 16);
}
INLINE void await_own_copies() {}

template <bool TRANSPOSE> void load_fragments(u32* x, u32 address) {
  u16 own_row[8];
  copy_16(own_row, emulator::shared(address, 16));
  const Slot* rows = emulator::exchange(own_row, 16);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i) {
    auto at = [&](int row, int column) { return u32(bits_as<u16>(rows[8 * i + row].bytes[2 * column])); };
    x[i] = TRANSPOSE ? at(2 * t, g) | at(2 * t + 1, g) << 16 : at(g, 2 * t) | at(g, 2 * t + 1) << 16;
  }
}

// The registers of a warp's 16 x 16 operand A and 16 x 8 operand B, widened.
struct Fragments {
  const Slot* lanes;
  explicit Fragments(const u32 (&registers)[6]) {
    float own[12];
    for (int i = 0; i < 12; ++i) own[i] = unpack(registers[i / 2], i % 2);
    lanes = emulator::exchange(own, sizeof own);
  }
  float at(int line, int depth, int index) const {
    return bits_as<float>(lanes[line * 4 + depth % 8 / 2].bytes[4 * (2 * index + depth % 2)]);
  }
  float a(int row, int depth) const { return at(row % 8, depth, row / 8 + depth / 8 * 2); }
  float b(int depth, int column) const { return at(column, depth, 4 + depth / 8); }
};

static void mma(float* d, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  const Fragments all({a0, a1, a2, a3, b0, b1});
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  _Pragma("GCC unroll 16") for (int depth = 0; depth < 16; ++depth)
    _Pragma("GCC unroll 4") for (int i = 0; i < 4; ++i) d[i] += all.a(g + i / 2 * 8, depth) * all.b(depth, 2 * t + i % 2);
}
#endif
