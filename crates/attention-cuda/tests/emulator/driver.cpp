// A stand-in for libcuda and libnvrtc that runs kernels on the host, for tests on machines without a GPU.
//
// It has the calls that Headspan makes, and checks their sizes and alignments. Work is done when it is queued,
// unless a graph is being recorded. "Compiling" writes the sources to a folder in SCRATCH, and asking for a kernel
// builds kernel.cpp, from SOURCES, around them.

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "block.h"

namespace emulator {
void launch(const Entry*, void** arguments, Index grid, unsigned threads, unsigned shared_bytes);
}

namespace {

using std::string;
using Lock = std::lock_guard<std::mutex>;
using Graph = std::vector<std::function<void()>>;
using Time = std::chrono::steady_clock::time_point;
using u64 = unsigned long long;

enum Status { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_FOUND = 500, CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901 };
// So few that small problems take several rounds of a work list, and enough that they split their keys.
constexpr int MULTIPROCESSORS = 12;
constexpr size_t MEMORY = size_t(1) << 32, MOST_SHARED = 227 << 10;

struct Stream { Graph* recording; int device_waits_before; };
struct Function { const Entry* entry; unsigned shared_limit; };
struct Program { string name; std::map<string, string> files; string folder; };
struct Copy2d {
  struct { size_t x, y; int kind; void* host; char* device; void* array; size_t pitch; } from, to;
  size_t width, height;
};

std::mutex gpu;
std::map<char*, std::pair<char*, size_t>> mappings;
thread_local void* current_context;
// A wait for the whole device ruins every recording that is under way, on any thread.
std::atomic<int> device_waits;

Status queue(Stream* stream, std::function<void()> work) {
  if (stream && stream->recording) return stream->recording->push_back(work), SUCCESS;
  const Lock lock(gpu);
  return work(), SUCCESS;
}
template <class T, class U> Status give(T* to, U value) { return *to = value, SUCCESS; }
Status unless_recording(Stream* stream) { return stream && stream->recording ? CAPTURE_UNSUPPORTED : SUCCESS; }

}  // namespace

