#include "common/cpu/simd.h"
#include "conv/filter_rows.h"
#include "conv/launch.h"

namespace jaxgrad::conv {
namespace {

// The taps at `step` that land on readable rows.
Span taps_within(const Span& readable, int64_t step, int padding, int taps) {
  return {greater<int64_t>(readable.begin - step + padding, 0), lesser<int64_t>(readable.end - step + padding, taps)};
}

// Calls f(Simd{}, first) to cover [0, size) with the widest vectors that fit.
template <class T, class F>
void in_vectors(int size, F f) {
  int at = 0;
  const auto cover = [&]<class S>(S s) {
    for (; at + S::kCount <= size; at += S::kCount) f(s, at);
  };
  cover(cpu::Simd<T>{}), cover(cpu::Simd<T, 16>{}), cover(cpu::Simd<T, sizeof(T)>{});
}

// to[c] = Σ_k tap(k, c) · from[k · stride + c]
template <class T, class Tap>
void weigh_rows(T* to, const T* from, int64_t stride, int size, Span taps, Tap tap) {
  in_vectors<T>(size, [&]<class S>(S s, int c) {
    typename S::V sum = {};
    for (int64_t k = taps.begin; k < taps.end; ++k) sum += tap(s, k, c) * S::load(from + (k * stride + c));
    S::store(to + c, sum);
  });
}

template <class T>
T dot(const T* a, const T* b, int size) {
  using S = cpu::Simd<T>;
  typename S::V sums = {};
  int c = 0;
  for (; c + S::kCount <= size; c += S::kCount) sums += S::load(a + c) * S::load(b + c);
  T sum = c ? S::sum(sums) : 0;
  for (; c < size; ++c) sum += a[c] * b[c];
  return sum;
}

template <class T>
struct Unconverted {
  static T widen(T x) { return x; }
  static T narrow(T x) { return x; }
};

}  // namespace

template <cpu::Isa kIsa, class T>
JAXGRAD_ISA_ENTRY void CpuKernels<kIsa, T>::process_filters(const Arguments<T>& a, bool gradient, int64_t begin,
                                                            int64_t end, T* work) {
  for (int64_t row = begin; row < end; ++row) {
    gradient ? process_filter_row<true, Unconverted<T>>(a, row, AllTaps{a.taps}, work, work + a.taps)
             : process_filter_row<false, Unconverted<T>>(a, row, AllTaps{a.taps}, work, work + a.taps);
  }
}

// Rows are (item, row of the result).
template <cpu::Isa kIsa, class T>
JAXGRAD_ISA_ENTRY void CpuKernels<kIsa, T>::convolve(const Arguments<T>& a, int64_t begin, int64_t end) {
  const bool transposed = a.d_x;
  const int64_t channels = a.channels(), rows = transposed ? a.inputs : a.steps, step_stride = a.heads * a.taps;
  for (int64_t i = begin; i < end; ++i) {
    const int64_t item = i / rows, t = i % rows;
    const Pass<T> pass(a, item, transposed);
    const Span taps = pass.live.holds(t) ? taps_within(pass.readable, t, pass.padding, a.taps) : Span{};
    const T* from = pass.from + (t - pass.padding) * channels;
    T* to = pass.to + t * channels;
    if (!a.dynamic) {
      const T* filter = a.filters + item / a.batch * a.taps * channels;
      weigh_rows(to, from, channels, channels, taps, [&]<class S>(S, int64_t k, int c) {
        return S::load(filter + (transposed ? a.taps - 1 - k : k) * channels + c);
      });
      continue;
    }
    const int64_t first =
        (item * a.steps + t) * step_stride + (transposed ? a.taps - 1 - pass.padding * step_stride : 0);
    const int64_t stride = transposed ? step_stride - 1 : 1;
    for (int head = 0; head < a.heads; ++head) {
      weigh_rows(to + head * a.depth, from + head * a.depth, channels, a.depth, taps,
                 [&](auto, int64_t k, int) { return a.filters[first + head * a.taps + k * stride]; });
    }
  }
}

// Rows are (item, step) if dynamic, else (item, chunk).
template <cpu::Isa kIsa, class T>
JAXGRAD_ISA_ENTRY void CpuKernels<kIsa, T>::correlate(const Arguments<T>& a, int64_t begin, int64_t end) {
  const int64_t channels = a.channels(), rows = a.dynamic ? a.steps : a.chunks(), span = a.dynamic ? 1 : kChunk;
  const int64_t size = a.taps * (a.dynamic ? a.heads : channels);
  for (int64_t i = begin; i < end; ++i) {
    const int64_t item = i / rows, first = i % rows * span;
    const Bounds bounds = a.bounds_of(item);
    T* sums = a.d_filters + i * size;
    std::memset(sums, 0, size * sizeof(T));
    for (int64_t t = first; t < lesser(first + span, bounds.outputs.end); ++t) {
      const Span taps = taps_within(bounds.inputs, t, a.padding, a.taps);
      const T* d_y = a.d_y + (item * a.steps + t) * channels;
      for (int64_t k = taps.begin; k < taps.end; ++k) {
        const T* x = a.x + (item * a.inputs + t + k - a.padding) * channels;
        if (a.dynamic) {
          for (int h = 0; h < a.heads; ++h) sums[h * a.taps + k] = dot(d_y + h * a.depth, x + h * a.depth, a.depth);
        } else {
          for (int c = 0; c < channels; ++c) sums[k * channels + c] += d_y[c] * x[c];
        }
      }
    }
  }
}

template struct CpuKernels<cpu::kIsa, float>;
template struct CpuKernels<cpu::kIsa, double>;

}  // namespace jaxgrad::conv
