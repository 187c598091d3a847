#include "rnn/planner.h"

#include <algorithm>
#include <bit>
#include <map>
#include <optional>
#include <tuple>

#include "common/scalar.h"
#include "rnn/sweep.h"
#include "rnn/tuning.h"

namespace jaxgrad::rnn {
namespace {

constexpr int kBarrierBytes = (2 * kMostSlices + 4) * 8;

void tile_product(const Problem& problem, Plan& p) {
  p.sent_bytes = problem.sent * p.units * kSlice * problem.element_bytes;
  const int rows = p.split * problem.sums * p.units;
  p.part_bytes = p.blocks / p.split * p.sent_bytes;
  const int chunks = p.part_bytes / (kSlice * kChunkBytes);
  p.row_panels = ceil_div(ceil_div(rows, kPanelRows), p.row_warps);
  p.depth_panels = ceil_div(ceil_div(chunks, kPanelChunks), p.depth_warps);
  if (problem.precise) p.depth_panels = std::max(p.depth_panels, kRegisterPanels);
  p.operand_bytes = p.depth_warps * p.depth_panels * kPanelChunks * kSlice * kChunkBytes;
  p.partial_bytes = p.depth_warps * rows * kSlice * sizeof(float);
  p.arriving_operand = p.part_bytes / kSlice * p.width, p.arriving_partials = p.partial_bytes / kSlice * p.width;
}

void lay_out_shared_memory(const Problem& problem, Plan& p) {
  const bool grid = p.schedule == Schedule::kGrid, broadcast = !grid && !problem.backward;
  p.lead = std::min(p.slices, 2);
  // A peer can be as far ahead of this block as its products are of its cells, so what peers write has twice the slots.
  p.partial_slots = p.split > 1 || (!grid && !broadcast) ? 2 * p.lead : p.lead;
  if (!grid) p.operand_slots = 2 * p.slices;

  int end = round_up(kBarrierBytes, 128);
  const auto take = [&](int bytes) { return (end += round_up(bytes, 128)) - round_up(bytes, 128); };
  p.operands_at = take(p.operand_slots * p.operand_bytes);
  p.partials_at = take(p.partial_slots * p.partial_bytes);
  p.staged_at = take(broadcast ? kStagedSlots * p.sent_bytes : 0);
  p.carries_at =
      take(p.slices > p.crews() ? p.slices * parked_values(problem.carried) * p.units * kSlice * sizeof(float) : 0);
  p.total_bytes = p.crews() * p.blocks * problem.totals * kTotalBytes;
  p.totals_at = take(grid ? 0 : p.total_bytes);
  const int spilled = std::max(p.row_panels * p.depth_panels - kRegisterPanels, 0);
  p.panels_at = take(spilled * p.row_warps * p.depth_warps * kPanelBytes);
  p.shared_bytes = end;
}

// Completes a plan whose free choices are made, if it fits.
std::optional<Plan> complete(const Problem& problem, const DeviceLimits& device, Plan p) {
  tile_product(problem, p);
  // The shapes that the product warps have code for.
  if (p.row_panels > 2 || (p.row_panels == 2 && p.depth_panels > kRegisterPanels / 2)) return {};
  // A grid's couriers fetch the next slice's operand during a product, if there is room for both.
  p.operand_slots = p.helpers ? std::min(p.slices, 2) : 1;
  lay_out_shared_memory(problem, p);
  if (p.shared_bytes > device.shared_bytes) p.operand_slots = 1, lay_out_shared_memory(problem, p);
  const int resident = (p.cluster ? device.clusters[p.cluster] * p.cluster : device.processors) / p.blocks;
  if (p.shared_bytes > device.shared_bytes || resident == 0) return {};

  p.teams_a_layer = ceil_div(problem.batch, p.slices * p.width);
  const int64_t teams = problem.layers * p.teams_a_layer;
  int64_t at_once = std::min<int64_t>(teams, resident);
  p.teams_a_launch = teams;  // the hardware queues clusters
  if (p.schedule == Schedule::kGrid) {
    p.teams_a_launch = 1;
    at_once = p.teams_a_launch = std::min(at_once, scratch_bytes(problem) / p.mailbox_bytes());
    if (at_once == 0) return {};
  }
  p.microseconds = ceil_div(teams, at_once) * persistent_microseconds(problem, p);
  return p;
}

void add_tilings(const Problem& problem, const DeviceLimits& device, Plan p, std::vector<Plan>& plans) {
  const int most_slices = std::min<int64_t>(kMostSlices, ceil_div(problem.batch, kSlice));
  for (int helpers = 0; helpers <= (device.moves_registers && problem.fits_helpers); ++helpers) {
    p.helpers = helpers;
    for (p.slices = p.crews(); p.slices <= most_slices; p.slices += p.crews()) {
      for (p.row_warps = 1; p.row_warps <= kProductWarps; ++p.row_warps) {
        for (p.depth_warps = 1; p.row_warps * p.depth_warps <= kProductWarps; ++p.depth_warps) {
          if (const auto plan = complete(problem, device, p)) plans.push_back(*plan);
        }
      }
    }
  }
}

void add_lone_blocks(const Problem& problem, const DeviceLimits& device, std::vector<Plan>& plans) {
  const int* capacity = std::ranges::lower_bound(kCapacities, problem.hidden);
  if (capacity == std::end(kCapacities) || problem.totals) return;
  // The kernel keeps the stride between steps in 32 bits, and a time-major step has the whole batch.
  const int64_t cells = problem.layers * problem.batch * problem.hidden;
  if (cells * std::max({problem.read_bytes, problem.written_bytes, 1}) > INT32_MAX) return;
  Plan p{.schedule = Schedule::kBlock, .blocks = 1, .units = problem.hidden, .capacity = *capacity, .slices = 1};
  const int lines = ceil_div(operand_tiles(problem.sent, p.capacity, problem.element_bytes), 2);
  p.panels_at =
      kLoneSlice * (2 * lines * kLineBytes + arriving_slots(p.units) * record_bytes(problem.read_bytes, p.capacity) +
                    kLeavingSlots * record_bytes(problem.written_bytes, p.capacity));
  const int tiles = lone_tiles(problem.sums, problem.sent, p.capacity, problem.element_bytes);
  p.spilled_tiles = std::max(tiles - held_tiles(p.units, device.moves_registers), 0);
  p.shared_bytes = p.panels_at + p.spilled_tiles * (p.threads() - kMoverThreads) * kChunkBytes;
  if (p.shared_bytes > device.shared_bytes) return;
  for (p.width = kLoneSlice; p.width > 0; p.width /= 2) {
    p.teams_a_layer = ceil_div(problem.batch, p.width);
    p.teams_a_launch = problem.layers * p.teams_a_layer;
    p.microseconds = ceil_div(p.teams_a_launch, device.processors) * persistent_microseconds(problem, p);
    plans.push_back(p);
  }
}

template <class Cell, bool kBackward>
Problem problem_of(const Shape& shape, int element_bytes, bool precise) {
  using Sizes = CellSizes<Cell, kBackward>;
  const RowBytes bytes = element_bytes == 2 ? row_bytes<Sizes, Arguments<Half, kBackward>>()
                                            : row_bytes<Sizes, Arguments<float, kBackward>>();
  return {shape.layers(),
          shape.batch,
          shape.steps,
          shape.hidden,
          Sizes::kSums,
          Sizes::kSent,
          Sizes::kCarried,
          element_bytes,
          kBackward,
          precise,
          fits_helpers(Sizes::kCarried),
          bytes.read,
          bytes.written};
}

}  // namespace

Problem problem_of(std::string_view cell, const Shape& shape, int element_bytes, bool backward, bool precise) {
#define JAXGRAD_MATCH(Cell) \
  if (cell == Cell::kName)  \
    return (backward ? problem_of<Cell, true> : problem_of<Cell, false>)(shape, element_bytes, precise);
  JAXGRAD_CELLS(JAXGRAD_MATCH)
#undef JAXGRAD_MATCH
  return {};
}

std::string describe(const Plan& p) {
  if (p.schedule == Schedule::kStepwise) return "stepwise";
  using std::to_string;
  if (p.schedule == Schedule::kBlock)
    return "block: " + to_string(p.units) + " units, a slice of " + to_string(p.width);
  return (p.schedule == Schedule::kGrid ? "grid: " : "cluster: ") + to_string(p.blocks) + " blocks of " +
         to_string(p.units) + " units, " + to_string(p.slices) + " slices of " + to_string(p.width) + ", split " +
         to_string(p.split) + ", " + to_string(p.row_warps) + "x" + to_string(p.depth_warps) + " warps of " +
         to_string(p.row_panels) + "x" + to_string(p.depth_panels) + " panels" + (p.helpers ? ", with helpers" : "");
}

int64_t scratch_bytes(const Problem& problem) {
  constexpr int kMostSequences = 256, kMostPadding = 256, kMostBlocks = 256;
  const int64_t sequences = std::min<int64_t>(problem.layers * round_up(problem.batch, kSlice), kMostSequences);
  return kMailboxSlots * sequences * problem.sent * (problem.hidden + kMostPadding) * problem.element_bytes +
         kMostBlocks * problem.totals * kTotalBytes;
}

std::vector<Plan> candidates(const Problem& problem, const DeviceLimits& device) {
  std::vector<Plan> plans;
  // The tensor cores get no float64 here, and the kernels count passes in 32 bits.
  if (problem.element_bytes > 4 || problem.steps >= INT32_MAX / (2 * kMostSlices)) return plans;
  if (problem.layers == 0 || problem.batch == 0) return plans;

  add_lone_blocks(problem, device, plans);
  const int chunk = kChunkBytes / problem.element_bytes;
  for (int units = chunk; units <= std::min(kMostUnits, problem.hidden); units += chunk) {
    const int blocks = ceil_div(problem.hidden, units);
    // The threads of a sequence add up its totals by halves.
    if (blocks > device.processors || (problem.totals && !std::has_single_bit(unsigned(units)))) continue;
    if (blocks > 1 && blocks <= kLargestCluster) {  // a cluster of one may not send()
      const int split = problem.backward ? blocks : 1;
      Plan p{.schedule = Schedule::kCluster, .blocks = blocks, .units = units, .split = split, .cluster = blocks};
      // Narrow slices make more teams, which each exchange less. 3, 5 and 7 would send half sectors, and be slower.
      for (int width : {kSlice, 6, 4, 2, 1}) p.width = width, add_tilings(problem, device, p, plans);
    }
    for (int split : {1, 2, 4, 8}) {
      if (split > blocks) continue;
      add_tilings(problem, device,
                  {.schedule = Schedule::kGrid,
                   .blocks = round_up(blocks, split),
                   .units = units,
                   .split = split,
                   .cluster = split > 1 ? split : 0},
                  plans);
    }
  }
  std::ranges::stable_sort(plans, {}, &Plan::microseconds);
  return plans;
}

Plan plan(const Problem& problem, const DeviceLimits& device, Schedule wanted, bool allow_stepwise) {
  // The search takes far longer than a launch, and programs repeat their problems.
  constexpr size_t kMostRemembered = 1024;
  thread_local std::map<std::tuple<Problem, DeviceLimits, Schedule>, Plan> remembered;
  if (remembered.size() > kMostRemembered) remembered.clear();
  const auto [entry, is_new] = remembered.try_emplace({problem, device, wanted});
  Plan& best = entry->second;
  if (is_new) {
    const std::vector<Plan> all = candidates(problem, device);
    const auto found =
        std::ranges::find_if(all, [&](const Plan& p) { return wanted == Schedule::kAny || p.schedule == wanted; });
    if (found != all.end()) best = *found;
  }
  const bool competes = allow_stepwise && wanted == Schedule::kAny;
  return competes && stepwise_microseconds(problem, device) < best.microseconds ? Plan{} : best;
}

}  // namespace jaxgrad::rnn
