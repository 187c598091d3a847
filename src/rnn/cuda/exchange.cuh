// The three ways in which a team's blocks trade operands and partial sums.
//
// A turn is one pass of one slice. In each, the kernel calls:
//   sums()             waits for the turn's partial sums, and returns their address
//   put(), publish()   hand over what the units send
//   multiply(product)  runs the next product whose operand has been published, if any
#pragma once

#include "rnn/cuda/layout.cuh"

namespace jaxgrad::rnn::cuda {

struct Turn {
  int pass, slice;

  __device__ Turn next(int slices) const { return slice + 1 < slices ? Turn{pass, slice + 1} : Turn{pass + 1, 0}; }
};

// A block's place in its team, and what all exchanges share.
struct Member {
  const Plan& plan;
  uint32_t shared;
  int rank, last_pass;

  // Whether a product feeds this turn.
  __device__ bool is_fed(Turn turn) const { return turn.pass > 0 && turn.pass <= last_pass; }

  __device__ uint32_t operand(int slot) const { return shared + plan.operands_at + slot * plan.operand_bytes; }
  __device__ uint32_t partials(int slot) const { return shared + plan.partials_at + slot * plan.partial_bytes; }
  __device__ uint32_t barrier(int slot) const { return shared + slot * 8; }

  // Rings that peers write have two slots a slice, used by the passes from 1 on in turn.
  __device__ int slot(Turn turn) const { return 2 * turn.slice + ((turn.pass - 1) & 1); }
  __device__ int parity(Turn turn) const { return (turn.pass - 1) >> 1 & 1; }

  __device__ void open_barriers(int count, int bytes) const {
    if (threadIdx.x < count) init_barrier(barrier(threadIdx.x)), expect_bytes(barrier(threadIdx.x), bytes);
    __syncwarp();
    sync_cluster();
  }

  // The barrier's next phase needs bytes from this block too, so it cannot end before every thread has seen this one.
  __device__ void receive(int slot, int parity, int bytes) const {
    wait_until([&] { return phase_ended(barrier(slot), parity); });
    if (threadIdx.x == 0) expect_bytes(barrier(slot), bytes);
    __syncwarp();
  }

  __device__ auto to_self() const {
    return [to = partials(0)](int, uint32_t offset, const Words<4>& sums) { shared_at<Words<4>>(to + offset) = sums; };
  }

  __device__ auto to_owners(int slot) const {
    return [to = partials(slot), done = barrier(slot)](int owner, uint32_t offset, const Words<4>& sums) {
      send(owner, to + offset, sums, done);
    };
  }
};

// Forward in a cluster: each block sends its units' state to all, and sums stay where they are made.
class Broadcast : Member {
 public:
  static constexpr bool kMultipliesAtOnce = false;

  __device__ Broadcast(const Member& member, uint8_t*) : Member(member) {
    const int pieces = plan.sent_bytes / kChunkBytes;
    piece_ = threadIdx.x % pieces * kChunkBytes;
    peer_stride_ = kThreads / pieces;
    first_peer_ = threadIdx.x / pieces < peer_stride_ ? threadIdx.x / pieces : plan.blocks;
    open_barriers(plan.operand_slots, plan.blocks * plan.sent_bytes);
  }

  __device__ uint32_t sums(Turn) const {
    __syncthreads();
    return partials(0);
  }

  template <int N>
  __device__ void put(Turn, uint32_t offset, Words<N> words) const {
    shared_at<Words<N>>(shared + plan.staged_at + offset) = words;
  }

  // Staged, so that whole warps send each peer one contiguous run.
  __device__ void publish(Turn turn) const {
    __syncthreads();
    const int to = slot({turn.pass + 1, turn.slice});
    const Words<4> words = shared_at<Words<4>>(shared + plan.staged_at + piece_);
#pragma unroll 1
    for (int peer = first_peer_; peer < plan.blocks; peer += peer_stride_) {
      send(peer, operand(to) + rank * plan.sent_bytes + piece_, words, barrier(to));
    }
  }

  template <class Product>
  __device__ void multiply(Turn turn, const Product& product) const {
    const Turn next = turn.next(plan.slices);
    if (!is_fed(next)) return;
    if (turn.pass == last_pass) __syncthreads();  // publish did not, and the sums are still being read
    receive(slot(next), parity(next), plan.blocks * plan.sent_bytes);
    product.multiply(operand(slot(next)), to_self());
  }

  __device__ void close() const { sync_cluster(); }

 private:
  int piece_, first_peer_, peer_stride_;
};

// Backward in a cluster: each block multiplies its own gate gradients, and sends the owners their partial sums.
// For an LSTM that moves a half to a quarter of what gathering the gradients would.
class Scatter : Member {
 public:
  static constexpr bool kMultipliesAtOnce = true;

  __device__ Scatter(const Member& member, uint8_t*) : Member(member) {
    open_barriers(plan.partial_slots, plan.partial_bytes);
  }

  __device__ uint32_t sums(Turn turn) const {
    if (turn.pass > 0) receive(slot(turn), parity(turn), plan.partial_bytes);
    return partials(slot(turn));
  }

  template <int N>
  __device__ void put(Turn, uint32_t offset, Words<N> words) const {
    shared_at<Words<N>>(operand(writing_) + offset) = words;
  }

  __device__ void publish(Turn) const {}

