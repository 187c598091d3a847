// Sliding filters that the tensor cores make from a basis, a pair of steps at a time, and that are never stored.
//
// A warp has 8 columns of channels in all four runs. The rows of a product are channels, and each run has two of its
// columns, so a thread's accumulators are the taps of its own channels at its own next two steps.
#include "conv/cuda/blocks.cuh"
#include "conv/cuda/window.cuh"

namespace jaxgrad::conv {
namespace {

// kPlain filters have no softmax and no dropout, which would take registers for each channel.
template <class T, bool kBackward, bool kPlain, int N = kBackward ? 2 : 4, int kTaps = kMostBasisTaps>
class FromBasis {
 public:
  using R = Run<T, N, kTaps, kBackward, kBasisChannels / N>;
  using Row = typename R::Row;
  using V = typename R::V;
  static constexpr int kResident = (kBackward ? 1 : 2) * (kPlain && sizeof(T) == 2 ? 2 : 1);

  struct Memory {
    Pack<Pair<T>, 2> weights[R::kMostSteps][kRuns][kMostRank / 4];
    Pack<float, 4> d_weights[2][R::kThreads / 32][kBackward ? 64 : 1];  // each warp's, for a group and the one before
  };

  static __device__ int run() { return threadIdx.x % 4; }
  static __device__ int column() { return threadIdx.x / 4; }

  __device__ FromBasis(const R& r, Memory& memory) : r_(r), a_(r.a), memory_(memory) {
    for (int i = threadIdx.x; i < round_up(r.count, kGroup) * kRuns * 4; i += R::kThreads) {
      const int j = i / 4 / kRuns, run = i / 4 % kRuns, count = r.step(j, run).is(Step::kLive) * a_.rank - i % 4 * 4;
      const T* from = a_.weights + (r.item * a_.steps + r.time(j, run)) * a_.rank + i % 4 * 4;
      auto& to = memory.weights[j][run][i % 4];
      if (a_.rank % 4 == 0)
        copy_async<sizeof(to)>(shared_address(&to), from, count > 0);
      else
        to = bit_cast<Pack<Pair<T>, 2>>(generate<4>([&](int n) { return n < count ? from[n] : T{}; }));
    }
    heads_ = generate<N>([&](int n) { return int(uint32_t(r.channel + n) / a_.depth); });
    const T* basis = a_.basis + (r.item / a_.batch * a_.rank + run() * 4) * a_.heads * a_.taps;
#pragma unroll
    for (int each = 0; each < 2 * N; ++each) {
      const int n = each / 2, half = each % 2;
      const auto ranks = generate<2>([&](int odd) {
        const bool is_real = run() * 4 + half * 2 + odd < a_.rank && heads_[n] < a_.heads;
        const T* from = basis + ((half * 2 + odd) * a_.heads + heads_[n]) * a_.taps;
        return widen<T, kTaps>(is_real ? load_filters<1, kTaps>(from, a_.taps) : Stored<T, kTaps>{});
      });
#pragma unroll
      for (int k = 0; k < kTaps; ++k) {
        const Pair<T> pair = basis_[k][n / 2][half * 2 + n % 2] = narrow<T, 2>({ranks[0][k], ranks[1][k]});
        if constexpr (kBackward) transposed_[k][each] = transposed(pair);
      }
    }
    wait_for_copies();
    __syncthreads();
  }

  static __device__ void request(const R&, Memory&, int) {}

  __device__ Pack<V, kTaps> taps(int j, int i) {
    if (i % 2 == 0) {
      const auto w = weights_[i / 2] = memory_.weights[j + i + column() % 2][column() % 8 / 2][run()];
#pragma unroll
      for (int each = 0; each < kTaps * N / 2; ++each)
        multiply_add<T>(made_[each % kTaps][each / kTaps] = {}, basis_[each % kTaps][each / kTaps], w[0], w[1]);
    }
    normalised_ =
        generate<N>([&](int n) { return generate<kTaps>([&](int k) { return made_[k][n / 2][n % 2 * 2 + i % 2]; }); });
    const auto dropped = kPlain ? normalised_ : r_.make_filters(j + i, heads_, normalised_);
    return generate<kTaps>([&](int k) { return generate<N>([&](int n) { return dropped[n][k]; }); });
  }

