// Chooses how a GPU runs a convolution. Python asks too, since only the direct schedule needs scratch memory.
#pragma once

#include <bit>

namespace jaxgrad::conv {

enum class Schedule { kDirect, kSliding, kNarrow, kBanded, kTiled };

inline constexpr int kMostShortTaps = 8, kMostBandedTaps = 33, kMostTiledTaps = 64;
inline constexpr int kMostTiledDepth = 256;    // a tile has whole heads, so wider ones leave too few blocks
inline constexpr int kMostChannels = 1 << 24;  // for the schedules that keep a row's bytes in 32 bits
// The longest filter that the direct schedule keeps in registers, and how many warps work on longer ones.
inline constexpr int kMostHeldTaps = 256, kLongFilterWarps = 1024;

// The rows of a thread's window, for a short filter.
constexpr int window_rows(int taps) { return taps <= 4 ? 4 : kMostShortTaps; }

// The channels of a thread, in the sliding schedule. A window may take 32 registers.
constexpr int sliding_width(bool dynamic, int element_bytes, int window) {
  return dynamic && element_bytes == 2 && window == 4 ? 8 : 4;
}

// There a head takes a power of two of a warp's slots for channels, and may leave the last of them idle.
constexpr int sliding_slots(int depth) { return std::bit_ceil(unsigned(depth)); }

constexpr Schedule choose_schedule(bool dynamic, int element_bytes, int heads, int depth, int taps) {
  const bool bands = element_bytes == 2 && taps <= kMostBandedTaps && depth % 16 == 0;
  if (taps <= kMostShortTaps && heads * depth <= kMostChannels) {
    if (dynamic && depth == 1) return Schedule::kNarrow;
    const int window = window_rows(taps), width = sliding_width(dynamic, element_bytes, window);
    // A warp holds whole heads, and a lane has whole heads or part of one. A dynamic head needs a lane for each tap.
    const bool aligned = depth > 0 && heads * depth % width == 0 && (depth % width == 0 || width % depth == 0);
    const bool fits =
        element_bytes <= 4 && aligned && depth <= 32 * width && (!dynamic || sliding_slots(depth) >= window * width);
    if (fits && !(bands && window > 4)) return Schedule::kSliding;
  }
  if (bands) return Schedule::kBanded;
  const bool tiles = element_bytes <= 4 && taps <= kMostTiledTaps && depth > 0 && depth <= kMostTiledDepth &&
                     heads * depth <= kMostChannels;
  return tiles ? Schedule::kTiled : Schedule::kDirect;
}

}  // namespace jaxgrad::conv
