// The cost model behind the choice of plan, in microseconds, fitted to an H100.
#pragma once

#include <algorithm>

#include "common/scalar.h"
#include "rnn/plan.h"

namespace jaxgrad::rnn {

inline double persistent_microseconds(const Problem& problem, const Plan& p, int64_t busy_blocks) {
  const bool grid = p.schedule == Schedule::kGrid;
  const int warps = p.row_warps * p.depth_warps, panels = p.row_panels * p.depth_panels;
  const int spilled = std::max(panels - kRegisterPanels, 0);
  const double product = (0.03 + 0.015 * ceil_div(warps, 4)) * panels * (problem.precise ? 3 : 1) +
                         0.012 * spilled * warps + 0.02 * p.row_panels;
  const double cell = 0.25 + 0.002 * p.units + 0.008 * p.split * p.depth_warps * (problem.backward ? 1 : 2);
  const double kib = (grid || !problem.backward ? p.blocks / p.split * p.sent_bytes : p.partial_bytes) / 1024.0;
  const double transfer = grid ? kib * (0.008 + 0.00006 * busy_blocks) : kib * 0.025;
  const double busy = product + cell + (grid && p.split > 1 ? 0.25 + p.partial_bytes / 1024.0 * 0.025 : 0);
  const double pass =
      std::max(p.slices * (busy + 0.5 * transfer + (grid ? 0.2 : 0)), busy + transfer + (grid ? 0.9 : 0.2));
  return 5 + 1.5 * panels + pass * (problem.steps + 1);
}

inline double stepwise_microseconds(const Problem& problem, const DeviceLimits& device) {
  const double weights = double(problem.layers) * problem.gates * problem.hidden * problem.hidden;
  const double cells = double(problem.layers) * problem.batch * problem.hidden;
  const double products_a_microsecond = device.processors * 4e6 / problem.element_bytes / (problem.precise ? 6 : 1);
  const double product =
      std::max(weights * problem.batch / products_a_microsecond, weights * problem.element_bytes / 2.5e6);
  return (7 + product + cells * (12 * problem.element_bytes + 32) / 2.5e6) * problem.steps;
}

}  // namespace jaxgrad::rnn
