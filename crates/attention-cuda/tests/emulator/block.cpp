// Runs the blocks of a launch one after another.

#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "block.h"

Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr int MOST_THREADS = 1024, STACK_BYTES = 128 << 10;

struct Fiber { jmp_buf place; bool exists, running; } fibers[MOST_THREADS];
struct Barrier { unsigned arrived, phase; } block_barrier, named[16], warp_barriers[MOST_THREADS / 32];
// Two sets, since a fast lane fills the next while a slow one still reads the last.
Slot slots[MOST_THREADS / 32][2][32];
std::vector<char> shared_memory;
jmp_buf scheduler;
unsigned running;
bool advanced;
const Entry* entry;
void** arguments;

void fiber_main() {
  for (;;) {
    entry->call(arguments);
    fibers[threadIdx.x].running = false, --running;
    advance(), pause();
  }
}

// Only a fiber's start goes through ucontext, whose every switch is a system call.
void resume(Fiber& fiber) {
  if (_setjmp(scheduler)) return;
  if (fiber.exists) _longjmp(fiber.place, 1);
  fiber.exists = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

void arrive(Barrier& barrier, const unsigned& threads, bool wait) {
  const unsigned phase = barrier.phase;
  ++barrier.arrived, advance();
  for (; barrier.phase == phase; pause()) {
    if (barrier.arrived >= threads) return advance(), void(barrier = {0, phase + 1});
    if (!wait) return;
  }
}

}  // namespace

void fail(const char* why) {
  fprintf(stderr, "emulated GPU: %s (block %u %u %u, thread %u)\n", why, blockIdx.x, blockIdx.y, blockIdx.z, threadIdx.x);
  abort();
}
void pause() {
  if (!_setjmp(fibers[threadIdx.x].place)) _longjmp(scheduler, 1);
}
void advance() { advanced = true; }
void sync_block() { arrive(block_barrier, running, true); }
void named_barrier(int name, int threads, bool wait) { arrive(named[name], threads, wait); }

const Slot* exchange(const void* own, unsigned long bytes) {
  Barrier& barrier = warp_barriers[threadIdx.x / 32];
  Slot* all = slots[threadIdx.x / 32][barrier.phase % 2];
  memcpy(all + threadIdx.x % 32, own, bytes);
  arrive(barrier, 32, true);
  return all;
}

char* shared(unsigned address, unsigned bytes) {
  if (size_t(address) + bytes > shared_memory.size()) fail("an access lies outside shared memory");
  return shared_memory.data() + address;
}

void launch(const Entry* kernel, void** its_arguments, Index grid, unsigned threads, unsigned shared_bytes) {
  entry = kernel, arguments = its_arguments, gridDim = grid, blockDim = {threads, 1, 1};
  for (blockIdx.z = 0; blockIdx.z < grid.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) {
        shared_memory.assign(shared_bytes, char(0xff));  // NaN in every type
        for (running = 0; running < threads; ++running) fibers[running].running = true;
        while (running) {
          advanced = false;
          for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x)
            if (fibers[threadIdx.x].running) resume(fibers[threadIdx.x]);
          if (!advanced) fail("every thread of a block waits");
        }
        for (const Barrier& barrier : named)
          if (barrier.arrived) fail("a block ended with a signal pending");
      }
}

}  // namespace emulator
