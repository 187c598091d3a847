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

// Lanes take turns at the taps, and keep up to kSlots each in registers.
template <int kSlots>
struct DealtTaps {
  int lanes;

  template <class F>
  __device__ void each(F f) const {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) f(slot, slot * lanes + (threadIdx.x & (lanes - 1)));
  }
  template <class Real, class Op>
  __device__ Real across(Real x, Op op) const {
    return reduce_lanes(x, lanes, op);
  }
};

// A warp takes turns at the taps, and keeps them in memory.
struct LongTaps {
  int count;

  template <class F>
  __device__ void each(F f) const {
    for (int k = threadIdx.x % 32; k < count; k += 32) f(k, k);
  }
  template <class Real, class Op>
  __device__ Real across(Real x, Op op) const {
    return reduce_lanes(x, 32, op);
  }
};

// One row of a band whose taps start at column `row`, as mma lays it out: four lanes, each with 2 columns in every 8.
template <int kColumns>
struct BandTaps {
  static constexpr int kSlots = kColumns / 4;
  int first;

  __device__ explicit BandTaps(int row) : first(threadIdx.x % 4 * 2 - row) {}

  template <class F>
  __device__ void each(F f) const {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) f(slot, first + slot / 2 * 8 + slot % 2);
  }
  template <class Real, class Op>
  __device__ Real across(Real x, Op op) const {
    return reduce_lanes(x, 4, op);
  }
};

}  // namespace jaxgrad::conv
