// Loads, stores and conversions of packs on a GPU.
#pragma once

#include "common/pack.h"

namespace jaxgrad::cuda {

__device__ inline int64_t global_thread() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }

template <class To, class From>
__device__ __forceinline__ To bit_cast(From from) {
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
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
  } else {
    return x;
  }
}

template <class T>
__device__ __forceinline__ T narrow(Wide<T> x) {
  T y;
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
  } else if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
  } else {
    y = x;
  }
  return y;
}

template <class T>
__device__ __forceinline__ uint32_t narrow_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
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
  } else {
    return generate<N / 2>([&](int i) { return narrow_pair<T>(x[2 * i], x[2 * i + 1]); });
  }
}

// CUDA's own vector types, which the compiler does not split into narrower accesses.
template <int kBytes, int kPiece = widest_access(kBytes)>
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
