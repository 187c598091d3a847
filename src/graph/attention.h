// Graph attention as two reducers, with features (heads, depth). Neither sums over features, so neither needs a value
// for each edge, nor its lanes to talk.
//
// With weights w = softmax(leaky_relu(z)) and δ = g · out, an edge's z gets w · slope · (dropout · g · v − δ).
// For a sender, v is fixed: the backward pass sums w · slope · dropout · g and w · slope · δ, and JAX takes the
// product. For a receiver, g is fixed, and the sum would be 0 at slope 1: so the forward pass also sums over the edges
// with z < 0.
#pragma once

#include "graph/reducers.h"

namespace jaxgrad::graph {

struct ScalarMath {
  template <class Real>
  static JAXGRAD_INLINE Real where(bool mask, Real a, Real b) {
    return mask ? a : b;
  }
  template <class Real>
  static JAXGRAD_INLINE Real exp(Real x) {
    return exponential(x);
  }
};

// `position` is that of the head's first edge in the mask.
template <class T>
JAXGRAD_INLINE Wide<T> drop_edge(const Arguments<T>& x, int group, uint64_t position, const Edge& e, Wide<T> weight) {
  return DropoutMask(x.dropout.seeds[group]).keeps(position + e.id * x.mask_stride) ? weight * x.dropout.scales[group]
                                                                                    : 0;
}

// b holds the senders' scores, and p the receivers': alone going forward, and going backward first of kHeadStats
// values, before the softmax's greatest score and inverse sum, and δ.
template <class L, bool kDrops>
class AttentionBase : public TermBase<L> {
 public:
  using T = typename L::T;
  using Real = Wide<T>;

  AttentionBase() = default;
  JAXGRAD_INLINE AttentionBase(const Arguments<T>& x, const Operand<T>& rows, int64_t item, int feature)
      : rows_(rows, x.features, item, feature),
        senders_(x.b, x.features, item, feature),
        receivers_(x.p, x.features, item, feature),
        x_(&x),
        group_(x.groups == 1 ? 0 : item / x.batch),
        head_(feature / x.features.sizes[1]),
        slope_(x.slopes[group_]),
        position_(kDrops ? x.dropout.starts[item].value() + head_ : 0) {}

 protected:
  JAXGRAD_INLINE auto neighbours_row(const Edge& e) const { return rows_.fetch_from(rows_.row(e.neighbour)); }

  JAXGRAD_INLINE Real activate(Real z) const { return z >= 0 || z < kLowest<Real> ? z : z * slope_; }

  JAXGRAD_INLINE Real dropped(Real weight, const Edge& e) const {
    return kDrops ? drop_edge(*x_, group_, position_, e, weight) : weight;
  }

  // Null for all but the first features of a head.
  JAXGRAD_INLINE Real* head_stats(const Target& to) const {
    const bool writes = x_->head_stats && to.feature == head_ * x_->features.sizes[1];
    return writes ? x_->head_stats + (to.row * x_->features.sizes[0] + head_) * kHeadStats : nullptr;
  }

  Reader<L, T> rows_, senders_;
  Reader<L, Real> receivers_;
  const Arguments<T>* x_;
  int group_, head_;
  Real slope_, own_score_;
  uint64_t position_;
};

// Results: the output; in `extra`, its part from the edges with z < 0; in `head_stats`, the
// greatest score, the inverse sum and the weight of those edges.
template <class L, bool kDrops>
struct Attention : AttentionBase<L, kDrops> {
  using T = typename L::T;
  using Real = Wide<T>;
  using V = typename L::V;
  struct Fetched {
    typename Reader<L, T>::Fetched value;
    T sender;
  };
  struct State {
    V all, negative;
    Real highest, total, negative_total;
  };

  Attention() = default;
  JAXGRAD_INLINE Attention(const Arguments<T>& x, int64_t item, int feature)
      : AttentionBase<L, kDrops>(x, x.a, item, feature) {}

  static JAXGRAD_INLINE State empty() { return {V{}, V{}, kLowest<Real>, 0, 0}; }

  JAXGRAD_INLINE void visit(int32_t node) { this->own_score_ = *this->receivers_.row(node); }