  template <class Product>
  __device__ void multiply(Turn turn, const Product& product) {
    if (turn.pass == last_pass) return;
    __syncthreads();
    product.multiply(operand(writing_), to_owners(slot({turn.pass + 1, turn.slice})));
    writing_ ^= 1;
  }

  __device__ void close() const { sync_cluster(); }

 private:
  int writing_ = 0;
};

// Either way in a cooperative grid: operands go through a ring in L2, and readers poll the data itself, which spares
// the round trip of a flag. Where the plan splits the depth over a cluster, sums go to their owners as in Scatter.
class Mailbox : Member {
 public:
  static constexpr bool kMultipliesAtOnce = false;
  // A NaN in every type. The launcher fills the ring with it, and senders never write it as data.
  static constexpr uint32_t kEmpty = 0xffffffff;

  __device__ Mailbox(const Member& member, uint8_t* scratch) : Member(member) {
    letter_bytes_ = plan.blocks * plan.sent_bytes;
    part_bytes_ = letter_bytes_ / plan.split;
    ring_ = scratch + int64_t(blockIdx.x / plan.blocks) * kMailboxSlots * plan.slices * letter_bytes_;
    part_ = rank % plan.split * part_bytes_;
    plan.split > 1 ? open_barriers(plan.partial_slots, plan.partial_bytes) : __syncthreads();
  }

  __device__ uint32_t sums(Turn turn) const {
    if (plan.split == 1) {
      __syncthreads();
      return partials(0);
    }
    const int last = products_ - 1;
    if (turn.pass > 0) receive(last & 1, last >> 1 & 1, plan.partial_bytes);
    return partials(last & 1);
  }

  template <int N>
  __device__ void put(Turn turn, uint32_t offset, Words<N> words) const {
    store_relaxed(letter(turn.pass, turn.slice) + rank * plan.sent_bytes + offset,
                  generate<N>([&](int i) { return min(words[i], kEmpty - 1); }));
  }

  // Every few passes, empties the slots of passes p − 5 to p − 2. All blocks have sent pass p − 1, so they have read
  // those; and none polls them again before it has seen this block's pass p + 2, which follows the fence.
  __device__ void publish(Turn turn) const {
    constexpr int kEmptied = kMailboxSlots / 2;
    if (turn.pass % kEmptied != 0 || turn.pass == 0) return;
    for (int at = threadIdx.x * 8; at < plan.sent_bytes; at += kThreads * 8) {
#pragma unroll
      for (int i = 0; i < kEmptied; ++i) {
        store_relaxed(letter(turn.pass + 3 + i, turn.slice) + rank * plan.sent_bytes + at, Words<2>{kEmpty, kEmpty});
      }
    }
    if (threadIdx.x * 8 < plan.sent_bytes) fence_device();
  }

  template <class Product>
  __device__ void multiply(Turn turn, const Product& product) {
    const Turn next = turn.next(plan.slices), after = next.next(plan.slices);
    if (!is_fed(next)) return;
    const bool overlaps = plan.slices > 1;
    const int filling = overlaps ? products_ & 1 : 0;
    if (!overlaps || products_ == 0) {
      __syncthreads();
      request(next, filling);
    }
    collect(next, filling);
    __syncthreads();
    if (overlaps && is_fed(after)) request(after, filling ^ 1);

    const auto local = to_self();
    const auto remote = to_owners(products_ & 1);
    product.multiply(operand(filling), [&](int owner, uint32_t offset, const Words<4>& sums) {
      plan.split == 1 ? local(owner, offset, sums) : remote(owner, offset, sums);
    });
    ++products_;
  }

  __device__ void close() const {
    if (plan.split > 1) sync_cluster();
  }

 private:
  static constexpr int kSweepBytes = kThreads * kChunkBytes;

  __device__ uint8_t* letter(uint32_t pass, int slice) const {
    return ring_ + (pass % kMailboxSlots * plan.slices + slice) * letter_bytes_;
  }

  __device__ void request(Turn turn, int slot) const {
    const uint8_t* from = letter(turn.pass - 1, turn.slice) + part_;
#pragma unroll 4
    for (int at = threadIdx.x * kChunkBytes; at < part_bytes_; at += kSweepBytes)
      copy_async(operand(slot) + at, from + at);
  }

  // Asks again for what had not been sent yet, until all has come.
  __device__ void collect(Turn turn, int slot) const {
    const uint8_t* from = letter(turn.pass - 1, turn.slice) + part_;
    wait_until([&] {
      wait_for_copies();
      bool complete = true;
#pragma unroll 1
      for (int first = threadIdx.x * kChunkBytes; first < part_bytes_; first += 4 * kSweepBytes) {
        const auto highest = generate<4>([&](int i) {
          const int at = first + i * kSweepBytes;
          const Words<4> words = at < part_bytes_ ? shared_at<Words<4>>(operand(slot) + at) : Words<4>{};
          return max(max(words[0], words[1]), max(words[2], words[3]));
        });
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int at = first + i * kSweepBytes;
          if (highest[i] == kEmpty) copy_async(operand(slot) + at, from + at), complete = false;
        }
      }
      return complete;
    });
  }

  uint8_t* ring_;
  int letter_bytes_, part_bytes_, part_, products_ = 0;
};

}  // namespace jaxgrad::rnn::cuda
