// Adds stand-ins for cuBLAS and NCCL to the emulated driver. Each follows its library's manual for the calls that
// Headspan makes. NCCL's messages are files, so its ranks may be processes.

#include <algorithm>
#include <cstdint>
#include <deque>
#include <thread>

#include "driver.cpp"

namespace {

struct Bf16 {
  uint16_t bits;
  Bf16(float x) {
    uint32_t wide;
    memcpy(&wide, &x, 4);
    bits = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const {
    const uint32_t wide = uint32_t(bits) << 16;
    float x;
    return memcpy(&x, &wide, 4), x;
  }
};

struct Blas { Stream* stream; };

template <class T> void multiply(int m, int n, int k, const T* a, size_t lda, const T* b, size_t ldb, float* c, size_t ldc) {
  for (int column = 0; column < n; ++column)
    for (int row = 0; row < m; ++row) {
      double sum = 0;
      for (int i = 0; i < k; ++i) sum += double(a[i + row * lda]) * double(b[i + column * ldb]);
      c[row + column * ldc] = sum;
    }
}

constexpr int IN_PROGRESS = 7, INVALID_USAGE = 5, COPY = -1;
constexpr size_t SIZES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

// Integers are summed and multiplied as W, which is unsigned, so that they wrap.
template <class T, class W = T> void combine(int op, char* result, const std::vector<string>& parts) {
  for (size_t i = 0; i < parts[0].size() / sizeof(T); ++i) {
    T x = ((const T*)parts[0].data())[i];
    for (size_t part = 1; part < parts.size(); ++part) {
      const T y = ((const T*)parts[part].data())[i];
      x = op == 1 ? T(W(x) * W(y)) : op == 2 ? std::max(x, y) : op == 3 ? std::min(x, y) : T(W(x) + W(y));
    }
    ((T*)result)[i] = op == 4 ? T(x / T(parts.size())) : x;
  }
}
constexpr decltype(&combine<float>) COMBINE[] = {
    combine<int8_t, u64>, combine<uint8_t, u64>, combine<int32_t, u64>, combine<uint32_t, u64>, combine<int64_t, u64>,
    combine<u64>, combine<_Float16, float>, combine<float>, combine<double>, combine<Bf16, float>};

struct UniqueId { char folder[128]; };
struct Expected { std::vector<string> files; char* to; size_t bytes; int type, op; };

struct Communicator {
  string folder;
  int rank, size;
  std::map<string, int> counts;
  std::deque<Expected> expected;

