// How threads find their work, and the ways for neighbouring lanes to share a filter (see filter.h).
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/pack.cuh"
#include "conv/filter.h"

namespace jaxgrad::conv {

using namespace cuda;

// A thread's place in a grid of (item, block of rows, column), the column fastest.
struct Place {
  int64_t item, block;
  int column;

  __device__ Place(int64_t blocks, int columns) {
    const int64_t outer = global_thread() / columns;
    column = global_thread() - outer * columns;
    item = outer / blocks, block = outer - item * blocks;
  }
};

// Up to kSlots taps in a lane's registers. `Where` gives a slot's tap, and how many lanes share the filter.
template <int kSlotCount, class Where>
struct HeldTaps {
  static constexpr int kSlots = kSlotCount;
  Where where;

  template <class F>
  __device__ void each(F f) const {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) f(slot, where.tap(slot));
  }
  // In a rolled loop, since the question is long and mostly not asked.
  template <class Question>
  __device__ auto ask(Question question) const {
    uint32_t answers = 0;
#pragma unroll 1
    for (int slot = 0; slot < kSlots; ++slot) answers |= question(where.tap(slot)) << slot;
    return [answers](int slot) { return answers >> slot & 1; };
  }
  template <class Real, class Op>
  __device__ Real across(Real x, Op op) const {
    return reduce_lanes(x, where.lanes, op);
  }
};

// One thread holds them all.
struct Alone {
  static constexpr int lanes = 1;

  __device__ int tap(int slot) const { return slot; }
};

// Lanes take turns at the taps.
struct Dealt {
  int lanes;

  __device__ int tap(int slot) const { return slot * lanes + (threadIdx.x & (lanes - 1)); }
};

// One row of a band whose taps start at column `row`, as mma lays it out: four lanes, each with 2 columns in every 8.
struct InBand {
  static constexpr int lanes = 4;
  int row;

  __device__ int tap(int slot) const { return threadIdx.x % 4 * 2 - row + slot / 2 * 8 + slot % 2; }
};

// A warp takes turns at the taps, and keeps them in memory.
struct LongTaps : AllTaps {
  template <class F>
  __device__ void each(F f) const {
    for (int k = threadIdx.x % 32; k < count; k += 32) f(k, k);
  }
  template <class Real, class Op>
  __device__ Real across(Real x, Op op) const {
    return reduce_lanes(x, 32, op);
  }
};

}  // namespace jaxgrad::conv
