// Kernel launches that report their errors.
#pragma once

#include <cuda_runtime.h>

#include "common/cuda/pack.cuh"
#include "common/device.h"

namespace jaxgrad::cuda {

inline Failure failure_of(cudaError_t status) {
  if (status == cudaSuccess) return nullptr;
  cudaGetLastError();  // or the next call would report it again
  if (status == cudaErrorInsufficientDriver) {
    return CUDART_VERSION >= 13000 ? "the kernels use CUDA 13, which needs NVIDIA driver 580 or later"
                                   : "the kernels use CUDA 12, which needs NVIDIA driver 525 or later";
  }
  return cudaGetErrorString(status);
}

#define JAXGRAD_TRY(call)                               \
  do {                                                  \
    if (const Failure failure = (call)) return failure; \
  } while (false)

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 0;           // blocks a cluster, or none
  bool cooperative = false;  // all blocks are resident at once
};

Failure launch(const void* kernel, const Grid& grid, Stream stream, const void* const* arguments);

template <class... Parameters>
Failure launch(void (*kernel)(Parameters...), const Grid& grid, Stream stream,
               const std::type_identity_t<Parameters>&... arguments) {
  const void* const addresses[] = {&arguments...};
  return launch(reinterpret_cast<const void*>(kernel), grid, stream, addresses);
}

// The exponent of the least power of two that is at least `count`, but at most `most`.
inline int bits_for(int64_t count, int most) {
  int bits = 0;
  while (bits < most && (1 << bits) < count) ++bits;
  return bits;
}

// a / b, for where that is usually 0: a division takes some twenty instructions.
__device__ inline uint32_t quotient_if_any(uint32_t a, uint32_t b) {
  if (__builtin_expect(a < b, true)) return 0;
  return a / b;
}

}  // namespace jaxgrad::cuda
