// How rows reach a lone block's cells and leave them: through shared memory, in whole lines, several steps ahead.
//
// A record is one step of one sequence: a row of each array that the sweep reads, or of each that it writes, side by
// side. The sweep gets arguments that point into the records, so its own loads and stores need no address arithmetic.
#pragma once

#include "common/cuda/ptx.cuh"
#include "rnn/sweep.h"

namespace jaxgrad::rnn::cuda {

using namespace jaxgrad::cuda;

// The two rings of records. They start zeroed, which is what an absent array holds.
template <class Sweep, int kCapacity>
struct Records {
  using Arguments = typename Sweep::Arguments;
  static constexpr RowBytes kBytes = row_bytes<Sweep, Arguments>();
  static constexpr int kArriving = record_bytes(kBytes.read, kCapacity),
                       kLeaving = record_bytes(kBytes.written, kCapacity);

  // Where a step's slot starts.
  static __device__ uint32_t arriving(uint32_t step) {
    return step % arriving_slots(kCapacity) * kLoneSlice * kArriving;
  }
  static __device__ uint32_t leaving(uint32_t step) {
    return kLoneSlice * (arriving_slots(kCapacity) * kArriving + step % kLeavingSlots * kLeaving);
  }

  static __device__ Arguments arguments(const Arguments& a, uint8_t* rings, int step, int sequence) {
    Arguments staged = a;
    uint8_t* next = rings + arriving(step) + sequence * kArriving;
    const auto place = [&]<class U>(U*& array, int planes, int bytes) {
      array = reinterpret_cast<U*>(next), next += planes * kCapacity * bytes;
      __builtin_assume(array != nullptr);
    };
    Sweep::each_input(staged, place), place(staged.flags, 0, 0);
    next = rings + leaving(step) + sequence * kLeaving;
    Sweep::each_output(staged, place);
    if (!a.zoneout) staged.zoneout = nullptr;
    return staged;
  }
};

// One of the threads that fill and empty the records, in pieces of 16 bytes. Each sequence has a warp of them.
template <class Sweep, int kCapacity>
class Mover {
  using Rings = Records<Sweep, kCapacity>;

 public:
  static constexpr int kAhead = arriving_slots(kCapacity) - 1;
  static constexpr int kLag = 2;  // a step's results are all in their record before the step after next begins

  // `first_step` is the first to be move()d. The steps before the one that it asks for are asked for here.
  __device__ Mover(const typename Sweep::Arguments& a, uint32_t rings, const Walk& walk, bool is_real, int first_step)
      : rings_(settled(rings)), steps_(is_real ? a.shape.steps : 0) {
    const int hidden = a.shape.hidden;
    find(arriving_, Rings::kArriving, hidden, walk, [&](auto f) { Sweep::each_input(a, f); });
    find(leaving_, Rings::kLeaving, hidden, walk, [&](auto f) { Sweep::each_output(a, f); });
    if (a.flags && threadIdx.x % 32 == 0) {
      flags_ = {const_cast<uint32_t*>(a.flags) + walk.first, int(walk.stride * sizeof(*a.flags)),
                sequence() * Rings::kArriving + Rings::kBytes.read * kCapacity};
    }
#pragma unroll 1
    for (int step = first_step; step < first_step + kAhead; ++step) request(step);
    wait_for_copies<kAhead - 1>();
  }

  static __device__ int sequence() { return threadIdx.x / 32 % kLoneSlice; }

  // In a step's first pass. The next step's rows have then arrived.
  __device__ void move(int step) const { send(step - kLag), request(step + kAhead), wait_for_copies<kAhead - 1>(); }

  __device__ void send(int step) const {
    if (uint32_t(step) >= steps_) return;
    const auto results = generate<count(Rings::kBytes.written)>(
        [&](int i) { return load_shared<Words<4>>(rings_ + Rings::leaving(step) + leaving_[i].in_slot); });
#pragma unroll
    for (int i = 0; i < count(Rings::kBytes.written); ++i) {
      if (leaving_[i].stride != 0) store_stored<4>(static_cast<uint32_t*>(leaving_[i].at(step)), results[i]);
    }
  }

 private:
  struct Piece {
    void* first = nullptr;
    int stride = 0, in_slot = 0;  // no stride if there is no such piece

    __device__ void* at(int step) const { return strided(first, stride, step); }
  };

  static __host__ __device__ constexpr int count(int bytes_a_unit) {
    return greater(ceil_div(bytes_a_unit * kCapacity, 32 * kChunkBytes), 1);
  }

  template <int kCount, class EachArray>
  static __device__ void find(Piece (&pieces)[kCount], int record, int hidden, const Walk& walk, EachArray each_array) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      int piece = i * 32 + threadIdx.x % 32, start = sequence() * record;
      each_array([&](const void* array, int planes, int bytes) {
        const int a_plane = hidden * bytes / kChunkBytes, a_row = array ? planes * a_plane : 0;
        if (piece >= 0 && piece < a_row) {
          pieces[i] = {static_cast<uint4*>(const_cast<void*>(array)) + walk.first * a_row + piece,
                       int(walk.stride * a_row * kChunkBytes),
                       start + piece / a_plane * kCapacity * bytes + piece % a_plane * kChunkBytes};
        }
        piece -= a_row, start += planes * kCapacity * bytes;
      });
    }
  }

  __device__ void request(int step) const {
    const uint32_t slot = rings_ + Rings::arriving(step);
    if (uint32_t(step) < steps_) {
#pragma unroll
      for (const Piece& piece : arriving_) {
        if (piece.stride != 0) copy_async(slot + piece.in_slot, piece.at(step));
      }
      if (flags_.stride != 0) copy_async<4>(slot + flags_.in_slot, flags_.at(step));
    }
    commit_copies();
  }

  const uint32_t rings_, steps_;
  Piece arriving_[count(Rings::kBytes.read)], leaving_[count(Rings::kBytes.written)], flags_;
};

}  // namespace jaxgrad::rnn::cuda
