// Both indexes of a small graph in one launch, by a stable counting sort. A block takes a range of one end's nodes and
// reads all the edges, so that blocks need not talk.
#include <cub/block/block_scan.cuh>

#include "common/cuda/launch.cuh"
#include "graph/launch.h"

namespace jaxgrad::graph {
namespace {

using namespace cuda;

constexpr int kWarps = 32, kThreads = 32 * kWarps, kAtOnce = 8;
constexpr int kSortedNodes = 256;  // by one block

__global__ __launch_bounds__(kThreads) void sort_edges(const __grid_constant__ Sorting s, int sender_blocks,
                                                       int blocks) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  // For each node and warp, the edges, and then the place of the next. The padding keeps nodes off each other's banks.
  __shared__ int places[kSortedNodes][kWarps + 1], earlier;
  __shared__ Scan::TempStorage scan;
  const int64_t graph = blockIdx.x / blocks;
  const int block = blockIdx.x % blocks, side = block >= sender_blocks,
            first = (block - side * sender_blocks) * kSortedNodes;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, nodes = s.nodes[side];
  const int32_t *own = s.ends[side] + graph * s.edges, *other = s.ends[1 - side] + graph * s.edges;

  // Calls f(edge, node − first) for a warp's share of the edges, in order. A masked edge goes after the last node.
  const auto each_edge = [&](auto f) {
    const int share = round_up(ceil_div(s.edges, kWarps), 32), end = lesser((warp + 1) * share, s.edges);
    for (int start = warp * share; start < end; start += 32 * kAtOnce) {
      const auto keys = generate<kAtOnce>([&](int i) {
        const int edge = start + 32 * i + lane;
        return edge < end ? int(lesser<uint32_t>(__ldg(own + edge), nodes)) : INT32_MAX;
      });
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) f(start + 32 * i + lane, keys[i] - first);
    }
  };

  for (int node = warp; node < kSortedNodes; node += kWarps) places[node][lane] = 0;
  if (threadIdx.x == 0) earlier = 0;
  __syncthreads();
  int below = 0;
  each_edge([&](int, int node) {
    below += node < 0;
    if (uint32_t(node) < kSortedNodes) atomicAdd(&places[node][warp], 1);
  });
  below = __reduce_add_sync(~0u, below);
  if (lane == 0) atomicAdd(&earlier, below);
  __syncthreads();

  constexpr int kEach = kSortedNodes * kWarps / kThreads;
  const int node = threadIdx.x * kEach / kWarps, first_warp = threadIdx.x * kEach % kWarps;
  auto counts = generate<kEach>([&](int i) { return places[node][first_warp + i]; });
  Scan(scan).ExclusiveSum(counts.at, counts.at);
#pragma unroll
  for (int i = 0; i < kEach; ++i) places[node][first_warp + i] = earlier + counts[i];
  if (first_warp == 0 && first + node <= nodes)
    s.offsets[side][graph * (nodes + 1) + first + node] = earlier + counts[0];
  __syncthreads();

  each_edge([&](int edge, int node) {
    const bool is_own = uint32_t(node) < kSortedNodes;
    const uint32_t owners = __ballot_sync(~0u, is_own);
    if (is_own) {
      const uint32_t peers = __match_any_sync(owners, node), before = __popc(peers & ((1u << lane) - 1));
      const int next = before == 0 ? atomicAdd(&places[node][warp], __popc(peers)) : 0;
      const int64_t place = graph * s.edges + __shfl_sync(owners, next, __ffs(peers) - 1) + before;
      s.ids[side][place] = edge, s.neighbours[side][place] = __ldg(other + edge);
    }
  });
}

}  // namespace

Failure launch_sort(const Sorting& s, Stream stream) {
  const int sender_blocks = s.nodes[0] / kSortedNodes + 1, blocks = sender_blocks + s.nodes[1] / kSortedNodes + 1;
  return launch(sort_edges, {s.graphs * blocks, kThreads}, stream, s, sender_blocks, blocks);
}

}  // namespace jaxgrad::graph
