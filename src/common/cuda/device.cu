#include <map>
#include <mutex>

#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"

namespace jaxgrad::cuda {
namespace {

constexpr int kDefaultSharedBytes = 48 << 10;
constexpr int kPortableCluster = 8;

// Stands in, for the occupancy API, for any kernel that takes a whole processor. Its bound tells the host which of
// the build's architectures the driver chose.
constexpr int kThreads = 256;
__global__ __launch_bounds__(kMovesRegisters ? 2 * kThreads : kThreads) void whole_processor() {}

Failure attribute(cudaDeviceAttr which, int ordinal, int& value) {
  return failure_of(cudaDeviceGetAttribute(&value, which, ordinal));
}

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
Failure allow(const void* kernel, const Grid& grid) {
  if (grid.shared_bytes > kDefaultSharedBytes) {
    // Always the device's maximum, so that threads which launch one kernel cannot lower each other's limit.
    int ordinal, most;
    JAXGRAD_TRY(failure_of(cudaGetDevice(&ordinal)));
    JAXGRAD_TRY(attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, ordinal, most));
    JAXGRAD_TRY(failure_of(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most)));
  }
  if (grid.cluster <= kPortableCluster) return nullptr;
  return failure_of(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
}

Failure measure_current(int ordinal, DeviceLimits& limits) {
  int generation = 0, has_clusters = 0;
  JAXGRAD_TRY(attribute(cudaDevAttrComputeCapabilityMajor, ordinal, generation));
  if (generation < 8) return "the kernels need an Ampere GPU (compute capability 8.0) or later";
  JAXGRAD_TRY(attribute(cudaDevAttrMultiProcessorCount, ordinal, limits.processors));
  JAXGRAD_TRY(attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, ordinal, limits.shared_bytes));
  JAXGRAD_TRY(attribute(cudaDevAttrClusterLaunch, ordinal, has_clusters));
  // A build for older chips alone runs here from PTX that has no cluster instructions.
  cudaFuncAttributes built;
  JAXGRAD_TRY(failure_of(cudaFuncGetAttributes(&built, whole_processor)));
  if (!has_clusters || built.ptxVersion < 90) return nullptr;
  limits.moves_registers = built.maxThreadsPerBlock > kThreads;

  const void* kernel = reinterpret_cast<const void*>(whole_processor);
  for (int size = 2; size <= kLargestCluster; ++size) {
    const Grid grid{size, kThreads, limits.shared_bytes, size};
    int& resident = limits.clusters[size];
    // A size that this chip refuses is one that plans must not use.
    if (allow(kernel, grid) ||
        failure_of(cudaOccupancyMaxActiveClusters(&resident, kernel, LaunchConfig(grid, nullptr).get()))) {
      resident = 0;
    }
  }
  return nullptr;
}

}  // namespace

Failure launch(const void* kernel, const Grid& grid, Stream stream, const void* const* arguments) {
  if (grid.blocks == 0) return nullptr;
  if (grid.blocks > INT32_MAX) return "the arrays need more blocks than one launch can have";
  if (cudaFuncAttributes unused; only_loading) return failure_of(cudaFuncGetAttributes(&unused, kernel));
  JAXGRAD_TRY(allow(kernel, grid));
  return failure_of(cudaLaunchKernelExC(LaunchConfig(grid, stream).get(), kernel, const_cast<void**>(arguments)));
}

Failure copy_to_host(void* to, const void* from, int64_t bytes, Stream stream) {
  JAXGRAD_TRY(failure_of(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream)));
  return failure_of(cudaStreamSynchronize(stream));
}

Failure fill(void* to, uint8_t byte, int64_t bytes, Stream stream) {
  return only_loading ? nullptr : failure_of(cudaMemsetAsync(to, byte, bytes, stream));
}

Failure device_limits(int ordinal, DeviceLimits& limits) {
  static std::mutex mutex;
  static std::map<int, DeviceLimits> known;
  int current;
  JAXGRAD_TRY(failure_of(cudaGetDevice(&current)));
  if (ordinal < 0) ordinal = current;

  const std::lock_guard lock(mutex);
  if (!known.contains(ordinal)) {
    if (ordinal != current) JAXGRAD_TRY(failure_of(cudaSetDevice(ordinal)));
    const Failure failure = measure_current(ordinal, limits = {});
    if (ordinal != current) JAXGRAD_TRY(failure_of(cudaSetDevice(current)));
    if (failure) return failure;
    known[ordinal] = limits;
  }
  limits = known[ordinal];
  return nullptr;
}

}  // namespace jaxgrad::cuda
