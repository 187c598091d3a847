// What a traced step computes with, where C's own function would mean something else or be slow. As in XLA, a NaN goes
// through max and min.
#pragma once

#include "common/scalar.h"

#ifdef __CUDACC__
#include "common/cuda/pack.cuh"
#endif

namespace jaxgrad::rnn {

// NVRTC has no name for it.
JAXGRAD_INLINE float infinity() {
#ifdef __CUDA_ARCH__
  return __int_as_float(0x7f800000);
#else
  return INFINITY;
#endif
}

template <class Real>
JAXGRAD_INLINE Real larger(Real a, Real b) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Real) == 4) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  return a > b || a != a ? a : b;
}

template <class Real>
JAXGRAD_INLINE Real smaller(Real a, Real b) {
  return -larger(-a, -b);
}

template <class Real>
JAXGRAD_INLINE Real sign_of(Real x) {
  return x > 0 ? Real(1) : x < 0 ? Real(-1) : x;
}

// On a GPU, to two units in the last place and without a branch, as XLA's.
template <class Real>
JAXGRAD_INLINE Real divide(Real a, Real b) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Real) == 4) {
    asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  return a / b;
}

template <class Real>
JAXGRAD_INLINE Real inverse_root(Real x) {
#ifdef __CUDA_ARCH__
  return rsqrt(x);
#else
  return 1 / sqrt(x);
#endif
}

// CUDA's own takes some thirty instructions and a branch. The hardware's logarithm has an absolute error near 1, where
// 2 · atanh(x / (2 + x)) converges quickly.
template <class Real>
JAXGRAD_INLINE Real log_of_one_plus(Real x) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Real) == 4) {
    const float s = x * reciprocal(1 + 0.5f * x), square = s * s;
    const float series = fmaf(s * square, fmaf(square, fmaf(square, 1.f / 448, 1.f / 80), 1.f / 12), s);
    return fabsf(x) < 0.3f ? series : __logf(1 + x);
  }
#endif
  return log1p(x);
}

// For a value whose type has 16 bits.
template <class Real>
JAXGRAD_INLINE Real narrow_tanh(Real x) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Real) == 4) return coarse_tanh(x);
#endif
  return hyperbolic_tangent(x);
}

// The nearest value of type T.
template <class T, class Real>
JAXGRAD_INLINE Real round_to(Real x) {
  if constexpr (sizeof(T) >= 4) {
    return T(x);
  } else {
#ifdef __CUDA_ARCH__
    return jaxgrad::cuda::widen(jaxgrad::cuda::narrow<T>(x));
#else
    constexpr bool kIsHalf = std::is_same_v<T, Half>;
    if (x == 0 || !std::isfinite(x)) return x;
    const int place = greater(ilogb(x), kIsHalf ? -14 : -126) - (kIsHalf ? 10 : 7);
    const float nearest = ldexp(nearbyint(ldexp(x, -place)), place);
    return kIsHalf && fabs(nearest) > 65504 ? nearest * infinity() : nearest;
#endif
  }
}

}  // namespace jaxgrad::rnn
