#include "common/cpu/simd.h"
#include "graph/choice.h"
#include "graph/launch.h"

namespace jaxgrad::graph {
namespace {

// A lone float fills a small vector. GCC would keep a vector of one in memory, and branch at each choice.
template <class Storage, int kBytes,
          class S = cpu::Simd<Storage, std::is_integral_v<Storage> ? kBytes : greater(kBytes, 16)>>
struct Lanes : S {
  static constexpr int kCount = kBytes / sizeof(Storage);
  using T = Storage;
  using V = typename S::V;
  template <class>
  using Fetched = V;

  static JAXGRAD_INLINE V fetch(const T* from, bool spread) {
    return kCount == 1 || spread ? *from - V{} : S::load(from);
  }
  static JAXGRAD_INLINE void store(T* to, V x) { kCount == 1 ? void(*to = x[0]) : S::store(to, x); }
  static JAXGRAD_INLINE T sum(V x) { return kCount == 1 ? x[0] : S::sum(x); }
  template <class>
  static JAXGRAD_INLINE V widen(V x, bool) {
    return x;
  }
  static JAXGRAD_INLINE T widen_one(T x) { return x; }
  static JAXGRAD_INLINE V divide(V a, V b) {
    if constexpr (std::is_integral_v<T>) return V{quotient(a[0], b[0])};
    return a / b;
  }
};

// Calls f with the widest lanes that fit in the innermost axis.
template <class T, class F>
void with_lanes(const Features& features, F f) {
  if constexpr (!std::is_integral_v<T>) {
    const int64_t bytes = features.sizes[features.innermost] * sizeof(T);
    constexpr int kWidest = cpu::vector_bytes(cpu::kIsa);
    if (kWidest > 16 && bytes >= kWidest) return f(Lanes<T, kWidest>{});
    if (bytes >= 16) return f(Lanes<T, 16>{});
  }
  f(Lanes<T, sizeof(T)>{});
}

// Vectors that cover `count` features in rows of `size`. The last of a row steps back over its neighbour to fit.
class Cover {
 public:
  Cover(int count, int size, int lanes)
      : size_(size), lanes_(lanes), a_row_(ceil_div(int64_t(size), lanes)), vectors_(count / size * a_row_) {}

  int vectors() const { return vectors_; }
  int first(int v) const { return v / a_row_ * size_ + lesser(v % a_row_ * lanes_, size_ - lanes_); }
  int overlap(int v) const { return greater(v % a_row_ * lanes_ - (size_ - lanes_), 0); }

 private:
  int size_, lanes_, a_row_, vectors_;
};

// Asks for the rows of neighbours before their edges are reached, if there are too many to be in the cache.
template <class U>
class Warmer {
 public:
  Warmer(const Operand<U>& x, int64_t item, int first, int last) : width_(x.width) {
    constexpr int64_t kCachedBytes = 1 << 20;
    if (!x.data || x.role != Role::kNeighbour || last >= x.width || x.rows * x.width * sizeof(U) <= kCachedBytes)
      return;
    first_ = x.data + item * x.rows * x.width + first, bytes_ = (last + 1 - first) * sizeof(U);
  }

  bool wanted() const { return bytes_; }

  void warm(int32_t neighbour) const {
    if (!wanted()) return;
    const uintptr_t from = uintptr_t(first_ + neighbour * width_);
    for (uintptr_t line = from & -64; line < from + bytes_; line += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(line));
      asm volatile("");  // or GCC takes the function for one without effect, and drops it
    }
  }

