// The cost model behind the choice of plan, in microseconds. It is fitted to an H200, from tools/time_plans.cu.
#pragma once

#include <algorithm>

#include "common/scalar.h"
#include "rnn/plan.h"

namespace jaxgrad::rnn {

// One round of teams that are all resident at once.
inline double persistent_microseconds(const Problem& problem, const Plan& p) {
  const bool grid = p.schedule == Schedule::kGrid, broadcast = !grid && !problem.backward,
             wide = problem.element_bytes == 4;
  const int warps = p.row_warps * p.depth_warps, panels = p.row_panels * p.depth_panels;
  const int spilled = std::max(panels - kRegisterPanels, 0) * warps;
  const int batches = ceil_div(p.split * p.depth_warps, problem.backward ? 8 : 2);
  const double operand_kib = p.part_bytes / 1024.0,
               travelling_kib = broadcast || p.cluster == 0 ? 0 : p.partial_bytes / 1024.0;

  // The path that one slice's turn takes.
  const double product = panels * (warps > 4 ? 0.062 : 0.048) * (problem.precise ? 3 : 1) + 0.02 * spilled;
  const double cell = 0.33 + 0.08 * wide + 0.065 * (batches - 1) + 0.011 * broadcast * operand_kib + 0.0014 * p.cluster;
  const double exchange = (grid ? 0.72 + 0.015 * operand_kib : broadcast ? 0.17 : 0.02) + 0.026 * travelling_kib;
  // How long each role is busy in a turn. They share the schedulers, so they overlap only in part.
  const double cell_role = cell + 0.09 + 0.38 * grid + 0.07 * (p.slices > 1);
  const double product_role = product + grid * (0.16 + 0.018 * operand_kib) + 0.01 * travelling_kib;
  const double turn = std::max(cell_role, product_role) + 0.44 * std::min(cell_role, product_role);

  const double loading = 7.5 + (wide && !problem.backward ? 2.6 : 1.9) * panels + 0.1 * warps;
  return loading + std::max(p.slices * turn, product + cell + exchange) * (problem.steps + 1);
}

// Two launches a step, and the product or the traffic, from an H100's rates.
inline double stepwise_microseconds(const Problem& problem, const DeviceLimits& device) {
  constexpr double kBytesAMicrosecond = 2.5e6;
  const double weights = double(problem.layers) * problem.gates * problem.hidden * problem.hidden;
  const double cells = double(problem.layers) * problem.batch * problem.hidden;
  const double products_a_microsecond = device.processors * 4e6 / problem.element_bytes / (problem.precise ? 6 : 1);
  const double product =
      std::max(weights * problem.batch / products_a_microsecond, weights * problem.element_bytes / kBytesAMicrosecond);
  return 4 + (7 + product + cells * (12 * problem.element_bytes + 32) / kBytesAMicrosecond) * problem.steps;
}

}  // namespace jaxgrad::rnn
