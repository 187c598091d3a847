// The persistent kernel: a whole sweep in one launch, with the recurrent weights on chip.
#pragma once

#include "rnn/cuda/exchange.cuh"
#include "rnn/cuda/lanes.cuh"
#include "rnn/cuda/product.cuh"
#include "rnn/sweep.h"

namespace jaxgrad::rnn::cuda {

// One thread's two units, of one sequence in each of the team's slices.
template <class Sweep>
class UnitPair {
  using T = typename Sweep::T;
  using V = typename Sweep::V;
  static constexpr int kWarmAhead = 4;  // steps: enough to hide a trip to device memory

 public:
  __device__ UnitPair(const typename Sweep::Arguments& a, const Member& member, int64_t layer, int64_t first_item)
      : a_(a),
        plan_(member.plan),
        walk_(a.shape, layer, first_item + lane_sequence(), Sweep::kBackward),
        sequence_(a.shape.sequence(layer, first_item + lane_sequence())),
        carries_(member.shared + plan_.carries_at + threadIdx.x * sizeof(V)) {
    const int own = threadIdx.x * 2 % plan_.units;
    unit_ = member.rank * plan_.units + own;
    const int64_t items = a.shape.batch - first_item - lane_sequence();
    const bool exists = takes_part() && unit_ < a.shape.hidden && items > 0;
    real_slices_ = exists ? lesser<int64_t>(ceil_div(items, kSlice), plan_.slices) : 0;

    constexpr int kChunk = kChunkBytes / sizeof(T);
    const int first_chunk = member.rank % (plan_.blocks / plan_.split) * (plan_.sent_bytes / kChunkStride);
#pragma unroll
    for (int i = 0; i < Sweep::kSent; ++i) {
      const int element = i * plan_.units + own;
      sent_at_[i] = operand_offset(first_chunk + element / kChunk, lane_sequence()) - first_chunk * kChunkStride +
                    element % kChunk * sizeof(T);
    }
#pragma unroll
    for (int i = 0; i < Sweep::kSums; ++i) {
      sums_at_[i] = partial_offset(Sweep::kSums * plan_.units, i * plan_.units + own, lane_sequence());
    }

    if (exists) sweep_.load_parameters(a, layer, unit_);
    for (int slice = real_slices_ - 1; slice >= 0; --slice) {
      sweep_.start(a, sequence(slice), unit_);
      if (plan_.slices > 1) park(slice);
    }
  }

  __device__ void fetch(Turn turn) {
    if (has_step(turn)) sweep_.fetch(a_, row(turn), unit_);
  }

  // Adds up the partial sums, runs the cell, and gives the exchange what the units send.
  template <class Exchange>
  __device__ void advance(Turn turn, uint32_t partials, bool precise, Exchange& exchange) {
    if (!takes_part()) return;
    V sums[Sweep::kSums] = {}, sent[Sweep::kSent] = {};
    if (turn.slice < real_slices_) {
      if (turn.pass > 0) add_partials(partials, sums);
      has_step(turn) ? sweep_.step(sums, sent) : sweep_.pass_without_step(sums, sent);
    }
    if (turn.pass == steps()) return;
#pragma unroll
    for (int i = 0; i < Sweep::kSent; ++i) {
      auto words = bit_cast<Words<sizeof(T) / 2>>(narrow<T, 2>(sent[i]));
      if constexpr (sizeof(T) == 4) {
        if (!precise) words = {round_to_tf32(words[0]), round_to_tf32(words[1])};
      }
      exchange.put(turn, sent_at_[i], words);
    }
  }

  // All that can wait until the exchange is under way.
  __device__ void store(Turn turn, Turn next) {
    if (has_step(turn)) {
      sweep_.store(a_, row(turn), unit_);
      const Turn later{turn.pass + kWarmAhead, turn.slice};
      if (has_step(later)) Sweep::warm(a_, row(later), unit_);
    }
    if (plan_.slices == 1) return;
    if (turn.slice < real_slices_) park(turn.slice);
    if (next.slice < real_slices_) unpark(next.slice);
  }

  __device__ void finish() {
    for (int slice = 0; slice < real_slices_; ++slice) {
      if (plan_.slices > 1) unpark(slice);
      sweep_.suspend(a_, sequence(slice), unit_);
    }
  }

 private:
  __device__ int lane_sequence() const { return threadIdx.x * 2 / plan_.units; }
  __device__ bool takes_part() const { return threadIdx.x < plan_.units * (kSlice / 2); }
  __device__ int steps() const { return a_.shape.steps; }
  __device__ int64_t sequence(int slice) const { return sequence_ + slice * kSlice * a_.shape.directions; }

