// The sliding schedule for short dynamic filters, in one pass each way. A block takes whole heads through a run of
// steps, and each lane a few channels of one head. The filters are made first, each by one thread.
#include <algorithm>

#include "conv/cuda/sliding.cuh"

namespace jaxgrad::conv {
namespace {

constexpr int kQuad = 4;

struct Layout {
  int lanes;              // of a head: whole quads, whose last few lanes may be idle
  int heads, warps;       // of a block
  uint32_t runs, across;  // blocks of one item
};

// Shared memory has a line of slots for each step, which starts with each head's filter before dropout. Forward, that
// is then dropped in place. Backward, each stretch gets a dropped copy, and later leaves its part of the gradient
// there.
template <class T, int N, int kTaps, bool kBackward>
class HeadFilters : public Prepared {
  using Row = Pack<float, kTaps>;
  using V = Pack<float, N>;

 public:
  static JAXGRAD_INLINE int slots(const Layout& layout) {
    return layout.heads + kBackward * (layout.heads + layout.warps - 1);
  }
  static JAXGRAD_INLINE int steps(const Arguments<T>& a) { return kRun + kBackward * (a.taps - 1); }

  __device__ HeadFilters(const Arguments<T>& a, const Layout& layout, const Run& run, int first_head, uint32_t shared)
      : a_(a),
        layout_(layout),
        run_(run),
        first_head_(first_head),
        heads_(lesser(layout.heads, a.heads - first_head)),
        head_(threadIdx.x / layout.lanes),
        in_head_(threadIdx.x % layout.lanes),
        line_(slots(layout) * sizeof(Row)),
        step_zero_(shared - first_step<kBackward>(a) * line_),
        own_(settled(dropped_at(lesser(head_, heads_ - 1), warp(), 0))),
        stretch_(in_head_, layout.lanes),
        idle_(head_ >= heads_ || in_head_ * N >= a.depth),
        sums_up_(head_ < heads_ && stretch_.starts_here()) {
    make_filters();
    __syncthreads();
  }

  __device__ bool is_idle() const { return idle_; }
  __device__ int channel() const { return (first_head_ + head_) * a_.depth + in_head_ * N; }

  __device__ Row taps(int step, bool) const { return load_shared<Row>(own_ + step * line_); }

  // Two exchanges within the quad each halve the taps that a lane sums.
  __device__ void learn(int step, const V& d_y, const Pack<V, kTaps>& window) const {
    const auto sums = stretch_.sum(halve(halve(idle_ ? Row{} : correlate(d_y, window), 2), 1));
    __syncwarp();
    if (sums_up_) store_shared(own_ + step * line_ + lane() % kQuad * uint32_t(sizeof(sums)), sums);
  }

  __device__ void learn_nothing(int) const {}

  __device__ void store_gradients() const {
    __syncthreads();
    const Turns turns(heads_, 0, lesser<int64_t>(a_.steps - run_.first, kRun));
#pragma unroll 1
    for (int step = turns.first; step < turns.end; step += turns.stride) {
      Row gradient = {};
      each_copy(turns.head, step, [&](uint32_t slot) { gradient = gradient + load_shared<Row>(slot); });
      filter(turns.head, step).pull_back(load_shared<Row>(normalised_at(turns.head, step)).at, gradient.at);
      store_some(a_.d_weights + in_weights(turns.head, step), gradient, a_.taps);
    }
  }

 private:
  // Before and after the slide, threads lie across the heads, and take turns at the steps.
  struct Turns {
    int head, stride, first, end;

    __device__ Turns(uint32_t heads, int begin, int end)
        : head(threadIdx.x % heads),
          stride(blockDim.x / heads),
          first(begin + threadIdx.x / heads),
          end(first - begin < stride ? end : begin) {}
  };

  // In two loops, so that several loads are under way while the long code for a filter stands once.
  __device__ void make_filters() const {
    constexpr int kAtOnce = 3;
    const Turns turns(heads_, first_step<kBackward>(a_), first_step<kBackward>(a_) + steps(a_));
#pragma unroll 1
    for (int first = turns.first; first < turns.end; first += kAtOnce * turns.stride) {
      const auto fetched = generate<kAtOnce>([&](int i) {
        const int step = first + i * turns.stride;
        return step < turns.end && is_live(step) ? load_some<kTaps>(a_.weights + in_weights(turns.head, step), a_.taps)
                                                 : Stored<T, kTaps>{};
      });
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int step = first + i * turns.stride;
        if (step < turns.end) store_shared(normalised_at(turns.head, step), widen<T, kTaps>(fetched[i]));
      }
    }
#pragma unroll 1
    for (int step = turns.first; step < turns.end; step += turns.stride) {
      Row row = load_shared<Row>(normalised_at(turns.head, step));
      filter(turns.head, step).normalise(row.at);
      if (kBackward) store_shared(normalised_at(turns.head, step), row);
      filter(turns.head, step).drop(row.at);
      each_copy(turns.head, step, [&](uint32_t slot) { store_shared(slot, row); });
    }
  }

