// Reducers: how a node's edges become its result, for a few neighbouring features. For both back ends.
//
// A schedule folds each run of edges into a State with add(), merges the runs in a fixed order, and calls finish().
// If a reducer has kHeadSums, add() also gets the sums of its head_terms() over the last feature axis.
#pragma once

#include <cmath>
#include <limits>

#include "graph/terms.h"

namespace jaxgrad::graph {

template <class Reducer>
concept SumsHeads = requires { Reducer::kHeadSums; };

// Where a result goes: `row` counts (item, node).
struct Target {
  int64_t row;
  int feature, degree;

  JAXGRAD_INLINE int64_t at(const Features& features) const { return row * features.count + feature; }
};

template <class Term>
struct Sum : Term {
  using L = typename Term::Lanes;
  using State = typename Term::V;
  using Term::Term;

  static JAXGRAD_INLINE State empty() { return State{}; }
  JAXGRAD_INLINE void add(State& s, const typename Term::Fetched& f, const Edge&) const { s = s + this->value(f); }
  static JAXGRAD_INLINE void merge(State& s, const State& other) { s = s + other; }

  JAXGRAD_INLINE void finish(const Arguments<typename L::T>& x, const Target& to, const State& s) const {
    const bool divides = x.reduce == Reduce::kMean && to.degree > 0;
    store_result<L>(x, to.at(x.features), divides ? s / Wide<typename L::T>(to.degree) : s);
  }
};

// The max, or the min as the max of the negatives. Saves the count of ties in `extra`.
template <class Term>
struct Extreme : Term {
  using L = typename Term::Lanes;
  using V = typename Term::V;
  using Real = Wide<typename L::T>;
  struct State {
    V best, ties;
  };
  Real sign;

  Extreme() = default;
  JAXGRAD_INLINE Extreme(const Arguments<typename L::T>& x, int64_t item, int feature)
      : Term(x, item, feature), sign(x.reduce == Reduce::kMax ? 1 : -1) {}

  static JAXGRAD_INLINE State empty() { return {V{} - Real(INFINITY), V{}}; }
  JAXGRAD_INLINE void add(State& s, const typename Term::Fetched& f, const Edge&) const {
    merge(s, {sign * this->value(f), V{} + 1});
  }

  // A NaN compares false to everything: it replaces the best, and is then never replaced.
  static JAXGRAD_INLINE void merge(State& s, const State& other) {
    const auto wins = other.best > s.best;
    s.ties = L::where(wins, other.ties, L::where(other.best == s.best, s.ties + other.ties, s.ties));
    s.best = L::where(other.best == other.best, L::where(wins, other.best, s.best), other.best);
  }

  JAXGRAD_INLINE void finish(const Arguments<typename L::T>& x, const Target& to, const State& s) const {
    store_result<L>(x, to.at(x.features), L::where(V{} + Real(to.degree) > 0, sign * s.best, V{}));
    if (x.extra) L::store(x.extra + to.at(x.features), s.ties);
  }
};

// Integers have no gradient, and so no ties to count. The min is the max of the complements.
template <class Term, bool kMin>
struct IntegerExtreme : Term {
  using L = typename Term::Lanes;
  using T = typename L::T;
  using State = typename Term::V;
  using Term::Term;

  static JAXGRAD_INLINE State empty() { return State{} + std::numeric_limits<T>::lowest(); }
  JAXGRAD_INLINE void add(State& s, const typename Term::Fetched& f, const Edge&) const {
    merge(s, flipped(this->value(f)));
  }
  static JAXGRAD_INLINE void merge(State& s, const State& other) { s = L::where(other > s, other, s); }

  JAXGRAD_INLINE void finish(const Arguments<T>& x, const Target& to, const State& s) const {
    store_result<L>(x, to.at(x.features), to.degree > 0 ? flipped(s) : State{});
  }

 private:
  static JAXGRAD_INLINE State flipped(State x) { return kMin ? T(-1) - x : x; }
};

// The softmax's running maximum starts at the lowest finite number, so that a score of −∞ gets weight 0 and no NaN.
template <class Real>
inline constexpr Real kLowest = std::numeric_limits<Real>::lowest();

// Raises a running maximum to cover `score`, and gives the factors for what was summed so far and for what is new.
template <class M, class V>
JAXGRAD_INLINE void raise_maximum(V& highest, V score, V& old_factor, V& new_factor) {
  const auto rises = score > highest;
  const V smaller = M::exp(M::where(rises, highest - score, score - highest)), one = V{} + 1;
  old_factor = M::where(rises, smaller, one), new_factor = M::where(rises, one, smaller);
  highest = M::where(rises, score, highest);
}

template <class M, class V>
JAXGRAD_INLINE V inverse_or_zero(V total) {
  return M::where(total == 0, V{}, 1 / total);
}

// The greatest score, and in `extra` the inverse of the sum of exp(score − greatest).
template <class L>
struct SoftmaxSums : Message<L> {
  using V = typename L::V;
  struct State {
    V highest, total;
  };
  using Message<L>::Message;

  static JAXGRAD_INLINE State empty() { return {V{} + kLowest<Wide<typename L::T>>, V{}}; }
  JAXGRAD_INLINE void add(State& s, const typename Message<L>::Fetched& f, const Edge&) const {
    merge(s, {this->a.widen(f.a), V{} + 1});
  }

  static JAXGRAD_INLINE void merge(State& s, const State& other) {
    V old_factor, new_factor;
    raise_maximum<L>(s.highest, other.highest, old_factor, new_factor);
    s.total = s.total * old_factor + other.total * new_factor;
  }

  JAXGRAD_INLINE void finish(const Arguments<typename L::T>& x, const Target& to, const State& s) const {
    store_result<L>(x, to.at(x.features), s.highest);
    if (x.extra) L::store(x.extra + to.at(x.features), inverse_or_zero<L>(s.total));
  }
};

}  // namespace jaxgrad::graph
