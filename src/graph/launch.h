#pragma once

#include "common/cpu/isa.h"
#include "common/device.h"
#include "graph/pair_attention.h"

namespace jaxgrad::graph {

// Rows are (item, node) for an aggregation, and (item, edge) for a map.
template <cpu::Isa kIsa, class T>
void aggregate_rows(const Arguments<T>& a, int64_t begin, int64_t end);
template <cpu::Isa kIsa, class T>
void aggregate_rows(const PairArguments<T>& a, int64_t begin, int64_t end);
template <cpu::Isa kIsa, class T>
void map_rows(const Arguments<T>& a, int64_t begin, int64_t end);

// A node with more edges than a chunk is a hub: it is cut wherever a chunk of the index starts.
struct Hubs {
  int chunk_bits;
  uint8_t* states;  // scratch, for one state at each cut
  int64_t bytes;
};

template <class T>
Failure launch_aggregate(const Arguments<T>& a, const Hubs& hubs, Stream stream);
template <class T>
Failure launch_aggregate(const PairArguments<T>& a, const Hubs& hubs, Stream stream);
template <class T>
Failure launch_map(const Arguments<T>& a, Stream stream);

// Each array is by sender, then by receiver, and leads with an axis for the graphs.
struct Sorting {
  int64_t graphs;
  int edges, nodes[2];
  const int32_t* ends[2];
  int32_t *offsets[2], *neighbours[2], *ids[2];
};

Failure launch_sort(const Sorting& sorting, Stream stream);

}  // namespace jaxgrad::graph
