// The sliding schedule for short lightweight filters, in one pass each way. A block takes a chunk of steps, each of its
// warps a run of that, and each lane a few channels, whose filters it keeps in registers.
#include "conv/cuda/sliding.cuh"

namespace jaxgrad::conv {
namespace {

constexpr int kWarps = kChunk / kRun, kBlock = 32 * kWarps;

// Before and after the slide, a thread looks after one of the block's channels.
template <class T, int N, int kTaps, bool kBackward>
class ChannelFilters : public Prepared {
  using Row = Pack<float, kTaps>;
  using V = Pack<float, N>;
  static constexpr int kChannels = 32 * N;

 public:
  struct Memory {
    Row dropped[kChannels], normalised[kChannels], sums[kBackward ? kWarps : 1][kChannels];
  };

  __device__ ChannelFilters(const Arguments<T>& a, const Run& run, int first_channel, Memory& memory)
      : a_(a), run_(run), memory_(memory), channel_(first_channel + threadIdx.x), head_(uint32_t(channel_) / a.depth) {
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

  // Sums over the warps, and then over a stretch of channels, which gives one part of a head's gradient.
  __device__ void store_gradients(int parts) const {
#pragma unroll
    for (int n = 0; n < N; ++n)
      memory_.sums[warp()][lane() * N + n] = generate<kTaps>([&](int k) { return sums_[k][n]; });
    __syncthreads();
    if (threadIdx.x >= kChannels) return;
    Row gradient = {};
    for (const auto& sums : memory_.sums) gradient = gradient + sums[threadIdx.x];
    const int in_head = channel_ - head_ * a_.depth, part = ceil_div(in_head, 32);
    const Stretch<1> stretch(in_head, a_.depth);
    gradient = stretch.sum(gradient);
    if (!stretch.starts_here() || head_ >= a_.heads) return;

    const Row normalised = memory_.normalised[threadIdx.x];
    filter().pull_back(normalised.at, gradient.at);
    const int64_t chunk = run_.item * a_.chunks() + run_.first / kChunk;
    float* to = a_.d_chunks + ((chunk * parts + part) * a_.heads + head_) * a_.taps;
    store_some(to, gradient, a_.taps);
    const bool ends_head = in_head + stretch.following() == a_.depth - 1;
    if (ends_head && part + 1 < parts) store_some(to + a_.heads * a_.taps, Row{}, a_.taps);
  }

 private:
  __device__ Filter<T, HeldTaps<kTaps, Alone>> filter() const { return {a_, {}, run_.item, 0, head_, true}; }

  const Arguments<T>& a_;
  const Run& run_;
  Memory& memory_;
  const int channel_, head_;
  Pack<V, kTaps> taps_, sums_ = {};
};

// Blocks on one processor, as measured best on an H200. Backward, the extras need the registers of one.
constexpr int resident(int element_bytes, int width, int window, bool backward) {
  if (width < 4) return width * window <= 4 ? 8 : width * window <= 8 ? 6 : 5;
  return !backward ? 4 : window > 4 ? 3 : element_bytes == 2 ? 5 : 4;
}

template <class T, int N, int kTaps, bool kBackward, bool kExtras>
__global__ __launch_bounds__(kBlock, resident(sizeof(T), N, kTaps, kBackward) -
                                         (kBackward &&
                                          kExtras)) void sliding_lightweight(const __grid_constant__ Arguments<T> a,
                                                                             uint32_t across, int parts) {
  // Runs take 33 to 39 steps backward, so turns of 6 or 8 waste few.
  constexpr int kAtOnce = !kBackward ? 8 : N * kTaps > 8 ? 4 : kTaps == 4 ? 6 : 8;
  using Filters = ChannelFilters<T, N, kTaps, kBackward>;
  __shared__ typename Filters::Memory memory;

  const uint32_t chunks = a.chunks(), chunk = blockIdx.x / across, item = chunk / chunks;
  const int first_channel = blockIdx.x % across * 32 * N, channel = first_channel + lane() * N;
  const int64_t first_step = int64_t(chunk % chunks) * kChunk + __shfl_sync(~0u, warp(), 0) * kRun;
  const Run run{item, first_step, a.bounds_of(item)};

  Filters filters(a, run, first_channel, memory);
  // Idle lanes repeat another's channels, so that whole warps take each branch.
  slide<N, kTaps, kAtOnce, kBackward, kExtras>(a, run, lesser(channel, a.channels() - N), channel < a.channels(),
                                               filters);
  if constexpr (kBackward) filters.store_gradients(parts);
}

}  // namespace

template <class T>
Failure launch_sliding_lightweight(const Arguments<T>& a, bool backward, Stream stream) {
  return with_sizes<false>(a, backward, [&]<int N, int kTaps, bool kBackward, bool kExtras>() {
    const unsigned across = ceil_div(a.channels(), 32 * N);
    return launch(sliding_lightweight<T, N, kTaps, kBackward, kExtras>, {a.items() * a.chunks() * across, kBlock},
                  stream, a, across, gradient_parts(Schedule::kSliding, a.depth));
  });
}

template Failure launch_sliding_lightweight(const Arguments<float>&, bool, Stream);
template Failure launch_sliding_lightweight(const Arguments<BFloat16>&, bool, Stream);
template Failure launch_sliding_lightweight(const Arguments<Half>&, bool, Stream);

}  // namespace jaxgrad::conv
