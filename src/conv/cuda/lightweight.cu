// Sliding filters that all steps share. They stay in registers, and so do the sums of their gradient.
#include "conv/cuda/window.cuh"

namespace jaxgrad::conv {
namespace {

// Before and after the slide, each thread looks after one of the block's channels.
template <class T, int kTaps, bool kBackward, int N = kLane>
class Lightweight {
 public:
  using R = Run<T, N, kTaps, kBackward, 32, sizeof(T) * kTaps == 8 ? 3 : 2>;
  using Row = typename R::Row;
  using V = typename R::V;
  using Memory = Row[R::kThreads];
  static constexpr int kResident = (kTaps == 4 ? 6 : 4) - 2 * kBackward;

  static __device__ int run() { return threadIdx.x / 32; }
  static __device__ int column() { return threadIdx.x % 32; }

  __device__ Lightweight(const R& r, Memory& memory)
      : r_(r), a_(r.a), channel_(r.part * R::kThreads + threadIdx.x), head_(uint32_t(channel_) / a_.depth) {
    const T* weights = a_.weights + (r.item / a_.batch * a_.heads + head_) * a_.taps;
    Row row = head_ < a_.heads ? widen<T, kTaps>(load_filters<1, kTaps>(weights, a_.taps)) : Row{};
    filter().normalise(row.at), normalised_ = row, filter().drop(row.at);
    memory[threadIdx.x] = row;
    __syncthreads();
    const auto own = generate<N>([&](int n) { return memory[column() * N + n]; });
    taps_ = generate<kTaps>([&](int k) { return generate<N>([&](int n) { return own[n][k]; }); });
  }

  static __device__ void request(const R&, Memory&, int) {}
  __device__ const Pack<V, kTaps>& taps(int, int) const { return taps_; }

  __device__ void learn(int, int, Step step, const V& d_z, const Pack<V, kTaps>& x) {
#pragma unroll
    for (int k = 0; k < kTaps; ++k) {
      if (step.learns(k)) sums_[k] = sums_[k] + d_z * x[k];
    }
  }

  // Sums over the runs, and then over as many of a head's channels as a warp is sure to have.
  __device__ void finish(auto& spare) const {
    auto& sums = reinterpret_cast<V(&)[kRuns][kTaps][32]>(spare);
    static_assert(sizeof(sums) <= sizeof(spare));
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kTaps; ++k) sums[run()][k][column()] = sums_[k];
    __syncthreads();
    const int parts = r_.plan.head_parts, lanes = a_.depth / parts;
    Row gradient = generate<kTaps>([&](int k) {
      float sum = 0;
      for (const auto& of_run : sums) sum += of_run[k][threadIdx.x / N][threadIdx.x % N];
      return sum_lanes(sum, lanes);
    });
    if (head_ >= a_.heads || channel_ % lanes != 0) return;
    filter().pull_back(normalised_.at, gradient.at);
    store_filters<1, kTaps>(a_.d_parts + (int64_t(r_.chunk) * a_.heads * parts + channel_ / lanes) * a_.taps,
                            {gradient}, a_.taps);
  }

 private:
  __device__ Filter<T, HeldTaps<kTaps, Alone>> filter() const { return {a_, {}, r_.item, 0, head_, true}; }

  const R& r_;
  const Arguments<T>& a_;
  const int channel_, head_;
  Row normalised_;
  Pack<V, kTaps> taps_, sums_ = {};
};

}  // namespace

template <class T, bool kBackward>
Failure launch_lightweight(const Arguments<T>& a, const Plan& plan, Stream stream) {
  if (window_rows(a.taps) == 4) return launch_window<Lightweight<T, 4, kBackward>>(a, plan, stream);
  return launch_window<Lightweight<T, kMostShortTaps, kBackward>>(a, plan, stream);
}

JAXGRAD_LAUNCH(launch_lightweight, float)
JAXGRAD_LAUNCH(launch_lightweight, BFloat16) JAXGRAD_LAUNCH(launch_lightweight, Half)

}  // namespace jaxgrad::conv
