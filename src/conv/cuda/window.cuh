// What the schedules for short filters share: a thread slides a window of rows through a run of steps, in registers.
#pragma once

#include "common/cuda/ptx.cuh"
#include "conv/cuda/taps.cuh"

namespace jaxgrad::conv {

inline constexpr int kRun = 32;

// The first `count` of N elements, in one access if that is all of them.
template <int N, class T>
__device__ Stored<T, N> load_some(const T* from, int count) {
  if (count == N) return load_stored<N>(from);
  return bit_cast<Stored<T, N>>(generate<N>([&](int k) { return k < count ? from[k] : T{}; }));
}

template <int N, class T>
__device__ void store_some(T* to, const Pack<Wide<T>, N>& x, int count) {
  if (count == N) return store<N>(to, x);
#pragma unroll
  for (int k = 0; k < N; ++k) {
    if (k < count) to[k] = narrow<T>(x[k]);
  }
}

// One item's run of steps.
struct Run {
  int64_t item, first;
  Bounds bounds;
};

// A thread's part of some rows of an array. Masks and a 32-bit stride keep a row's overhead to a few instructions.
template <class T>
struct Rows {
  T* first;
  int stride;  // in bytes
  uint32_t real, own;

  __device__ bool is_real(int i) const { return real & 1u << i; }
  __device__ bool is_own(int i) const { return own & 1u << i; }
  // In one instruction, where the compiler would take up to eight.
  __device__ T* at(int i) const {
    T* address;
    asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(address) : "r"(stride), "r"(i), "l"(first));
    __builtin_assume(__isGlobal(address));
    return address;
  }

  // Zeros for a row that is not real.
  template <int N>
  __device__ auto fetch(int i) const {
    return is_real(i) ? load_stored<N>(at(i)) : Stored<std::remove_const_t<T>, N>{};
  }
};

// Its part of all those near a run, in an [item, rows, width] array. Rows count from the run's start.
template <class T>
class Column {
 public:
  // No row from `reach` on is needed.
  __device__ Column(T* array, int64_t rows, int width, int offset, const Run& run, Span real,
                    int reach = kRun + kMargin)
      : rows_{array + (run.item * rows + run.first) * width + offset, width * int(sizeof(T))} {
    const auto before = [&](int64_t row, int most) {
      return (1ull << greater<int64_t>(lesser<int64_t>(row - run.first, most) + kMargin, 0)) - 1;
    };
    real_ = before(real.end, reach) & ~before(real.begin, reach);
    own_ = before(rows, kRun) >> kMargin << kMargin;
  }

  __device__ Rows<T> from(int row) const {
    return {rows_.at(row), rows_.stride, uint32_t(real_ >> (row + kMargin)), uint32_t(own_ >> (row + kMargin))};
  }

 private:
  static constexpr int kMargin = 15;  // rows on either side
  Rows<T> rows_;
  uint64_t real_, own_;
};

// The steps that a run visits. Backward, its rows of d_x need those on either side as well.
template <bool kBackward, class T>
__device__ int first_step(const Arguments<T>& a) {
  return kBackward ? a.padding + 1 - a.taps : 0;
}

// The gradient of a filter that N channels share.
template <class Real, int N, int kTaps>
__device__ Pack<Real, kTaps> correlate(const Pack<Real, N>& d_y, const Pack<Pack<Real, N>, kTaps>& window) {
  return generate<kTaps>([&](int k) {
    Real sum = d_y[0] * window[k][0];
#pragma unroll
    for (int n = 1; n < N; ++n) sum += d_y[n] * window[k][n];
    return sum;
  });
}

// Takes N channels through a run, with the loads of kAtOnce steps under way together. `filters` supplies:
//   fetch(step)                  starts any loads of its own
//   taps(step, fetched)          the filter after dropout: a number for each tap, or one for each channel too
//   learn(step, d_y, window)     the filter's gradient at one of the run's own live steps is d_y · window[tap]
//   learn_nothing(step)          one of its own steps is dead
template <int N, int kTaps, int kAtOnce, bool kBackward, class T, class Filters>
__device__ void slide(const Arguments<T>& a, const Run& run, int channel, bool writes, Filters& filters) {
  using V = Pack<Wide<T>, N>;
  const int begin = first_step<kBackward>(a);
  const int end = lesser<int64_t>(greater(a.inputs, a.steps) - run.first, kRun) + (kBackward ? a.padding : 0);
  const Column inputs(a.x, a.inputs, a.channels(), channel, run, run.bounds.inputs, kRun + a.taps - 1 - a.padding),
      d_y(a.d_y, a.steps, a.channels(), channel, run, run.bounds.outputs, greater(end, 0));
  const auto results = kBackward ? Column(a.d_x, a.inputs, a.channels(), channel, run, run.bounds.inputs)
                                 : Column(a.y, a.steps, a.channels(), channel, run, run.bounds.outputs);

  // Slot k of both windows is row step + k − padding.
  const auto shift = [](const Pack<V, kTaps>& window, const V& next) {
    return generate<kTaps>([&](int k) { return k + 1 < kTaps ? window[(k + 1) % kTaps] : next; });
  };
  const auto earlier = inputs.from(begin - a.padding);
  Pack<V, kTaps> d_x = {},
                 x = generate<kTaps>([&](int k) { return k ? widen<T, N>(earlier.template fetch<N>(k - 1)) : V{}; });

#pragma unroll 1
  for (int first = begin; first < end; first += kAtOnce) {
    const auto newest = inputs.from(first + kTaps - 1 - a.padding), steps = d_y.from(first);
    const auto finished = results.from(kBackward ? first - a.padding : first);
    const auto next_x = generate<kAtOnce>([&](int i) { return newest.template fetch<N>(i); });
    const auto next_d_y =
        generate<kAtOnce>([&](int i) { return kBackward ? steps.template fetch<N>(i) : Stored<T, N>{}; });
    const auto next_filters = generate<kAtOnce>([&](int i) { return filters.fetch(first + i); });
    // Narrow loads keep too few bytes under way, so the lanes also share out the lines that the next turn will load.
    if constexpr (kBackward && sizeof(T) * N == 8 && N > 1) {
      const int ahead = kAtOnce + threadIdx.x % kAtOnce;
      if (newest.is_real(ahead)) prefetch_to_l2(newest.at(ahead));
      if (steps.is_real(ahead)) prefetch_to_l2(steps.at(ahead));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      x = shift(x, widen<T, N>(next_x[i])), d_x = shift(d_x, V{});
      V y = {};
      if (steps.is_real(i)) {
        const V upstream = widen<T, N>(next_d_y[i]);
        const auto taps = filters.taps(first + i, next_filters[i]);
#pragma unroll
        for (int k = 0; k < kTaps; ++k) {
          if (k == 0 || k < a.taps) kBackward ? d_x[k] = d_x[k] + taps[k]* upstream : y = y + taps[k] * x[k];
        }
        if (kBackward && steps.is_own(i)) filters.learn(first + i, upstream, x);
      } else if (kBackward && steps.is_own(i)) {
        filters.learn_nothing(first + i);
      }
      const auto result = !kBackward ? narrow<T, N>(y) : finished.is_real(i) ? narrow<T, N>(d_x[0]) : Stored<T, N>{};
      if (writes && finished.is_own(i)) store_stored<N>(finished.at(i), result);
    }
  }
}

}  // namespace jaxgrad::conv
