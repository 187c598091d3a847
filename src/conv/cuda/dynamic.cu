// Sliding filters that come from memory, one for each head and step. The weights are read once each way.
#include "conv/cuda/window.cuh"

namespace jaxgrad::conv {
namespace {

// For heads of kDepth channels, or with four lanes to a head, of any greater power of two. Up to four of a head's lanes
// each look after one of as many steps: they make its filter for the others, and collect its gradient.
template <class T, int kTaps, bool kBackward, int kDepth>
class Dynamic {
  static constexpr int N = lesser(greater<int>(kDepth, 4 / sizeof(T)), widest_lane(sizeof(T), kTaps));
  static constexpr int kHeads = greater(N / kDepth, 1), kSharing = lesser(greater(kDepth / N, 1), 4);

 public:
  using R = Run<T, N, kTaps, kBackward>;
  using Row = typename R::Row;
  using V = typename R::V;
  using Fetched = Stored<T, kHeads * kTaps>;
  using Memory = uint4[R::kRingGroups][kGroup / kSharing][R::kThreads * (sizeof(Fetched) + 4) / 16];
  static constexpr int kResident = (N * kTaps <= 16 ? 5 : 4) - kBackward;

  static __device__ int run() { return threadIdx.x / 32; }
  static __device__ int column() { return threadIdx.x % 32; }

  __device__ Dynamic(const R& r, Memory& memory) : r_(r), a_(r.a), memory_(memory) {}

  // In words, unless all taps are there. A filter of 16 bits may then start or end in the middle of one.
  static __device__ void request(const R& r, Memory& memory, int j) {
    constexpr int kPiece = lesser<int>(sizeof(Fetched), 16);
#pragma unroll
    for (int turn = 0; turn < kGroup / kSharing; ++turn) {
      const int step = own(j, turn * kSharing), odd = skew(r, step), is_live = r.step(step).is(Step::kLive);
      const uint32_t to = shared_address(slot(r, memory, j, turn));
      const auto* from = reinterpret_cast<const uint8_t*>(at(r, r.a.weights, step) - odd);
      const int bytes = is_live * (odd + kHeads * r.taps()) * sizeof(T);
      if (r.taps() == kTaps) {
        for (int byte = 0; byte < sizeof(Fetched); byte += kPiece) copy_async<kPiece>(to + byte, from + byte, is_live);
      } else {
        for (int byte = 0; byte < sizeof(Fetched); byte += 4)
          copy_part_async(to + byte, from + byte, min(max(bytes - byte, 0), 4));
      }
    }
  }

  __device__ auto taps(int j, int i) {
    if (i % kSharing == 0) {
      const T* fetched = slot(r_, memory_, j, i / kSharing) + skew(r_, own(j, i));
      normalised_ = bit_cast<Rows>(widen<T, kHeads * kTaps>(load_filters<kHeads, kTaps>(fetched, r_.taps())));
      dropped_ = r_.make_filters(own(j, i), heads_, normalised_);
    }
    return generate<kTaps>([&](int k) {
      if constexpr (kHeads > 1)
        return generate<N>([&](int n) { return dropped_[n][k]; });
      else
        return kSharing == 1 ? dropped_[0][k] : __shfl_sync(~0u, dropped_[0][k], i % kSharing, kSharing);
    });
  }

  __device__ void learn(int j, int i, Step, const V& d_z, const Pack<V, kTaps>& x) {
    Rows& sums = sums_[i % kSharing] = {};
#pragma unroll
    for (int each = 0; each < kTaps * N; ++each)
      sums[each % N % kHeads][each / N] += d_z[each % N] * x[each / N][each % N];
    if (i % kSharing < kSharing - 1) return;

    Rows total = sums_[0];
    if constexpr (kSharing == 2) total = {halved(sums_[0][0], sums_[1][0], 1)};
    if constexpr (kSharing == 4)
      total = {halved(halved(sums_[0][0], sums_[2][0], 2), halved(sums_[1][0], sums_[3][0], 2), 1)};
#pragma unroll 1
    for (int distance = 4; kSharing == 4 && distance * N < a_.depth; distance *= 2)
      total[0] = total[0] + generate<kTaps>([&](int k) { return __shfl_xor_sync(~0u, total[0][k], distance); });

    const Step step = r_.step(own(j, i));
    if (!step.is(Step::kOwn) || (kSharing == 4 && (r_.channel & (a_.depth - 1)) >= 4 * N)) return;
    total = generate<kHeads>(
        [&](int h) { return generate<kTaps>([&](int k) { return step.learns(k) ? total[h][k] : 0; }); });
    r_.pull_back(own(j, i), heads_, normalised_, total);
    store_filters(at(r_, a_.d_weights, own(j, i)), total, r_.taps());
  }

  __device__ void finish(auto&) const {}

 private:
  using Rows = Pack<Row, kHeads>;

  static __device__ int own(int j, int i) { return j + i / kSharing * kSharing + threadIdx.x % kSharing; }

  // Two lanes each take the sum of one of two steps.
  static __device__ Row halved(const Row& low, const Row& high, int distance) {
    const bool keeps_high = threadIdx.x & distance;
    return generate<kTaps>([&](int k) {
      const float a = low[k], b = high[k];
      return (keeps_high ? b : a) + __shfl_xor_sync(~0u, keeps_high ? a : b, distance);
    });
  }

  static __device__ int head(const R& r) { return r.channel >> (__ffs(r.a.depth) - 1); }

  static __device__ auto* at(const R& r, auto* weights, int step) {
    const int width = r.a.heads * r.a.taps;
    return strided(r.in(weights, r.a.steps, width, head(r) * r.a.taps), width * sizeof(T), step);
  }

  // Single words keep off each other's banks at an odd stride.
  static __device__ const T* slot(const R& r, const Memory& memory, int j, int turn) {
    const int elements = kHeads * kTaps + (r.taps() < kTaps) * 4 / sizeof(T);
    return reinterpret_cast<const T*>(memory[R::ring_slot(j)][turn]) + threadIdx.x * elements;
  }

  // The elements before a filter in its first word.
  static __device__ int skew(const R& r, int step) {
    return sizeof(T) * kHeads == 2 && r.taps() < kTaps ? uint64_t(at(r, r.a.weights, step)) / 2 % 2 : 0;
  }

  const R& r_;
  const Arguments<T>& a_;
  const Memory& memory_;
  const Pack<int, kHeads> heads_ = generate<kHeads>([&](int h) { return head(r_) + h; });
  Rows normalised_, dropped_, sums_[kSharing];
};

template <class T, int kTaps, bool kBackward, int kDepth = 4 * widest_lane(sizeof(T), kTaps)>
Failure launch_by_depth(const Arguments<T>& a, const Plan& plan, Stream stream) {
  if constexpr (kDepth > 1) {
    if (a.depth < kDepth) return launch_by_depth<T, kTaps, kBackward, kDepth / 2>(a, plan, stream);
  }
  return launch_window<Dynamic<T, kTaps, kBackward, kDepth>>(a, plan, stream);
}

}  // namespace

template <class T, bool kBackward>
Failure launch_dynamic(const Arguments<T>& a, const Plan& plan, Stream stream) {
  return (window_rows(a.taps) == 4 ? launch_by_depth<T, 4, kBackward>
                                   : launch_by_depth<T, kMostShortTaps, kBackward>)(a, plan, stream);
}

JAXGRAD_LAUNCH(launch_dynamic, float) JAXGRAD_LAUNCH(launch_dynamic, BFloat16) JAXGRAD_LAUNCH(launch_dynamic, Half)

}  // namespace jaxgrad::conv