  JAXGRAD_INLINE Fetched fetch(const Edge& e) const {
    return {this->neighbours_row(e), *this->senders_.row(e.neighbour)};
  }

  JAXGRAD_INLINE void add(State& s, const Fetched& f, const Edge& e) const {
    const Real z = L::widen_one(f.sender) + this->own_score_;
    Real factor, weight;
    raise_maximum<ScalarMath>(s.highest, this->activate(z), factor, weight);
    const Real kept = this->dropped(weight, e);
    const V value = this->rows_.widen_known(f.value);
    s.all = s.all * factor + value * kept, s.total = s.total * factor + weight;
    s.negative = s.negative * factor + value * (z < 0 ? kept : 0),
    s.negative_total = s.negative_total * factor + (z < 0 ? weight : 0);
  }

  static JAXGRAD_INLINE void merge(State& s, const State& other) {
    Real mine, theirs;
    raise_maximum<ScalarMath>(s.highest, other.highest, mine, theirs);
    s.all = s.all * mine + other.all * theirs, s.negative = s.negative * mine + other.negative * theirs;
    s.total = s.total * mine + other.total * theirs,
    s.negative_total = s.negative_total * mine + other.negative_total * theirs;
  }

  JAXGRAD_INLINE void finish(const Arguments<T>& x, const Target& to, const State& s) const {
    const Real inverse = inverse_or_zero<ScalarMath>(s.total);
    store_result<L>(x, to.at(x.features), s.all * inverse);
    if (x.extra) L::store(x.extra + to.at(x.features), s.negative * inverse);
    if (Real* stats = this->head_stats(to))
      stats[0] = s.highest, stats[1] = inverse, stats[2] = s.negative_total * inverse, stats[3] = 0;
  }
};

// Results: the values' gradient; in `extra`, Σ w · slope · dropout · g; first in `head_stats`, Σ w · slope · δ.
template <class L, bool kDrops>
struct AttentionGradient : AttentionBase<L, kDrops> {
  using T = typename L::T;
  using Real = Wide<T>;
  using V = typename L::V;
  struct alignas(16) Receiver {
    Real score, highest, inverse, delta;
  };
  struct Fetched {
    typename Reader<L, T>::Fetched g;
    Receiver receiver;
  };
  struct State {
    V d_value, sloped;
    Real sloped_delta;
  };

  AttentionGradient() = default;
  JAXGRAD_INLINE AttentionGradient(const Arguments<T>& x, int64_t item, int feature)
      : AttentionBase<L, kDrops>(x, x.g, item, feature) {}

  static JAXGRAD_INLINE State empty() { return {V{}, V{}, 0}; }

  JAXGRAD_INLINE void visit(int32_t node) { this->own_score_ = L::widen_one(*this->senders_.row(node)); }

  JAXGRAD_INLINE Fetched fetch(const Edge& e) const {
    return {this->neighbours_row(e), *reinterpret_cast<const Receiver*>(this->receivers_.row(e.neighbour))};
  }

  JAXGRAD_INLINE void add(State& s, const Fetched& f, const Edge& e) const {
    const Real z = this->own_score_ + f.receiver.score, slope = z < 0 ? this->slope_ : 1;
    const Real weight = exponential(this->activate(z) - f.receiver.highest) * f.receiver.inverse,
               kept = this->dropped(weight, e);
    const V g = this->rows_.widen_known(f.g);
    merge(s, {g * kept, g * (kept * slope), weight * slope * f.receiver.delta});
  }

  static JAXGRAD_INLINE void merge(State& s, const State& other) {
    s.d_value = s.d_value + other.d_value, s.sloped = s.sloped + other.sloped, s.sloped_delta += other.sloped_delta;
  }

  JAXGRAD_INLINE void finish(const Arguments<T>& x, const Target& to, const State& s) const {
    store_result<L>(x, to.at(x.features), s.d_value);
    if (x.extra) L::store(x.extra + to.at(x.features), s.sloped);
    if (Real* stats = this->head_stats(to)) stats[0] = s.sloped_delta, stats[1] = stats[2] = stats[3] = 0;
  }
};

}  // namespace jaxgrad::graph
