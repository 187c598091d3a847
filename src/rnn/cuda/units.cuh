// A cell warp's thread: two units, of one sequence in each of the team's slices.
#pragma once

#include "rnn/cuda/lanes.cuh"
#include "rnn/cuda/team.cuh"
#include "rnn/sweep.h"

namespace jaxgrad::rnn::cuda {

// Units and sequences of padding run like any other, on zeros or on stale values, but never touch global memory.
template <class Sweep>
class UnitPair {
  using T = typename Sweep::T;
  using V = typename Sweep::V;
  static constexpr int kWords = sizeof(T) / 2;
  static constexpr int kWarmAhead = 4;  // steps: enough to hide a trip to device memory

 public:
  __device__ UnitPair(const typename Sweep::Arguments& a, const Member& member, int64_t layer, int64_t first_item)
      : a_(a),
        m_(member),
        plan_(member.plan),
        at_(a.shape, 0, 0),
        to_next_slice_(at_),
        to_next_pass_(at_),
        to_warm_(at_) {
    const int lane_sequence = cell_thread() * 2 / plan_.units, own = cell_thread() * 2 % plan_.units;
    const int unit = m_.rank * plan_.units + own;
    const int64_t item = first_item + lane_sequence;
    takes_part_ = lane_sequence < kSlice;
    const bool exists = takes_part_ && unit < a.shape.hidden && item < a.shape.batch;
    real_slices_ = exists ? lesser<int64_t>(ceil_div(a.shape.batch - item, kSlice), plan_.slices) : 0;
    sequence_ = a.shape.sequence(layer, item);
    find_rows(Walk(a.shape, layer, item, Sweep::kBackward), unit);
    find_places(own, lane_sequence % kSlice);

    if (exists) sweep_.load_parameters(a, layer, unit);
    for (int slice = plan_.slices - 1; slice >= 0; --slice) {
      if (slice < real_slices_) sweep_.start(a, sequence(slice), unit);
      if (plan_.slices > 1) park(slice);
    }
  }

  // Between the sums' arrival and publish() is the path that the whole team waits for. All else comes after it.
  template <class Exchange>
  __device__ void run(const Exchange& exchange, bool precise) {
    const int steps = a_.shape.steps;
    Turn turn{0, 0, -plan_.slices};
    if (is_stored(turn)) sweep_.fetch(a_, at_);
    while (turn.pass <= steps) {
      sweep_.prepare();
      const uint32_t partials = settled(m_.sums(turn) + sums_at_), outbox = settled(exchange.outbox(turn));
      V sums[Sweep::kSums] = {}, sent[Sweep::kSent] = {};
      if (turn.pass > 0) {
        m_.wait_for_sums(turn);
        add_partials(partials, sums);
      }
      has_step(turn.pass) ? sweep_.step(sums, sent) : sweep_.pass_without_step(sums, sent);
      if (turn.pass < steps) {
#pragma unroll
        for (int i = 0; i < Sweep::kSent; ++i) {
          if (takes_part_) exchange.put(outbox + sent_at_[i], as_operand(sent[i], precise));
        }
        exchange.publish(turn);
      }
      m_.finish_turn(turn);
      if (takes_part_) exchange.template tidy<kWords>(turn, sent_at_);
      turn = move_on(turn);
    }

    for (int slice = 0; slice < real_slices_; ++slice) {
      if (plan_.slices > 1) unpark(slice);
      sweep_.suspend(a_, sequence(slice), at_.unit);
    }
    __syncwarp();
  }

 private:
  __device__ void find_rows(const Walk& walk, int unit) {
    const int64_t slice_rows = kSlice * a_.shape.directions * a_.shape.steps;
    at_ = {a_.shape, walk.row(-Sweep::kFirstStepPass), unit};
    to_next_slice_ = {a_.shape, slice_rows, 0};
    to_next_pass_ = {a_.shape, walk.stride - (plan_.slices - 1) * slice_rows, 0};
    to_warm_ = {a_.shape, kWarmAhead * walk.stride, 0};
  }

