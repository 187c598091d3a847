#include "common/cuda/launch.cuh"
#include "common/cuda/pack.cuh"
#include "dropout/launch.h"

namespace jaxgrad::dropout {
namespace {

using namespace cuda;

constexpr int kBlock = 256;
// Elements of a thread: at least one 16-byte access and one block of random bits.
template <class T>
constexpr int kSpan = greater<int>(16 / sizeof(T), 4);

// For a span that crosses the end of a run or of the array, or lies askew on its blocks.
template <class T>
__device__ __noinline__ void drop_one_by_one(const Arguments<T>& a, int64_t index, int64_t end) {
  while (index < end) {
    Run run = a.run_from(index);
    DropoutMask mask(a.dropout.seeds[run.group]);
    for (; run.length > 0 && index < end; --run.length, ++index, run.position += run.stride) {
      a.y[index] = narrow<T>(mask.keeps(run.position) ? widen(a.x[index]) * a.dropout.scales[run.group] : 0);
    }
  }
}

template <class T>
__global__ __launch_bounds__(kBlock) void drop(const __grid_constant__ Arguments<T> a, int64_t size) {
  constexpr int N = kSpan<T>;
  const int64_t first = global_thread() * N;
  if (first + N > size) return drop_one_by_one(a, first, size);
  const auto stored = load_stored<N>(a.x + first);
  const Run run = a.run_from(first);
  const Seed seed = a.dropout.seeds[run.group];
  if (run.length < N) return drop_one_by_one(a, first, first + N);

  Pack<bool, N> kept;
  if (run.stride == 1 && run.position % 4 == 0) {
    const auto blocks = generate<N / 4>([&](int i) { return philox(seed, run.position / 4 + i); });
    kept = generate<N>([&](int i) { return keeps(seed, blocks[i / 4].words[i % 4]); });
  } else {
    DropoutMask mask(seed);
    uint32_t bits = 0;
#pragma unroll 1
    for (int i = 0; i < N; ++i) bits |= mask.keeps(run.position + i * run.stride) << i;
    kept = generate<N>([&](int i) { return bool(bits >> i & 1); });
  }
  const auto scaled = widen<T, N>(stored) * a.dropout.scales[run.group];
  store<N>(a.y + first, generate<N>([&](int i) { return kept[i] ? scaled[i] : 0; }));
}

}  // namespace

template <class T>
Failure launch_on_cuda(const Arguments<T>& a, Stream stream) {
  return launch(drop<T>, {ceil_div(a.size(), kBlock * kSpan<T>), kBlock}, stream, a, a.size());
}

#define JAXGRAD_INSTANTIATE(T) template Failure launch_on_cuda(const Arguments<T>&, Stream);
JAXGRAD_FLOAT_TYPES(JAXGRAD_INSTANTIATE)

}  // namespace jaxgrad::dropout