 private:
  const U* first_ = nullptr;
  int64_t width_, bytes_ = 0;
};

// Takes some nodes of one item through a few vectors of features, whose states stay in registers, or through
// one head of up to kVectors, if the reducer sums over it.
// Inlined, its many variants would make one function that takes minutes to compile.
template <class Reducer, int kVectors, class T, template <class> class AnyArguments>
[[gnu::noinline]] JAXGRAD_ISA_ENTRY void aggregate_tile(const AnyArguments<T>& shared, const Cover& cover, int64_t item,
                                                        int32_t begin, int32_t end, int vector) {
  const AnyArguments<T> a = shared;  // which no store can then be taken to change
  constexpr int kAhead = 16;
  constexpr int kRun = 1024;  // edges summed on their own, which keeps a hub's rounding error down
  using State = typename Reducer::State;
  const int count = SumsHeads<Reducer> ? a.features.sizes[1] / Reducer::Lanes::kCount : kVectors;
  const auto each = [&](auto f) {
    if constexpr (SumsHeads<Reducer>) {
      for (int v = 0; v < count; ++v) f(v);
    } else {
      JAXGRAD_UNROLL
      for (int v = 0; v < kVectors; ++v) f(v);
    }
  };
  int firsts[kVectors];  // past the last vector, it is repeated
  Reducer reducers[kVectors];
  each(
      [&](int v) { reducers[v] = Reducer(a, item, firsts[v] = cover.first(lesser(vector + v, cover.vectors() - 1))); });

  const Segments segments(a, item / a.batch);
  const int64_t last_edge = a.edges - 1;
  const int last = firsts[count - 1] + Reducer::Lanes::kCount - 1;
  const Warmer<T> warmers[] = {
      {a.a, item, firsts[0], last}, {a.g, item, firsts[0], last}, {a.p, item, firsts[0], last}};
  const bool warms = warmers[0].wanted() || warmers[1].wanted() || warmers[2].wanted();

  for (int32_t node = begin; node < end; ++node) {
    const int64_t start = segments.begin(node), stop = segments.end(node);
    const auto fold = [&](State* states, int64_t from) {
      each([&](int v) { states[v] = Reducer::empty(); });
      for (int64_t position = from; position < lesser(from + kRun, stop); ++position) {
        if (warms) {
          const int32_t later = segments.edge(node, lesser(position + kAhead, last_edge)).neighbour;
          for (const Warmer<T>& warmer : warmers) warmer.warm(later);
        }
        const Edge e = segments.edge(node, position);
        if constexpr (SumsHeads<Reducer>) {
          Pack<typename Reducer::V, Reducer::kHeadSums> terms = {};
          each([&](int v) { terms = terms + reducers[v].head_terms(reducers[v].fetch(e)); });
          const auto sums = generate<Reducer::kHeadSums>([&](int i) { return Reducer::Lanes::sum(terms[i]); });
          each([&](int v) { reducers[v].add(states[v], reducers[v].fetch(e), e, sums); });
        } else {
          each([&](int v) { reducers[v].add(states[v], reducers[v].fetch(e), e); });
        }
      }
    };
    State total[kVectors], run[kVectors];
    each([&](int v) { reducers[v].visit(node); });
    fold(total, start);
    for (int64_t from = start + kRun; from < stop; from += kRun) {
      fold(run, from);
      each([&](int v) { Reducer::merge(total[v], run[v]); });
    }
    each([&](int v) { reducers[v].finish(a, {item * a.index.nodes + node, firsts[v], int(stop - start)}, total[v]); });
  }
}

constexpr int kMapBlock = 32;

// Takes a block of edges through one output feature, or a vector of them.
template <class Term, class T>
void map_block(const Arguments<T>& a, const Cover& summed, int64_t item, int64_t begin, int count, int output) {
  using L = typename Term::Lanes;
  using V = typename L::V;
  const Features& features = a.features;
  const int64_t graph = item / a.batch * a.edges + begin;
  V sums[kMapBlock], lane = {};
  for (int i = 0; i < count; ++i) sums[i] = V{};
  for (int i = 0; i < L::kCount; ++i) lane[i] = i;
  for (int v = 0; v < summed.vectors(); ++v) {
    const Term term(a, item, output * features.summed + summed.first(v));
    const auto is_new = lane >= T(summed.overlap(v));
    for (int i = 0; i < count; ++i) {
      const Edge e{a.neighbours[graph + i], a.owners[graph + i], int32_t(begin + i)};
      if (a.is_real(e)) sums[i] += L::where(is_new, term.value(term.fetch(e)), V{});
    }
  }
  for (int i = 0; i < count; ++i) {
    const int64_t at = (item * a.edges + begin + i) * (features.count / features.summed) + output;
    features.sums_innermost()
        ? store_result<Lanes<T, sizeof(T)>>(a, at, typename Lanes<T, sizeof(T)>::V{L::sum(sums[i])})
        : store_result<L>(a, at, sums[i]);
  }
}

// Calls f(item, first, end) for each item's part of a range of rows.
template <class F>
void by_item(int64_t begin, int64_t end, int64_t rows, F f) {
  for (int64_t item = begin / rows; item * rows < end; ++item)
    f(item, greater<int64_t>(begin - item * rows, 0), lesser(end - item * rows, rows));
}

template <class L, class AnyArguments>
void aggregate_in(const AnyArguments& a, int64_t begin, int64_t end) {
  constexpr int64_t kTileEdges = 512;  // so that a row's first vectors leave its page in the TLB for the next
  const int64_t tile = ceil_div(kTileEdges, 1 + a.edges / a.index.nodes);
  const int innermost = a.features.sizes[a.features.innermost];
  const Cover cover(a.features.count, innermost, L::kCount);
  with_reducer<L>(a, [&]<class Reducer>(std::type_identity<Reducer>) {
    by_item(begin, end, a.index.nodes, [&](int64_t item, int64_t first, int64_t stop) {
      for (; first < stop; first += tile) {
        const int64_t last = lesser(first + tile, stop);
        for (int v = 0; v < cover.vectors(); v += SumsHeads<Reducer> ? innermost / L::kCount : 4) {
          if constexpr (SumsHeads<Reducer>) {
            aggregate_tile<Reducer, kMostPairDepth / L::kCount>(a, cover, item, first, last, v);
          } else {
            cover.vectors() - v > 2 ? aggregate_tile<Reducer, 4>(a, cover, item, first, last, v)
                                    : aggregate_tile<Reducer, 2>(a, cover, item, first, last, v);
          }
        }
      }
    });
  });
}

}  // namespace