  __device__ bool has_step(Turn turn) const {
    return turn.slice < real_slices_ && uint32_t(turn.pass - Sweep::kFirstStepPass) < steps();
  }

  __device__ int64_t row(Turn turn) const {
    return walk_.first + int64_t(turn.pass - Sweep::kFirstStepPass) * walk_.stride +
           int64_t(turn.slice * kSlice * a_.shape.directions) * steps();
  }

  // In a fixed order, so that the bits repeat.
  __device__ void add_partials(uint32_t from, V* sums) const {
    constexpr int kAtOnce = Sweep::kSums == 1 ? 8 : 2;
    const int sources = plan_.split * plan_.depth_warps, stride = Sweep::kSums * plan_.units * kSlice * sizeof(float);
#pragma unroll 1
    for (int first = 0; first < sources; first += kAtOnce, from += kAtOnce * stride) {
#pragma unroll
      for (int i = 0; i < Sweep::kSums; ++i) {
        auto terms = generate<kAtOnce>(
            [&](int s) { return s == 0 || first + s < sources ? shared_at<V>(from + s * stride + sums_at_[i]) : V{}; });
#pragma unroll
        for (int width = kAtOnce / 2; width > 0; width /= 2) {
#pragma unroll
          for (int s = 0; s < width; ++s) terms[s] = terms[s] + terms[s + width];
        }
        sums[i] = sums[i] + terms[0];
      }
    }
  }

  // Slices that are not running keep their carry in shared memory.
  __device__ V& parked(int slice, int i) const {
    return shared_at<V>(carries_ + (slice * Sweep::kCarried + i) * plan_.units * kSlice * sizeof(float));
  }
  __device__ void park(int slice) const {
#pragma unroll
    for (int i = 0; i < Sweep::kCarried; ++i) parked(slice, i) = sweep_.carry[i];
  }
  __device__ void unpark(int slice) {
#pragma unroll
    for (int i = 0; i < Sweep::kCarried; ++i) sweep_.carry[i] = parked(slice, i);
  }

  const typename Sweep::Arguments& a_;
  const Plan& plan_;
  const Walk walk_;
  const int64_t sequence_;
  const uint32_t carries_;
  int unit_, real_slices_;
  uint32_t sent_at_[Sweep::kSent], sums_at_[Sweep::kSums];
  Sweep sweep_;
};

template <class Sweep, class Exchange>
__global__ __launch_bounds__(kThreads, 1) void persistent_sweep(const __grid_constant__ typename Sweep::Arguments a,
                                                                const __grid_constant__ Plan plan, int64_t first_team,
                                                                bool precise, uint8_t* scratch) {
#if __CUDA_ARCH__ < 900
  if constexpr (!std::is_same_v<Exchange, Mailbox>) __trap();
#endif
  extern __shared__ __align__(128) uint8_t memory[];
  const Member member{plan, shared_address(memory), int(blockIdx.x % plan.blocks), int(a.shape.steps)};
  const int64_t team = first_team + blockIdx.x / plan.blocks, layer = team / plan.teams_a_layer;
  const int hidden = a.shape.hidden;

  Product<typename Sweep::T, Sweep::kSums, Sweep::kSent, Sweep::kBackward> product(plan, member.shared, member.rank,
                                                                                   precise);
  product.load_weights(a.weights + layer * hidden * hidden * Sweep::Cell::kGates, hidden, member.rank);
  // Nobody ever writes the operand's padding again.
  for (int at = threadIdx.x * kChunkBytes; at < plan.operand_slots * plan.operand_bytes; at += kThreads * kChunkBytes) {
    shared_at<Words<4>>(member.operand(0) + at) = {};
  }
  UnitPair<Sweep> units(a, member, layer, team % plan.teams_a_layer * plan.slices * kSlice);
  Exchange exchange(member, scratch);

  units.fetch({0, 0});
  for (Turn turn{0, 0}, next; turn.pass <= member.last_pass; turn = next) {
    next = turn.next(plan.slices);
    units.advance(turn, exchange.sums(turn), precise, exchange);
    if (turn.pass < member.last_pass) exchange.publish(turn);
    units.fetch(next);
    if (Exchange::kMultipliesAtOnce) exchange.multiply(turn, product);
    units.store(turn, next);
    if (!Exchange::kMultipliesAtOnce) exchange.multiply(turn, product);
  }
  units.finish();
  exchange.close();
}

}  // namespace jaxgrad::rnn::cuda
