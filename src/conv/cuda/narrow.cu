// The narrow schedule: short dynamic filters with one channel a head. The weights then outweigh the data, so they are
// read once each way and never stored. A thread takes one channel through a run of steps.
#include "conv/cuda/taps.cuh"
#include "conv/launch.h"

namespace jaxgrad::conv {
namespace {

constexpr int kBlock = 128, kRun = 32, kAtOnce = 4;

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

// One channel's rows, counted from the start of a run.
template <class T>
struct Column {
  T* first;
  int64_t stride;
  int begin, end, rows;  // the real rows, and the end of all

  __device__ Column(T* array, int width, const Place& place, int heads, int64_t count, Span real)
      : first(array + ((place.item * count + place.block * kRun) * heads + place.column) * width),
        stride(int64_t(heads) * width) {
    const auto near = [&](int64_t row) {
      return int(lesser<int64_t>(greater<int64_t>(row - place.block * kRun, -kRun), 2 * kRun));
    };
    begin = near(real.begin), end = near(real.end), rows = lesser(near(count), kRun);
  }

  __device__ bool is_real(int row) const { return row >= begin && row < end; }
  __device__ T* at(int row) const { return first + row * stride; }
};

template <class T>
__device__ T read(const Column<const T>& column, int row) {
  return column.is_real(row) ? *column.at(row) : T{};
}

template <class T>
__device__ bool owns(const Column<T>& column, int row) {
  return row >= 0 && row < column.rows;
}

template <class T, int kTaps, bool kBackward>
__global__ __launch_bounds__(kBlock) void narrow_filters(const __grid_constant__ Arguments<T> a, int64_t runs) {
  using Row = Pack<Wide<T>, kTaps>;
  using Taps = HeldTaps<kTaps, Dealt>;
  const Place place(runs, a.heads);
  if (place.item >= a.items()) return;
  const Bounds bounds = a.bounds_of(place.item);
  const Column inputs(a.x, 1, place, a.heads, a.inputs, bounds.inputs),
      d_y(a.d_y, 1, place, a.heads, a.steps, bounds.outputs);
  const Column weights(a.weights, a.taps, place, a.heads, a.steps, bounds.outputs);
  const Column d_weights(a.d_weights, a.taps, place, a.heads, a.steps, bounds.outputs);
  const Column results(kBackward ? a.d_x : a.y, 1, place, a.heads, kBackward ? a.inputs : a.steps,
                       kBackward ? bounds.inputs : bounds.outputs);

  // Backward, the run's rows of d_x need the steps on either side as well.
  const int begin = kBackward ? a.padding + 1 - a.taps : 0, end = kRun + (kBackward ? a.padding : 0);
  // Slot k of both windows is row step + k − padding.
  Row x = generate<kTaps>([&](int k) { return widen(read(inputs, begin + k - 1 - a.padding)); }), d_x = {};

  for (int first = begin; first < end; first += kAtOnce) {
    struct Fetched {
      Stored<T, kTaps> weights;
      T x, d_y;
    };
    const auto fetched = generate<kAtOnce>([&](int i) {
      return Fetched{weights.is_real(first + i) ? load_some<kTaps>(weights.at(first + i), a.taps) : Stored<T, kTaps>{},
                     read(inputs, first + i + kTaps - 1 - a.padding), kBackward ? read(d_y, first + i) : T{}};
    });
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int step = first + i, row = kBackward ? step - a.padding : step;
      x = generate<kTaps>([&](int k) { return k + 1 < kTaps ? x[(k + 1) % kTaps] : widen(fetched[i].x); });
      const Filter<T, Taps> filter(a, {1}, place.item, place.block * kRun + step, place.column, weights.is_real(step));
      Row normalised = widen<T, kTaps>(fetched[i].weights);
      filter.normalise(normalised.at);
      Row dropped = normalised;
      filter.drop(dropped.at);

      Wide<T> result = 0;
      if constexpr (kBackward) {
        const Wide<T> upstream = widen(fetched[i].d_y);
        d_x = generate<kTaps>([&](int k) {
          return (k + 1 < kTaps ? d_x[(k + 1) % kTaps] : 0) + (k < a.taps ? dropped[k] * upstream : 0);
        });
        result = d_x[0];
        Row gradient = x * upstream;
        filter.pull_back(normalised.at, gradient.at);
        if (owns(d_weights, step)) store_some(d_weights.at(step), gradient, a.taps);
      } else {
        Taps{1}.each([&](int k, int) { result += k < a.taps ? dropped[k] * x[k] : 0; });
      }
      if (owns(results, row)) *results.at(row) = narrow<T>(results.is_real(row) ? result : 0);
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
