// The three ways in which what the units send becomes the operand of the next pass's products.
//
// Cell warps find their outbox(), put() words into it and publish() them. Product warps acquire() the operand, which
// waits for it, and release() it once they have delivered their sums.
#pragma once

#include "rnn/cuda/team.cuh"

namespace jaxgrad::rnn::cuda {

// Backward in a cluster: each block multiplies its own gate gradients, and only partial sums travel.
// For an LSTM that moves a half to a quarter of what gathering the gradients would.
class OwnOperand {
 public:
  static constexpr bool kNeedsClusters = true, kHasBarriers = false;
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

  __device__ uint32_t acquire(Turn turn) const {
    const uint32_t operand = m_.operand(m_.operand_slot(turn.pass - 1, turn.slice));
    m_.wait_for_cells(turn);
    return operand;
  }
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
    const int pieces = m_.plan.sent_bytes / kChunkBytes, first_peer = cell_thread() / pieces;
    piece_ = cell_thread() % pieces * kChunkBytes;
    peer_stride_ = kCellThreads / pieces;
    first_peer_ = first_peer < peer_stride_ ? first_peer : m_.plan.blocks;
  }

  struct Outbox {
    uint32_t staged, to, barrier;
  };

  __device__ Outbox outbox(Turn turn) const {
    const int slot = m_.operand_slot(turn.pass, turn.slice);
    return {m_.shared + m_.plan.staged_at + (turn.index & 1) * m_.plan.sent_bytes,
            m_.operand(slot) + m_.rank * m_.plan.sent_bytes + piece_, m_.operand_barrier(slot)};
  }

  template <int N>
  __device__ void put(const Outbox& outbox, uint32_t offset, Words<N> words) const {
    store_shared(outbox.staged + offset, words);
  }

  // Staged, so that whole warps send each peer one contiguous run.
  __device__ void publish(const Outbox& outbox) const {
    wait_at(Member::kAmongCells, kCellThreads);
    const auto words = load_shared<Words<4>>(outbox.staged + piece_);
#pragma unroll 1
    for (int peer = first_peer_; peer < m_.plan.blocks; peer += peer_stride_)
      send(in_peer(outbox.to, peer), words, in_peer(outbox.barrier, peer));
    __syncwarp();
  }

  __device__ uint32_t acquire(Turn turn) const {
    const uint32_t operand = OwnOperand::acquire(turn);
    wait_until([&] { return phase_ended(barrier(turn), (turn.pass - 1) >> 1 & 1); });
    __syncwarp();
    return operand;
  }

  __device__ void release(Turn turn) const {
    if (threadIdx.x == 0) expect_bytes(barrier(turn), m_.plan.blocks * m_.plan.sent_bytes);
    __syncwarp();
  }

 private:
  __device__ uint32_t barrier(Turn turn) const {
    return m_.operand_barrier(m_.operand_slot(turn.pass - 1, turn.slice));
  }

  int piece_, first_peer_, peer_stride_;
};

// Either way in a cooperative grid: operands go through a ring of letters in L2. Readers poll the data itself, which
// spares the round trip of a flag.
class Mailbox {
 public:
  static constexpr bool kNeedsClusters = false, kHasBarriers = false;
  static __device__ bool sums_travel(const Plan& plan) { return plan.split > 1; }
  // A NaN in every type. The launcher fills the ring with it, and senders never write it as data.
  static constexpr uint32_t kEmpty = 0xffffffff;

  __device__ Mailbox(const Member& member, uint8_t* scratch) : m_(member), scratch_(scratch) {
    const Plan& plan = m_.plan;
    const uint32_t ring = blockIdx.x / plan.blocks * kMailboxSlots * plan.slices * plan.blocks * plan.sent_bytes;
    first_ =
        ring + (threadIdx.x < kProductThreads ? m_.rank % plan.split * plan.part_bytes : m_.rank * plan.sent_bytes);
  }

