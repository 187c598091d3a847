// Chooses how a GPU runs a convolution. Python asks too, since the schedule sets the shapes of some buffers.
#pragma once

#include <numeric>

namespace jaxgrad::conv {

enum class Schedule { kDirect, kSliding, kNarrow, kBanded, kTiled };

inline constexpr int kMostShortTaps = 8, kMostBandedTaps = 33, kMostTiledTaps = 64;
inline constexpr int kMostNarrowDepth = 4;     // with a window of 4 rows; a longer one leaves registers for one channel
inline constexpr int kMostHeadLanes = 256;     // a sliding block has whole dynamic heads
inline constexpr int kMostTiledDepth = 256;    // a tile has whole heads, so wider ones leave too few blocks
inline constexpr int kMostChannels = 1 << 24;  // for the schedules that keep a row's bytes in 32 bits
// The longest filter that the direct schedule keeps in registers, and how many warps work on longer ones.
inline constexpr int kMostHeldTaps = 256, kLongFilterWarps = 1024;

inline constexpr int kMostTapsWithExtras = 4;

// The rows of a thread's window, for a short filter.
constexpr int window_rows(int taps) { return taps <= 4 ? 4 : kMostShortTaps; }

// The most channels of a lane, in the sliding schedule. A window may take 32 registers.
constexpr int widest_lane(bool dynamic, int element_bytes, int window) {
  return dynamic && element_bytes == 2 && window == 4 ? 8 : 4;
}

// A lane's channels must divide a dynamic head, or a lightweight row. They are fewer where the row would not fill half
// a warp, or a dynamic head would have too few lanes to make its filters.
constexpr int sliding_width(bool dynamic, int element_bytes, int heads, int depth, int taps) {
  const int window = window_rows(taps);
  int width = std::gcd(dynamic ? depth : heads * depth, widest_lane(dynamic, element_bytes, window));
  while (width > 1 && (heads * depth <= 16 * width || (dynamic && 2 * depth <= window * width))) width /= 2;
  return width;
}

// A lightweight filter's gradient has this many parts for each chunk: when sliding, one for each 32 channels of the row
// that a head can reach into.
constexpr int gradient_parts(Schedule schedule, int depth) {
  return schedule == Schedule::kSliding ? (depth + 63 - std::gcd(depth, 32)) / 32 : 1;
}

// The extras are a bias, an activation, a residual and resets. The direct schedule has just the resets.
constexpr Schedule choose_schedule(bool dynamic, int element_bytes, int heads, int depth, int taps, bool extras) {
  const bool bands = element_bytes == 2 && taps <= kMostBandedTaps && depth % 16 == 0;
  const bool has_short_rows = depth > 0 && heads * depth <= kMostChannels;
  if (taps <= (extras ? kMostTapsWithExtras : kMostShortTaps) && has_short_rows) {
    const int window = window_rows(taps), width = sliding_width(dynamic, element_bytes, heads, depth, taps);
    if (dynamic && depth <= (window == 4 ? kMostNarrowDepth : 1)) return Schedule::kNarrow;
    const bool fits = element_bytes <= 4 && (!dynamic || depth <= kMostHeadLanes * width);
    if (fits && (extras || heads * depth > 16) && !(bands && window > 4)) return Schedule::kSliding;
  }
  if (extras) return Schedule::kDirect;
  if (bands) return Schedule::kBanded;
  const bool tiles = element_bytes <= 4 && taps <= kMostTiledTaps && depth <= kMostTiledDepth && has_short_rows;
  return tiles ? Schedule::kTiled : Schedule::kDirect;
}

}  // namespace jaxgrad::conv