  __device__ void find_places(int own, int lane_sequence) {
    constexpr int kChunk = kChunkBytes / sizeof(T);
    const int first_chunk = m_.rank % (plan_.blocks / plan_.split) * (plan_.sent_bytes / kChunkStride);
#pragma unroll
    for (int i = 0; i < Sweep::kSent; ++i) {
      const int element = i * plan_.units + own;
      sent_at_[i] = settled(operand_offset(first_chunk + element / kChunk, lane_sequence) - first_chunk * kChunkStride +
                            element % kChunk * sizeof(T));
    }
    sums_at_ = partial_offset(plan_.units, Sweep::kSums, own / 4, lane_sequence) + own % 4 * sizeof(float);
    sources_ = plan_.split * plan_.depth_warps;
    source_stride_ = Sweep::kSums * plan_.units * kSlice * sizeof(float);
  }

  __device__ int64_t sequence(int slice) const { return sequence_ + slice * kSlice * a_.shape.directions; }
  __device__ bool has_step(int pass) const { return uint32_t(pass - Sweep::kFirstStepPass) < int(a_.shape.steps); }
  __device__ bool is_stored(Turn turn) const { return turn.slice < real_slices_ && has_step(turn.pass); }

  static __device__ Words<kWords> as_operand(V x, bool precise) {
    const auto words = bit_cast<Words<kWords>>(narrow<T, 2>(x));
    return generate<kWords>([&](int i) { return sizeof(T) == 4 && !precise ? round_to_tf32(words[i]) : words[i]; });
  }

  // Starts the next turn's loads, then stores this turn's results.
  __device__ Turn move_on(Turn turn) {
    const Turn next = turn.next(plan_.slices);
    const At here = at_;
    at_ = here + (next.slice == 0 ? to_next_pass_ : to_next_slice_);
    if (is_stored(next)) sweep_.fetch(a_, at_);
    if (is_stored(turn)) {
      sweep_.store(a_, here);
      if (has_step(turn.pass + kWarmAhead)) Sweep::warm(a_, here + to_warm_);
    }
    if (plan_.slices > 1) park(turn.slice), unpark(next.slice);
    __syncwarp();
    return next;
  }

  // In a fixed order, so that the bits repeat. The usual counts are powers of two, and take one batch of loads.
  __device__ void add_partials(uint32_t from, V* sums) const {
    constexpr int kLargest = Sweep::kSums == 1 ? 8 : 4;
    int left = sources_;
#pragma unroll 1
    for (; left >= kLargest; left -= kLargest) add_batch<kLargest>(from, sums);
    if (kLargest > 4 && left & 4) add_batch<4>(from, sums);
    if (left & 2) add_batch<2>(from, sums);
    if (left & 1) add_batch<1>(from, sums);
  }

  template <int kCount>
  __device__ void add_batch(uint32_t& from, V* sums) const {
    V terms[kCount][Sweep::kSums];
#pragma unroll
    for (int s = 0; s < kCount; ++s, from += source_stride_) {
#pragma unroll
      for (int i = 0; i < Sweep::kSums; ++i) terms[s][i] = load_shared<V>(from + i * kGateStride);
    }
#pragma unroll
    for (int s = 0; s < kCount; ++s) {
#pragma unroll
      for (int i = 0; i < Sweep::kSums; ++i) sums[i] = sums[i] + terms[s][i];
    }
  }

  // Slices that are not running keep their carry in shared memory.
  __device__ uint32_t parked(int slice, int i) const {
    const int plane = plan_.units * kSlice * sizeof(float);
    return m_.shared + plan_.carries_at + cell_thread() * sizeof(V) + (slice * Sweep::kCarried + i) * plane;
  }
  __device__ void park(int slice) const {
    if (!takes_part_) return;
#pragma unroll
    for (int i = 0; i < Sweep::kCarried; ++i) store_shared(parked(slice, i), sweep_.carry[i]);
  }
  __device__ void unpark(int slice) {
    if (!takes_part_) return;
#pragma unroll
    for (int i = 0; i < Sweep::kCarried; ++i) sweep_.carry[i] = load_shared<V>(parked(slice, i));
  }

  const typename Sweep::Arguments& a_;
  const Member& m_;
  const Plan& plan_;
  At at_, to_next_slice_, to_next_pass_, to_warm_;
  int64_t sequence_;
  bool takes_part_;
  int real_slices_, sources_;
  uint32_t sent_at_[Sweep::kSent], sums_at_, source_stride_;
  Sweep sweep_;
};

}  // namespace jaxgrad::rnn::cuda
