// The CUDA device as host code sees it, without CUDA's headers.
#pragma once

#include <array>
#include <compare>
#include <cstdint>

struct CUstream_st;

namespace jaxgrad {

using Stream = CUstream_st*;

// Null on success, or what went wrong.
using Failure = const char*;

inline constexpr int kLargestCluster = 16;

struct DeviceLimits {
  int processors = 0;
  int shared_bytes = 0;  // that one block may opt into
  // How many clusters of each size are resident at once, at one block a processor. Zeros without clusters.
  std::array<int, kLargestCluster + 1> clusters{};
  bool moves_registers = false;  // between a block's warps, which takes code built for sm_90a

  auto operator<=>(const DeviceLimits&) const = default;
};

namespace cuda {

// While this is set, the thread's launches only load their kernels, and it puts nothing on a stream.
inline thread_local bool only_loading = false;

// A negative ordinal means the calling thread's current device. Fails if the kernels cannot run there.
Failure device_limits(int ordinal, DeviceLimits& limits);

// Waits for the stream.
Failure copy_to_host(void* to, const void* from, int64_t bytes, Stream stream);
Failure fill(void* to, uint8_t byte, int64_t bytes, Stream stream);

}  // namespace cuda
}  // namespace jaxgrad
