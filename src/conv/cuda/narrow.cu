// The narrow schedule: short dynamic filters with one channel a head. The weights then outweigh the data, so they are
// read once each way and never stored. A thread takes one channel through a run of steps.
#include "conv/cuda/taps.cuh"
#include "conv/launch.h"

namespace jaxgrad::conv {
namespace {

constexpr int kBlock = 128, kRun = 32, kAtOnce = 4;

template <class T, int kTaps, bool kBackward>
__global__ __launch_bounds__(kBlock) void narrow_filters(const __grid_constant__ Arguments<T> a, int64_t runs) {
  using Row = Pack<Wide<T>, kTaps>;
  const Place place(runs, a.heads);
  if (place.item >= a.items()) return;
  const Bounds bounds = a.bounds_of(place.item);
  const DealtTaps<kTaps> taps{1};
  const auto input_at = [&](int64_t row) { return (place.item * a.inputs + row) * a.heads + place.column; };
  const auto output_at = [&](int64_t step) { return (place.item * a.steps + step) * a.heads + place.column; };
  const auto input = [&](int64_t row) { return bounds.inputs.holds(row) ? a.x[input_at(row)] : T{}; };

  // Backward, the run's rows of d_x need the steps on either side as well.
  const Span own{place.block * kRun, place.block * kRun + kRun};
  const Span steps = kBackward ? Span{own.begin + a.padding + 1 - a.taps, own.end + a.padding} : own;
  // Slot k of both windows is row step + k − padding.
  Row x = generate<kTaps>([&](int k) { return widen(input(steps.begin + k - 1 - a.padding)); }), d_x = {};

  for (int64_t first = steps.begin; first < steps.end; first += kAtOnce) {
    struct Fetched {
      Pack<T, kTaps> weights;
      T x, d_y;
    };
    const auto fetched = generate<kAtOnce>([&](int i) {
      const bool live = bounds.outputs.holds(first + i);
      const T* weights = a.weights + output_at(first + i) * a.taps;
      return Fetched{generate<kTaps>([&](int k) { return live && k < a.taps ? weights[k] : T{}; }),
                     input(first + i + kTaps - 1 - a.padding), kBackward && live ? a.d_y[output_at(first + i)] : T{}};
    });
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int64_t step = first + i, row = step - a.padding;
      const bool live = bounds.outputs.holds(step), is_own = own.holds(step) && step < a.steps;
      x = generate<kTaps>([&](int k) { return k + 1 < kTaps ? x[(k + 1) % kTaps] : widen(fetched[i].x); });
      const Filter<T, DealtTaps<kTaps>> filter(a, taps, place.item, step, place.column, live);
      Row normalised = generate<kTaps>([&](int k) { return widen(fetched[i].weights[k]); });
      filter.normalise(normalised.at);
      Row dropped = normalised;
      filter.drop(dropped.at);

      if constexpr (kBackward) {
        const Wide<T> d_y = widen(fetched[i].d_y);
        d_x = generate<kTaps>(
            [&](int k) { return (k + 1 < kTaps ? d_x[(k + 1) % kTaps] : 0) + (k < a.taps ? dropped[k] * d_y : 0); });
        if (own.holds(row) && row < a.inputs) a.d_x[input_at(row)] = narrow<T>(bounds.inputs.holds(row) ? d_x[0] : 0);
        Row gradient = x * d_y;
        filter.pull_back(normalised.at, gradient.at);
        taps.each([&](int k, int) {
          if (is_own && k < a.taps) a.d_weights[output_at(step) * a.taps + k] = narrow<T>(gradient[k]);
        });
      } else {
        Wide<T> y = 0;
        taps.each([&](int k, int) { y += k < a.taps ? dropped[k] * x[k] : 0; });
        if (is_own) a.y[output_at(step)] = narrow<T>(live ? y : 0);
      }
    }
  }
}

template <class T, int kTaps>
Failure launch_taps(const Arguments<T>& a, bool backward, Stream stream) {
  const int64_t runs = ceil_div(greater(a.inputs, a.steps), kRun);
  const Grid grid{ceil_div(a.items() * runs * a.heads, kBlock), kBlock};
  return launch(backward ? narrow_filters<T, kTaps, true> : narrow_filters<T, kTaps, false>, grid, stream, a, runs);
}

}  // namespace

template <class T>
Failure launch_narrow(const Arguments<T>& a, bool backward, Stream stream) {
  return a.taps <= 4 ? launch_taps<T, 4>(a, backward, stream) : launch_taps<T, kMostNarrowTaps>(a, backward, stream);
}

#define JAXGRAD_INSTANTIATE(T) template Failure launch_narrow(const Arguments<T>&, bool, Stream);
JAXGRAD_FLOAT_TYPES(JAXGRAD_INSTANTIATE)

}  // namespace jaxgrad::conv
