// Element types and integer helpers, for host and device alike.
#pragma once

#include "common/standard.h"

#ifdef __CUDACC__
#define JAXGRAD_INLINE __host__ __device__ __forceinline__
#define JAXGRAD_UNROLL _Pragma("unroll")
#define JAXGRAD_ROLLED _Pragma("unroll 1")
#else
#define JAXGRAD_INLINE inline __attribute__((always_inline))
#define JAXGRAD_UNROLL _Pragma("GCC unroll 16")
#define JAXGRAD_ROLLED
#endif

namespace jaxgrad {

// Storage only: arithmetic happens in Wide<T>.
struct BFloat16 {
  uint16_t bits;
};
struct Half {
  uint16_t bits;
};

#define JAXGRAD_FLOAT_TYPES(X) X(BFloat16) X(Half) X(float) X(double)

// The type of sums and carried state.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, BFloat16> || std::is_same_v<T, Half>, float, T>;

template <class A, class B>
JAXGRAD_INLINE constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
JAXGRAD_INLINE constexpr auto round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

template <class T>
JAXGRAD_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
JAXGRAD_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

// One instruction on either back end. What it gives for a NaN differs between them.
template <class Real>
JAXGRAD_INLINE Real maximum(Real a, Real b) {
#ifdef __CUDA_ARCH__
  return max(a, b);
#else
  return greater(a, b);
#endif
}

JAXGRAD_INLINE double exponential(double x) { return exp(x); }
// Of x times a constant, which then costs nothing.
JAXGRAD_INLINE float exponential(float x, float factor = 1) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * (factor * 1.44269504f)));
  return x;
#else
  return expf(factor * x);
#endif
}

JAXGRAD_INLINE double reciprocal(double x) { return 1 / x; }
// Good to an ulp on a GPU, for numbers that are not subnormal.
JAXGRAD_INLINE float reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}

// Where x² is under this bound, tanh's closed form cancels, and its series is exact to float32 rounding.
inline constexpr float kTanhSeriesBound = 0.04f;

template <class V>
JAXGRAD_INLINE V tanh_series(V x) {
  const V square = x * x;
  return x + x * square * (square * (2.f / 15 - square * (17.f / 315)) - 1.f / 3);
}

#ifdef __CUDACC__
// Good to 11 bits: enough for 16-bit types only.
__device__ __forceinline__ float coarse_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
#endif

JAXGRAD_INLINE double logistic(double x) { return 1 / (1 + exp(-x)); }
JAXGRAD_INLINE float logistic(float x) { return reciprocal(1 + exponential(-x)); }

JAXGRAD_INLINE double hyperbolic_tangent(double x) { return tanh(x); }
JAXGRAD_INLINE float hyperbolic_tangent(float x) {
  const float closed = fmaf(-2, reciprocal(1 + exponential(x, 2)), 1);
  return x * x < kTanhSeriesBound ? tanh_series(x) : closed;
}

}  // namespace jaxgrad
