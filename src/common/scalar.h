// Element types and integer helpers, for host and device alike.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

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
using Wide = std::conditional_t<sizeof(T) == 2, float, T>;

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
JAXGRAD_INLINE float exponential(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504f));
  return x;
#else
  return expf(x);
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

// As XLA divides: integers towards zero, and by zero to −1.
template <class T>
JAXGRAD_INLINE T quotient(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    if (b == 0 || b == -1) return b == 0 ? -1 : T(0 - std::make_unsigned_t<T>(a));
  }
  return a / b;
}

// Where x² is under this bound, tanh's closed form cancels, and its series is exact to float32 rounding.
inline constexpr float kTanhSeriesBound = 0.04f;

template <class V>
JAXGRAD_INLINE V tanh_series(V x) {
  const V square = x * x;
  return x + x * square * (square * (2.f / 15 - square * (17.f / 315)) - 1.f / 3);
}

}  // namespace jaxgrad
