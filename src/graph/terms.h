// Terms: a value on each edge, for a few neighbouring features. For both back ends.
//
// L supplies the storage type T, the number type V with its functions, and loads in two halves (fetch and widen), so
// that a schedule can have the loads of several edges under way at once.
#pragma once

#include "graph/arguments.h"

namespace jaxgrad::graph {

// A few features of an operand, in whichever row an edge picks.
template <class L, class U>
class Reader {
 public:
  using Fetched = typename L::template Fetched<U>;

  Reader() = default;
  JAXGRAD_INLINE Reader(const Operand<U>& x, const Features& features, int64_t item, int feature)
      : x_(&x), first_(x.data ? x.data + item * x.rows * x.width + features.offset(feature, x.strides) : nullptr) {}

  JAXGRAD_INLINE const U* address(const Edge& e) const {
    return first_ + int64_t(x_->role == Role::kSender     ? e.sender
                            : x_->role == Role::kReceiver ? e.receiver
                                                          : e.id) *
                        x_->width;
  }

  JAXGRAD_INLINE bool exists() const { return x_->data; }
  JAXGRAD_INLINE Fetched fetch(const Edge& e) const { return exists() ? L::fetch(address(e), x_->spread) : Fetched{}; }
  JAXGRAD_INLINE typename L::V widen(const Fetched& x) const { return L::template widen<U>(x, x_->spread); }

  // For an operand that is known to exist and to have all the features.
  JAXGRAD_INLINE Fetched fetch_full(const Edge& e) const { return L::fetch(address(e), false); }
  static JAXGRAD_INLINE typename L::V widen_full(const Fetched& x) { return L::template widen<U>(x, false); }

 private:
  const Operand<U>* x_;
  const U* first_;
};

template <class L, class V>
JAXGRAD_INLINE V combine(Op op, V a, V b) {
  if (op == Op::kDiv) return L::divide(a, b);
  return op == Op::kMul ? a * b : op == Op::kAdd ? a + b : op == Op::kSub ? a - b : a;
}

template <class L>
struct TermBase {
  using Lanes = L;
  using T = typename L::T;
  using V = typename L::V;
  using Narrow = Reader<L, T>;
  using Widened = Reader<L, Wide<T>>;
};

// A whole row of a: the plain sum and max, which deserve code with no choices in it.
template <class L>
struct Copy : TermBase<L> {
  using B = TermBase<L>;
  using Fetched = typename B::Narrow::Fetched;
  typename B::Narrow a;

  Copy() = default;
  JAXGRAD_INLINE Copy(const Arguments<typename B::T>& x, int64_t item, int feature)
      : a(x.a, x.features, item, feature) {}
  JAXGRAD_INLINE Fetched fetch(const Edge& e) const { return a.fetch_full(e); }
  JAXGRAD_INLINE typename B::V value(const Fetched& f) const { return a.widen_full(f); }
};

template <class L>
struct Message : TermBase<L> {
  using B = TermBase<L>;
  struct Fetched {
    typename B::Narrow::Fetched a, b;
  };
  typename B::Narrow a, b;
  Op op;

  Message() = default;
  JAXGRAD_INLINE Message(const Arguments<typename B::T>& x, int64_t item, int feature)
      : a(x.a, x.features, item, feature), b(x.b, x.features, item, feature), op(x.op) {}
  JAXGRAD_INLINE Fetched fetch(const Edge& e) const { return {a.fetch(e), b.fetch(e)}; }
  JAXGRAD_INLINE typename B::V value(const Fetched& f) const { return combine<L>(op, a.widen(f.a), b.widen(f.b)); }
};

// The gradient of one side of a message. With p, the extreme of a max or a min, only the messages that equal it get
// any.
template <class L>
struct Gradient : TermBase<L> {
  using B = TermBase<L>;
  using V = typename B::V;
  struct Fetched {
    typename Message<L>::Fetched message;
    typename B::Narrow::Fetched g;
    typename B::Widened::Fetched extreme;
  };
  Message<L> message;
  typename B::Narrow g;
  typename B::Widened extreme;
  bool left;

  Gradient() = default;
  JAXGRAD_INLINE Gradient(const Arguments<typename B::T>& x, int64_t item, int feature)
      : message(x, item, feature),
        g(x.g, x.features, item, feature),
        extreme(x.p, x.features, item, feature),
        left(x.kind == Kind::kLeftGradient) {}
  JAXGRAD_INLINE Fetched fetch(const Edge& e) const { return {message.fetch(e), g.fetch(e), extreme.fetch(e)}; }

  JAXGRAD_INLINE V value(const Fetched& f) const {
    const V a = message.a.widen(f.message.a), b = message.b.widen(f.message.b), m = combine<L>(message.op, a, b);
    V d = g.widen(f.g);
    if (message.op == Op::kMul) d = d * (left ? b : a);
    if (message.op == Op::kDiv) d = left ? d / b : V{} - d * m / b;
    if (message.op == Op::kSub && !left) d = V{} - d;
    return extreme.exists() ? L::where(m == extreme.widen(f.extreme), d, V{}) : d;
  }
};

// An edge's softmax weight, from its receiver's greatest score and inverse sum; or the gradient of its score, from
// its weight and its receiver's mean cotangent.
template <class L, bool kGradient>
struct Softmax : TermBase<L> {
  using B = TermBase<L>;
  using Third = std::conditional_t<kGradient, typename B::Narrow, typename B::Widened>;
  struct Fetched {
    typename B::Narrow::Fetched a;
    typename B::Widened::Fetched p;
    typename Third::Fetched third;
  };
  typename B::Narrow a;
  typename B::Widened p;
  Third third;

  Softmax() = default;
  JAXGRAD_INLINE Softmax(const Arguments<typename B::T>& x, int64_t item, int feature)
      : a(x.a, x.features, item, feature), p(x.p, x.features, item, feature) {
    if constexpr (kGradient) third = {x.g, x.features, item, feature};
    if constexpr (!kGradient) third = {x.q, x.features, item, feature};
  }
  JAXGRAD_INLINE Fetched fetch(const Edge& e) const { return {a.fetch(e), p.fetch(e), third.fetch(e)}; }

  JAXGRAD_INLINE typename B::V value(const Fetched& f) const {
    if (kGradient) return a.widen(f.a) * (third.widen(f.third) - p.widen(f.p));
    return L::exp(a.widen(f.a) - p.widen(f.p)) * third.widen(f.third);
  }
};

// Writes the main result.
template <class L>
JAXGRAD_INLINE void store_result(const Arguments<typename L::T>& x, int64_t at, typename L::V value) {
  if (x.negate) value = typename L::V{} - value;
  x.out ? L::store(x.out + at, value) : L::store(x.wide_out + at, value);
}

template <class T>
JAXGRAD_INLINE bool is_plain_copy(const Arguments<T>& x) {
  return x.kind == Kind::kMessage && x.op == Op::kCopy && x.a.data && !x.a.spread;
}

// Calls f with the type of the term that a map over the edges computes.
template <class L, class F>
auto with_map_term(const Arguments<typename L::T>& x, F f) {
  if constexpr (!std::is_integral_v<typename L::T>) {
    if (x.kind == Kind::kSoftmax) return f(std::type_identity<Softmax<L, false>>{});
    if (x.kind == Kind::kSoftmaxGradient) return f(std::type_identity<Softmax<L, true>>{});
    if (x.kind != Kind::kMessage) return f(std::type_identity<Gradient<L>>{});
  }
  return f(std::type_identity<Message<L>>{});
}

}  // namespace jaxgrad::graph
