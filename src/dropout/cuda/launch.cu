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

constexpr int kSpansAThread = 4;

template <class T>
__device__ void store_span(T* y, const Stored<T, kSpan<T>>& x, Wide<T> scale, Pack<bool, kSpan<T>> kept) {
  store<kSpan<T>>(y, select(kept, widen<T, kSpan<T>>(x) * scale, {}));
}

template <int N>
__device__ Pack<bool, N> aligned_mask(const Seed& seed, uint64_t position) {
  const auto blocks = generate<N / 4>([&](int i) { return philox(seed, position / 4 + i); });
  return generate<N>([&](int i) { return keeps(seed, blocks[i / 4].words[i % 4]); });
}

template <int N>
__device__ Pack<bool, N> span_mask(const Seed& seed, uint64_t position, uint64_t stride) {
  if (stride == 1 && position % 4 == 0) return aligned_mask<N>(seed, position);
  DropoutMask mask(seed);
  uint32_t bits = 0;
#pragma unroll 1
  for (int i = 0; i < N; ++i) bits |= mask.keeps(position + i * stride) << i;
  return generate<N>([&](int i) { return bool(bits >> i & 1); });
}

// For any span: even one that crosses the end of a run or of the array.
template <class T>
__device__ void drop_span(const Arguments<T>& a, int64_t first, int64_t size) {
  constexpr int N = kSpan<T>;
  for (int64_t index = first, end = lesser(first + N, size); index < end;) {
    Run run = a.run_from(index);
    const Seed seed = a.dropout.seeds[run.group];
    const Wide<T> scale = a.dropout.scales[run.group];
    if (index == first && run.length >= N) {
      return store_span(a.y + first, load_stored<N>(a.x + first), scale, span_mask<N>(seed, run.position, run.stride));
    }
    DropoutMask mask(seed);
#pragma unroll 1
    for (; run.length > 0 && index < end; --run.length, ++index, run.position += run.stride) {
      a.y[index] = narrow<T>(mask.keeps(run.position) ? widen(a.x[index]) * scale : 0);
    }
  }
}

template <class T>
__global__ __launch_bounds__(kBlock) void drop(const __grid_constant__ Arguments<T> a, int64_t size) {
  constexpr int N = kSpan<T>, kStride = kBlock * N;
  const int64_t block = int64_t(blockIdx.x) * kSpansAThread * kStride, first = block + threadIdx.x * N;
  const Run run = a.run_from(block);
  if (run.length < kSpansAThread * kStride || run.stride != 1) {
#pragma unroll 1
    for (int i = 0; i < kSpansAThread; ++i) drop_span(a, first + i * kStride, size);
    return;
  }
  const auto x = generate<kSpansAThread>([&](int i) { return load_stored<N>(a.x + first + i * kStride); });
  const Seed seed = a.dropout.seeds[run.group];
  const Wide<T> scale = a.dropout.scales[run.group];
  const uint64_t position = run.position + threadIdx.x * N;
  const auto store_spans = [&](auto mask) {
#pragma unroll
    for (int i = 0; i < kSpansAThread; ++i)
      store_span(a.y + first + i * kStride, x[i], scale, mask(position + i * kStride));
  };
  // One branch for all spans, so that they share the round keys, and their masks stay in predicates.
  if (position % 4 == 0) return store_spans([&](uint64_t at) { return aligned_mask<N>(seed, at); });
  store_spans([&](uint64_t at) { return span_mask<N>(seed, at, 1); });
}

}  // namespace

template <class T>
Failure launch_on_cuda(const Arguments<T>& a, Stream stream) {
  return launch(drop<T>, {ceil_div(a.size(), kBlock * kSpan<T> * kSpansAThread), kBlock}, stream, a, a.size());
}

#define JAXGRAD_INSTANTIATE(T) template Failure launch_on_cuda(const Arguments<T>&, Stream);
JAXGRAD_FLOAT_TYPES(JAXGRAD_INSTANTIATE)

}  // namespace jaxgrad::dropout
