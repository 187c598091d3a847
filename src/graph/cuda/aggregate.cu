// The one aggregation schedule. A team of threads takes one node through one slice of the features: its lanes lie
// across the features, and its ways take turns at the edges. Nothing is added in an order that could vary.
#include <cooperative_groups.h>

#include <optional>

#include "graph/choice.h"
#include "graph/cuda/lanes.cuh"
#include "graph/launch.h"

namespace jaxgrad::graph {
namespace {

// First each team takes the run of a hub's edges that starts at one cut. Then each takes one node, up to its first cut
// if it is a hub, and merges in the runs.
enum Phase { kCuts, kNodes, kPhases };

struct Teams {
  int lane_bits, way_bits;
  int lanes;            // 2^lane_bits, or fewer in a team of one way
  uint64_t reciprocal;  // of a team's threads, as a fraction of 2^64 − 1
  int vectors, slices;
  uint32_t blocks;  // for one slice of one item
  int64_t all_blocks, cuts;
};

template <class Reducer>
constexpr int kBlocksAProcessor = SumsHeads<Reducer> ? (sizeof(typename Reducer::Fetched) <= 48 ? 6 : 4)
                                  : sizeof(typename Reducer::State) <= 16 ? 8
                                                                          : 5;

// The sums over a head take registers for each edge too.
template <class Reducer>
constexpr int kTurnEdges = SumsHeads<Reducer> ? lesser(kEdgesAtOnce<Reducer>, 4) : kEdgesAtOnce<Reducer>;

template <class State>
__device__ State from_lane(const State& state, int distance) {
  const auto words = bit_cast<Pack<uint32_t, sizeof(State) / 4>>(state);
  return bit_cast<State>(generate<sizeof(State) / 4>([&](int i) { return __shfl_xor_sync(~0u, words[i], distance); }));
}

// The lanes that must stay in one team's way: a head's, if the reducer sums over it.
template <class Reducer>
__host__ __device__ int joined_lanes(const Features& features) {
  return SumsHeads<Reducer> ? features.sizes[1] / Reducer::Lanes::kCount : 1;
}

// Of several edges at once. A head's lanes have the same edges, but the rest of the warp may be elsewhere.
template <class Reducer, int kEdges>
__device__ auto sum_heads(const Reducer& reducer, const Pack<typename Reducer::Fetched, kEdges>& fetched, int lanes) {
  const uint32_t mask = ~0u >> (32 - lanes) << (threadIdx.x % 32 & -lanes);
  auto sums = generate<kEdges>([&](int i) {
    const auto terms = reducer.head_terms(fetched[i]);
    return generate<Reducer::kHeadSums>([&](int j) { return sum_of(terms[j]); });
  });
  for (int distance = 1; distance < lanes; distance *= 2) {
    sums = sums + generate<kEdges>([&](int i) {
             return generate<Reducer::kHeadSums>([&](int j) { return __shfl_xor_sync(mask, sums[i][j], distance); });
           });
  }
  return sums;
}

template <class Reducer>
__device__ auto fold(const Reducer& reducer, const Segments& segments, int32_t node, uint32_t first, uint32_t end,
                     int way, int ways, int head_lanes) {
  constexpr int kAtOnce = kTurnEdges<Reducer>;
  auto state = Reducer::empty();
  for (first += way * kAtOnce; first < end; first += kAtOnce * ways) {
    // Past the end, row 0 is fetched, which needs no branch.
    const uint32_t left = end - first;
    const auto found = generate<kAtOnce>([&](int i) { return segments.fetch(node, first, i, i < left); });
    const auto edges = generate<kAtOnce>([&](int i) { return segments.in_range(found[i]); });
    const auto fetched = generate<kAtOnce>([&](int i) { return reducer.fetch(edges[i]); });
    const auto add_all = [&](const auto&... sums) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (i < left) reducer.add(state, fetched[i], edges[i], sums[i]...);
      }
    };
    if constexpr (SumsHeads<Reducer>) {
      add_all(sum_heads(reducer, fetched, head_lanes));
    } else {
      add_all();
    }
  }
  return state;
}

