// A vector that stands in for a scalar, so that scalar maths runs on several problems at once.
#pragma once

#include "common/cpu/simd.h"

namespace jaxgrad::cpu {

template <class T, class S = Simd<T>>
struct __attribute__((may_alias)) Lanes {
  typename S::V v;

  JAXGRAD_INLINE Lanes(T x) : v(typename S::V{} + x) {}
  JAXGRAD_INLINE Lanes(typename S::V v) : v(v) {}

  JAXGRAD_INLINE void operator+=(Lanes x) { v += x.v; }
  friend JAXGRAD_INLINE Lanes operator+(Lanes a, Lanes b) { return a.v + b.v; }
  friend JAXGRAD_INLINE Lanes operator-(Lanes a, Lanes b) { return a.v - b.v; }
  friend JAXGRAD_INLINE Lanes operator*(Lanes a, Lanes b) { return a.v * b.v; }
  friend JAXGRAD_INLINE Lanes maximum(Lanes a, Lanes b) { return S::where(a.v < b.v, b.v, a.v); }
  friend JAXGRAD_INLINE Lanes exponential(Lanes x) { return S::exp(x.v); }
  friend JAXGRAD_INLINE Lanes logistic(Lanes x) { return S::sigmoid(x.v); }
  friend JAXGRAD_INLINE Lanes reciprocal(Lanes x) { return 1 / x.v; }
};

}  // namespace jaxgrad::cpu
