#include "common/cpu/simd.h"
#include "graph/choice.h"
#include "graph/launch.h"

namespace jaxgrad::graph {
namespace {

template <class Storage, int kBytes>
struct Lanes : cpu::Simd<Storage, kBytes> {
  using T = Storage;
  using S = cpu::Simd<T, kBytes>;
  using V = typename S::V;
  template <class>
  using Fetched = V;

  static JAXGRAD_INLINE V fetch(const T* from, bool spread) { return spread ? *from - V{} : S::load(from); }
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

// Calls f with the widest lanes that divide the innermost axis.
template <class T, class F>
void with_lanes(const Features& features, F f) {
  if constexpr (!std::is_integral_v<T>) {
    const int bytes = features.sizes[features.innermost] % 16 * sizeof(T);
    if (bytes % cpu::vector_bytes(cpu::kIsa) == 0) return f(Lanes<T, cpu::vector_bytes(cpu::kIsa)>{});
    if (bytes % 16 == 0) return f(Lanes<T, 16>{});
  }
  f(Lanes<T, sizeof(T)>{});
}

// Asks for the part of a neighbour's row that a later edge will read.
template <class U>
void warm(const Operand<U>& x, int64_t item, const Edge& e, int first, int count) {
  if (!x.data || x.role != Role::kNeighbour || first >= x.width) return;
  const U* row = x.data + (item * x.rows + e.neighbour) * x.width;
  for (int i = first; i < lesser(first + count, x.width); i += 64 / sizeof(U)) {
    __builtin_prefetch(row + i);
    asm volatile("");  // or GCC takes the function for one without effect, and drops it
  }
}

// Takes the nodes of one item through a block of features, whose states stay in L1 while whole rows stream past.
template <class Reducer, int kVectors, class T>
void aggregate_block(const Arguments<T>& a, int64_t item, int32_t begin, int32_t end, int first) {
  constexpr int kCount = Reducer::Lanes::kCount, kAhead = 8;
  constexpr int kRun = 1024;  // edges summed on their own, which keeps a hub's rounding error down
  const int vectors = lesser(kVectors, (a.features.count - first) / kCount);
  const Segments segments(a, item / a.batch);
  const int64_t last = segments.end(end - 1);
  Reducer reducers[kVectors];
  for (int v = 0; v < vectors; ++v) reducers[v] = Reducer(a, item, first + v * kCount);

  for (int32_t node = begin; node < end; ++node) {
    typename Reducer::State total[kVectors], run[kVectors];
    const int64_t start = segments.begin(node), stop = segments.end(node);
    for (int v = 0; v < vectors; ++v) total[v] = Reducer::empty(), reducers[v].visit(node);
    for (int64_t from = start; from < stop; from += kRun) {
      for (int v = 0; v < vectors; ++v) run[v] = Reducer::empty();
      for (int64_t position = from; position < lesser(from + kRun, stop); ++position) {
        const Edge e = segments.edge(node, position), later = segments.edge(node, lesser(position + kAhead, last - 1));
        warm(a.a, item, later, first, vectors * kCount), warm(a.g, item, later, first, vectors * kCount);
        warm(a.p, item, later, first, vectors * kCount);
        for (int v = 0; v < vectors; ++v) reducers[v].add(run[v], reducers[v].fetch(e), e);
      }
      for (int v = 0; v < vectors; ++v) Reducer::merge(total[v], run[v]);
    }
    for (int v = 0; v < vectors; ++v)
      reducers[v].finish(a, {item * a.index.nodes + node, first + v * kCount, int(stop - start)}, total[v]);
  }
}

constexpr int kMapBlock = 32;

// Takes a block of edges through one output feature, or a vector of them.
template <class Term, class T>
void map_block(const Arguments<T>& a, int64_t item, int64_t begin, int count, int output) {
  using L = typename Term::Lanes;
  const Features& features = a.features;
  const bool sums_lanes = features.sums_innermost();
  const int64_t graph = item / a.batch * a.edges + begin;
  typename L::V sums[kMapBlock];
  for (int i = 0; i < count; ++i) sums[i] = typename L::V{};
  for (int r = 0; r < features.summed; r += sums_lanes ? L::kCount : 1) {
    const Term term(a, item, output * features.summed + r);
    for (int i = 0; i < count; ++i) {
      const Edge e{a.neighbours[graph + i], a.owners[graph + i], int32_t(begin + i)};
      if (e.own >= 0) sums[i] += term.value(term.fetch(e));
    }
  }
  for (int i = 0; i < count; ++i) {
    const int64_t at = (item * a.edges + begin + i) * (features.count / features.summed) + output;
    sums_lanes ? store_result<Lanes<T, sizeof(T)>>(a, at, typename Lanes<T, sizeof(T)>::V{L::sum(sums[i])})
               : store_result<L>(a, at, sums[i]);
  }
}

// Calls f(item, first, end) for each item's part of a range of rows.
template <class F>
void by_item(int64_t begin, int64_t end, int64_t rows, F f) {
  for (int64_t item = begin / rows; item * rows < end; ++item)
    f(item, greater<int64_t>(begin - item * rows, 0), lesser(end - item * rows, rows));
}

}  // namespace

template <cpu::Isa, class T>
JAXGRAD_ISA_ENTRY void aggregate_rows(const Arguments<T>& a, int64_t begin, int64_t end) {
  constexpr int kVectors = 32;
  with_lanes<T>(a.features, [&]<class L>(L) {
    with_reducer<L>(a, [&]<class Reducer>(std::type_identity<Reducer>) {
      by_item(begin, end, a.index.nodes, [&](int64_t item, int32_t first, int32_t stop) {
        for (int f = 0; f < a.features.count; f += kVectors * L::kCount)
          aggregate_block<Reducer, kVectors>(a, item, first, stop, f);
      });
    });
  });
}

template <cpu::Isa, class T>
JAXGRAD_ISA_ENTRY void map_rows(const Arguments<T>& a, int64_t begin, int64_t end) {
  with_lanes<T>(a.features, [&]<class L>(L) {
    with_map_term<L>(a, [&]<class Term>(std::type_identity<Term>) {
      const int outputs = a.features.count / a.features.summed, step = a.features.sums_innermost() ? 1 : L::kCount;
      by_item(begin, end, a.edges, [&](int64_t item, int64_t first, int64_t stop) {
        for (; first < stop; first += kMapBlock) {
          for (int output = 0; output < outputs; output += step)
            map_block<Term>(a, item, first, lesser<int64_t>(kMapBlock, stop - first), output);
        }
      });
    });
  });
}

template void aggregate_rows<cpu::kIsa>(const Arguments<float>&, int64_t, int64_t);
template void aggregate_rows<cpu::kIsa>(const Arguments<double>&, int64_t, int64_t);
#define JAXGRAD_INSTANTIATE(T) template void map_rows<cpu::kIsa>(const Arguments<T>&, int64_t, int64_t);
JAXGRAD_INSTANTIATE(float) JAXGRAD_INSTANTIATE(double) JAXGRAD_INSTANTIATE(int32_t) JAXGRAD_INSTANTIATE(int64_t)

}  // namespace jaxgrad::graph