template <class Reducer, class AnyArguments>
__device__ void run_block(const AnyArguments& a, const Teams& teams, const Hubs& hubs, bool on_cuts, uint32_t block,
                          uint32_t in_block) {
  using State = typename Reducer::State;
  const int lanes = teams.lanes, ways = 1 << teams.way_bits;
  const uint32_t outer = quotient_if_any(block, teams.blocks), item = quotient_if_any(outer, teams.slices),
                 group = quotient_if_any(item, a.batch);
  const int64_t thread = int64_t(block - outer * teams.blocks) * kBlock + in_block,
                team = __umul64hi(thread + 1, teams.reciprocal);
  const int place = thread - team * (lanes * ways), way = place >> teams.lane_bits,
            vector = (outer - item * teams.slices - way) * lanes + place;
  const Segments segments(a, group);

  int32_t node = -1;
  if (vector < teams.vectors && team < (on_cuts ? teams.cuts : a.index.nodes)) {
    node = on_cuts ? a.owners[group * a.edges + segments.id(team << hubs.chunk_bits)] : team;
    if (node >= a.index.nodes) node = -1;
  }
  const uint32_t begin = node < 0 ? 0 : segments.begin(node), end = node < 0 ? 0 : segments.end(node),
                 chunk = 1 << hubs.chunk_bits;
  const bool is_hub = end - begin > chunk;
  const uint32_t first = on_cuts ? team * chunk : begin;
  const uint32_t stop = on_cuts  ? (is_hub ? lesser(end, first + chunk) : 0)
                        : is_hub ? (begin + chunk - 1) & -chunk
                                 : end;

  Reducer reducer(a, item, lesser(vector, teams.vectors - 1) * Reducer::Lanes::kCount);
  if (node >= 0) reducer.visit(node);
  State state = fold(reducer, segments, node, first, stop, way, ways, joined_lanes<Reducer>(a.features));
  State* runs = reinterpret_cast<State*>(hubs.states) + item * teams.cuts * teams.vectors + vector;
  if (is_hub && !on_cuts) {
#pragma unroll 4
    for (int64_t cut = (stop >> hubs.chunk_bits) + way; cut * chunk < end; cut += ways)
      Reducer::merge(state, runs[cut * teams.vectors]);
  }
  for (int distance = lanes; distance < lanes * ways; distance *= 2) Reducer::merge(state, from_lane(state, distance));

  if (node < 0 || way > 0) return;
  if (!on_cuts)
    return reducer.finish(a, {item * a.index.nodes + node, vector * Reducer::Lanes::kCount, int(end - begin)}, state);
  if (is_hub) runs[team * teams.vectors] = state;
}

template <class Reducer, class AnyArguments>
__global__ __launch_bounds__(kBlock, kBlocksAProcessor<Reducer>) void aggregate(const __grid_constant__ AnyArguments a,
                                                                                Teams teams, Hubs hubs, Phase phase) {
  run_block<Reducer>(a, teams, hubs, phase == kCuts, global_thread() / kBlock, global_thread() % kBlock);
}

// Both phases in one cooperative launch, for a graph so small that a launch takes longer than its work. The loops cost
// registers, which a large graph needs for more blocks. A processor's blocks are launched as one, since the grid takes
// longer to meet the more blocks it has.
template <class Reducer, class AnyArguments>
__global__ __launch_bounds__(kBlock* kBlocksAProcessor<Reducer>,
                             1) void aggregate_at_once(const __grid_constant__ AnyArguments a,
                                                       const __grid_constant__ Pack<Teams, kPhases> teams, Hubs hubs) {
#pragma unroll 1
  for (int phase = kCuts; phase < kPhases; ++phase) {
    if (phase == kNodes) cooperative_groups::this_grid().sync();
#pragma unroll 1
    for (uint32_t block = threadIdx.x / kBlock * gridDim.x + blockIdx.x; block < uint32_t(teams[phase].all_blocks);
         block += blockDim.x / kBlock * gridDim.x)
      run_block<Reducer>(a, teams[phase], hubs, phase == kCuts, block, threadIdx.x % kBlock);
  }
}

// Slices run one after another. Where a narrow slice of the neighbours' rows fits L2 and whole rows do not, it is read
// from device memory once. Rows of edges are read once anyway, and with few edges a node, each slice's
// start costs more than it saves.
template <class T>
std::optional<int> lane_bits_for_cache(const Arguments<T>& a, int vectors, int vector_bytes) {
  constexpr int64_t kCacheBytes = 32 << 20, kLeastSliceBytes = 128, kLeastDegree = 64;
  if (a.reads_edges || a.edges < kLeastDegree * a.index.nodes) return {};
  const int64_t neighbours = (a.g.data ? a.g : a.a).rows;
  if (neighbours * vectors * vector_bytes <= kCacheBytes) return {};
  for (int bits = bits_for(vectors, 5); vector_bytes << bits >= kLeastSliceBytes; --bits) {
    if (neighbours * (vector_bytes << bits) <= kCacheBytes) return bits;
  }
  return {};
}

// A thread waits for one turn of edges after another, so the longest run sets the time of a graph that cannot fill the
// GPU. There the idle threads become further ways, for which slices narrow as far as a sector.
void widen_teams(Teams& teams, int64_t count, int turns_a_chunk, int vector_bytes, int least_lane_bits) {
  constexpr int64_t kResidentThreads = 1 << 17, kSectorBytes = 32;
  while (2 << teams.way_bits <= turns_a_chunk && count * teams.vectors << teams.way_bits < kResidentThreads) {
    if (teams.lane_bits + teams.way_bits == 5) {
      if (vector_bytes << teams.lane_bits <= kSectorBytes || teams.lane_bits == least_lane_bits) return;
      --teams.lane_bits;
    }
    ++teams.way_bits;
  }
}