  __device__ uint32_t outbox(Turn turn) const { return letter(turn.pass, turn.slice); }
  template <int N>
  __device__ void put(uint32_t outbox, uint32_t offset, Words<N> words) const {
    store_relaxed(scratch_ + (outbox + offset), generate<N>([&](int i) { return min(words[i], kEmpty - 1); }));
  }
  __device__ void publish(uint32_t) const {}

  // Every few passes, a thread empties its words in the letters of passes p − 5 to p − 2. All blocks have sent pass
  // p − 1, so they have read those; and none polls them again before it has seen pass p + 2, which follows the fence.
  template <int N, int kWords>
  __device__ void tidy(Turn turn, const uint32_t (&offsets)[kWords]) const {
    constexpr int kEmptied = kMailboxSlots / 2;
    if (turn.pass % kEmptied != 0) return;
#pragma unroll 1
    for (int i = 0; i < kEmptied; ++i) {
      const uint32_t stale = letter(turn.pass + 3 + i, turn.slice);
#pragma unroll
      for (uint32_t offset : offsets)
        store_relaxed(scratch_ + (stale + offset), generate<N>([](int) { return kEmpty; }));
    }
    fence_device();
  }

  __device__ uint32_t acquire(Turn turn) const {
    const bool overlaps = m_.plan.operand_slots > 1;
    const uint32_t operand = m_.operand(overlaps ? turn.index & 1 : 0);
    m_.wait_for_cells(turn);

    if (!overlaps || turn.index == 0) request(turn, operand);
    collect(turn, operand);
    wait_at(Member::kAmongProducts, kProductThreads);
    if (overlaps && turn.index + 1 < m_.products) request(turn.next(m_.plan.slices), m_.operand(~turn.index & 1));
    return operand;
  }
  __device__ void release(Turn) const {}

 private:
  static constexpr int kStride = kProductThreads * kChunkBytes, kBatch = 4;

  // The offset of what this block writes of a letter, for a cell warp, or of what it reads, for a product warp.
  __device__ uint32_t letter(uint32_t pass, int slice) const {
    return first_ + (pass % kMailboxSlots * m_.plan.slices + slice) * (m_.plan.blocks * m_.plan.sent_bytes);
  }

  // Calls f(from, to, left) for each batch of this thread's pieces, with the bytes left from there on.
  template <class F>
  __device__ void each_batch(Turn turn, uint32_t operand, F f) const {
    const uint32_t from = letter(turn.pass - 1, turn.slice);
#pragma unroll 1
    for (int at = threadIdx.x * kChunkBytes; at < m_.plan.part_bytes; at += kBatch * kStride) {
      f(scratch_ + (from + at), operand + at, m_.plan.part_bytes - at);
    }
  }

  __device__ void request(Turn turn, uint32_t operand) const {
    each_batch(turn, operand, [](const uint8_t* from, uint32_t to, int left) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i * kStride < left) copy_async(to + i * kStride, from + i * kStride);
      }
    });
    __syncwarp();
  }

  // Asks again for what had not been sent yet, until all has come.
  __device__ void collect(Turn turn, uint32_t operand) const {
    wait_until([&] {
      bool complete = true;
      wait_for_copies();
      each_batch(turn, operand, [&](const uint8_t* from, uint32_t to, int left) {
        const auto pieces =
            generate<kBatch>([&](int i) { return load_shared<Words<4>>(i * kStride < left ? to + i * kStride : to); });
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const bool missing = max(max(pieces[i][0], pieces[i][1]), max(pieces[i][2], pieces[i][3])) == kEmpty;
          if (missing && i * kStride < left) copy_async(to + i * kStride, from + i * kStride);
          complete &= !missing;
        }
      });
      return complete;
    });
    __syncwarp();
  }

  const Member& m_;
  uint8_t* const scratch_;
  uint32_t first_;
};

}  // namespace jaxgrad::rnn::cuda
