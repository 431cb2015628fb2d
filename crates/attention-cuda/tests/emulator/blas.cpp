// A stand-in for the one cuBLAS product that a model makes, so that a whole model can run on the emulator.

#include <cstdint>
#include <cstring>

#include "driver.h"

namespace {

enum { NOT_SUPPORTED = 15, PLAIN = 0, TRANSPOSED = 1, F32 = 0, BF16 = 14, COMPUTE_F32 = 68 };

float element(const void* values, int type, size_t index) {
  if (type == F32) return ((const float*)values)[index];
  const uint32_t bits = uint32_t(((const uint16_t*)values)[index]) << 16;
  float value;
  return memcpy(&value, &bits, 4), value;
}

}  // namespace

// A handle holds only its stream.
extern "C" {

int cublasGetProperty(int which, int* value) { return give(value, which ? 0 : 13); }
int cublasCreate_v2(Stream*** handle) { return give(handle, new Stream*()); }
int cublasDestroy_v2(Stream** handle) { return delete handle, SUCCESS; }
int cublasSetStream_v2(Stream** handle, Stream* stream) { return give(handle, stream); }
int cublasSetWorkspace_v2(Stream**, void*, size_t) { return SUCCESS; }

// Column-major c = transpose(a) b.
int cublasGemmEx(Stream** handle, int a_form, int b_form, int m, int n, int k, const float* alpha, const void* a, int a_type,
                 int lda, const void* b, int b_type, int ldb, const float* beta, float* c, int c_type, int ldc, int compute, int) {
  if (a_form != TRANSPOSED || b_form != PLAIN || *alpha != 1 || *beta != 0 || lda < k || ldb < k || ldc < m) return NOT_SUPPORTED;
  if (a_type != b_type || (a_type != F32 && a_type != BF16) || c_type != F32 || compute != COMPUTE_F32) return NOT_SUPPORTED;
  return queue(*handle, [=] {
    for (size_t column = 0; column < size_t(n); ++column)
      for (size_t row = 0; row < size_t(m); ++row) {
        float sum = 0;
        for (int i = 0; i < k; ++i) sum += element(a, a_type, row * lda + i) * element(b, b_type, column * ldb + i);
        c[column * ldc + row] = sum;
      }
  });
}
}
