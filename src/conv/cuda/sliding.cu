// The sliding schedule: short filters, in one pass each way and with no barrier in it. A block takes a chunk of steps,
// each of its warps a run of that, and each lane a few channels. The filters are made first, each by one thread.
#include "conv/cuda/window.cuh"
#include "conv/launch.h"

namespace jaxgrad::conv {
namespace {

constexpr int kWarps = kChunk / kRun, kBlock = 32 * kWarps;

__device__ int lane() { return threadIdx.x % 32; }
__device__ int warp() { return threadIdx.x / 32; }

// A block's slots for channels. A head has 2^bits of them.
struct Slots {
  int first, bits;

  __device__ int head(int slot) const { return (first + slot) >> bits; }
  __device__ int in_head(int slot) const { return slot & ((1 << bits) - 1); }
};

// Filters that are in place before the slide, and so load nothing during it.
struct Prepared {
  __device__ bool fetch(int) const { return {}; }
};

// A filter for each step of each of the warp's heads, in shared memory. Its gradient takes its place after use.
template <class T, int N, int kTaps, bool kBackward>
class DynamicFilters : public Prepared {
  using Row = Pack<float, kTaps>;
  using V = Pack<float, N>;
  static constexpr int kSteps = kRun + (kBackward ? kTaps - 1 : 0), kMostHeads = 32 / kTaps;

 public:
  struct Memory {
    Row rows[kWarps][1 + kBackward][kSteps * kMostHeads];  // after dropout, and backward also before it
  };

  __device__ DynamicFilters(const Arguments<T>& a, const Run& run, Slots slots, bool idle, Memory& memory)
      : a_(a),
        run_(run),
        idle_(idle),
        lanes_((1 << slots.bits) / N),
        heads_(32 / lanes_),
        head_(slots.head(0) + (lane() & (heads_ - 1))),
        dropped_(memory.rows[warp()][0]),
        normalised_(memory.rows[warp()][kBackward]),
        read_(dropped_ + lane() / lanes_ - first_step<kBackward>(a) * heads_) {
    const auto weights = column(a.weights);
    const auto fetched = generate<ceil_div(kSteps, kTaps)>([&](int turn) {
      return is_live(weights, turn) ? load_some<kTaps>(weights.from(step_of(turn)).at(0), a.taps) : Stored<T, kTaps>{};
    });
#pragma unroll
    for (int turn = 0; turn < ceil_div(kSteps, kTaps); ++turn) {
      if (is_live(weights, turn)) normalised_[32 * turn + lane()] = widen<T, kTaps>(fetched[turn]);
    }
#pragma unroll 1
    for (int turn = 0; turn * lanes_ < kSteps; ++turn) {
      if (!is_live(weights, turn)) continue;
      Row row = normalised_[32 * turn + lane()];
      filter(turn).normalise(row.at);
      if (kBackward) normalised_[32 * turn + lane()] = row;
      filter(turn).drop(row.at);
      dropped_[32 * turn + lane()] = row;
    }
    __syncwarp();
  }

  __device__ Row taps(int step, bool) const { return read_[step * heads_]; }

  // Each exchange halves the taps that a lane sums, until it has one.
  __device__ void learn(int step, const V& d_y, const Pack<V, kTaps>& window) const {
    Row sums = {};
#pragma unroll
    for (int i = 0; i < N * kTaps; ++i) sums[i % kTaps] += d_y[i / kTaps] * window[i % kTaps][i / kTaps];
    if (idle_) sums = {};
#pragma unroll
    for (int half = kTaps / 2; half > 0; half /= 2) {
#pragma unroll
      for (int k = 0; k < kTaps / 2; ++k) {
        if (k >= half) break;
        const float kept = lane() & half ? sums[k + half] : sums[k], given = lane() & half ? sums[k] : sums[k + half];
        sums[k] = kept + __shfl_xor_sync(~0u, given, half);
      }
    }
#pragma unroll
    for (int distance = kTaps; distance < 32; distance *= 2) {
      const float other = __shfl_xor_sync(~0u, sums[0], distance);
      if (distance < lanes_) sums[0] += other;
    }
    __syncwarp();
    if ((lane() & (lanes_ - 1)) < kTaps) read_[step * heads_][lane() % kTaps] = sums[0];
  }

