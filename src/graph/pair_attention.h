// Attention whose score is a sum over a head's features, on the same online softmax as GAT's:
//
//   score = bias + Σ_d multiplier · term(query, key + edge key)        message = value + edge value
//
// The term is a product, or for GATv2 the leaky relu of a sum. A reducer gives the schedule its features' share of each
// sum, and gets the head's total. Backward, a pass by sender works the weights out again. With δ = d_out · out, an
// edge's score gets weight · (dropout · d_out · message − δ). A product's queries get a sum of keys weighted by that,
// which gathers half as much as a pass by receiver. Only GATv2 needs one.
#pragma once

#include "common/pack.h"
#include "graph/attention.h"

namespace jaxgrad::graph {

// Callers pad a head to a power of two in this range, so that neighbouring lanes of one warp hold it.
inline constexpr int kLeastPairDepth = 4, kMostPairDepth = 128;

enum class PairPass : int64_t { kForward, kByReceiver, kBySender };

// A sender's two rows are its key and value, and a receiver's its query and d_out. GATv2's keys are its values too.
// `a` and `g` are the neighbours' two rows, and `slopes` is GATv2's.
//
// Forward, the results are the output and `head_stats`: the greatest score and the inverse sum. Backward, the main
// result is the gradient of the own first row. By receiver, `extra` has each node's part of the multipliers' gradient.
template <class T>
struct PairArguments : Arguments<T> {
  PairPass pass;
  const T *own_first, *own_second;   // [item, nodes, heads, depth]
  const T *edge_keys, *edge_values;  // [item, edges, heads, depth], or null
  const T* bias;                     // [item, edges, heads], or null
  const Wide<T>* multipliers;        // [item, heads, depth]. A product's are one scale
  const Wide<T>* receiver_stats;     // [item, receivers, heads, kHeadStats]: the forward pass's two, and δ
  // By sender. A masked edge's are not written.
  T *d_values, *d_edge_keys, *d_edge_values;
  Wide<T>*d_scores, *d_products;  // as `bias`; the second is the first times the scale

  bool has_edge_terms() const { return edge_keys || edge_values || bias || d_scores || this->dropout.seeds; }
};

template <class L>
struct ProductTerm {
  using V = typename L::V;
  static constexpr bool kHasValues = true;

  static JAXGRAD_INLINE V value(V query, V key, Wide<typename L::T>) { return query * key; }
  // The derivative by one operand.
  static JAXGRAD_INLINE V slope(V, V other, Wide<typename L::T>) { return other; }
};

template <class L>
struct LeakySumTerm {
  using V = typename L::V;
  static constexpr bool kHasValues = false;

  static JAXGRAD_INLINE V value(V query, V key, Wide<typename L::T> leak) {
    return (query + key) * slope(query, key, leak);
  }
  static JAXGRAD_INLINE V slope(V one, V other, Wide<typename L::T> leak) {
    return L::where(V{} > one + other, V{} + leak, V{} + 1);
  }
};

template <class L, class Term, PairPass kPass, bool kEdges>
class PairBase {
 public:
  using Lanes = L;
  using T = typename L::T;
  using Real = Wide<T>;
  using V = typename L::V;
  static constexpr bool kBackward = kPass != PairPass::kForward, kBySender = kPass == PairPass::kBySender;
  static constexpr int kHeadSums = 1 + kBackward;  // the score's, and d_out · message

 private:
  using Row = typename Reader<L, T>::Fetched;
  struct Nothing {};
  template <bool kExists, class U>
  using Maybe = std::conditional_t<kExists, U, Nothing>;
  struct alignas(16) Stats {
    Real highest, inverse, delta;
  };
  struct OnEdge {
    Row key, value;
    T bias;
  };
  static constexpr bool kGathersTwo = kBySender || Term::kHasValues;

 public:
  struct Fetched {
    Row first;
    [[no_unique_address]] Maybe<kGathersTwo, Row> second;
    [[no_unique_address]] Maybe<kBySender, Stats> stats;
    [[no_unique_address]] Maybe<kEdges, OnEdge> edge;
  };

  PairBase() = default;
  JAXGRAD_INLINE PairBase(const PairArguments<T>& x, int64_t item, int feature)
      : x_(&x),
        first_(x.a, x.features, item, feature),
        second_(x.g, x.features, item, feature),
        item_(item),
        feature_(feature),
        head_(feature / x.features.sizes[1]),
        group_(x.groups == 1 ? 0 : item / x.batch),
        leak_(Term::kHasValues ? 0 : x.slopes[group_]),
        multipliers_(multipliers_at(x.multipliers + item * x.features.count, feature)) {}