extern "C" {

int cuInit(unsigned) { return SUCCESS; }
int cuDriverGetVersion(int* version) { return give(version, 13000); }
int cuGetErrorString(int, const char** text) { return give(text, "refused by the emulator"); }
int cuDeviceGetCount(int* count) { return give(count, 1); }
int cuDeviceGet(int* device, int ordinal) { return give(device, ordinal); }
int cuDeviceGetName(char* name, int room, int) { return snprintf(name, room, "Emulated GPU"), SUCCESS; }
int cuDeviceGetUuid_v2(char* uuid, int) { return memset(uuid, 1, 16), SUCCESS; }
int cuDeviceGetAttribute(int* value, int attribute, int) {
  return give(value, attribute == 16 ? MULTIPROCESSORS : attribute == 75 ? 9 : 0);
}
int cuDevicePrimaryCtxRetain(void** context, int) { return give(context, &gpu); }
int cuDevicePrimaryCtxRelease_v2(int) { return SUCCESS; }
int cuCtxGetCurrent(void** context) { return give(context, current_context); }
int cuCtxSetCurrent(void* context) { return give(&current_context, context); }

int cuStreamCreate(Stream** stream, unsigned) { return give(stream, new Stream()); }
int cuStreamDestroy_v2(Stream* stream) { return delete stream, SUCCESS; }
int cuStreamQuery(Stream* stream) { return unless_recording(stream); }
int cuStreamSynchronize(Stream* stream) { return unless_recording(stream); }
int cuStreamBeginCapture_v2(Stream* stream, int) { return give(stream, Stream{new Graph(), device_waits}); }
int cuStreamEndCapture(Stream* stream, Graph** graph) {
  *graph = std::exchange(stream->recording, nullptr);
  return stream->device_waits_before == device_waits ? SUCCESS : CAPTURE_INVALIDATED;
}
int cuGraphInstantiateWithFlags(Graph** copy, Graph* graph, u64) { return give(copy, new Graph(*graph)); }
int cuGraphDestroy(Graph* graph) { return delete graph, SUCCESS; }
int cuGraphExecDestroy(Graph* graph) { return delete graph, SUCCESS; }
int cuGraphLaunch(Graph* graph, Stream* stream) {
  for (auto& work : *graph) queue(stream, work);
  return SUCCESS;
}

int cuEventCreate(Time** event, unsigned) { return give(event, new Time()); }
int cuEventDestroy_v2(Time* event) { return delete event, SUCCESS; }
int cuEventRecord(Time* event, Stream*) { return give(event, std::chrono::steady_clock::now()); }
int cuEventQuery(Time*) { return SUCCESS; }
int cuStreamWaitEvent(Stream*, Time*, unsigned) { return SUCCESS; }
int cuEventElapsedTime(float* milliseconds, Time* start, Time* end) {
  return give(milliseconds, std::chrono::duration<float, std::milli>(*end - *start).count());
}

int cuMemGetInfo_v2(size_t* free, size_t* total) { return *free = *total = MEMORY, SUCCESS; }
// Only the type (2) of ordinary host memory, which has none.
int cuPointerGetAttributes(unsigned count, int* attributes, unsigned** answers, void*) {
  return count != 1 || *attributes != 2 ? INVALID_VALUE : give(*answers, 0);
}
// Memory starts as NaN, and lies between two pages that cannot be touched.
int cuMemAlloc_v2(char** address, size_t bytes) {
  if (!bytes || !current_context) return INVALID_VALUE;
  if (bytes > MEMORY) return OUT_OF_MEMORY;
  const size_t page = getpagesize(), inner = (bytes + page - 1) / page * page;
  char* start = (char*)mmap(nullptr, inner + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED || mprotect(start + page, inner, PROT_READ | PROT_WRITE)) return OUT_OF_MEMORY;
  memset(start + page, 0xff, inner);
  *address = start + page + (inner - bytes) / 256 * 256;
  const Lock lock(gpu);
  return give(&mappings[*address], std::pair(start, inner + 2 * page));
}
int cuMemFree_v2(char* address) {
  const Lock lock(gpu);
  const auto mapping = mappings.extract(address);
  if (!mapping) emulator::fail("an address was freed that is not allocated");
  return munmap(mapping.mapped().first, mapping.mapped().second);
}
int cuMemsetD8Async(void* to, unsigned char byte, size_t bytes, Stream* stream) {
  return queue(stream, [=] { memset(to, byte, bytes); });
}
int cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
  return queue(stream, [=] { memcpy(to, from, bytes); });
}
int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
  return cuMemcpyDtoDAsync_v2(to, from, bytes, stream);
}
int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
  return cuMemcpyDtoDAsync_v2(to, from, bytes, stream);
}
int cuMemcpy2DAsync_v2(const Copy2d* copy, Stream* stream) {
  const auto [from, to, width, height] = *copy;
  if (from.kind != 2 || to.kind != 2 || from.pitch < width || to.pitch < width) return INVALID_VALUE;
  for (size_t row = 0; row < height; ++row)
    cuMemcpyDtoDAsync_v2(to.device + row * to.pitch, from.device + row * from.pitch, width, stream);
  return SUCCESS;
}

// Only the form that the Hopper kernel was checked with: UINT16, no interleave, 128-byte swizzle and zero fill.
int cuTensorMapEncodeTiled(TensorShape* map, int type, unsigned rank, char* start, const u64* extents, const u64* strides,
                           const unsigned* box, const unsigned* steps, int interleave, int swizzle, int, int fill) {
  if (type != 1 || rank != 3 || interleave || swizzle != 3 || fill || box[0] != 64 || box[1] != 1) return INVALID_VALUE;
  if (u64(map) % 64 || (u64(start) | strides[0] | strides[1]) % 16 || (strides[0] | strides[1]) >> 40) return INVALID_VALUE;
  for (int i = 0; i < 3; ++i)
    if (!extents[i] || !box[i] || box[i] > 256 || steps[i] != 1) return INVALID_VALUE;
  return give(map, TensorShape{start, {extents[0], extents[1], extents[2]}, {strides[0], strides[1]}, {box[0], box[1], box[2]}});
}

