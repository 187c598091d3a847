// Portable vectors, through the compiler's vector extension. Only for sources compiled once for each instruction set.
#pragma once

#include <cmath>
#include <cstring>
#include <initializer_list>

#include "common/cpu/isa.h"
#include "common/scalar.h"

// Inlines all that an entry point calls. A shared out-of-line copy might hold instructions that its caller's CPU lacks.
#define JAXGRAD_ISA_ENTRY __attribute__((flatten))

namespace jaxgrad::cpu {

inline constexpr Isa kIsa = Isa::JAXGRAD_ISA;

template <class T, int kBytes = vector_bytes(kIsa)>
struct Simd {
  static constexpr int kCount = kBytes / sizeof(T);
  typedef T V __attribute__((vector_size(kBytes)));
  using Mask = decltype(V{} > V{});

  static JAXGRAD_INLINE V load(const T* from) {
    V x;
    std::memcpy(&x, from, kBytes);
    return x;
  }
  static JAXGRAD_INLINE void store(T* to, V x) { std::memcpy(to, &x, kBytes); }

  static JAXGRAD_INLINE V where(Mask mask, V a, V b) { return mask ? a : b; }
  static JAXGRAD_INLINE Mask first(int count) {
    V lanes;
    JAXGRAD_UNROLL
    for (int i = 0; i < kCount; ++i) lanes[i] = i;
    return lanes < T(count);
  }
  static JAXGRAD_INLINE Mask sign_bit(V x) { return Mask(x) < 0; }
  static JAXGRAD_INLINE V abs(V x) { return V(Mask(x) & ~Mask(-V{})); }

  static JAXGRAD_INLINE T sum(V x) {
    if constexpr (kCount == 1) {
      return x[0];
    } else {
      using Halves = Simd<T, kBytes / 2>;
      const T* lanes = reinterpret_cast<const T*>(&x);
      return Halves::sum(Halves::load(lanes) + Halves::load(lanes + kCount / 2));
    }
  }

  static JAXGRAD_INLINE V exp(V x) {
    if constexpr (std::is_same_v<T, double>) {
      for (int i = 0; i < kCount; ++i) x[i] = __builtin_exp(x[i]);
      return x;
    } else {
      // exp(x) = 2ⁿ · exp(r), with |r| ≤ ln 2 / 2. Adding 1.5 · 2²³ rounds n into the low bits. NaN passes through.
      const V bounded = where(x > 88.f, V{} + 88.f, where(x < -87.f, V{} - 87.f, x));
      const V shifted = bounded * 1.44269504f + 12582912.f, n = shifted - 12582912.f;
      const V r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
      V series = r * (1.f / 5040) + 1.f / 720;
      for (float coefficient : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + coefficient;
      return where(x < -87.f, V{}, series * V(((Mask(shifted) + 127) & 255) << 23));
    }
  }

  static JAXGRAD_INLINE V sigmoid(V x) { return 1 / (1 + exp(-x)); }

  static JAXGRAD_INLINE V tanh(V x) {
    if constexpr (std::is_same_v<T, double>) {
      for (int i = 0; i < kCount; ++i) x[i] = __builtin_tanh(x[i]);
      return x;
    } else {
      return where(x * x < kTanhSeriesBound, tanh_series(x), 1 - 2 / (1 + exp(2 * x)));
    }
  }
};

}  // namespace jaxgrad::cpu