  JAXGRAD_INLINE void visit(int32_t node) {
    const int64_t at = row_at(x_->index.nodes, node);
    own_first_ = widen(L::fetch(x_->own_first + at, false));
    if (kBackward && (!kBySender || Term::kHasValues)) own_second_ = widen(L::fetch(x_->own_second + at, false));
    if (kPass == PairPass::kByReceiver) own_stats_ = stats_at(x_->index.nodes, node);
  }

  JAXGRAD_INLINE Fetched fetch(const Edge& e) const {
    Fetched f{first_.fetch_from(first_.row(e.neighbour))};
    if constexpr (kGathersTwo) f.second = second_.fetch_from(second_.row(e.neighbour));
    if constexpr (kBySender) f.stats = stats_at(x_->index.other_nodes, e.neighbour);
    if constexpr (kEdges) {
      const auto row = [&](const T* rows) { return rows ? L::fetch(rows + row_at(x_->edges, e.id), false) : Row{}; };
      f.edge = {row(x_->edge_keys), row(x_->edge_values), x_->bias ? x_->bias[head_at(x_->edges, e.id)] : T{}};
    }
    return f;
  }

  JAXGRAD_INLINE Pack<V, kHeadSums> head_terms(const Fetched& f) const {
    const Rows r = rows(f);
    return generate<kHeadSums>(
        [&](int i) { return i ? r.d_out * r.message : multipliers_ * Term::value(r.query, r.key, leak_); });
  }

 protected:
  struct Rows {
    V query, d_out, key, message;
  };

  JAXGRAD_INLINE Rows rows(const Fetched& f) const {
    const V first = widen(f.first);
    V second = first;
    if constexpr (kGathersTwo) second = widen(f.second);
    Rows r = kBySender ? Rows{first, second, own_first_, Term::kHasValues ? own_second_ : own_first_}
                       : Rows{own_first_, own_second_, first, second};
    if constexpr (kEdges) r.key = r.key + widen(f.edge.key), r.message = r.message + widen(f.edge.value);
    return r;
  }

  static JAXGRAD_INLINE Real score(const Fetched& f, Real sum) {
    if constexpr (kEdges) sum += L::widen_one(f.edge.bias);
    return sum;
  }

  JAXGRAD_INLINE Stats stats(const Fetched& f) const {
    if constexpr (kBySender) {
      return f.stats;
    } else {
      return own_stats_;
    }
  }

  JAXGRAD_INLINE Real dropped(Real weight, const Edge& e) const {
    if (!kEdges || !x_->dropout.seeds) return weight;
    return drop_edge(*x_, group_, x_->dropout.starts[item_].value() + head_, e, weight);
  }

  JAXGRAD_INLINE bool leads_head() const { return feature_ == head_ * x_->features.sizes[1]; }
  JAXGRAD_INLINE int64_t row_at(int64_t rows, int32_t row) const {
    return (item_ * rows + row) * x_->features.count + feature_;
  }
  JAXGRAD_INLINE int64_t head_at(int64_t rows, int32_t row) const {
    return (item_ * rows + row) * x_->features.sizes[0] + head_;
  }

 private:
  static JAXGRAD_INLINE V multipliers_at(const Real* row, int feature) {
    return Term::kHasValues ? V{} + *row : L::template widen<Real>(L::fetch(row + feature, false), false);
  }
  static JAXGRAD_INLINE V widen(const Row& row) { return Reader<L, T>::widen_known(row); }
  JAXGRAD_INLINE Stats stats_at(int64_t rows, int32_t row) const {
    return *reinterpret_cast<const Stats*>(x_->receiver_stats + head_at(rows, row) * kHeadStats);
  }

 protected:
  const PairArguments<T>* x_;
  Reader<L, T> first_, second_;
  int64_t item_;
  int feature_, head_, group_;
  Real leak_;
  V multipliers_, own_first_ = {}, own_second_ = {};
  Stats own_stats_ = {};
};

template <class L, class Term, bool kEdges>
struct PairAttention : PairBase<L, Term, PairPass::kForward, kEdges> {
  using B = PairBase<L, Term, PairPass::kForward, kEdges>;
  using B::B;
  using Real = typename B::Real;
  struct State {
    typename L::V sum;
    Real highest, total;
  };

  static JAXGRAD_INLINE State empty() { return {typename L::V{}, kLowest<Real>, 0}; }

