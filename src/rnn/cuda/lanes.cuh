// What cells and sweeps compute with on the GPU: neighbouring units, two a thread unless they never meet.
#pragma once

#include "common/cuda/ptx.cuh"
#include "rnn/cells.h"

namespace jaxgrad::rnn::cuda {

using namespace jaxgrad::cuda;

template <class Storage, int kUnits = 2>
struct Lanes {
  static constexpr int kCount = kUnits;
  using T = Storage;
  using V = Pack<Wide<T>, kCount>;
  using Mask = Pack<bool, kCount>;
  template <class U>
  using Held = Stored<U, kCount>;
  using Fetched = Held<T>;

  template <class U>
  static __device__ Held<U> fetch(const U* from) {
    return load_stored<kCount>(from);
  }
  template <class U = T>
  static __device__ V widen(const Held<U>& x) {
    return jaxgrad::cuda::widen<U, kCount>(x);
  }
  // Has x worked out by here, through an instruction that changes nothing. Left to itself the compiler may do so after
  // the next fetch, and then wait for that fetch to copy it into the registers that this one frees.
  static __device__ V now(V x) {
    if constexpr (sizeof(T) < 8 && kCount == 2) {
      asm volatile("mul.f32 %0, %0, 0f3f800000; mul.f32 %1, %1, 0f3f800000;" : "+f"(x[0]), "+f"(x[1])::"memory");
    }
    return x;
  }
  static __device__ uint32_t now(uint32_t byte) {
    asm volatile("and.b32 %0, %0, 127;" : "+r"(byte)::"memory");
    return byte;
  }
  template <class U>
  static __device__ V load(const U* from) {
    return jaxgrad::cuda::load<kCount>(from);
  }
  template <class U>
  static __device__ void store(U* to, const V& x) {
    jaxgrad::cuda::store<kCount>(to, x);
  }

  static __device__ V where(Mask mask, V a, V b) { return select(mask, a, b); }
  static __device__ V abs(V x) {
    return generate<kCount>([&](int i) { return fabs(x[i]); });
  }
  static __device__ Mask sign_bit(V x) {
    return generate<kCount>([&](int i) { return bool(signbit(x[i])); });
  }
  static constexpr float kSavedScale = std::is_same_v<T, Half> ? kHalfSavedScale : 1;
  static __device__ V saturate(V x) { return where(x > 65504, V{} + 65504, where(-65504 > x, V{} - 65504, x)); }
  static __device__ V sigmoid(V x) {
    return generate<kCount>([&](int i) { return sigmoid_of(x[i]); });
  }
  static __device__ V tanh(V x) {
    return generate<kCount>([&](int i) { return tanh_of(x[i]); });
  }

 private:
  static __device__ Wide<T> sigmoid_of(Wide<T> x) {
    if constexpr (sizeof(T) == 2) return 0.5f * coarse_tanh(0.5f * x) + 0.5f;
    return logistic(x);
  }
  static __device__ Wide<T> tanh_of(Wide<T> x) {
    if constexpr (sizeof(T) == 2) return coarse_tanh(x);
    return hyperbolic_tangent(x);
  }
};

}  // namespace jaxgrad::rnn::cuda
