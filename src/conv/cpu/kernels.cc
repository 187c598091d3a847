#include "common/cpu/simd.h"
#include "conv/cpu/filter_lanes.h"
#include "conv/filter_rows.h"
#include "conv/launch.h"

namespace jaxgrad::conv {
namespace {

// The taps at `step` that land on readable rows.
Span taps_within(const Span& readable, int64_t step, int padding, int taps) {
  return {greater<int64_t>(readable.begin - step + padding, 0), lesser<int64_t>(readable.end - step + padding, taps)};
}

// Calls f(Simd{}, first) to cover [0, size) exactly, with the widest vectors that fit.
template <class T, class F>
void in_vectors(int size, F f) {
  int at = 0;
  const auto cover = [&]<class S>(S s) {
    for (; at + S::kCount <= size; at += S::kCount) f(s, at);
  };
  cover(cpu::Simd<T>{}), cover(cpu::Simd<T, 16>{}), cover(cpu::Simd<T, sizeof(T)>{});
}

// Vectors of `S` that may run past a head's last channel, but with `kClipped` not past `end`.
template <class S, bool kClipped>
struct Overrunning : S {
  using V = typename S::V;

  template <class T>
  static V load(const T* from, const T* end) {
    if (!kClipped || end - from >= S::kCount) return S::load(from);
    V x = {};
    std::memcpy(&x, from, (end - from) * sizeof(T));
    return x;
  }
  template <class T>
  static void store(T* to, const T* end, V x) {
    !kClipped || end - to >= S::kCount ? S::store(to, x) : void(std::memcpy(to, &x, (end - to) * sizeof(T)));
  }
};

// Calls f(Overrunning{}) with vectors that suit `size` channels, where `room` elements follow the last of them.
template <class T, class F>
void with_vectors(int size, int64_t room, F f) {
  const auto with = [&]<class S>(S) { room < S::kCount ? f(Overrunning<S, true>{}) : f(Overrunning<S, false>{}); };
  size * sizeof(T) <= 16 ? with(cpu::Simd<T, 16>{}) : with(cpu::Simd<T>{});
}

// Σ_c a[c] · b[c]
template <class S, class T>
T dot(const T* a, const T* a_end, const T* b, const T* b_end, int size) {
  typename S::V sums = {};
  int c = 0;
  for (; c + S::kCount <= size; c += S::kCount) sums += S::load(a + c, a_end) * S::load(b + c, b_end);
  if (c < size) sums += S::where(S::first(size - c), S::load(a + c, a_end) * S::load(b + c, b_end), typename S::V{});
  return S::sum(sums);
}

}  // namespace

template <cpu::Isa kIsa, class T>
JAXGRAD_ISA_ENTRY void CpuKernels<kIsa, T>::process_filters(const Arguments<T>& a, bool gradient, int64_t begin,
                                                            int64_t end, T* work) {
  if (!a.renormalize && !a.dropout.seeds) return process_in_lanes(a, gradient, begin, end, work);
  for (int64_t row = begin; row < end; ++row) {
    gradient ? process_filter_row<true, Unconverted<T>>(a, row, AllTaps{a.taps}, work, work + a.taps)
             : process_filter_row<false, Unconverted<T>>(a, row, AllTaps{a.taps}, work, work + a.taps);
  }
}

// Rows are (item, row of the result). What a vector stores past its head is overwritten by the heads and rows after it.
template <cpu::Isa kIsa, class T>
JAXGRAD_ISA_ENTRY void CpuKernels<kIsa, T>::convolve(const Arguments<T>& a, int64_t begin, int64_t end) {
  const bool transposed = a.d_x;
  const int64_t channels = a.channels(), rows = transposed ? a.inputs : a.steps, step_stride = a.heads * a.taps;
  const T* from_end = transposed ? a.d_y + a.items() * a.steps * channels : a.x + a.items() * a.inputs * channels;
  const T* to_end = (transposed ? a.d_x : a.y) + end * channels;
  for (int64_t i = begin, item = begin / rows, t = begin % rows; i < end; ++i, ++t) {
    if (t == rows) t = 0, ++item;
    const Pass<T> pass(a, item, transposed);
    const Span taps = pass.live.holds(t) ? taps_within(pass.readable, t, pass.padding, a.taps) : Span{};
    const T* from = pass.from + (t - pass.padding) * channels;
    T* to = pass.to + t * channels;
    if (!a.dynamic) {
      const T* filter = a.filters + item / a.batch * a.taps * channels;
      in_vectors<T>(channels, [&]<class S>(S, int c) {
        typename S::V sum = {};
        for (int64_t k = taps.begin; k < taps.end; ++k) {
          sum +=
              S::load(filter + (transposed ? a.taps - 1 - k : k) * channels + c) * S::load(from + (k * channels + c));
        }
        S::store(to + c, sum);
      });
      continue;
    }
    const int64_t first =
        (item * a.steps + t) * step_stride + (transposed ? a.taps - 1 - pass.padding * step_stride : 0);
    const int64_t stride = transposed ? step_stride - 1 : 1;
    with_vectors<T>(a.depth, lesser(from_end - from - taps.end * channels, to_end - to - channels), [&]<class S>(S) {
      for (int64_t head = 0; head < a.heads; ++head) {
        for (int64_t c = head * a.depth; c < (head + 1) * a.depth; c += S::kCount) {
          typename S::V sum = {};
          for (int64_t k = taps.begin; k < taps.end; ++k) {
            sum += a.filters[first + head * a.taps + k * stride] * S::load(from + (k * channels + c), from_end);
          }
          S::store(to + c, to_end, sum);
        }
      }
    });
  }
}

// Rows are (item, step) if dynamic, else (item, chunk).
template <cpu::Isa kIsa, class T>
JAXGRAD_ISA_ENTRY void CpuKernels<kIsa, T>::correlate(const Arguments<T>& a, int64_t begin, int64_t end) {
  const int64_t channels = a.channels(), rows = a.dynamic ? a.steps : a.chunks(), span = a.dynamic ? 1 : kChunk;
  const int64_t size = a.taps * (a.dynamic ? a.heads : channels);
  const T *x_end = a.x + a.items() * a.inputs * channels, *d_y_end = a.d_y + a.items() * a.steps * channels;
  std::memset(a.d_filters + begin * size, 0, (end - begin) * size * sizeof(T));
  for (int64_t i = begin; i < end; ++i) {
    const int64_t item = i / rows, first = i % rows * span;
    const Bounds bounds = a.bounds_of(item);
    T* sums = a.d_filters + i * size;
    for (int64_t t = first; t < lesser(first + span, bounds.outputs.end); ++t) {
      const Span taps = taps_within(bounds.inputs, t, a.padding, a.taps);
      const T *d_y = a.d_y + (item * a.steps + t) * channels, *x = a.x + (item * a.inputs + t - a.padding) * channels;
      if (!a.dynamic) {
        for (int64_t k = taps.begin; k < taps.end; ++k) {
          in_vectors<T>(channels, [&]<class S>(S, int c) {
            const int64_t at = k * channels + c;
            S::store(sums + at, S::load(sums + at) + S::load(d_y + c) * S::load(x + at));
          });
        }
        continue;
      }
      with_vectors<T>(a.depth, lesser(x_end - x - taps.end * channels, d_y_end - d_y - channels), [&]<class S>(S) {
        for (int h = 0; h < a.heads; ++h) {
          for (int64_t k = taps.begin; k < taps.end; ++k) {
            sums[h * a.taps + k] = dot<S>(d_y + h * a.depth, d_y_end, x + k * channels + h * a.depth, x_end, a.depth);
          }
        }
      });
    }
  }
}

template struct CpuKernels<cpu::kIsa, float>;
template struct CpuKernels<cpu::kIsa, double>;

}  // namespace jaxgrad::conv
