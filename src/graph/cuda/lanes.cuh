// What terms and reducers compute with on the GPU: N neighbouring features a thread.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/pack.cuh"
#include "graph/terms.h"

namespace jaxgrad::graph {

using namespace cuda;

inline constexpr int kBlock = 128;

template <class Storage, int N>
struct Lanes {
  static constexpr int kCount = N;
  using T = Storage;
  using V = Pack<Wide<T>, N>;
  template <class U>
  using Fetched = Stored<U, N>;

  // A spread operand has one element, in the first place.
  template <class U>
  static __device__ Fetched<U> fetch(const U* from, bool spread) {
    if (N == 1 || !spread) return load_stored<N>(from);
    Fetched<U> x;
    if constexpr (std::is_same_v<Fetched<U>, Pack<U, N>>) {
      x[0] = *from;
    } else {
      x[0] = from->bits;
    }
    return x;
  }

  template <class U>
  static __device__ V widen(const Fetched<U>& x, bool spread) {
    const V all = cuda::widen<U, N>(x);
    return generate<N>([&](int i) { return spread ? all[0] : all[i]; });
  }

  static __device__ Wide<T> widen_one(T x) { return cuda::widen(x); }

  template <class U>
  static __device__ void store(U* to, const V& x) {
    cuda::store<N>(to, x);
  }

  static __device__ V where(Pack<bool, N> mask, V a, V b) { return select(mask, a, b); }
  static __device__ V exp(V x) {
    return generate<N>([&](int i) { return exponential(x[i]); });
  }
  static __device__ V divide(V a, V b) {
    return generate<N>([&](int i) { return quotient(a[i], b[i]); });
  }
};

template <class Real, int N>
__device__ Real sum_of(const Pack<Real, N>& x) {
  Real sum = x[0];
#pragma unroll
  for (int n = 1; n < N; ++n) sum += x[n];
  return sum;
}

// Calls f with the widest lanes that divide the innermost axis.
template <class T, class F>
Failure with_lanes(const Features& features, F f) {
  if constexpr (!std::is_integral_v<T>) {
    constexpr int kWidest = 16 / sizeof(T);
    if (features.sizes[features.innermost] % kWidest == 0) return f(Lanes<T, kWidest>{});
  }
  return f(Lanes<T, 1>{});
}

// How many edges a thread has under way at once: about 32 registers' worth.
template <class Term>
inline constexpr int kEdgesAtOnce = sizeof(typename Term::Fetched) <= 16   ? 8
                                    : sizeof(typename Term::Fetched) <= 32 ? 4
                                                                           : 2;

}  // namespace jaxgrad::graph
