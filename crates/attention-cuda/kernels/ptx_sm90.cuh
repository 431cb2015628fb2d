// Hopper's own instructions, and nothing else: the emulator in tests/emulator replaces this file.

struct alignas(64) TensorMap { u64 opaque[16]; };

// ---- Barriers and copies -------------------------------------------------------------------------------------

template <int ARRIVALS> INLINE void barrier_init(u32 barrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "n"(ARRIVALS));
}
INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
INLINE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
template <int BYTES> INLINE void barrier_arrive_expecting(u32 barrier) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "n"(BYTES) : "memory");
}
INLINE void barrier_wait(u32 barrier, u32 parity) {
  for (u32 done = 0; !done;)
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
}
INLINE void load_box(u32 to, const TensorMap& map, int column, int head, int token, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4}], [%5];"
               ::"r"(to), "l"(&map), "r"(column), "r"(head), "r"(token), "r"(barrier) : "memory");
}

// A named barrier of two warpgroups.
INLINE void await_signal(int name) { asm volatile("bar.sync %0, 256;" ::"r"(name) : "memory"); }
INLINE void send_signal(int name) { asm volatile("bar.arrive %0, 256;" ::"r"(name) : "memory"); }

template <int N> INLINE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N)); }
template <int N> INLINE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N)); }

// ---- Tensor cores --------------------------------------------------------------------------------------------

#define ACC4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define ACC16(i) ACC4(i), ACC4(i + 4), ACC4(i + 8), ACC4(i + 12)
#define REGS_0_31 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
                  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define REGS_32_63 "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
                   "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(accumulate)), "n"(TRANSPOSE_B)

// d (64 x 2N) = a (64 x 16, in registers) * b (16 x 2N, in shared memory) + d if accumulate.
template <int TRANSPOSE_B, int N> INLINE void wgmma(float (&d)[N], const u32* a, u64 b, bool accumulate) {
  if constexpr (N == 64)
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %69, 0; wgmma.mma_async.sync.aligned.m64n128k16.f32." ELEM "." ELEM
                 " {" REGS_0_31 "," REGS_32_63 "}, {%64,%65,%66,%67}, %68, p, 1, 1, %70; }"
                 : ACC16(0), ACC16(16), ACC16(32), ACC16(48) : WGMMA_INPUTS);
  else
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %37, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32." ELEM "." ELEM
                 " {" REGS_0_31 "}, {%32,%33,%34,%35}, %36, p, 1, 1, %38; }"
                 : ACC16(0), ACC16(16) : WGMMA_INPUTS);
}

// To the compiler a wgmma is finished once issued. This keeps its uses of x on their side of a fence or wait.
template <int N> INLINE void pin(float (&x)[N]) {
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+f"(x[i])::"memory");
}
template <int N> INLINE void pin(u32 (&x)[N]) {
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+r"(x[i])::"memory");
}
INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int STILL_RUNNING, int N> INLINE void wgmma_wait(float (&result)[N]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory");
  pin(result);
}