  __device__ void learn_nothing(int) const {}

  __device__ void store_gradients() const {
    __syncwarp();
    const auto d_weights = column(a_.d_weights);
#pragma unroll 1
    for (int turn = 0; turn * lanes_ < kSteps; ++turn) {
      if (head_ >= a_.heads || index_of(turn) >= kSteps || !d_weights.from(step_of(turn)).is_own(0)) continue;
      Row gradient = {};
      if (d_weights.from(step_of(turn)).is_real(0)) {
        const Row normalised = normalised_[32 * turn + lane()];
        gradient = dropped_[32 * turn + lane()];
        filter(turn).pull_back(normalised.at, gradient.at);
      }
      store_some(d_weights.from(step_of(turn)).at(0), gradient, a_.taps);
    }
  }

 private:
  // At each turn, the lanes take one filter each: of all the warp's heads, at a few steps.
  __device__ int index_of(int turn) const { return turn * lanes_ + (lane() * lanes_ >> 5); }
  __device__ int step_of(int turn) const { return first_step<kBackward>(a_) + index_of(turn); }

  __device__ bool is_live(const Column<const T>& weights, int turn) const {
    return head_ < a_.heads && index_of(turn) < kSteps && weights.from(step_of(turn)).is_real(0);
  }

  template <class U>
  __device__ Column<U> column(U* array) const {
    return {array, a_.steps, a_.heads * a_.taps, head_ * a_.taps, run_, run_.bounds.outputs};
  }

  __device__ Filter<T, HeldTaps<kTaps, Alone>> filter(int turn) const {
    return {a_, {}, run_.item, run_.first + step_of(turn), head_, true};
  }

  const Arguments<T>& a_;
  const Run& run_;
  const bool idle_;
  const int lanes_, heads_;  // lanes of a head, and heads of the warp
  const int head_;
  Row *const dropped_, *const normalised_, *const read_;
};

// A filter for each of a lane's channels, in registers. A thread makes that of one of the block's slots.
template <class T, int N, int kTaps, bool kBackward>
class LightweightFilters : public Prepared {
  using Row = Pack<float, kTaps>;
  using V = Pack<float, N>;
  static constexpr int kChannels = 32 * N;

 public:
  struct Memory {
    Row dropped[kChannels], normalised[kChannels], sums[kBackward ? kWarps : 1][kChannels];
  };

  __device__ LightweightFilters(const Arguments<T>& a, const Run& run, Slots slots, bool idle, Memory& memory)
      : a_(a), run_(run), memory_(memory), slots_(slots), idle_(idle), head_(lesser(slots.head(threadIdx.x), a.heads)) {
    if (threadIdx.x < kChannels) {
      const T* weights = a.weights + (run.item / a.batch * a.heads + head_) * a.taps;
      Row row = head_ < a.heads ? widen<T, kTaps>(load_some<kTaps>(weights, a.taps)) : Row{};
      filter().normalise(row.at);
      memory.normalised[threadIdx.x] = row;
      filter().drop(row.at);
      memory.dropped[threadIdx.x] = row;
    }
    __syncthreads();
    const auto own = generate<N>([&](int n) { return memory.dropped[lane() * N + n]; });
    taps_ = generate<kTaps>([&](int k) { return generate<N>([&](int n) { return own[n][k]; }); });
  }

  __device__ const Pack<V, kTaps>& taps(int, bool) const { return taps_; }

  __device__ void learn(int, const V& d_y, const Pack<V, kTaps>& window) {
#pragma unroll
    for (int k = 0; k < kTaps; ++k) sums_[k] = sums_[k] + d_y * window[k];
  }

  __device__ void learn_nothing(int) const {}

