// The cost model behind the choice of plan, in microseconds. It is fitted to an H200, from tools/time_plans.cu.
#pragma once

#include <algorithm>

#include "common/scalar.h"
#include "rnn/planner.h"

namespace jaxgrad::rnn {

// One round of teams that are all resident at once.
inline double persistent_microseconds(const Problem& problem, const Plan& p) {
  const bool grid = p.schedule == Schedule::kGrid, broadcast = !grid && !problem.backward,
             wide = problem.element_bytes == 4;
  const int warps = p.row_warps * p.depth_warps, panels = p.row_panels * p.depth_panels;
  const int spilled = std::max(panels - kRegisterPanels, 0) * warps;
  const int batches = ceil_div(p.split * p.depth_warps, sources_a_batch(problem.sums));
  const double operand_kib = p.arriving_operand / 1024.0,
               travelling_kib = broadcast || p.cluster == 0 ? 0 : p.arriving_partials / 1024.0;
  const bool couriers = grid && p.helpers;
  const int pieces_a_trip = couriers ? kCourierPieces * kCellThreads : kProductPieces * kProductThreads;
  const int trips = ceil_div(p.part_bytes, pieces_a_trip * kChunkBytes);

  // The path that one slice's turn takes.
  const double product = panels * (warps > 4 ? 0.072 : 0.05) * (problem.precise ? 3 : 1) + 0.02 * spilled;
  const double totals = problem.totals_a_step * ((grid ? 1.1 : 0.5) + 0.05 * ceil_div(2 * p.blocks, p.units));
  const double cell =
      totals + 0.053 + 0.098 * wide + 0.05 * (batches - 1) + 0.014 * broadcast * operand_kib + 0.0022 * p.cluster;
  const double mail = 0.59 + 0.025 * !couriers + 0.0021 * p.blocks + 0.0047 * operand_kib + 0.31 * trips;
  const double exchange = (grid ? mail : broadcast ? 0.32 : 0.31) + 0.021 * travelling_kib;

  // How long each role is busy in a turn. They share the schedulers, so they overlap only in part.
  const double fetch = grid * (0.0098 * operand_kib + 0.23 * trips);
  const double waiting = couriers ? 0.38 * fetch * (p.operand_slots == 1) : 0.12 * grid + fetch;
  const double product_role = product + waiting + 0.014 * travelling_kib, courier_role = couriers * fetch;
  const double cell_role = (cell + 0.49 + 0.021 * (grid && problem.backward)) / p.crews();
  const double busiest = std::max({product_role, courier_role, cell_role});
  const double others = product_role + courier_role + cell_role - busiest;
  const double unhidden = couriers ? 0.39 : p.helpers ? 0.6 : 0.33;
  const double parking = p.crews() > 1 && p.slices > 2 ? 0.02 + 0.047 * wide : 0;
  const double turn = busiest + unhidden * others + parking;

  const double loading = 5.1 + (wide && !problem.backward ? 3.8 : 2.4) * panels + 0.21 * warps;
  return loading + std::max(p.slices > 1 ? p.slices * turn : 0, product + cell + exchange) * (problem.steps + 1);
}

// Two launches a step, and the product or the traffic, from an H100's rates.
inline double stepwise_microseconds(const Problem& problem, const DeviceLimits& device) {
  constexpr double kBytesAMicrosecond = 2.5e6;
  const double weights = double(problem.layers) * problem.sums * problem.sent * problem.hidden * problem.hidden;
  const double cells = double(problem.layers) * problem.batch * problem.hidden;
  const double products_a_microsecond = device.processors * 4e6 / problem.element_bytes / (problem.precise ? 6 : 1);
  const double product =
      std::max(weights * problem.batch / products_a_microsecond, weights * problem.element_bytes / kBytesAMicrosecond);
  return 4 +
         (10 * (1 + problem.totals_a_step) + product + cells * (12 * problem.element_bytes + 32) / kBytesAMicrosecond) *
             problem.steps;
}

}  // namespace jaxgrad::rnn
