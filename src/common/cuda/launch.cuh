// Kernel launches that report their errors.
#pragma once

#include <cuda_runtime.h>

#include "common/device.h"
#include "common/scalar.h"

namespace jaxgrad::cuda {

inline Failure failure_of(cudaError_t status) {
  if (status == cudaSuccess) return nullptr;
  cudaGetLastError();  // or the next call would report it again
  if (status == cudaErrorInsufficientDriver) return "the kernels use CUDA 13, which needs NVIDIA driver 580 or later";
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

// The runtime's description of a launch.
class LaunchConfig {
 public:
  LaunchConfig(const Grid& grid, Stream stream)
      : config_{dim3(grid.blocks), dim3(grid.threads), size_t(grid.shared_bytes), stream, attributes_, 0} {
    if (grid.cluster > 0) add(cudaLaunchAttributeClusterDimension).clusterDim = {unsigned(grid.cluster), 1, 1};
    if (grid.cooperative) add(cudaLaunchAttributeCooperative).cooperative = 1;
  }
  LaunchConfig(const LaunchConfig&) = delete;

  const cudaLaunchConfig_t* get() const { return &config_; }

 private:
  cudaLaunchAttributeValue& add(cudaLaunchAttributeID id) {
    attributes_[config_.numAttrs].id = id;
    return attributes_[config_.numAttrs++].val;
  }

  cudaLaunchAttribute attributes_[2]{};
  cudaLaunchConfig_t config_;
};

// Lifts the kernel's default limits where the grid exceeds them.
Failure allow(const void* kernel, const Grid& grid);

template <class... Parameters, class... Arguments>
Failure launch(void (*kernel)(Parameters...), const Grid& grid, Stream stream, const Arguments&... arguments) {
  if (grid.blocks == 0) return nullptr;
  if (grid.blocks > INT32_MAX) return "the arrays need more blocks than one launch can have";
  JAXGRAD_TRY(allow(reinterpret_cast<const void*>(kernel), grid));
  return failure_of(cudaLaunchKernelEx(LaunchConfig(grid, stream).get(), kernel, arguments...));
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

__device__ inline int64_t global_thread() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }

}  // namespace jaxgrad::cuda
