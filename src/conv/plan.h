// Chooses how a GPU runs a convolution. Python asks too, since the plan sets the shapes of some buffers.
#pragma once

#include <bit>
#include <numeric>

#include "conv/arguments.h"

namespace jaxgrad::conv {

enum class Schedule { kDirect, kSliding, kBanded };

inline constexpr int kMostShortTaps = 8;
inline constexpr int kMostChannels = 1 << 24;  // for the sliding schedule, which keeps a row's bytes in 32 bits

// A sliding block takes four runs of steps, and a thread mostly four channels.
inline constexpr int kRuns = 4, kLongestRun = 128, kLane = 4, kFullGpu = 1 << 18;
inline constexpr int kMostRank = 16, kMostBasisTaps = 4, kBasisChannels = 128;  // of a block

// The rows of a thread's window, and the most channels that it takes of a dynamic head.
constexpr int window_rows(int taps) { return taps <= 4 ? 4 : kMostShortTaps; }
constexpr int widest_lane(int bytes, int window) { return bytes == 2 && window == 4 ? 2 * kLane : kLane; }

// What the 99 KiB of shared memory hold that any supported GPU offers.
constexpr int most_banded_taps(int bytes) { return bytes == 2 ? 65 : bytes == 4 ? 33 : 0; }

struct Problem {
  int64_t items, rows;
  int heads, depth, taps, rank, element_bytes;
  bool dynamic, backward;
  bool extras;  // a bias, an activation, a residual or resets. The direct schedule has just the resets
};

// The gradient of what all steps share comes out as partial sums. The defaults are also the CPU's.
struct Plan {
  Schedule schedule = Schedule::kDirect;
  int run = 0;
  int64_t chunks, bias_chunks;  // of an item's steps
  int head_parts = 1;           // of a head's channels
  int rank_parts = 1;           // of all channels, for the weights of a basis

  explicit Plan(int64_t rows) : chunks(ceil_div(rows, kChunk)), bias_chunks(chunks) {}
};

inline bool can_slide(const Problem& p) {
  const int channels = p.heads * p.depth, lane = widest_lane(p.element_bytes, window_rows(p.taps));
  if (p.element_bytes > 4 || p.taps > kMostShortTaps || channels == 0 || channels > kMostChannels) return false;
  if (p.rank > kMostRank || (p.rank && p.taps > kMostBasisTaps)) return false;
  if (p.rank || !p.dynamic) return channels % kLane == 0;
  return std::has_single_bit(unsigned(p.depth)) && p.depth <= 32 * lane && channels * p.element_bytes % 4 == 0;
}

inline Plan plan(const Problem& p) {
  Plan plan(p.rows);
  const int64_t head = int64_t(p.depth) * p.element_bytes;
  const bool bands =
      !p.extras && !p.rank && p.taps <= most_banded_taps(p.element_bytes) && head >= 32 && head % 16 == 0;
  if (bands) plan.schedule = Schedule::kBanded;
  if (!can_slide(p) || (bands && p.element_bytes == 2 && p.taps > 4)) return plan;

  plan.schedule = Schedule::kSliding;
  // Longer runs repeat fewer steps at their ends, and shorter ones fill the GPU.
  const bool is_brief = p.dynamic && !p.backward && p.element_bytes == 2;
  plan.run = p.rank || (p.backward && !p.dynamic) ? kLongestRun : p.taps > 4 ? 64 : is_brief ? 16 : 32;
  while (plan.run > 16 && p.items * p.rows / plan.run * p.heads * p.depth < kFullGpu) plan.run /= 2;
  plan.chunks = ceil_div(p.rows, kRuns * plan.run), plan.bias_chunks = kRuns * plan.chunks;
  if (p.rows > 0) plan.run = round_up(ceil_div(p.rows, plan.bias_chunks), 4);
  plan.head_parts = p.rank ? p.depth : p.depth / std::gcd(p.depth, 32);
  plan.rank_parts = ceil_div(p.heads * p.depth, kBasisChannels);
  return plan;
}

}  // namespace jaxgrad::conv
