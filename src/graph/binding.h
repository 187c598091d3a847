// What the graph's handlers share.
#pragma once

#include "common/binding.h"
#include "common/cpu/parallel.h"
#include "graph/launch.h"
#include "handlers.h"

namespace jaxgrad::graph {

// Reads the next five operands. A map needs no index.
template <class T>
void read_topology(Buffers& b, Arguments<T>& a, int64_t senders, int64_t receivers, bool by_sender, bool on_edges) {
  const int64_t nodes = by_sender ? senders : receivers, others = by_sender ? receivers : senders;
  a.neighbours = b.operand<int32_t>("senders", {a.groups, a.edges});
  a.owners = b.operand<int32_t>("receivers", {a.groups, a.edges});
  if (by_sender) std::swap(a.neighbours, a.owners);
  a.index = {b.operand<int32_t>("offsets", {a.groups, nodes + 1}, on_edges),
             b.operand<int32_t>("neighbours", {a.groups, a.edges}, on_edges),
             b.operand<int32_t>("ids", {a.groups, a.edges}, on_edges),
             nodes,
             others,
             uint32_t(others > 0 ? a.edges : 0)};
}

// Reads the first three results.
template <class T>
void read_results(Buffers& b, Arguments<T>& a, int64_t rows) {
  const Extents result{a.groups, a.batch, rows, a.features.count / a.features.summed};
  if (b.result_type(0) == data_type<T>()) a.out = b.result<T>("out", result);
  if (b.result_type(0) != data_type<T>()) a.wide_out = b.result<Wide<T>>("out", result);
  a.extra = b.result<Wide<T>>("extra", result, kOptional);
  a.head_stats =
      b.result<Wide<T>>("head_stats", {a.groups, a.batch, rows, int64_t(a.features.sizes[0]) * kHeadStats}, kOptional);
}

template <class AnyArguments>
Failure aggregate_on_cpu(const AnyArguments& a, ffi::ThreadPool pool) {
  if (a.items() * a.index.nodes == 0) return nullptr;
  const int64_t cost = (1 + a.edges / a.index.nodes) * (a.features.count + 8);
  cpu::Workers(pool).run_ranges(a.items() * a.index.nodes, cost, [&](int64_t begin, int64_t end) {
    cpu::with_isa([&](auto isa) { aggregate_rows<isa()>(a, begin, end); });
  });
  return nullptr;
}

// The next result is the scratch, and has this index.
template <class AnyArguments>
Failure aggregate_on_cuda(const AnyArguments& a, Buffers& b, size_t scratch, int64_t chunk_bits, Stream stream) {
  const int64_t bytes = b.result_extent(scratch, 0);
  const Hubs hubs{int(chunk_bits), b.result<uint8_t>("scratch", {bytes}), bytes};
  b.expect(chunk_bits >= 0 && chunk_bits <= 20, "needs a chunk of 1 to 2^20 edges");
  return b.failed() || a.items() * a.index.nodes == 0 ? nullptr : launch_aggregate(a, hubs, stream);
}

void add_pair_handlers(Handlers& handlers);

}  // namespace jaxgrad::graph