template <cpu::Isa, class T>
JAXGRAD_ISA_ENTRY void aggregate_rows(const Arguments<T>& a, int64_t begin, int64_t end) {
  with_lanes<T>(a.features, [&]<class L>(L) { aggregate_in<L>(a, begin, end); });
}

template <cpu::Isa, class T>
JAXGRAD_ISA_ENTRY void aggregate_rows(const PairArguments<T>& a, int64_t begin, int64_t end) {
  with_lanes<T>(a.features, [&]<class L>(L) {
    if constexpr (L::kCount > 1) aggregate_in<L>(a, begin, end);
  });
}

template <cpu::Isa, class T>
JAXGRAD_ISA_ENTRY void map_rows(const Arguments<T>& a, int64_t begin, int64_t end) {
  const Features& features = a.features;
  with_lanes<T>(features, [&]<class L>(L) {
    const auto cover = [&](int count, bool in_vectors) {
      return in_vectors ? Cover(count, features.sizes[features.innermost], L::kCount) : Cover(count, 1, 1);
    };
    const Cover outputs = cover(features.count / features.summed, !features.sums_innermost());
    const Cover summed = cover(features.summed, features.sums_innermost());
    with_map_term<L>(a, [&]<class Term>(std::type_identity<Term>) {
      by_item(begin, end, a.edges, [&](int64_t item, int64_t first, int64_t stop) {
        for (; first < stop; first += kMapBlock) {
          for (int v = 0; v < outputs.vectors(); ++v)
            map_block<Term>(a, summed, item, first, lesser<int64_t>(kMapBlock, stop - first), outputs.first(v));
        }
      });
    });
  });
}

template void aggregate_rows<cpu::kIsa>(const PairArguments<float>&, int64_t, int64_t);
template void aggregate_rows<cpu::kIsa>(const PairArguments<double>&, int64_t, int64_t);
#define JAXGRAD_INSTANTIATE(T)                                                    \
  template void aggregate_rows<cpu::kIsa>(const Arguments<T>&, int64_t, int64_t); \
  template void map_rows<cpu::kIsa>(const Arguments<T>&, int64_t, int64_t);
JAXGRAD_INSTANTIATE(float) JAXGRAD_INSTANTIATE(double) JAXGRAD_INSTANTIATE(int32_t) JAXGRAD_INSTANTIATE(int64_t)

}  // namespace jaxgrad::graph
