// What the schedules for short filters share: a thread slides a window of rows through a run of steps, in registers.
#pragma once

#include "conv/cuda/extras.cuh"
#include "conv/plan.h"

namespace jaxgrad::conv {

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
//   learn(step, d_z, window)     the filter's gradient at one of the run's own live steps is d_z · window[tap]
//   learn_nothing(step)          one of its own steps is dead
template <int N, int kTaps, int kAtOnce, bool kBackward, bool kExtras, class T, class Filters>
__device__ void slide(const Arguments<T>& a, const Run& run, int channel, bool writes, Filters& filters) {
  using V = Pack<Wide<T>, N>;
  const int begin = first_step<kBackward>(a);
  const int end = lesser<int64_t>(greater(a.inputs, a.steps) - run.first, kRun) + (kBackward ? a.padding : 0);
  // The activation's input is worked out again, for the steps past the run's own too.
  const int reach = kRun + a.taps - 1 - (kBackward && kExtras ? 0 : a.padding);
  const Column inputs(a.x, a.inputs, a.channels(), channel, run, run.bounds.inputs, reach),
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
  Extras<T, N, kTaps, kExtras> extras(a, run, channel, begin);

#pragma unroll 1
  for (int first = begin; first < end; first += kAtOnce) {
    const auto newest = inputs.from(first + kTaps - 1 - a.padding), steps = d_y.from(first);
    const auto finished = results.from(kBackward ? first - a.padding : first);
    const auto next_x = generate<kAtOnce>([&](int i) { return newest.template fetch<N>(i); });
    const auto next_d_y =
        generate<kAtOnce>([&](int i) { return kBackward ? steps.template fetch<N>(i) : Stored<T, N>{}; });
    const auto next_filters = generate<kAtOnce>([&](int i) { return filters.fetch(first + i); });
    const auto next_resets = extras.template fetch<kAtOnce>(first);
    // Narrow loads keep too few bytes under way, so the lanes also share out the lines that the next turn will load.
    if constexpr (kBackward && sizeof(T) * N == 8 && N > 1) {
      const int ahead = kAtOnce + threadIdx.x % kAtOnce;
      if (newest.is_real(ahead)) prefetch_to_l2(newest.at(ahead));
      if (steps.is_real(ahead)) prefetch_to_l2(steps.at(ahead));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      x = shift(x, widen<T, N>(next_x[i])), d_x = shift(d_x, V{}), extras.shift(next_resets[i]);
      V y = {};
      if (steps.is_real(i)) {
        const auto taps = filters.taps(first + i, next_filters[i]);
        const auto each_tap = [&](auto f) {
#pragma unroll
          for (int k = 0; k < kTaps; ++k) {
            if (k == 0 || k < a.taps) f(k);
          }
        };
        const auto seen = extras.uncut(x);
        V z = extras.bias();
        if (!kBackward || extras.activates()) each_tap([&](int k) { z = z + taps[k] * seen[k]; });
        if constexpr (kBackward) {
          const V d_z = extras.pull_back(z, widen<T, N>(next_d_y[i]), d_x);
          each_tap([&](int k) {
            if (extras.reaches(k)) d_x[k] = d_x[k] + taps[k] * d_z;
          });
          if (steps.is_own(i)) filters.learn(first + i, d_z, seen), extras.learn(d_z);
        } else {
          y = extras.finish(z, x);
        }
      } else if (kBackward && steps.is_own(i)) {
        filters.learn_nothing(first + i);
      }
      const auto result = !kBackward ? narrow<T, N>(y) : finished.is_real(i) ? narrow<T, N>(d_x[0]) : Stored<T, N>{};
      if (writes && finished.is_own(i)) store_stored<N>(finished.at(i), result);
    }
  }
  if (kBackward && writes) extras.store_gradient(run, channel);
}

// Calls f.operator()<kBackward, kExtras>().
template <int kTaps, class T, class F>
Failure with_variant(const Arguments<T>& a, bool backward, F f) {
  if constexpr (kTaps <= kMostTapsWithExtras) {
    if (a.has_extras()) return backward ? f.template operator()<true, true>() : f.template operator()<false, true>();
  }
  return backward ? f.template operator()<true, false>() : f.template operator()<false, false>();
}

}  // namespace jaxgrad::conv