template <class Reducer, class T>
Teams form_teams(const Arguments<T>& a, int chunk, Phase phase) {
  constexpr int kAtOnce = kTurnEdges<Reducer>, kVectorBytes = Reducer::Lanes::kCount * sizeof(T);
  Teams teams{.vectors = a.features.count / Reducer::Lanes::kCount,
              .cuts = a.index.reach > chunk ? ceil_div(a.edges, chunk) : 0};
  const int64_t count = phase == kCuts ? teams.cuts : a.index.nodes,
                edges_a_team = phase == kCuts ? chunk : a.edges / a.index.nodes;
  const auto for_cache = lane_bits_for_cache(a, teams.vectors, kVectorBytes);
  const int least_lane_bits = bits_for(joined_lanes<Reducer>(a.features), 5);
  teams.lane_bits = greater(for_cache.value_or(bits_for(teams.vectors, 5)), least_lane_bits);
  teams.way_bits = bits_for(edges_a_team / (4 * kAtOnce), 5 - teams.lane_bits);
  widen_teams(teams, a.items() * count, chunk / kAtOnce, kVectorBytes, least_lane_bits);
  teams.lanes = 1 << teams.lane_bits;
  // A team of one way shuffles nothing, so it may cross warps and take a whole row, where slices would idle lanes.
  if (!for_cache && teams.way_bits == 0 && teams.vectors % teams.lanes != 0)
    teams.lanes = teams.vectors, teams.lane_bits = bits_for(teams.vectors, 31);
  const int64_t threads = teams.lanes << teams.way_bits;
  teams.reciprocal = UINT64_MAX / threads;
  teams.slices = ceil_div(teams.vectors, teams.lanes);
  teams.blocks = ceil_div(count * threads, kBlock);
  teams.all_blocks = a.items() * teams.slices * teams.blocks;
  return teams;
}

template <class Reducer, class AnyArguments>
Failure launch_reducer(const AnyArguments& a, const Hubs& hubs, Stream stream) {
  const auto teams =
      generate<kPhases>([&](int phase) { return form_teams<Reducer>(a, 1 << hubs.chunk_bits, Phase(phase)); });
  const Teams &cuts = teams[kCuts], &nodes = teams[kNodes];
  if (a.items() * cuts.cuts * cuts.vectors * int64_t(sizeof(typename Reducer::State)) > hubs.bytes)
    return "too little scratch";

  constexpr int kMostRounds = 16;  // of resident blocks, in one launch
  DeviceLimits device;
  JAXGRAD_TRY(device_limits(-1, device));
  const int64_t resident = device.processors * kBlocksAProcessor<Reducer>,
                most = greater(cuts.all_blocks, nodes.all_blocks);
  if (cuts.all_blocks > 0 && most <= kMostRounds * resident) {
    const int joined = ceil_div(lesser(most, resident), device.processors);
    const Grid grid{
        .blocks = lesser<int64_t>(most, device.processors), .threads = joined * kBlock, .cooperative = true};
    return launch(aggregate_at_once<Reducer, AnyArguments>, grid, stream, a, teams, hubs);
  }
  // A block holds its place until its longest node is done, which costs most where few blocks fit.
  constexpr int kThreads = SumsHeads<Reducer> ? kBlock / 2 : kBlock;
  for (const Phase phase : {kCuts, kNodes})
    JAXGRAD_TRY(launch(aggregate<Reducer, AnyArguments>, {teams[phase].all_blocks * kBlock / kThreads, kThreads},
                       stream, a, teams[phase], hubs, phase));
  return nullptr;
}

}  // namespace

template <class T>
Failure launch_aggregate(const Arguments<T>& a, const Hubs& hubs, Stream stream) {
  return with_lanes<T>(a.features, [&]<class L>(L) {
    return with_reducer<L>(
        a, [&]<class Reducer>(std::type_identity<Reducer>) { return launch_reducer<Reducer>(a, hubs, stream); });
  });
}

template <class T>
Failure launch_aggregate(const PairArguments<T>& a, const Hubs& hubs, Stream stream) {
  return with_reducer<Lanes<T, kLeastPairDepth>>(
      a, [&]<class Reducer>(std::type_identity<Reducer>) { return launch_reducer<Reducer>(a, hubs, stream); });
}

#define JAXGRAD_INSTANTIATE(T)                                                 \
  template Failure launch_aggregate(const Arguments<T>&, const Hubs&, Stream); \
  template Failure launch_aggregate(const PairArguments<T>&, const Hubs&, Stream);
JAXGRAD_FLOAT_TYPES(JAXGRAD_INSTANTIATE)
template Failure launch_aggregate(const Arguments<int32_t>&, const Hubs&, Stream);
template Failure launch_aggregate(const Arguments<int64_t>&, const Hubs&, Stream);

}  // namespace jaxgrad::graph
