// A term on every edge, in the caller's order, summed over the axes that its result does not have.
#include "graph/choice.h"
#include "graph/cuda/lanes.cuh"
#include "graph/launch.h"

namespace jaxgrad::graph {
namespace {

constexpr int kEdgesAThread = 4;

// Threads go by (item, block of edges, output, lane). Lanes share a sum over the innermost axis.
template <class Term, class T>
__global__ __launch_bounds__(kBlock) void map(const __grid_constant__ Arguments<T> a, int columns, int lane_bits,
                                              uint32_t blocks) {
  using L = typename Term::Lanes;
  const Features& features = a.features;
  const bool sums_lanes = features.sums_innermost();
  const uint32_t item = quotient_if_any(blockIdx.x, blocks);
  const int64_t team = (int64_t(blockIdx.x - item * blocks) * kBlock + threadIdx.x) >> lane_bits,
                block = columns == 1 ? team : team / columns;
  const int lane = threadIdx.x & ((1 << lane_bits) - 1),
            output = (team - block * columns) * (sums_lanes ? 1 : L::kCount);
  const int64_t first = block * kEdgesAThread, graph = quotient_if_any(item, a.batch) * a.edges;

  const auto edges = generate<kEdgesAThread>([&](int i) {
    if (first + i >= a.edges) return Edge{-1};
    const Edge e{a.neighbours[graph + first + i], a.owners[graph + first + i], int32_t(first + i)};
    return Edge{a.is_real(e) ? e.neighbour : -1, e.own, e.id};
  });
  Pack<typename L::V, kEdgesAThread> sums = {};
  const int step = sums_lanes ? L::kCount : 1;
  for (int r = lane * step; r < features.summed; r += step << lane_bits) {
    const Term term(a, item, output * features.summed + r);
    const auto fetched = generate<kEdgesAThread>(
        [&](int i) { return edges[i].neighbour >= 0 ? term.fetch(edges[i]) : typename Term::Fetched{}; });
#pragma unroll
    for (int i = 0; i < kEdgesAThread; ++i) {
      if (edges[i].neighbour >= 0) sums[i] = sums[i] + term.value(fetched[i]);
    }
  }

#pragma unroll
  for (int i = 0; i < kEdgesAThread; ++i) {
    const int64_t at = (item * a.edges + first + i) * (sums_lanes ? columns : columns * L::kCount) + output;
    if (!sums_lanes) {
      if (first + i < a.edges) store_result<L>(a, at, sums[i]);
      continue;
    }
    const Wide<T> total = sum_lanes(sum_of(sums[i]), 1 << lane_bits);
    if (first + i < a.edges && lane == 0) store_result<Lanes<T, 1>>(a, at, {total});
  }
}

}  // namespace

template <class T>
Failure launch_map(const Arguments<T>& a, Stream stream) {
  return with_lanes<T>(a.features, [&]<class L>(L) {
    const bool sums_lanes = a.features.sums_innermost();
    const int columns = a.features.count / a.features.summed / (sums_lanes ? 1 : L::kCount);
    // Enough lanes to read a line together.
    const int lane_bits = sums_lanes ? bits_for(a.features.summed / L::kCount, L::kCount > 1 ? 3 : 5) : 0;
    const int64_t blocks = ceil_div(ceil_div(a.edges, kEdgesAThread) * columns << lane_bits, kBlock);
    return with_map_term<L>(a, [&]<class Term>(std::type_identity<Term>) {
      return launch(map<Term, T>, {a.items() * blocks, kBlock}, stream, a, columns, lane_bits, uint32_t(blocks));
    });
  });
}

#define JAXGRAD_INSTANTIATE(T) template Failure launch_map(const Arguments<T>&, Stream);
JAXGRAD_FLOAT_TYPES(JAXGRAD_INSTANTIATE) JAXGRAD_INSTANTIATE(int32_t) JAXGRAD_INSTANTIATE(int64_t)

}  // namespace jaxgrad::graph
