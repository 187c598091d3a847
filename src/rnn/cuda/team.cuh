// A block's place in its team, and how its product warps and its cell warps take turns.
#pragma once

#include "rnn/cuda/layout.cuh"

namespace jaxgrad::rnn::cuda {

// One pass of one slice. Those of pass 0 follow no product, and have negative indexes.
struct Turn {
  int pass, slice, index;

  __device__ Turn next(int slices, int stride = 1) const {
    const bool wraps = slice + stride >= slices;
    return {pass + wraps, slice + stride - (wraps ? slices : 0), index + stride};
  }
};

__device__ inline int cell_thread() { return threadIdx.x % kCellThreads; }

struct Member {
  const Plan& plan;
  uint32_t shared;
  int rank;
  int slices, lead;  // the plan's
  int products;      // in the whole sweep
  bool sums_travel;  // to peers, and not just to this block's cell warps
  int crews, crew;
  int turn_threads;  // that meet at kCellsDone

  enum NamedBarrier { kSumsReady = 1, kCellsDone = 3, kOperandReady = 5, kAmongCells = 7 };
  static constexpr int kSumsBarriers = 4;

  // Lets the compiler drop all that takes turns between slices.
  __device__ Member with_one_slice() const {
    Member m = *this;
    m.slices = m.lead = 1;
    return m;
  }

  __device__ uint32_t operand(int slot) const { return shared + plan.operands_at + slot * plan.operand_bytes; }
  __device__ uint32_t operand_barrier(int slot) const { return shared + (kSumsBarriers + slot) * 8; }

  // A cluster's operand rings have two slots a slice, which the passes use in turn.
  __device__ int operand_slot(int sending_pass, int slice) const { return 2 * slice + (sending_pass & 1); }

  __device__ int sums_slot(Turn turn) const { return turn.index & (plan.partial_slots - 1); }
  __device__ uint32_t sums(Turn turn) const { return shared + plan.partials_at + sums_slot(turn) * plan.partial_bytes; }
  __device__ uint32_t sums_barrier(Turn turn) const { return shared + sums_slot(turn) * 8; }

  // All threads, before the first turn. A cluster's blocks then know that their peers are ready to receive.
  __device__ void open(int operand_barriers) const {
    if (plan.cluster == 0) return __syncthreads();
    if (threadIdx.x < kSumsBarriers + operand_barriers) {
      init_barrier(shared + threadIdx.x * 8);
      expect_bytes(shared + threadIdx.x * 8,
                   threadIdx.x < kSumsBarriers ? plan.arriving_partials : plan.arriving_operand);
    }
    __syncwarp();
    sync_cluster();
  }

  __device__ void close() const {
    if (plan.cluster > 0) sync_cluster();
  }

  // A barrier named by a constant is quicker to reach. With two crews, each has the turns of one parity.
  template <class Meet>
  static __device__ void by_parity(int index, int first_barrier, Meet meet, int threads = block_threads(false)) {
    index & 1 ? meet(first_barrier + 1, threads) : meet(first_barrier, threads);
  }

  // Cell warps say that they are done with what turn `index` overwrites. So do product warps, to couriers.
  __device__ void clear_the_way(int index) const {
    if (uint32_t(index) < products) by_parity(index, kCellsDone, arrive_at, turn_threads);
  }

  // The cells have finished the turn `lead` before this one, so its slot of sums is free.
  __device__ void wait_for_cells(Turn turn) const { by_parity(turn.index, kCellsDone, wait_at, turn_threads); }

  __device__ void announce_sums(Turn turn) const {
    if (!sums_travel) by_parity(turn.index, kSumsReady, arrive_at);
  }

  // Cell warps.
  __device__ Turn next_for_crew(Turn turn) const { return turn.next(slices, crews); }
  __device__ bool ends_crews_pass(Turn turn) const { return turn.slice + crews >= slices; }

  __device__ void wait_for_sums(Turn turn) const {
    if (!sums_travel) return by_parity(turn.index, kSumsReady, wait_at);
    wait_for_phase(sums_barrier(turn), (turn.index & plan.partial_slots) != 0);
  }

  // The mbarrier's next phase needs a product that waits for the whole crew, so none of them can miss this one.
  __device__ void finish_turn(Turn turn) const {
    clear_the_way(turn.index + lead);
    if (sums_travel && turn.index >= 0 && cell_thread() == 0) expect_bytes(sums_barrier(turn), plan.arriving_partials);
  }
};

}  // namespace jaxgrad::rnn::cuda
