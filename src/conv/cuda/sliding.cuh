// What the two sliding kernels share. Their lanes lie across the channels, and a head may straddle warps.
#pragma once

#include "conv/cuda/window.cuh"
#include "conv/launch.h"

namespace jaxgrad::conv {

__device__ inline int lane() { return threadIdx.x % 32; }
__device__ inline int warp() { return threadIdx.x / 32; }

// Filters that are in place before the slide, and so load nothing during it.
struct Prepared {
  __device__ bool fetch(int) const { return {}; }
};

// The lanes of one warp that share this lane's head. They come in groups of kGroup.
template <int kGroup>
class Stretch {
 public:
  __device__ Stretch(int in_head, int lanes_a_head)
      : longest_(lanes_a_head),
        following_(lesser(lanes_a_head - 1 - in_head, 31 - lane())),
        starts_(lesser(in_head, lane()) < kGroup) {}

  __device__ bool starts_here() const { return starts_; }
  __device__ int following() const { return following_; }

  // Sums over the groups, into the first.
  template <int N>
  __device__ Pack<float, N> sum(Pack<float, N> x) const {
#pragma unroll
    for (int distance = kGroup; distance < 32; distance *= 2) {
      if (distance >= longest_) break;
      const auto other = generate<N>([&](int i) { return __shfl_down_sync(~0u, x[i], distance); });
      if (distance <= following_) x = x + other;
    }
    return x;
  }

 private:
  const int longest_, following_;
  const bool starts_;
};

// Calls f.operator()<N, kTaps, kBackward, kExtras>(), where N is `width`: a power of two, up to kWidest.
template <int kWidest, int kTaps, class T, class F>
Failure with_width(const Arguments<T>& a, int width, bool backward, F f) {
  if constexpr (kWidest > 1) {
    if (width < kWidest) return with_width<kWidest / 2, kTaps>(a, width, backward, f);
  }
  return with_variant<kTaps>(a, backward,
                             [&]<bool... kFlags>() { return f.template operator()<kWidest, kTaps, kFlags...>(); });
}

// The same, with the sizes that suit `a`.
template <bool kDynamic, class T, class F>
Failure with_sizes(const Arguments<T>& a, bool backward, F f) {
  const int width = sliding_width(kDynamic, sizeof(T), a.heads, a.depth, a.taps);
  return window_rows(a.taps) == 4
             ? with_width<widest_lane(kDynamic, sizeof(T), 4), 4>(a, width, backward, f)
             : with_width<widest_lane(kDynamic, sizeof(T), kMostShortTaps), kMostShortTaps>(a, width, backward, f);
}

}  // namespace jaxgrad::conv
