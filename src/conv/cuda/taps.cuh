// The ways for threads to hold a filter in registers (see filter.h).
#pragma once

#include "common/cuda/launch.cuh"
#include "conv/filter.h"

namespace jaxgrad::conv {

using namespace cuda;

// Up to kSlots taps in a lane's registers. `Where` gives a slot's tap, and how many lanes share the filter.
template <int kSlots, class Where>
struct HeldTaps {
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

// One row of a band whose taps start at column `row`, as mma lays it out: four lanes, each with 2 columns in every 8.
struct InBand {
  static constexpr int lanes = 4;
  int row;

  __device__ int tap(int slot) const { return threadIdx.x % 4 * 2 - row + slot / 2 * 8 + slot % 2; }
};

}  // namespace jaxgrad::conv