  // Collectives and transfers between pairs are matched apart, each in order.
  string next(char kind, int from, int to, const char* side) {
    const string route = kind + std::to_string(from) + "-" + std::to_string(to) + "-";
    return folder + "/" + route + std::to_string(counts[route + side]++);
  }
  int post(char kind, int to, const char* data, size_t bytes) {
    const string file = next(kind, rank, to, "sent");
    std::ofstream(file + ".draft").write(data, bytes);
    return std::filesystem::rename(file + ".draft", file), SUCCESS;
  }
  int expect(char kind, int first, int end, char* to, size_t bytes, int type = 0, int op = COPY) {
    expected.push_back({{}, to, bytes, type, op});
    for (int from = first; from < end; ++from) expected.back().files.push_back(next(kind, from, rank, "received"));
    return SUCCESS;
  }
  int reduce(const char* from, char* to, size_t bytes, size_t stride, int type, int op, int first_root, int end) {
    for (int root = first_root; root < end; ++root) post('c', root, from + root * stride, bytes);
    return first_root <= rank && rank < end ? expect('c', 0, size, to, bytes, type, op) : SUCCESS;
  }
  int progress() {
    for (; !expected.empty(); expected.pop_front()) {
      const auto& [files, to, bytes, type, op] = expected.front();
      std::vector<string> parts;
      for (const string& file : files)
        if (!std::filesystem::exists(file)) return std::this_thread::sleep_for(std::chrono::microseconds(100)), IN_PROGRESS;
      for (const string& file : files) {
        if (std::filesystem::file_size(file) != bytes) return INVALID_USAGE;
        std::ifstream(file).read(parts.emplace_back(bytes, 0).data(), bytes);
        std::filesystem::remove(file);
      }
      op == COPY ? void(memcpy(to, parts[0].data(), bytes)) : COMBINE[type](op, to, parts);
    }
    return SUCCESS;
  }
};

// As in NCCL before 2.26.2, a thread's last job stays with it until a call other than a poll on that communicator.
thread_local Communicator *grouped, *unfinished;
void enter(Communicator* comm) {
  if (unfinished && unfinished != comm) emulator::fail("NCCL would crash on the unfinished job of another communicator");
  unfinished = nullptr;
}
Communicator* join(Communicator* comm) { return enter(comm), grouped = comm; }

}  // namespace

extern "C" {

int cublasGetProperty(int which, int* value) { return give(value, which ? 0 : 13); }
int cublasCreate_v2(Blas** handle) { return give(handle, new Blas()); }
int cublasDestroy_v2(Blas* handle) { return ++device_waits, delete handle, SUCCESS; }
int cublasSetStream_v2(Blas* handle, Stream* stream) { return give(&handle->stream, stream); }
int cublasSetWorkspace_v2(Blas*, void* workspace, size_t) { return u64(workspace) % 256 ? 7 : 0; }
// Only C = Aᵀ B, in f32, of f32 (0) or bf16 (14).
int cublasGemmEx(Blas* handle, int turn_a, int turn_b, int m, int n, int k, const float* alpha, const void* a, int type,
                 int lda, const void* b, int b_type, int ldb, const float* beta, float* c, int c_type, int ldc, int compute, int) {
  if (lda < k || ldb < k || ldc < m) return 7;
  if (turn_a != 1 || turn_b || *alpha != 1 || *beta || type != b_type || (type && type != 14) || c_type || compute != 68) return 15;
  return queue(handle->stream, [=] {
    if (type) multiply(m, n, k, (const Bf16*)a, lda, (const Bf16*)b, ldb, c, ldc);
    else multiply(m, n, k, (const float*)a, lda, (const float*)b, ldb, c, ldc);
  });
}

int ncclGetVersion(int* version) { return give(version, 21903); }
const char* ncclGetErrorString(int) { return "refused by the emulator"; }
const char* ncclGetLastError(Communicator*) { return ""; }
// A folder in the working directory.
int ncclGetUniqueId(UniqueId* id) { return !mkdtemp(strcpy(id->folder, "nccl-XXXXXX")); }
int ncclCommInitRankConfig(Communicator** comm, int size, UniqueId id, int rank, void*) {
  enter(nullptr);
  return *comm = new Communicator{id.folder, rank, size, {}, {}}, IN_PROGRESS;
}
int ncclCommGetAsyncError(Communicator* comm, int* state) { return give(state, comm->progress()); }
int ncclCommCount(Communicator* comm, int* count) { return enter(comm), give(count, comm->size); }
int ncclCommFinalize(Communicator* comm) { return enter(comm), IN_PROGRESS; }
int ncclCommDestroy(Communicator* comm) { return delete comm, SUCCESS; }
int ncclCommAbort(Communicator* comm) { return delete comm, SUCCESS; }
int ncclGroupStart() { return SUCCESS; }
int ncclGroupEnd() {
  if (!grouped) return enter(nullptr), SUCCESS;
  return unfinished = std::exchange(grouped, nullptr), IN_PROGRESS;
}

int ncclSend(const char* from, size_t count, int type, int peer, Communicator* comm, Stream*) {
  return join(comm)->post('p', peer, from, count * SIZES[type]);
}
int ncclRecv(char* to, size_t count, int type, int peer, Communicator* comm, Stream*) {
  return join(comm)->expect('p', peer, peer + 1, to, count * SIZES[type]);
}
int ncclBroadcast(const char* from, char* to, size_t count, int type, int root, Communicator* comm, Stream*) {
  for (int peer = 0; peer < comm->size && comm->rank == root; ++peer) comm->post('c', peer, from, count * SIZES[type]);
  return join(comm)->expect('c', root, root + 1, to, count * SIZES[type]);
}
int ncclAllGather(const char* from, char* to, size_t count, int type, Communicator* comm, Stream* stream) {
  for (int root = 0; root < comm->size; ++root) ncclBroadcast(from, to + root * count * SIZES[type], count, type, root, comm, stream);
  return SUCCESS;
}
int ncclReduce(const char* from, char* to, size_t count, int type, int op, int root, Communicator* comm, Stream*) {
  return join(comm)->reduce(from, to, count * SIZES[type], 0, type, op, root, root + 1);
}
int ncclAllReduce(const char* from, char* to, size_t count, int type, int op, Communicator* comm, Stream*) {
  return join(comm)->reduce(from, to, count * SIZES[type], 0, type, op, 0, comm->size);
}
int ncclReduceScatter(const char* from, char* to, size_t count, int type, int op, Communicator* comm, Stream*) {
  return join(comm)->reduce(from, to, count * SIZES[type], count * SIZES[type], type, op, 0, comm->size);
}
}
