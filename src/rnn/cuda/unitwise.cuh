// The kernel of a traced step whose units never meet. It is bound by memory, and there may be few units to hide the
// latency with, so each thread loads kAhead steps while it works on those before.
#pragma once

#include "rnn/cuda/lanes.cuh"
#include "rnn/sweep.h"

namespace jaxgrad::rnn::cuda {

template <class Sweep, int kAhead>
__global__ __launch_bounds__(kPlainThreads) void unitwise_sweep(const __grid_constant__ typename Sweep::Arguments a) {
  const Shape& shape = a.shape;
  const int64_t first = global_thread() * Sweep::Lanes::kCount, index = first / shape.hidden;
  const int64_t layer = index / shape.batch, item = index - layer * shape.batch;
  const int unit = first - index * shape.hidden;
  if (layer >= shape.layers()) return;

  const Walk walk(shape, layer, item, Sweep::kBackward);
  const int64_t stride = walk.stride * shape.hidden;
  const auto move_on = [&](At& at) { at.row += walk.stride, at.offset += stride; };
  At fetching(shape, walk.first, unit), storing = fetching;
  Sweep sweep;
  sweep.start(a, shape.sequence(layer, item), unit);

  // Whole runs have no branches, so that the compiler can overlap their steps.
  Pack<typename Sweep::Fetched, kAhead> later = {};
  const auto fetch = [&](int count) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (i < count) Sweep::fetch_into(later[i], a, fetching), move_on(fetching);
    }
  };
  const auto run = [&](const Pack<typename Sweep::Fetched, kAhead>& fetched, int count) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (i < count) sweep.run_alone(a, fetched[i], storing), move_on(storing);
    }
  };

  int left = shape.steps;
  fetch(left);
#pragma unroll 1
  for (; left >= 2 * kAhead; left -= kAhead) {
    const auto now = later;
    fetch(kAhead), run(now, kAhead);
  }
#pragma unroll 1
  for (; left > 0; left -= kAhead) {
    const auto now = later;
    fetch(left - kAhead), run(now, left);
  }
  sweep.suspend(a, shape.sequence(layer, item), unit);
}

}  // namespace jaxgrad::rnn::cuda
