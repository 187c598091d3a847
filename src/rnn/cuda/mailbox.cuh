// The exchange of a cooperative grid, either way: operands go through a ring of letters in L2. Readers poll the data
// itself, which spares the round trip of a flag. Each word is its own flag, so only emptying the ring needs fences.
// exchange.cuh has the protocol.
#pragma once

#include "rnn/cuda/team.cuh"

namespace jaxgrad::rnn::cuda {

// A NaN in every type. The launcher fills the ring with it, and senders never write it as data.
inline constexpr uint32_t kEmpty = 0xffffffff;

template <bool kCouriers>
class Mailbox {
 public:
  static constexpr bool kHasBarriers = false;
  static __device__ bool sums_travel(const Plan& plan) { return plan.split > 1; }

  __device__ Mailbox(const Member& member, uint8_t* scratch) : m_(member), scratch_(scratch) {
    const Plan& plan = m_.plan;
    const uint32_t ring = blockIdx.x / plan.blocks * kMailboxSlots * plan.slices * plan.blocks * plan.sent_bytes;
    written_ = ring + m_.rank * plan.sent_bytes, read_ = ring + m_.rank % plan.split * plan.part_bytes;
  }

  __device__ uint32_t outbox(Turn turn) const { return written_ + letter(turn.pass, turn.slice); }
  template <int N>
  __device__ void put(uint32_t outbox, uint32_t offset, Words<N> words) const {
    store_relaxed(scratch_ + (outbox + offset), generate<N>([&](int i) { return min(words[i], kEmpty - 1); }));
  }
  __device__ void publish(uint32_t) const {}

  // Every few passes, a thread empties its words in the letters of passes p − 13 to p − 2. All blocks have sent pass
  // p − 1, so they have read those; and none polls them again before it has seen pass p + 2, which follows the fence.
  // See see_emptied() for the readers' half.
  template <int N, int kWords>
  __device__ void tidy(Turn turn, const uint32_t (&offsets)[kWords]) const {
    if (turn.pass % kEmptied != 0) return;
#pragma unroll 1
    for (int i = 0; i < kEmptied; ++i) {
      const uint32_t stale = written_ + letter(turn.pass + 3 + i, turn.slice);
#pragma unroll
      for (uint32_t offset : offsets)
        store_relaxed(scratch_ + (stale + offset), generate<N>([](int) { return kEmpty; }));
    }
    if (m_.ends_crews_pass(turn)) fence_device();
  }

  __device__ uint32_t operand(Turn turn) const { return m_.operand(turn.index & (m_.plan.operand_slots - 1)); }

  // Without couriers, the product warps fetch the operand themselves, in the few registers that they have to spare.
  __device__ void acquire(Turn turn) const {
    if constexpr (kCouriers) {
      if (turn.index == 0 && m_.plan.operand_slots > 1) m_.clear_the_way(0);
      m_.clear_the_way(turn.index + m_.plan.operand_slots - 1);
      Member::by_parity(turn.index, Member::kOperandReady, wait_at);
    } else {
      Pack<Words<4>, kProductPieces> pieces = {};
      fetch<kProductThreads>(turn, threadIdx.x, false, pieces);
      wait_at(Member::kOperandReady, kProductThreads);
    }
  }
  __device__ void release(Turn turn) const {
    if constexpr (!kCouriers) see_emptied(turn);
  }

  // A courier's whole life. Each range of sizes has a loop of its own, since every instruction delays the team.
  __device__ void deliver() const {
    const int pieces = ceil_div(m_.plan.part_bytes, kCellThreads * kChunkBytes);
    pieces <= 4 ? deliver<4>() : pieces <= 8 ? deliver<8>() : deliver<kCourierPieces>();
  }

 private:
  static constexpr int kEmptied = kMailboxSlots - 4;

  // A thread polls the same senders' words in every letter. Once it has their pass p + 2, this fence pairs with that of
  // tidy() at pass p, so that it cannot take a word of the ring's last round for a new one.
  static __device__ void see_emptied(Turn turn) {
    if (turn.slice == 0 && (turn.pass - 1) % kEmptied == 2) acquire_device();
  }

  __device__ uint32_t letter(uint32_t pass, int slice) const {
    return (pass % kMailboxSlots * m_.plan.slices + slice) * (m_.plan.blocks * m_.plan.sent_bytes);
  }

  template <int kPieces>
  static __device__ bool any_empty(const Words<4>* pieces) {
    uint32_t highest = 0;
#pragma unroll
    for (int i = 0; i < 4 * kPieces; ++i) highest = max(highest, pieces[i / 4][i % 4]);
    return highest == kEmpty;
  }

  template <int kPieces>
  __device__ void deliver() const {
    Pack<Words<4>, kPieces> pieces = {};
    for (Turn turn{1, 0, 0}; turn.index != m_.products; turn = turn.next(m_.plan.slices)) {
      const bool early = m_.plan.slices > m_.plan.operand_slots && turn.index > 0;
      fetch<kCellThreads>(turn, cell_thread(), early, pieces);
      Member::by_parity(turn.index, Member::kOperandReady, arrive_at);
      see_emptied(turn);
    }
  }

  // Copies a turn's operand to shared memory. If it was sent a while ago, loads start `early`, before its slot is free.
  template <int kThreads, int kPieces>
  __device__ void fetch(Turn turn, int thread, bool early, Pack<Words<4>, kPieces>& pieces) const {
    constexpr int kStride = kThreads * kChunkBytes;
    const uint8_t* from = scratch_ + (read_ + letter(turn.pass - 1, turn.slice) + thread * kChunkBytes);
    uint32_t to = operand(turn) + thread * kChunkBytes;
    int left = m_.plan.part_bytes - thread * kChunkBytes;
    const auto each_piece = [&](auto f) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        if (i * kStride < left) f(i);
      }
    };
    const auto request = [&](int i) { pieces[i] = load_relaxed(from + i * kStride); };

    if (!early) m_.wait_for_cells(turn);
    each_piece(request);
    if (early) m_.wait_for_cells(turn);
    while (true) {
      wait_until([&] {
        if (kPieces > kProductPieces && !any_empty<kPieces>(pieces.at)) return true;
        // A look after a new request would wait for it too. The branch keeps the compiler from mixing the two.
        uint32_t missing = 0;
#pragma unroll
        for (int i = 0; i < kPieces; ++i) missing += any_empty<1>(&pieces[i]) ? 1 << i : 0;
        if (missing == 0) return true;
#pragma unroll
        for (int i = 0; i < kPieces; ++i) {
          if (missing & 1 << i) request(i);
        }
        return false;
      });
      each_piece([&](int i) { store_shared(to + i * kStride, pieces[i]); });
      if ((left -= kPieces * kStride) <= 0) break;
      from += kPieces * kStride, to += kPieces * kStride;
      each_piece(request);
    }
    __syncwarp();
  }

  const Member& m_;
  uint8_t* const scratch_;
  uint32_t written_, read_;  // where this block's parts of the ring's first letter start
};

}  // namespace jaxgrad::rnn::cuda
