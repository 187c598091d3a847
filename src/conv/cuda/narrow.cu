// The narrow schedule: short dynamic filters with one channel a head. The weights then outweigh the data, so they are
// read once each way and never stored. A thread takes one channel through a run of steps.
#include "conv/cuda/window.cuh"
#include "conv/launch.h"

namespace jaxgrad::conv {
namespace {

constexpr int kBlock = 128, kAtOnce = 4;

template <class T, int kTaps>
class OwnFilters {
  using Row = Pack<Wide<T>, kTaps>;
  using Taps = HeldTaps<kTaps, Alone>;

 public:
  __device__ OwnFilters(const Arguments<T>& a, const Run& run, int head)
      : a_(a),
        run_(run),
        head_(head),
        weights_(a.weights, a.steps, a.heads * a.taps, head * a.taps, run, run.bounds.outputs),
        d_weights_(a.d_weights, a.steps, a.heads * a.taps, head * a.taps, run, run.bounds.outputs) {}

  __device__ Stored<T, kTaps> fetch(int step) const {
    return weights_.from(step).is_real(0) ? load_some<kTaps>(weights_.from(step).at(0), a_.taps) : Stored<T, kTaps>{};
  }

  __device__ Row taps(int step, const Stored<T, kTaps>& weights) {
    normalised_ = widen<T, kTaps>(weights);
    filter(step).normalise(normalised_.at);
    Row dropped = normalised_;
    filter(step).drop(dropped.at);
    return dropped;
  }

  __device__ void learn(int step, Pack<Wide<T>, 1> d_y, const Pack<Pack<Wide<T>, 1>, kTaps>& window) const {
    Row gradient = generate<kTaps>([&](int k) { return d_y[0] * window[k][0]; });
    filter(step).pull_back(normalised_.at, gradient.at);
    store_some(d_weights_.from(step).at(0), gradient, a_.taps);
  }

  __device__ void learn_nothing(int step) const { store_some(d_weights_.from(step).at(0), Row{}, a_.taps); }

 private:
  __device__ Filter<T, Taps> filter(int step) const { return {a_, {}, run_.item, run_.first + step, head_, true}; }

  const Arguments<T>& a_;
  const Run& run_;
  const int head_;
  const Column<const T> weights_;
  const Column<T> d_weights_;
  Row normalised_;
};

template <class T, int kTaps, bool kBackward>
__global__ __launch_bounds__(kBlock) void narrow_filters(const __grid_constant__ Arguments<T> a, int64_t runs) {
  const Place place(runs, a.heads);
  if (place.item >= a.items()) return;
  const Run run{place.item, place.block * kRun, a.bounds_of(place.item)};
  OwnFilters<T, kTaps> filters(a, run, place.column);
  slide<1, kTaps, kAtOnce, kBackward>(a, run, place.column, true, filters);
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
  return window_rows(a.taps) == 4 ? launch_taps<T, 4>(a, backward, stream)
                                  : launch_taps<T, kMostShortTaps>(a, backward, stream);
}

#define JAXGRAD_INSTANTIATE(T) template Failure launch_narrow(const Arguments<T>&, bool, Stream);
JAXGRAD_FLOAT_TYPES(JAXGRAD_INSTANTIATE)

}  // namespace jaxgrad::conv
