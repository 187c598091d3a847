// A few neighbouring elements that one thread loads, computes on and stores together.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <numeric>

#include "common/scalar.h"

namespace jaxgrad::cuda {

template <class T, int N>
struct alignas(std::gcd(sizeof(T) * N, 16)) Pack {
  T at[N];
  JAXGRAD_INLINE T& operator[](int i) { return at[i]; }
  JAXGRAD_INLINE const T& operator[](int i) const { return at[i]; }
};

template <int N, class F>
JAXGRAD_INLINE auto generate(F f) {
  Pack<decltype(f(0)), N> result;
  JAXGRAD_UNROLL
  for (int i = 0; i < N; ++i) result[i] = f(i);
  return result;
}

#define JAXGRAD_ELEMENTWISE(op)                                              \
  template <class T, int N>                                                  \
  JAXGRAD_INLINE auto operator op(Pack<T, N> a, Pack<T, N> b) {              \
    return generate<N>([&](int i) { return a[i] op b[i]; });                 \
  }                                                                          \
  template <class T, int N>                                                  \
  JAXGRAD_INLINE auto operator op(Pack<T, N> a, std::type_identity_t<T> b) { \
    return generate<N>([&](int i) { return a[i] op b; });                    \
  }                                                                          \
  template <class T, int N>                                                  \
  JAXGRAD_INLINE auto operator op(std::type_identity_t<T> a, Pack<T, N> b) { \
    return generate<N>([&](int i) { return a op b[i]; });                    \
  }
JAXGRAD_ELEMENTWISE(+)
JAXGRAD_ELEMENTWISE(-)
JAXGRAD_ELEMENTWISE(*)
JAXGRAD_ELEMENTWISE(/)
JAXGRAD_ELEMENTWISE(>)
JAXGRAD_ELEMENTWISE(==)
#undef JAXGRAD_ELEMENTWISE

template <class T, int N>
JAXGRAD_INLINE Pack<T, N> select(Pack<bool, N> mask, Pack<T, N> a, Pack<T, N> b) {
  return generate<N>([&](int i) { return mask[i] ? a[i] : b[i]; });
}

template <class To, class From>
__device__ __forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Over groups of `lanes` neighbouring lanes, a power of two. All get the same bits.
template <class T, class Op>
__device__ __forceinline__ T reduce_lanes(T x, int lanes, Op op) {
  for (int distance = 1; distance < lanes; distance *= 2) x = op(x, __shfl_xor_sync(~0u, x, distance));
  return x;
}

template <class T>
__device__ __forceinline__ T sum_lanes(T x, int lanes) {
  return reduce_lanes(x, lanes, [](T a, T b) { return a + b; });
}

// N elements of T as they lie in memory. 16-bit ones stay two to a register until they are widened.
template <class T, int N>
using Stored = std::conditional_t<sizeof(T) == 2 && N % 2 == 0, Pack<uint32_t, (N + 1) / 2>, Pack<T, N>>;

template <class T>
__device__ __forceinline__ Wide<T> widen(T x) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return __uint_as_float(uint32_t(x.bits) << 16);
  } else if constexpr (std::is_same_v<T, Half>) {
    return __half2float(__ushort_as_half(x.bits));
  } else {
    return x;
  }
}

template <class T>
__device__ __forceinline__ T narrow(Wide<T> x) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {__bfloat16_as_ushort(__float2bfloat16_rn(x))};
  } else if constexpr (std::is_same_v<T, Half>) {
    return {__half_as_ushort(__float2half_rn(x))};
  } else {
    return x;
  }
}

template <class T, int N>
__device__ __forceinline__ Pack<Wide<T>, N> widen(const Stored<T, N>& x) {
  return generate<N>([&](int i) {
    if constexpr (std::is_same_v<Stored<T, N>, Pack<T, N>>) {
      return widen(x[i]);
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return __uint_as_float(i % 2 ? x[i / 2] & 0xffff0000u : x[i / 2] << 16);
    } else {
      return widen(Half{uint16_t(x[i / 2] >> i % 2 * 16)});
    }
  });
}

template <class T, int N>
__device__ __forceinline__ Stored<T, N> narrow(const Pack<Wide<T>, N>& x) {
  if constexpr (std::is_same_v<Stored<T, N>, Pack<T, N>>) {
    return generate<N>([&](int i) { return narrow<T>(x[i]); });
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return generate<N / 2>([&](int i) { return bit_cast<uint32_t>(__floats2bfloat162_rn(x[2 * i], x[2 * i + 1])); });
  } else {
    return generate<N / 2>([&](int i) { return bit_cast<uint32_t>(__floats2half2_rn(x[2 * i], x[2 * i + 1])); });
  }
}

// CUDA's own vector types, which the compiler does not split into narrower accesses.
template <int kBytes, int kPiece = std::gcd(kBytes, 16)>
using Access = Pack<
    std::conditional_t<kPiece == 16, uint4,
                       std::conditional_t<kPiece == 8, uint2, std::conditional_t<kPiece == 4, uint32_t, uint16_t>>>,
    kBytes / kPiece>;

template <int N, class T>
__device__ __forceinline__ Stored<T, N> load_stored(const T* from) {
  const auto x = *reinterpret_cast<const Access<sizeof(T) * N>*>(from);
  return bit_cast<Stored<T, N>>(x);
}

template <int N, class T>
__device__ __forceinline__ void store_stored(T* to, const Stored<T, N>& x) {
  *reinterpret_cast<Access<sizeof(T) * N>*>(to) = bit_cast<Access<sizeof(T) * N>>(x);
}

template <int N, class T>
__device__ __forceinline__ Pack<Wide<T>, N> load(const T* from) {
  return widen<T, N>(load_stored<N>(from));
}

template <int N, class T>
__device__ __forceinline__ void store(T* to, const Pack<Wide<T>, N>& x) {
  store_stored<N>(to, narrow<T, N>(x));
}

}  // namespace jaxgrad::cuda