  __device__ void learn(int j, int i, Step step, const V& d_z, const Pack<V, kTaps>& x) {
    auto gradients = generate<N>(
        [&](int n) { return generate<kTaps>([&](int k) { return step.learns(k) ? d_z[n] * x[k][n] : 0; }); });
    if (!kPlain) r_.pull_back(j + i, heads_, normalised_, gradients);
#pragma unroll
    for (int each = 0; each < N * kTaps * (i % 2); ++each) {
      const int n = each % N, k = each / N;
      d_filters_[k][i / 2 * 2 + n] = narrow<T, 2>({earlier_[n][k], gradients[n][k]});
    }
    earlier_ = gradients;
    if (i == kGroup - 1) finish_group(j);
  }

  __device__ void finish(auto&) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int rank = run() * 4 + i;
      const auto gradients =
          generate<N>([&](int n) { return generate<kTaps>([&](int k) { return d_basis_[k][i / 2][n * 2 + i % 2]; }); });
      if (rank < a_.rank && r_.channel < a_.channels())
        store_filters(a_.d_basis + ((int64_t(r_.chunk) * a_.rank + rank) * a_.channels() + r_.channel) * a_.taps,
                      gradients, a_.taps);
    }
  }

 private:
  // The basis's gradient sums over steps, and stays in registers. The weights' sums over channels, and so over warps.
  __device__ void finish_group(int j) {
    auto& of_warps = memory_.d_weights[j / kGroup % 2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Pair<T> first = transposed(weights_[0][half]), second = transposed(weights_[1][half]);
      Pack<float, 4> sum = {};
#pragma unroll
      for (int k = 0; k < kTaps; ++k) {
        multiply_add<T>(d_basis_[k][half], d_filters_[k], first, second);
        multiply_add<T>(sum, transposed_[k], transposed(d_filters_[k][2 * half]),
                        transposed(d_filters_[k][2 * half + 1]));
      }
      of_warps[threadIdx.x / 32][half * 32 + threadIdx.x % 32] = sum;
    }
    __syncthreads();
    float sum = 0;
#pragma unroll
    for (const auto& of_warp : of_warps) sum += of_warp[threadIdx.x / 4][threadIdx.x % 4];
    if (rank_ < a_.rank && r_.step(j + step_, threadIdx.x / 4 % 4).is(Step::kOwn))
      *strided(d_weights_, a_.rank * 4, j) = sum;
  }

  const R& r_;
  const Arguments<T>& a_;
  Memory& memory_;
  // Of the one sum over the warps that this thread takes in each group.
  const int step_ = threadIdx.x / 128 * 2 + threadIdx.x % 2,
            rank_ = threadIdx.x % 128 / 32 * 4 + threadIdx.x % 4 / 2 * 2 + threadIdx.x / 16 % 2;
  float* const d_weights_ =
      a_.d_parts + ((r_.item * r_.across + r_.part) * a_.steps + r_.time(step_, threadIdx.x / 4 % 4)) * a_.rank + rank_;
  Pack<int, N> heads_;
  Block<T> basis_[kTaps][N / 2], transposed_[kTaps], d_filters_[kTaps];
  Pack<Pair<T>, 2> weights_[2];
  Pack<float, 4> made_[kTaps][N / 2], d_basis_[kTaps][2] = {};
  Pack<Row, N> normalised_, earlier_;
};

}  // namespace

template <class T, bool kBackward>
Failure launch_from_basis(const Arguments<T>& a, const Plan& plan, Stream stream) {
  return a.softmax || a.dropout.seeds ? launch_window<FromBasis<T, kBackward, false>>(a, plan, stream)
                                      : launch_window<FromBasis<T, kBackward, true>>(a, plan, stream);
}

JAXGRAD_LAUNCH(launch_from_basis, float) JAXGRAD_LAUNCH(launch_from_basis, BFloat16)

}  // namespace jaxgrad::conv