  template <int kCount>
  static __device__ Pack<float, kCount / 2> halve(const Pack<float, kCount>& x, int distance) {
    return generate<kCount / 2>([&](int k) {
      const float low = x[k], high = x[k + kCount / 2];
      return (lane() & distance ? high : low) + __shfl_xor_sync(~0u, lane() & distance ? low : high, distance);
    });
  }

  __device__ uint32_t normalised_at(int head, int step) const {
    return step_zero_ + step * line_ + head * int(sizeof(Row));
  }
  // No two stretches have the same head + warp.
  __device__ uint32_t dropped_at(int head, int warp, int step) const {
    return normalised_at(head + kBackward * (layout_.heads + warp), step);
  }

  template <class F>
  __device__ void each_copy(uint32_t head, int step, F f) const {
    const uint32_t last = kBackward * ((head + 1) * layout_.lanes - 1) / 32;
#pragma unroll 1
    for (uint32_t warp = kBackward * head * layout_.lanes / 32; warp <= last; ++warp) f(dropped_at(head, warp, step));
  }

  __device__ bool is_live(int step) const { return run_.bounds.outputs.holds(run_.first + step); }
  __device__ int64_t in_weights(int head, int step) const {
    return (run_.item * a_.steps + run_.first + step) * (a_.heads * a_.taps) + (first_head_ + head) * a_.taps;
  }
  __device__ Filter<T, HeldTaps<kTaps, Alone>> filter(int head, int step) const {
    return {a_, {}, run_.item, run_.first + step, first_head_ + head, is_live(step)};
  }

  const Arguments<T>& a_;
  const Layout& layout_;
  const Run& run_;
  const int first_head_, heads_;  // of the block
  const int head_, in_head_, line_;
  const uint32_t step_zero_, own_;
  const Stretch<kQuad> stretch_;
  const bool idle_, sums_up_;
};

template <class T, int N, int kTaps, bool kBackward, bool kExtras>
__global__ __launch_bounds__(kMostHeadLanes, (N * kTaps <= 16 ? 3 : 2) - (kBackward && kExtras)) void sliding_dynamic(
    const __grid_constant__ Arguments<T> a, const __grid_constant__ Layout layout) {
  extern __shared__ __align__(16) uint8_t memory[];
  const uint32_t outer = blockIdx.x / layout.across, item = outer / layout.runs;
  const Run run{item, int64_t(outer % layout.runs) * kRun, a.bounds_of(item)};

  HeadFilters<T, N, kTaps, kBackward> filters(a, layout, run, blockIdx.x % layout.across * layout.heads,
                                              shared_address(memory));
  // Idle lanes repeat another's channels, so that whole warps take each branch.
  slide<N, kTaps, (kBackward ? 4 : 8), kBackward, kExtras>(a, run, lesser(filters.channel(), a.channels() - N),
                                                           !filters.is_idle(), filters);
  if constexpr (kBackward) filters.store_gradients();
}

// A block gets as many heads as take the fewest warps in all, and is otherwise as near its best size as can be.
template <class T>
Layout lay_out(const Arguments<T>& a, int lanes) {
  constexpr int kMostHeads = 32;  // which keeps the slots within the 99 KiB that any supported GPU offers
  constexpr int kBestWarps = 2;
  const uint32_t runs = a.runs();
  const auto with = [&](int heads) {
    return Layout{lanes, heads, ceil_div(heads * lanes, 32), runs, uint32_t(ceil_div(a.heads, heads))};
  };
  const auto cost = [&](const Layout& layout) {
    return std::pair(int64_t(layout.warps) * layout.across, std::abs(layout.warps - kBestWarps));
  };
  Layout best = with(1);
  for (int heads = 2; heads <= std::min({a.heads, kMostHeads, kMostHeadLanes / lanes}); ++heads) {
    if (cost(with(heads)) < cost(best)) best = with(heads);
  }
  return best;
}

}  // namespace

template <class T>
Failure launch_sliding_dynamic(const Arguments<T>& a, bool backward, Stream stream) {
  return with_sizes<true>(a, backward, [&]<int N, int kTaps, bool kBackward, bool kExtras>() {
    using Filters = HeadFilters<T, N, kTaps, kBackward>;
    const Layout layout = lay_out(a, round_up(a.depth / N, kQuad));
    const int bytes = Filters::steps(a) * Filters::slots(layout) * kTaps * sizeof(float);
    return launch(sliding_dynamic<T, N, kTaps, kBackward, kExtras>,
                  {a.items() * layout.runs * layout.across, 32 * layout.warps, bytes}, stream, a, layout);
  });
}

template Failure launch_sliding_dynamic(const Arguments<float>&, bool, Stream);
template Failure launch_sliding_dynamic(const Arguments<BFloat16>&, bool, Stream);
template Failure launch_sliding_dynamic(const Arguments<Half>&, bool, Stream);

}  // namespace jaxgrad::conv
