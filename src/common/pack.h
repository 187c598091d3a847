// A few neighbouring elements that one thread computes on together.
#pragma once

#include "common/scalar.h"

namespace jaxgrad {

// The widest access, up to 16 bytes, that divides so many.
JAXGRAD_INLINE constexpr int widest_access(int bytes) { return lesser(bytes & -bytes, 16); }

template <class T, int N>
struct alignas(widest_access(sizeof(T) * N)) Pack {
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

}  // namespace jaxgrad