int cuModuleLoadData(string** module, const char* folder) { return give(module, new string(folder)); }
int cuModuleUnload(string* module) { return delete module, SUCCESS; }
int cuModuleGetFunction(Function** function, string* module, const char* name) {
  const Lock lock(gpu);
  const string library = *module + "/" + name + ".so", draft = library + std::to_string(getpid());
  if (!std::filesystem::exists(library)) {
    const string command = "cd '" + *module + "' && c++ -std=c++17 -O2 -shared -fPIC -fno-strict-aliasing -fsanitize=alignment,signed-integer-overflow"
        " -fsanitize-undefined-trap-on-error -Wno-psabi -I. @options -DENTRY=" + name + " '" SOURCES "/kernel.cpp' -I'" SOURCES "'"
        " -L'" SCRATCH "' -lcuda -o '" + draft + "'";
    if (system(command.c_str())) return NOT_FOUND;
    std::filesystem::rename(draft, library);
  }
  void* loaded = dlopen(library.c_str(), RTLD_NOW);
  if (!loaded) emulator::fail(dlerror());
  return give(function, new Function{(const Entry*)dlsym(loaded, "emulated_entry"), 48 << 10});
}
int cuFuncSetAttribute(Function* function, int attribute, unsigned value) {
  return attribute != 8 || value > MOST_SHARED ? INVALID_VALUE : give(&function->shared_limit, value);
}
int cuLaunchKernel(Function* function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned, unsigned,
                   unsigned shared_bytes, Stream* stream, char** arguments, void**) {
  if (!x || !y || !z || x >> 31 || (y | z) >> 16 || !threads || threads > 1024) return INVALID_VALUE;
  // Headspan's argument lists end in null pointers, which shows whether they are as long as the kernel's.
  const Entry* entry = function->entry;
  if (shared_bytes > function->shared_limit || !arguments[entry->count - 1] || arguments[entry->count]) return INVALID_VALUE;
  std::vector<string> copies;
  for (int i = 0; i < entry->count; ++i) copies.emplace_back(arguments[i], entry->sizes[i]);
  return queue(stream, [=]() mutable {
    std::vector<void*> pointers;
    for (string& copy : copies) pointers.push_back(copy.data());
    emulator::launch(entry, pointers.data(), {x, y, z}, threads, shared_bytes);
  });
}

int nvrtcVersion(int* major, int* minor) { return *major = 13, give(minor, 0); }
int nvrtcGetNumSupportedArchs(int* count) { return give(count, 1); }
int nvrtcGetSupportedArchs(int* architectures) { return give(architectures, 90); }
int nvrtcCreateProgram(Program** program, const char* text, const char* name, int headers, const char** texts, const char** names) {
  *program = new Program{name, {{name, text}}, {}};
  for (int i = 0; i < headers; ++i)
    if (!std::filesystem::exists(SOURCES "/" + string(names[i]))) (*program)->files[names[i]] = texts[i];
  return SUCCESS;
}
int nvrtcCompileProgram(Program* program, int count, const char** options) {
  string everything, &defines = program->files["options"] = "-DSOURCE=<" + program->name + ">\n";
  for (int i = 0; i < count; ++i)
    if (!strncmp(options[i], "-D", 2)) defines += "'" + string(options[i]) + "'\n";
  for (auto& [name, text] : program->files) everything += name + text;
  program->folder = SCRATCH "/" + std::to_string(std::hash<string>()(everything));
  const Lock lock(gpu);
  if (std::filesystem::create_directories(program->folder))
    for (auto& [name, text] : program->files) std::ofstream(program->folder + "/" + name) << text;
  return SUCCESS;
}
int nvrtcGetProgramLogSize(Program*, size_t* size) { return give(size, 1); }
int nvrtcGetProgramLog(Program*, char* log) { return give(log, 0); }
int nvrtcGetCUBINSize(Program* program, size_t* size) { return give(size, program->folder.size() + 1); }
int nvrtcGetCUBIN(Program* program, char* image) { return strcpy(image, program->folder.c_str()), SUCCESS; }
int nvrtcDestroyProgram(Program** program) { return delete *program, SUCCESS; }
}
