// The rows that a cell warp's thread visits: one sequence in each of its crew's slices, pass after pass.
#pragma once

#include "rnn/arguments.h"
#include "rnn/cuda/team.cuh"

namespace jaxgrad::rnn::cuda {

struct Route {
  int real_slices;  // of the team's, those where the sequence is within the batch
  int64_t first_row, to_next_slice, to_next_pass;
  int64_t to_next_step;  // the part of to_next_pass that is left out between the stages of a step
};

// `item` is the sequence in the team's first slice. The route starts `ahead` steps after the first.
template <class Sweep>
__device__ Route find_route(const Shape& shape, const Member& m, int64_t layer, int64_t item, int ahead) {
  const Walk walk(shape, layer, item, Sweep::kBackward);
  const int64_t slice_rows = m.plan.width * shape.rows_an_item();
  return {item < shape.batch ? int(lesser<int64_t>(ceil_div(shape.batch - item, m.plan.width), m.slices)) : 0,
          walk.row(ahead - Sweep::kFirstStepPass) + m.crew * slice_rows, m.crews * slice_rows,
          walk.stride - (m.slices - m.crews) * slice_rows, walk.stride};
}

}  // namespace jaxgrad::rnn::cuda
