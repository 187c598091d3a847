// How a GPU runs one sweep, as plain data for host and device. planner.h chooses it.
//
// A team of blocks holds one layer's weights on chip and takes a few slices of up to 8 sequences through all steps.
// Each block owns some units. At each pass it multiplies an operand (what the units sent) by its share of the weights,
// and the owners add up the partial sums. docs/architecture.md has the whole picture.
#pragma once

#include "rnn/arguments.h"

namespace jaxgrad::rnn {

// Product warps multiply, and a crew of cell warps does all else.
inline constexpr int kProductWarps = 8, kProductThreads = 32 * kProductWarps, kCellThreads = 128;
inline constexpr int kSlice = 8;                              // sequences: the N of mma
inline constexpr int kMostUnits = 2 * kCellThreads / kSlice;  // a thread runs two units of one sequence
inline constexpr int kChunkBytes = 16;                        // of one sequence, in the operand
inline constexpr int kPanelRows = 32, kPanelChunks = 8;       // a panel is what a warp multiplies at a time
inline constexpr int kPanelBytes = kPanelRows * kPanelChunks * kChunkBytes;
inline constexpr int kRegisterPanels = 4;  // of each warp; its others are in shared memory
inline constexpr int kMostSlices = 8;
inline constexpr int kMailboxSlots = 16;  // passes that the grid schedule's ring holds
inline constexpr int kStagedSlots = 4;    // two for each crew
// A block's part of one sum over the units: a tagged word for each sequence, in two slots.
inline constexpr int kTotalBytes = 2 * kSlice * 8;
// How many chunks a thread fetches from the grid's ring at once.
inline constexpr int kCourierPieces = 12, kProductPieces = 4;

// Twelve warps leave each thread 168 registers. Where registers can move between warps, four more may help: in a grid
// as couriers of the operand, and in a cluster as a second crew, which takes every other slice.
inline constexpr int kProductRegisters = 168, kTwoCrewsRegisters = 88, kLoneCrewRegisters = 104, kCourierRegisters = 72;

// A built-in cell that carries more would spill. For a traced step, the compiler is asked.
constexpr bool fits_helpers(int carried) { return carried <= 6; }
constexpr int block_threads(bool helpers) { return kProductThreads + (1 + helpers) * kCellThreads; }

// The room for a waiting slice's carry. At an odd stride, threads keep off each other's banks.
constexpr int parked_values(int carried) { return carried | 1; }

// How many sources' partial sums a cell's thread loads at once, given the sums that each has for a unit.
constexpr int sources_a_batch(int sums) { return sums == 1 ? 8 : 2; }

// Of a block, in the stepwise and the unitwise schedule.
inline constexpr int kPlainThreads = 128;

// A lone block takes a slice of up to 4 sequences. Its kernel is compiled for a capacity in units.
inline constexpr int kLoneSlice = 4, kMoverThreads = 32 * kLoneSlice, kCapacities[] = {32, 48, 64, 128};
inline constexpr int kTileBytes = 64, kLineBytes = 2 * kTileBytes;  // of one sequence, in its operand
inline constexpr int kLeavingSlots = 2;                             // steps whose results it holds

// Steps whose inputs it holds: enough to hide a trip to device memory.
JAXGRAD_INLINE constexpr int arriving_slots(int units) { return units > 64 ? 4 : 8; }

// The units of a cell warp's thread. Two need more registers, which can move between whole groups of four warps.
JAXGRAD_INLINE constexpr int lone_lanes(int units) { return units > 64 ? 2 : 1; }
JAXGRAD_INLINE constexpr int lone_threads(int units) {
  return kMoverThreads + round_up(kLoneSlice * units / lone_lanes(units), 128);
}
inline constexpr int kWideCellRegisters = 208, kMoverRegisters = 88;

JAXGRAD_INLINE constexpr int operand_tiles(int sent, int capacity, int element_bytes) {
  return ceil_div(sent * capacity * element_bytes, kTileBytes);
}

// A warp's tiles of the weights. Each takes 4 registers, and those that do not fit are in shared memory.
JAXGRAD_INLINE constexpr int lone_tiles(int sums, int sent, int capacity, int element_bytes) {
  return lone_lanes(capacity) * sums * operand_tiles(sent, capacity, element_bytes);
}
JAXGRAD_INLINE constexpr int held_tiles(int units, bool moves_registers) {
  return units > 64 && moves_registers ? 32 : 24;
}

// With room for the flags. At this stride, sequences keep off each other's banks.
JAXGRAD_INLINE constexpr int record_bytes(int bytes_a_unit, int capacity) {
  return round_up(bytes_a_unit * capacity, 128) + 32;
}

enum class Schedule : int32_t {
  kAny,
  kBlock,     // a team is one block
  kCluster,   // a team is a cluster, and talks through shared memory
  kGrid,      // a team is part of a cooperative grid, and talks through L2
  kStepwise,  // a launch for each step, between XLA's products
  kUnitwise,  // for a traced step whose units never meet: a thread takes one through all steps
};

struct Plan {
  Schedule schedule = Schedule::kStepwise;
  double microseconds = 0;  // estimated, for the whole sweep

  int blocks = 0;                       // of a team
  int units = 0;                        // of a block
  int capacity = 0, spilled_tiles = 0;  // of a lone block
  int slices = 0;                       // of a team
  int width = kSlice;                   // of a slice; a grid has no narrower ones
  int split = 0;                        // blocks that share rows of the product, each with a part of its depth
  int cluster = 0;
  int lead = 0;  // turns by which the products may run ahead of the cells
  bool helpers = false;
  int64_t teams_a_layer = 0, teams_a_launch = 0;

  // Warps tile a block's product, and each takes a rectangle of panels.
  int row_warps = 0, depth_warps = 0, row_panels = 0, depth_panels = 0;

  // Bytes in one slot of each ring, and how many slots it has.
  int sent_bytes = 0;  // by a block
  int part_bytes = 0;  // of what all blocks send, the part that one multiplies
  int operand_bytes = 0, operand_slots = 0;
  int partial_bytes = 0, partial_slots = 0;
  // What arrives from a cluster in one turn, since a narrow slice leaves parts of a slot out.
  int arriving_operand = 0, arriving_partials = 0;
  int total_bytes = 0;  // of a team's room for sums over the units
  // Offsets in shared memory, which starts with the barriers.
  int operands_at = 0, partials_at = 0, staged_at = 0, carries_at = 0, totals_at = 0, panels_at = 0, shared_bytes = 0;

  int threads() const { return schedule == Schedule::kBlock ? lone_threads(units) : block_threads(helpers); }
  int crews() const { return helpers && schedule == Schedule::kCluster ? 2 : 1; }

  // A grid's scratch memory has each team's ring, and then each team's totals.
  JAXGRAD_INLINE int64_t ring_bytes() const { return teams_a_launch * kMailboxSlots * slices * blocks * sent_bytes; }
  int64_t mailbox_bytes() const {
    return schedule == Schedule::kGrid ? ring_bytes() + teams_a_launch * total_bytes : 0;
  }
};

}  // namespace jaxgrad::rnn
