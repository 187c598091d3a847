// The persistent kernel: a whole sweep in one launch, with the recurrent weights on chip.
//
// A step is bound by latency, and a warp runs its instructions one after another. So the work is split in two roles:
// cell warps load and store while product warps multiply, and with several slices both are busy all the time.
#pragma once

#include "rnn/cuda/exchange.cuh"
#include "rnn/cuda/mailbox.cuh"
#include "rnn/cuda/product.cuh"
#include "rnn/cuda/totals.cuh"
#include "rnn/cuda/units.cuh"

namespace jaxgrad::rnn::cuda {

template <int kRows, int kDepth, bool kPrecise, class Product, class Exchange>
__device__ void run_products(const Member& m, const Product& product, const Exchange& exchange) {
  const auto destinations = generate<kRows>([&](int row) {
    const Destination d = product.destination(row);
    return Destination{settled(d.owner), {settled(d.offset[0]), settled(d.offset[1])}};
  });
  const bool has_work = product.has_work(), has_second = settled(lane_sequence(1) < m.plan.width);
  for (Turn turn{1, 0, 0}; turn.index != m.products; turn = turn.next(m.slices)) {
    const uint32_t operand = settled(exchange.operand(turn) + product.lane_offset());
    exchange.acquire(turn);
    if (has_work) {
      const PartialSums<kRows> sums = product.template multiply<kRows, kDepth, kPrecise>(operand);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const Destination& d = destinations[row];
        if (d.owner >= m.plan.split) continue;
#pragma unroll
        for (int odd = 0; odd < 2; ++odd) {
          if (odd && !has_second) break;
          const uint32_t to = m.sums(turn) + d.offset[odd];
          m.sums_travel ? send(in_peer(to, d.owner), sums[row][odd], in_peer(m.sums_barrier(turn), d.owner))
                        : store_shared(to, sums[row][odd]);
        }
      }
      __syncwarp();
    }
    m.announce_sums(turn);
    exchange.release(turn);
  }
}

// Each shape of a warp's panels has a loop of its own, with no branches between its mma instructions.
template <class T, class Product, class Exchange>
__device__ void run_products_of_any_shape(const Member& m, const Product& product, const Exchange& exchange,
                                          bool precise) {
  const int depth = m.plan.depth_panels;
  if constexpr (sizeof(T) == 4) {
    if (precise) return run_products<1, kRegisterPanels, true>(m, product, exchange);
  }
  if (m.plan.row_panels == 2) {
    return depth == 1 ? run_products<2, 1, false>(m, product, exchange)
                      : run_products<2, 2, false>(m, product, exchange);
  }
  if (depth == 1) return run_products<1, 1, false>(m, product, exchange);
  if (depth == 2) return run_products<1, 2, false>(m, product, exchange);
  if (depth == 3) return run_products<1, 3, false>(m, product, exchange);
  run_products<1, kRegisterPanels, false>(m, product, exchange);
}

template <class Sweep, bool kGrid, bool kHelpers, class Totals>
__device__ void run_block(const typename Sweep::Arguments& a, const Plan& plan, int64_t first_team, bool precise,
                          uint8_t* scratch) {
  using T = typename Sweep::T;
  using InCluster = std::conditional_t<Sweep::kBackward, OwnOperand, Broadcast>;
  using Exchange = std::conditional_t<kGrid, Mailbox<kHelpers>, InCluster>;
  constexpr bool kCouriers = kHelpers && kGrid, kTwoCrews = kHelpers && !kGrid;
  extern __shared__ __align__(128) uint8_t memory[];
  const int first_thread = __shfl_sync(~0u, threadIdx.x, 0);  // tells the compiler that whole warps take each branch
  const bool is_helper = first_thread >= block_threads(false);
  const Member member{.plan = plan,
                      .shared = shared_address(memory),
                      .rank = int(blockIdx.x % plan.blocks),
                      .slices = plan.slices,
                      .lead = plan.lead,
                      .products = int(a.shape.steps) * Sweep::kStages * plan.slices,
                      .sums_travel = Exchange::sums_travel(plan),
                      .crews = 1 + kTwoCrews,
                      .crew = kTwoCrews && is_helper,
                      .turn_threads = block_threads(kCouriers)};
  const int64_t team = first_team + blockIdx.x / plan.blocks, layer = team / plan.teams_a_layer;

  // Nobody ever writes the operand's padding again.
  for (int at = threadIdx.x * kChunkBytes; at < plan.operand_slots * plan.operand_bytes;
       at += block_threads(kHelpers) * kChunkBytes) {
    store_shared(member.operand(0) + at, Words<4>{});
  }
  Totals::clear(member, block_threads(kHelpers));
  member.open(Exchange::kHasBarriers ? plan.operand_slots : 0);

  if (first_thread < kProductThreads) {
    if constexpr (kHelpers) take_registers<kProductRegisters>();
    Product<T, Sweep::kSums, Sweep::kSent, Sweep::kBackward> product(plan, member.shared, member.rank);
    product.load_weights(a.weights + layer * a.shape.hidden * a.shape.hidden * Sweep::kSums * Sweep::kSent,
                         a.shape.hidden, precise);
    run_products_of_any_shape<T>(member, product, Exchange(member, scratch), precise);
  } else if (kCouriers && is_helper) {
    if constexpr (kCouriers) give_registers<kCourierRegisters>(), Exchange(member, scratch).deliver();
  } else {
    if constexpr (kHelpers) give_registers<kCouriers ? kLoneCrewRegisters : kTwoCrewsRegisters>();
    const auto run_cells = [&](const Member& m) {
      const int64_t first_item = team % plan.teams_a_layer * m.slices * plan.width;
      UnitPair<Sweep>(a, m, layer, first_item).run(Exchange(m, scratch), Totals(m, scratch), precise);
    };
    // Forward in a cluster, the crew's instructions set a lone slice's pace. Elsewhere a shorter loop gains nothing.
    constexpr bool kPacedByCrew = std::is_same_v<Exchange, Broadcast> && !kHelpers;
    (kPacedByCrew && plan.slices == 1) ? run_cells(member.with_one_slice()) : run_cells(member);
  }
  member.close();
}

// Plans never ask for what the chip lacks, or the cell has no room for.
template <class Sweep, bool kGrid, bool kHelpers, class Totals = NoTotals>
__global__ __launch_bounds__(block_threads(kHelpers),
                             1) void persistent_sweep(const __grid_constant__ typename Sweep::Arguments a,
                                                      const __grid_constant__ Plan plan, int64_t first_team,
                                                      bool precise, uint8_t* scratch) {
  if constexpr ((kHasClusters || kGrid) && (!kHelpers || (kMovesRegisters && Sweep::kFitsHelpers))) {
    run_block<Sweep, kGrid, kHelpers, Totals>(a, plan, first_team, precise, scratch);
  } else {
    __trap();
  }
}

}  // namespace jaxgrad::rnn::cuda
