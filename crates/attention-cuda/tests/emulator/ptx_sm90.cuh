// kernels/ptx_sm90.cuh on the host. Copies and products finish at once, so a missing wait or fence goes unseen.

struct alignas(64) TensorMap { u64 opaque[16]; };

struct Barrier {
  unsigned char arrivals, pending, phase;
  int bytes;

  static Barrier& at(u32 address) { return *(Barrier*)emulator::shared(address, 8); }
  void change(int arrived, int more_bytes) {
    pending -= arrived, bytes += more_bytes, emulator::advance();
    if (!pending && !bytes) pending = arrivals, phase ^= 1;
  }
};

template <int ARRIVALS> void barrier_init(u32 barrier) { Barrier::at(barrier) = {ARRIVALS, ARRIVALS, 0, 0}; }
INLINE void publish_barriers() {}
INLINE void barrier_arrive(u32 barrier) { Barrier::at(barrier).change(1, 0); }
template <int BYTES> void barrier_arrive_expecting(u32 barrier) { Barrier::at(barrier).change(1, BYTES); }
INLINE void barrier_wait(u32 barrier, u32 parity) {
  while (Barrier::at(barrier).phase == parity) emulator::pause();
}

INLINE u32 swizzle_128(u32 address) { return address ^ (address >> 7 & 7) << 4; }

INLINE void load_box(u32 to, const TensorMap& map, int column, int head, int token, u32 barrier) {
  const TensorShape shape = bits_as<TensorShape>(map);
  for (u32 row = 0; row < shape.box[2]; ++row)
    for (u32 i = 0; i < shape.box[0]; i += 8) {
      const u64 x = column + i, y = head, z = token + row;
      const bool inside = x < shape.extents[0] && y < shape.extents[1] && z < shape.extents[2];
      const char* from = shape.start + 2 * x + y * shape.strides[0] + z * shape.strides[1];
      copy_async(swizzle_128(to + 2 * (row * shape.box[0] + i)), from, inside);
    }
  Barrier::at(barrier).change(0, -2 * shape.box[0] * shape.box[2]);
}

INLINE void await_signal(int name) { emulator::named_barrier(name, 256, true); }
INLINE void send_signal(int name) { emulator::named_barrier(name, 256, false); }
template <int> void shrink_registers() {}
template <int> void grow_registers() {}

template <int TRANSPOSE_B, int N> void wgmma(float (&d)[N], const u32* a, u64 b, bool accumulate) {
  const Fragments all({a[0], a[1], a[2], a[3], 0, 0});
  const u32 start = (b & 0x3fff) * 16, leading = (b >> 16 & 0x3fff) * 16, stride = (b >> 32 & 0x3fff) * 16;
  const char* shared = emulator::shared(0, start);
  const u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  if (!accumulate) memset(d, 0, sizeof d);
  for (u32 k = 0; k < 16; ++k) {
    const float upper = all.a(g, k), lower = all.a(g + 8, k);
    for (u32 j = 0; j < N / 2; ++j) {
      const u32 n = j / 2 * 8 + 2 * t + j % 2, i = j / 2 * 4 + j % 2;
      const u32 offset = TRANSPOSE_B ? n / 64 * leading + k / 8 * stride + k % 8 * 128 + n % 64 * 2
                                     : n / 8 * stride + n % 8 * 128 + k * 2;
      const float value = widen(bits_as<ELEMENT>(shared[swizzle_128(start + offset)]));
      d[i] += upper * value, d[i + 2] += lower * value;
    }
  }
}

template <class T> void pin(T&) {}
INLINE void wgmma_fence() {}
INLINE void wgmma_commit() {}
// Holds the warp together, as its lane 0 goes on to release the tiles for all.
template <int, int N> void wgmma_wait(float (&)[N]) { __any_sync(~0u, false); }
