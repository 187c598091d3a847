// The narrow schedule: short dynamic filters with a few channels a head. The weights then weigh as much as the data, so
// they are read once each way and never stored. A thread takes one head through a run of steps.
#include <array>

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

  template <class V>
  __device__ void learn(int step, const V& d_y, const Pack<V, kTaps>& window) const {
    Row gradient = correlate(d_y, window);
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

template <class T, int kDepth, int kTaps, bool kBackward, bool kExtras>
__global__ __launch_bounds__(kBlock) void narrow_filters(const __grid_constant__ Arguments<T> a, int64_t runs) {
  const Place place(runs, a.heads);
  if (place.item >= a.items()) return;
  const Run run{place.item, place.block * kRun, a.bounds_of(place.item)};
  OwnFilters<T, kTaps> filters(a, run, place.column);
  slide<kDepth, kTaps, kAtOnce, kBackward, kExtras>(a, run, place.column * kDepth, true, filters);
}

template <class T, int kDepth, int kTaps>
Failure launch_sizes(const Arguments<T>& a, bool backward, Stream stream) {
  const Grid grid{ceil_div(a.items() * a.runs() * a.heads, kBlock), kBlock};
  return with_variant<kTaps>(a, backward, [&]<bool... kFlags>() {
    return launch(narrow_filters<T, kDepth, kTaps, kFlags...>, grid, stream, a, a.runs());
  });
}

}  // namespace

template <class T>
Failure launch_narrow(const Arguments<T>& a, bool backward, Stream stream) {
  constexpr std::array kByDepth = {launch_sizes<T, 1, 4>, launch_sizes<T, 2, 4>, launch_sizes<T, 3, 4>,
                                   launch_sizes<T, 4, 4>};
  static_assert(kByDepth.size() == kMostNarrowDepth);
  return (window_rows(a.taps) == 4 ? kByDepth[a.depth - 1] : launch_sizes<T, 1, kMostShortTaps>)(a, backward, stream);
}

#define JAXGRAD_INSTANTIATE(T) template Failure launch_narrow(const Arguments<T>&, bool, Stream);
JAXGRAD_FLOAT_TYPES(JAXGRAD_INSTANTIATE)

}  // namespace jaxgrad::conv