  JAXGRAD_INLINE void add(State& s, const typename B::Fetched& f, const Edge& e, Pack<Real, 1> sums) const {
    merge(s, {this->rows(f).message * this->dropped(1, e), this->score(f, sums[0]), 1});
  }

  static JAXGRAD_INLINE void merge(State& s, const State& other) {
    Real mine, theirs;
    raise_maximum<ScalarMath>(s.highest, other.highest, mine, theirs);
    s.sum = s.sum * mine + other.sum * theirs, s.total = s.total * mine + other.total * theirs;
  }

  JAXGRAD_INLINE void finish(const PairArguments<typename L::T>& x, const Target& to, const State& s) const {
    const Real inverse = inverse_or_zero<ScalarMath>(s.total);
    store_result<L>(x, to.at(x.features), s.sum * inverse);
    if (!x.head_stats || !this->leads_head()) return;
    Real* stats = x.head_stats + (to.row * x.features.sizes[0] + this->head_) * kHeadStats;
    stats[0] = s.highest, stats[1] = inverse, stats[2] = stats[3] = 0;
  }
};

template <class L, class Term, PairPass kPass, bool kEdges>
struct PairGradient : PairBase<L, Term, kPass, kEdges> {
  using B = PairBase<L, Term, kPass, kEdges>;
  using B::B, B::kBySender, B::x_;
  using Real = typename B::Real;
  using V = typename L::V;
  struct State {
    V d_first;
    V other;  // the gradient of the values, or by receiver of the multipliers
  };

  static JAXGRAD_INLINE State empty() { return {V{}, V{}}; }

  JAXGRAD_INLINE void add(State& s, const typename B::Fetched& f, const Edge& e, Pack<Real, 2> sums) const {
    const auto r = this->rows(f);
    const auto stats = this->stats(f);
    const Real weight = exponential(this->score(f, sums[0]) - stats.highest) * stats.inverse,
               kept = this->dropped(weight, e), d_score = kept * sums[1] - weight * stats.delta;
    const V d_term = this->multipliers_ * d_score, d_key = d_term * Term::slope(r.key, r.query, this->leak_);
    if constexpr (kBySender) {
      merge(s, {d_key, r.d_out * kept});
      if (kEdges && x_->d_edge_keys) L::store(x_->d_edge_keys + this->row_at(x_->edges, e.id), d_key);
      if (kEdges && x_->d_edge_values) L::store(x_->d_edge_values + this->row_at(x_->edges, e.id), r.d_out * kept);
      if (!Term::kHasValues || !this->leads_head()) return;
      if (kEdges && x_->d_scores) x_->d_scores[this->head_at(x_->edges, e.id)] = d_score;
      x_->d_products[this->head_at(x_->edges, e.id)] = d_term[0];
    } else {
      merge(s, {d_term * Term::slope(r.query, r.key, this->leak_), Term::value(r.query, r.key, this->leak_) * d_score});
    }
  }

  static JAXGRAD_INLINE void merge(State& s, const State& other) {
    s.d_first = s.d_first + other.d_first, s.other = s.other + other.other;
  }

  JAXGRAD_INLINE void finish(const PairArguments<typename L::T>& x, const Target& to, const State& s) const {
    const int64_t at = to.at(x.features);
    store_result<L>(x, at, kBySender && !Term::kHasValues ? s.d_first + s.other : s.d_first);
    if (kBySender && Term::kHasValues) L::store(x.d_values + at, s.other);
    if (!kBySender && x.extra) L::store(x.extra + at, s.other);
  }
};

// Calls f with the type of the reducer that serves the arguments.
template <class L, class F>
auto with_reducer(const PairArguments<typename L::T>& x, F f) {
  const auto with = [&]<class Term, bool kEdges>() {
    if (x.pass == PairPass::kForward) return f(std::type_identity<PairAttention<L, Term, kEdges>>{});
    if constexpr (!Term::kHasValues) {
      if (x.pass == PairPass::kByReceiver)
        return f(std::type_identity<PairGradient<L, Term, PairPass::kByReceiver, kEdges>>{});
    }
    return f(std::type_identity<PairGradient<L, Term, PairPass::kBySender, kEdges>>{});
  };
  const auto with_term = [&]<class Term>() {
    return x.has_edge_terms() ? with.template operator()<Term, true>() : with.template operator()<Term, false>();
  };
  return x.slopes ? with_term.template operator()<LeakySumTerm<L>>() : with_term.template operator()<ProductTerm<L>>();
}

}  // namespace jaxgrad::graph
