// The cost model behind the choice of plan, in microseconds. It is an H200's; tools/fit_costs.py refits it.
#pragma once

#include <algorithm>

#include "common/scalar.h"
#include "rnn/planner.h"

namespace jaxgrad::rnn {

// clang-format off
#define JAXGRAD_COSTS(X) \
  X(panel, 0.05) \
  X(crowded_panel, 0.072) \
  X(spilled_panel, 0.02) \
  X(cluster_total, 0.5) \
  X(grid_total, 1.1) \
  X(total_part, 0.05) \
  X(cell, 0.053) \
  X(wide_cell, 0.098) \
  X(source_batch, 0.05) \
  X(broadcast_kib, 0.014) \
  X(cluster_block, 0.0022) \
  X(mail, 0.59) \
  X(mail_without_couriers, 0.025) \
  X(mail_block, 0.0021) \
  X(mail_kib, 0.0047) \
  X(mail_trip, 0.31) \
  X(broadcast, 0.32) \
  X(scatter, 0.31) \
  X(travel_kib, 0.021) \
  X(fetch_kib, 0.0098) \
  X(fetch_trip, 0.23) \
  X(lone_slot_share, 0.38) \
  X(polling, 0.12) \
  X(sending_kib, 0.014) \
  X(crew, 0.49) \
  X(crew_backward_in_grid, 0.021) \
  X(unhidden_share, 0.33) \
  X(unhidden_with_couriers, 0.39) \
  X(unhidden_with_two_crews, 0.6) \
  X(parking, 0.02) \
  X(wide_parking, 0.047) \
  X(launch, 5.1) \
  X(load_panel, 2.4) \
  X(load_wide_panel, 3.8) \
  X(load_warp, 0.21) \
  X(lone_step, 0.13) \
  X(lone_wide_step, 0.0036) \
  X(lone_warp, 0.0027) \
  X(lone_tile, 0.0054) \
  X(lone_spilled_tile, 0.0069) \
  X(lone_kib, 0.0061) \
  X(lone_load, 0.078)
// clang-format on

struct Costs {
#define JAXGRAD_FIELD(name, value) double name = value;
  JAXGRAD_COSTS(JAXGRAD_FIELD)
#undef JAXGRAD_FIELD
};

inline double lone_block_microseconds(const Problem& problem, const Plan& p, const Costs& c) {
  const int warps = ceil_div(p.threads() - kMoverThreads, 4 * 32);  // of cells, on each scheduler
  const int tiles = warps * lone_tiles(problem.sums, problem.sent, p.capacity, problem.element_bytes);
  const double kib = p.width * p.units * (problem.read_bytes + problem.written_bytes) / 1024.0;
  const double step = c.lone_step + c.lone_wide_step * (problem.element_bytes == 4) +
                      c.lone_warp * warps * lone_lanes(p.units) + c.lone_tile * tiles * (problem.precise ? 3 : 1) +
                      c.lone_spilled_tile * warps * p.spilled_tiles + c.lone_kib * kib;
  return c.launch + c.lone_load * tiles + step * (problem.steps + 1);
}

// One round of teams that are all resident at once.
inline double persistent_microseconds(const Problem& problem, const Plan& p, const Costs& c = {}) {
  if (p.schedule == Schedule::kBlock) return lone_block_microseconds(problem, p, c);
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
  const double product =
      panels * (warps > 4 ? c.crowded_panel : c.panel) * (problem.precise ? 3 : 1) + c.spilled_panel * spilled;
  const double totals = problem.totals_a_step *
                        ((grid ? c.grid_total : c.cluster_total) + c.total_part * ceil_div(2 * p.blocks, p.units));
  const double cell = totals + c.cell + c.wide_cell * wide + c.source_batch * (batches - 1) +
                      c.broadcast_kib * broadcast * operand_kib + c.cluster_block * p.cluster;
  const double mail = c.mail + c.mail_without_couriers * !couriers + c.mail_block * p.blocks +
                      c.mail_kib * operand_kib + c.mail_trip * trips;
  const double exchange = (grid ? mail : broadcast ? c.broadcast : c.scatter) + c.travel_kib * travelling_kib;

  // How long each role is busy in a turn. They share the schedulers, so they overlap only in part.
  const double fetch = grid * (c.fetch_kib * operand_kib + c.fetch_trip * trips);
  const double waiting = couriers ? c.lone_slot_share * fetch * (p.operand_slots == 1) : c.polling * grid + fetch;
  const double product_role = product + waiting + c.sending_kib * travelling_kib, courier_role = couriers * fetch;
  const double cell_role = (cell + c.crew + c.crew_backward_in_grid * (grid && problem.backward)) / p.crews();
  const double busiest = std::max({product_role, courier_role, cell_role});
  const double others = product_role + courier_role + cell_role - busiest;
  const double unhidden = couriers    ? c.unhidden_with_couriers
                          : p.helpers ? c.unhidden_with_two_crews
                                      : c.unhidden_share;
  const double parking = p.crews() > 1 && p.slices > 2 ? c.parking + c.wide_parking * wide : 0;
  const double turn = busiest + unhidden * others + parking;

  const double loading =
      c.launch + (wide && !problem.backward ? c.load_wide_panel : c.load_panel) * panels + c.load_warp * warps;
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
