// What cells and sweeps compute with on the GPU: two neighbouring units a thread.
#pragma once

#include "common/cuda/ptx.cuh"
#include "rnn/cells.h"

namespace jaxgrad::rnn::cuda {

using namespace jaxgrad::cuda;

template <class Storage>
struct Lanes {
  static constexpr int kCount = 2;
  using T = Storage;
  using V = Pack<Wide<T>, kCount>;
  using Mask = Pack<bool, kCount>;
  using Fetched = Stored<T, kCount>;

  static __device__ Fetched fetch(const T* from) { return load_stored<kCount>(from); }
  static __device__ V widen(const Fetched& x) { return jaxgrad::cuda::widen<T, kCount>(x); }
  // Has x worked out by here, through an instruction that changes nothing. Left to itself the compiler may do so after
  // the next fetch, and then wait for that fetch to copy it into the registers that this one frees.
  static __device__ V now(V x) {
    if constexpr (sizeof(T) < 8) {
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
  // tanh.approx is good to 11 bits: enough for 16-bit types only.
  static constexpr bool kCoarse = sizeof(T) == 2;

  static __device__ double sigmoid_of(double x) { return 1 / (1 + exp(-x)); }
  static __device__ double tanh_of(double x) { return ::tanh(x); }

  static __device__ float sigmoid_of(float x) {
    return kCoarse ? 0.5f * tanh_approx(0.5f * x) + 0.5f : reciprocal(1 + exponential(-x));
  }
  static __device__ float tanh_of(float x) {
    if (kCoarse) return tanh_approx(x);
    const float closed = 1 - 2 * reciprocal(1 + exponential(2 * x));
    return x * x < kTanhSeriesBound ? tanh_series(x) : closed;
  }
};

}  // namespace jaxgrad::rnn::cuda
