// The stepwise kernel: one pass of a sweep, in place in the whole sequence's buffers. XLA does the products.
#pragma once

#include "common/cuda/launch.cuh"
#include "rnn/cuda/lanes.cuh"
#include "rnn/sweep.h"

namespace jaxgrad::rnn::cuda {

template <class Sweep>
__global__ void stepwise_pass(const __grid_constant__ typename Sweep::Arguments a, PassArguments<typename Sweep::T> p) {
  const Shape& shape = a.shape;
  const int64_t first = global_thread() * 2, index = first / shape.hidden;
  const int64_t layer = index / shape.batch, item = index - layer * shape.batch;
  const int unit = first - index * shape.hidden, pass = p.pass ? *p.pass : 0, step = pass - Sweep::kFirstStepPass;
  if (first == 0) *p.next_pass = pass + 1;
  if (layer >= shape.layers()) return;

  const int64_t row = step >= 0 && step < shape.steps ? Walk(shape, layer, item, Sweep::kBackward).row(step) : -1;
  run_pass<Sweep>(a, {layer, shape.sequence(layer, item), row, unit},
                  p.sums ? p.sums + index * Sweep::kSums * shape.hidden : nullptr,
                  p.sent + index * Sweep::kSent * shape.hidden);
}

}  // namespace jaxgrad::rnn::cuda
