// What a kernel that is compiled for the host asks of the emulator. The threads of a block are fibers of one
// host thread, which switch only where they wait for each other.
#pragma once

struct Index { unsigned x, y, z; };
struct alignas(64) Slot { unsigned char bytes[64]; };

// What cuTensorMapEncodeTiled writes, for three dimensions of 16-bit elements.
struct TensorShape {
  const char* start;
  unsigned long long extents[3], strides[2];
  unsigned box[3];
};

// A kernel's parameters, and how to call it with pointers to them.
struct Entry {
  int count;
  unsigned long sizes[32];
  void (*call)(void** arguments);
};

extern Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
[[noreturn]] void fail(const char* why);
// Lets the other threads run. The launch fails if all do so and none has called `advance` since.
void pause();
void advance();
void sync_block();
void named_barrier(int name, int threads, bool wait);
// Waits for the warp, and returns what each of its lanes gave.
const Slot* exchange(const void* own, unsigned long bytes);
// Checked against the launch's dynamic shared memory.
char* shared(unsigned address, unsigned bytes);
}