  // Sums over a head's channels into its first, and then over the warps.
  __device__ void store_gradients() {
#pragma unroll
    for (int k = 0; k < kTaps; ++k) {
      V sum = idle_ ? V{} : sums_[k];
      if (a_.depth > 1) sum[0] += sum[1], sum[2] += sum[3];
      if (a_.depth > 2) sum[0] = sum_lanes(sum[0] + sum[2], (1 << slots_.bits) / N);
#pragma unroll
      for (int n = 0; n < N; ++n) memory_.sums[warp()][lane() * N + n][k] = sum[n];
    }
    __syncthreads();
    if (threadIdx.x >= kChannels || slots_.in_head(threadIdx.x) > 0 || head_ == a_.heads) return;
    Row gradient = {};
    for (const auto& sums : memory_.sums) gradient = gradient + sums[threadIdx.x];
    const Row normalised = memory_.normalised[threadIdx.x];
    filter().pull_back(normalised.at, gradient.at);
    store_some(a_.d_chunks + ((run_.item * a_.chunks() + run_.first / kChunk) * a_.heads + head_) * a_.taps, gradient,
               a_.taps);
  }

 private:
  __device__ Filter<T, HeldTaps<kTaps, Alone>> filter() const { return {a_, {}, run_.item, 0, head_, true}; }

  const Arguments<T>& a_;
  const Run& run_;
  Memory& memory_;
  const Slots slots_;
  const bool idle_;
  const int head_;
  Pack<V, kTaps> taps_, sums_ = {};
};

// Blocks on one processor, as measured best on an H200.
constexpr int resident(int element_bytes, int window, bool dynamic, bool backward) {
  return !backward ? 4 : window > 4 ? 3 : element_bytes == 2 && !dynamic ? 5 : 4;
}

template <class T, int kTaps, bool kDynamic, bool kBackward>
__global__ __launch_bounds__(kBlock, resident(sizeof(T), kTaps, kDynamic,
                                              kBackward)) void sliding(const __grid_constant__ Arguments<T> a,
                                                                       uint32_t across, int head_bits) {
  constexpr int N = sliding_width(kDynamic, sizeof(T), kTaps), kAtOnce = kBackward ? 4 : 8;
  using Filters =
      std::conditional_t<kDynamic, DynamicFilters<T, N, kTaps, kBackward>, LightweightFilters<T, N, kTaps, kBackward>>;
  __shared__ typename Filters::Memory memory;

  const uint32_t chunks = a.chunks(), chunk = blockIdx.x / across, item = chunk / chunks;
  const Slots slots{int(blockIdx.x % across * 32 * N), head_bits};
  const int head = slots.head(lane() * N), in_head = slots.in_head(lane() * N);
  const bool idle = head >= a.heads || in_head >= a.depth;
  const int64_t first_step = int64_t(chunk % chunks) * kChunk + __shfl_sync(~0u, warp(), 0) * kRun;
  const Run run{item, first_step, a.bounds_of(item)};

  Filters filters(a, run, slots, idle, memory);
  // Idle lanes repeat another's channels, so that whole warps take each branch.
  slide<N, kTaps, kAtOnce, kBackward>(a, run, lesser(head * a.depth + in_head, a.channels() - N), !idle, filters);
  if constexpr (kBackward) filters.store_gradients();
}

template <class T, int kTaps, bool kDynamic>
Failure launch_kind(const Arguments<T>& a, bool backward, Stream stream) {
  const unsigned slots = sliding_slots(a.depth),
                 across = ceil_div(a.heads * slots, 32 * sliding_width(kDynamic, sizeof(T), kTaps));
  return launch(backward ? sliding<T, kTaps, kDynamic, true> : sliding<T, kTaps, kDynamic, false>,
                {a.items() * a.chunks() * across, kBlock}, stream, a, across, std::countr_zero(slots));
}

template <class T, int kTaps>
Failure launch_taps(const Arguments<T>& a, bool backward, Stream stream) {
  return a.dynamic ? launch_kind<T, kTaps, true>(a, backward, stream)
                   : launch_kind<T, kTaps, false>(a, backward, stream);
}

}  // namespace

template <class T>
Failure launch_sliding(const Arguments<T>& a, bool backward, Stream stream) {
  return window_rows(a.taps) == 4 ? launch_taps<T, 4>(a, backward, stream)
                                  : launch_taps<T, kMostShortTaps>(a, backward, stream);
}

template Failure launch_sliding(const Arguments<float>&, bool, Stream);
template Failure launch_sliding(const Arguments<BFloat16>&, bool, Stream);
template Failure launch_sliding(const Arguments<Half>&, bool, Stream);

}  // namespace jaxgrad::conv
