// Terms: a value on each edge, for a few neighbouring features. For both back ends.
//
// L supplies the storage type T, the number type V with its functions, and loads in two halves (fetch and widen), so
// that a schedule can have the loads of several edges under way at once.
#pragma once

#include "graph/arguments.h"

namespace jaxgrad::graph {

// As XLA divides: integers towards zero, and by zero to −1.
template <class T>
JAXGRAD_INLINE T quotient(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    if (b == 0 || b == -1) return b == 0 ? -1 : T(0 - std::make_unsigned_t<T>(a));
  }
  return a / b;
}

// A few features of an operand, in whichever row an edge picks.
template <class L, class U>
class Reader {
 public:
  using Fetched = typename L::template Fetched<U>;

  Reader() = default;
  JAXGRAD_INLINE Reader(const Operand<U>& x, const Features& features, int64_t item, int feature)
      : x_(&x), first_(x.data ? x.data + item * x.rows * x.width + features.offset(feature, x.strides) : nullptr) {}

  JAXGRAD_INLINE const U* row(uint32_t index) const { return first_ + uint64_t(index) * uint32_t(x_->width); }
  JAXGRAD_INLINE const U* address(const Edge& e) const {
    return row(x_->role == Role::kNeighbour ? e.neighbour : x_->role == Role::kOwn ? e.own : e.id);
  }

  JAXGRAD_INLINE bool exists() const { return x_->data; }
  JAXGRAD_INLINE Fetched fetch(const Edge& e) const { return exists() ? L::fetch(address(e), x_->spread) : Fetched{}; }
  JAXGRAD_INLINE typename L::V widen(const Fetched& x) const { return L::template widen<U>(x, x_->spread); }

  // For an operand that is known to exist, and whether it is spread.
  template <bool kSpread = false>
  static JAXGRAD_INLINE auto fetch_from(const U* address) {
    if constexpr (kSpread)
      return *address;
    else
      return L::fetch(address, false);
  }
  template <bool kSpread = false, class Raw>
  static JAXGRAD_INLINE auto widen_known(const Raw& x) {
    if constexpr (kSpread)
      return L::widen_one(x);
    else
      return L::template widen<U>(x, false);
  }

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

  // An aggregation calls this before a node's edges.
  JAXGRAD_INLINE void visit(int32_t) {}
};

// Message and Gradient serve every case. Copy, Product and Chosen are their commonest, with no choices left in the
// code: those would cost more than the loads.
template <class L>
struct Copy : TermBase<L> {
  using B = TermBase<L>;
  using Fetched = typename B::Narrow::Fetched;
  typename B::Narrow a;

  Copy() = default;
  JAXGRAD_INLINE Copy(const Arguments<typename B::T>& x, int64_t item, int feature)
      : a(x.a, x.features, item, feature) {}
  JAXGRAD_INLINE Fetched fetch(const Edge& e) const { return a.fetch_from(a.address(e)); }
  JAXGRAD_INLINE typename B::V value(const Fetched& f) const { return a.widen_known(f); }
};

template <class L, bool kSpread>
struct Product : TermBase<L> {
  using B = TermBase<L>;
  struct Fetched {
    typename B::Narrow::Fetched a;
    std::conditional_t<kSpread, typename B::T, typename B::Narrow::Fetched> b;
  };
  typename B::Narrow a, b;

  Product() = default;
  JAXGRAD_INLINE Product(const Arguments<typename B::T>& x, int64_t item, int feature)
      : a(x.a, x.features, item, feature), b(x.b, x.features, item, feature) {}
  JAXGRAD_INLINE Fetched fetch(const Edge& e) const {
    return {a.fetch_from(a.address(e)), b.template fetch_from<kSpread>(b.address(e))};
  }
  JAXGRAD_INLINE typename B::V value(const Fetched& f) const {
    return a.widen_known(f.a) * b.template widen_known<kSpread>(f.b);
  }
};

// g from the neighbours whose extreme, p, is this node's a. With kDivides, it is shared among q ties.
template <class L, bool kDivides>
struct Chosen : TermBase<L> {
  using B = TermBase<L>;
  struct Fetched {
    typename B::Narrow::Fetched g;
    typename B::Widened::Fetched extreme_and_ties[1 + kDivides];
  };
  typename B::Narrow a, g;
  typename B::Widened extreme, ties;
  typename B::V own;

  Chosen() = default;
  JAXGRAD_INLINE Chosen(const Arguments<typename B::T>& x, int64_t item, int feature)
      : a(x.a, x.features, item, feature), g(x.g, x.features, item, feature), extreme(x.p, x.features, item, feature) {
    if (kDivides) ties = {x.q, x.features, item, feature};
  }
  JAXGRAD_INLINE void visit(int32_t node) { own = a.widen_known(a.fetch_from(a.row(node))); }
  JAXGRAD_INLINE Fetched fetch(const Edge& e) const {
    Fetched f{g.fetch_from(g.row(e.neighbour)), {extreme.fetch_from(extreme.row(e.neighbour))}};
    if constexpr (kDivides) f.extreme_and_ties[1] = ties.fetch_from(ties.row(e.neighbour));
    return f;
  }
  JAXGRAD_INLINE typename B::V value(const Fetched& f) const {
    typename B::V share = g.widen_known(f.g);
    if constexpr (kDivides) share = L::divide(share, ties.widen_known(f.extreme_and_ties[1]));
    return L::where(own == extreme.widen_known(f.extreme_and_ties[0]), share, typename B::V{});
  }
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

}  // namespace jaxgrad::graph
