// How what a cluster's units send becomes the operand of the next pass's products. A grid uses mailbox.cuh.
//
// Cell warps find their outbox(), put() words into it and publish() them. Product warps find the operand(), acquire()
// it, which waits for it, and release() it once they have delivered their sums.
#pragma once

#include "rnn/cuda/team.cuh"

namespace jaxgrad::rnn::cuda {

// Backward in a cluster: each block multiplies its own gate gradients, and only partial sums travel.
// For an LSTM that moves a half to a quarter of what gathering the gradients would.
class OwnOperand {
 public:
  static constexpr bool kHasBarriers = false;
  static __device__ bool sums_travel(const Plan&) { return true; }

  __device__ OwnOperand(const Member& member, uint8_t*) : m_(member) {}

  __device__ uint32_t outbox(Turn turn) const { return m_.operand(m_.operand_slot(turn.pass, turn.slice)); }
  template <int N>
  __device__ void put(uint32_t outbox, uint32_t offset, Words<N> words) const {
    store_shared(outbox + offset, words);
  }
  __device__ void publish(uint32_t) const {}
  template <int N>
  __device__ void tidy(Turn, const uint32_t*) const {}

  __device__ uint32_t operand(Turn turn) const { return m_.operand(m_.operand_slot(turn.pass - 1, turn.slice)); }
  __device__ void acquire(Turn turn) const { m_.wait_for_cells(turn); }
  __device__ void release(Turn) const {}

 protected:
  const Member& m_;
};

// Forward in a cluster: each block sends its units' state to all, and sums stay where they are made.
class Broadcast : public OwnOperand {
 public:
  static constexpr bool kHasBarriers = true;
  static __device__ bool sums_travel(const Plan&) { return false; }

  __device__ Broadcast(const Member& member, uint8_t*) : OwnOperand(member, nullptr) {
    const int chunks = m_.plan.sent_bytes / kChunkStride, width = m_.plan.width, pieces = chunks * width;
    const int piece = cell_thread() % pieces, first_peer = cell_thread() / pieces;
    piece_ = operand_offset(m_.rank * chunks + piece / width, piece % width) - m_.rank * m_.plan.sent_bytes;
    peer_stride_ = kCellThreads / pieces;
    first_peer_ = first_peer < peer_stride_ ? first_peer : m_.plan.blocks;
  }

  struct Outbox {
    uint32_t staged, to, barrier;
  };

  __device__ Outbox outbox(Turn turn) const {
    const int slot = m_.operand_slot(turn.pass, turn.slice);
    return {m_.shared + m_.plan.staged_at + (turn.index & (kStagedSlots - 1)) * m_.plan.sent_bytes,
            settled(m_.operand(slot) + m_.rank * m_.plan.sent_bytes + piece_), m_.operand_barrier(slot)};
  }

  template <int N>
  __device__ void put(const Outbox& outbox, uint32_t offset, Words<N> words) const {
    store_shared(outbox.staged + offset, words);
  }

  // Staged, so that whole warps send each peer one contiguous run.
  __device__ void publish(const Outbox& outbox) const {
    Member::by_parity(m_.crew, Member::kAmongCells, wait_at, kCellThreads);
    const auto words = load_shared<Words<4>>(outbox.staged + piece_);
#pragma unroll 1
    for (int peer = first_peer_; peer < m_.plan.blocks; peer += peer_stride_)
      send(in_peer(outbox.to, peer), words, in_peer(outbox.barrier, peer));
    __syncwarp();
  }

  __device__ void acquire(Turn turn) const {
    OwnOperand::acquire(turn);
    wait_for_phase(barrier(turn), (turn.pass - 1) >> 1 & 1);
  }

  __device__ void release(Turn turn) const {
    if (threadIdx.x == 0) expect_bytes(barrier(turn), m_.plan.arriving_operand);
    __syncwarp();
  }

 private:
  __device__ uint32_t barrier(Turn turn) const {
    return m_.operand_barrier(m_.operand_slot(turn.pass - 1, turn.slice));
  }

  int piece_, first_peer_, peer_stride_;
};

}  // namespace jaxgrad::rnn::cuda
