// From a call's arguments to the term or the reducer that serves them. Each calls f with that type.
#pragma once

#include "graph/attention.h"

namespace jaxgrad::graph {

template <class T>
inline constexpr std::type_identity<T> kType{};

template <class U>
bool is_full(const Operand<U>& x) {
  return x.data && !x.spread;
}

template <class T>
bool is_product(const Arguments<T>& x) {
  return x.kind == Kind::kMessage && x.op == Op::kMul && is_full(x.a) && x.b.data;
}

template <class L, class F>
auto with_map_term(const Arguments<typename L::T>& x, F f) {
  if constexpr (!std::is_integral_v<typename L::T>) {
    if (x.kind == Kind::kSoftmax) return f(kType<Softmax<L, false>>);
    if (x.kind == Kind::kSoftmaxGradient) return f(kType<Softmax<L, true>>);
    if (x.kind != Kind::kMessage) return f(kType<Gradient<L>>);
    if (is_product(x) && is_full(x.b)) return f(kType<Product<L, false>>);
  }
  return f(kType<Message<L>>);
}

template <class L, class F>
auto with_integer_reducer(const Arguments<typename L::T>& x, F f) {
  if (x.reduce == Reduce::kMax) return f(kType<IntegerExtreme<Message<L>, false>>);
  return x.reduce == Reduce::kMin ? f(kType<IntegerExtreme<Message<L>, true>>) : f(kType<Sum<Message<L>>>);
}

template <class L, class F>
auto with_float_reducer(const Arguments<typename L::T>& x, F f) {
  const bool extreme = x.reduce == Reduce::kMax || x.reduce == Reduce::kMin, copies = x.op == Op::kCopy && is_full(x.a);
  switch (x.kind) {
    case Kind::kAttention:
      return x.dropout.seeds ? f(kType<Attention<L, true>>) : f(kType<Attention<L, false>>);
    case Kind::kAttentionGradient:
      return x.dropout.seeds ? f(kType<AttentionGradient<L, true>>) : f(kType<AttentionGradient<L, false>>);
    case Kind::kSoftmax:
      return f(kType<SoftmaxSums<L>>);
    case Kind::kMessage:
      if (extreme) return copies ? f(kType<Extreme<Copy<L>>>) : f(kType<Extreme<Message<L>>>);
      if (is_product(x)) return is_full(x.b) ? f(kType<Sum<Product<L, false>>>) : f(kType<Sum<Product<L, true>>>);
      return copies ? f(kType<Sum<Copy<L>>>) : f(kType<Sum<Message<L>>>);
    default:
      const bool from_neighbours =
          x.a.role == Role::kOwn && x.g.role == Role::kNeighbour && x.p.role == Role::kNeighbour;
      if (!copies || !from_neighbours || !is_full(x.g) || !is_full(x.p)) return f(kType<Sum<Gradient<L>>>);
      const bool divides = is_full(x.q) && x.q.role == Role::kNeighbour;
      return divides ? f(kType<Sum<Chosen<L, true>>>) : f(kType<Sum<Chosen<L, false>>>);
  }
}

template <class L, class F>
auto with_reducer(const Arguments<typename L::T>& x, F f) {
  if constexpr (std::is_integral_v<typename L::T>) {
    return with_integer_reducer<L>(x, f);
  } else {
    return with_float_reducer<L>(x, f);
  }
}

}  // namespace jaxgrad::graph
