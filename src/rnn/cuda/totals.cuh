// Sums over a sequence's units, among the cell warps of a team. All add in one order, and get the same bits.
//
// Each block posts its part with a tag, the count of sums so far, in one 64-bit word: to its peers' shared memory in a
// cluster, and to L2 in a grid. Readers poll for the tag. Two slots are enough, since no block can post a sum before it
// has everyone's part of the last.
//
// The team waits for every instruction here, so it is compiled for one size of team.
#pragma once

#include "rnn/cuda/team.cuh"

namespace jaxgrad::rnn::cuda {

// For the sweeps that take no sums.
struct NoTotals {
  static __device__ void clear(const Member&, int) {}
  __device__ NoTotals(const Member&, uint8_t*) {}
};

// kBlocks blocks of kUnits units have kReal that are not padding, and take up to kMost sums at once.
template <bool kGrid, int kMost, int kBlocks, int kUnits, int kReal>
class TeamTotals {
  using V = Pack<float, 2>;
  static constexpr int kLanes = kUnits / 2;  // of a sequence
  static constexpr int kSlotBytes = kBlocks * kMost * 8;

  // The lanes that share the reading of all blocks' parts, a power of two, and the parts of each.
  static constexpr int readers(int count = 1) { return count < kBlocks && count < kLanes ? readers(2 * count) : count; }
  static constexpr int kReaders = readers(), kParts = ceil_div(kBlocks, kReaders);

 public:
  // All threads, before the team first meets. The launcher fills a grid's words.
  static __device__ void clear(const Member& m, int threads) {
    for (int at = threadIdx.x * kChunkBytes; !kGrid && at < m.plan.total_bytes; at += threads * kChunkBytes)
      store_shared(m.shared + m.plan.totals_at + at, Words<4>{});
  }

  __device__ TeamTotals(const Member& m, uint8_t* scratch)
      : rank_(m.rank), takes_part_(cell_thread() / kLanes < m.plan.width) {
    const int own = (m.crew * kSlice + cell_thread() / kLanes) * 2 * kSlotBytes;
    if constexpr (kGrid) {
      words_ = scratch + m.plan.ring_bytes() + blockIdx.x / kBlocks * m.plan.total_bytes + own;
    } else {
      words_ = settled(m.shared + m.plan.totals_at + own);
    }
  }

  // Replaces the first kSums values by their sums over the real units. The first kSpreads of them also give the sum of
  // squares about their mean, after those.
  template <int kSums, int kSpreads>
  __device__ void add_up(V* values, Pack<bool, 2> real) {
    using Part = Moments<kSums, kSpreads>;
    const auto of_unit = [&](int lane) {
      return Part{
          generate<Part::kCount>([&](int i) { return i < kSums && (kIsWhole || real[lane]) ? values[i][lane] : 0; })};
    };
    const int lane = cell_thread() % kLanes, first = rank_ * kUnits + 2 * lane;
    post(across_lanes<kLanes, 2>(merged<1, 1>(of_unit(0), first, of_unit(1), first + 1), first));

    const int first_block = lane % kReaders * kParts;
    const Part total = across_lanes<kReaders, kParts * kUnits>(receive<Part>(first_block), first_block * kUnits);
#pragma unroll
    for (int i = 0; i < Part::kCount; ++i) values[i] = {total.at[i], total.at[i]};
  }

 private:
  static constexpr bool kIsWhole = kReal == kReaders * kParts * kUnits;

  // Of a run of units.
  template <int kSumCount, int kSpreadCount>
  struct Moments {
    static constexpr int kSums = kSumCount, kCount = kSums + kSpreadCount;
    Pack<float, kCount> at;
  };

  template <int kLength>
  static __device__ float real_units(int first) {
    return kIsWhole ? kLength : max(min(kReal - first, kLength), 0);
  }

  static __device__ float inverse(float count) { return kIsWhole ? 1 / count : reciprocal(fmaxf(count, 1)); }

  // Chan's formula, in which nothing cancels however large the mean is. Either order gives the same bits.
  template <int kLength, int kOtherLength, class Part>
  static __device__ Part merged(const Part& a, int first, const Part& b, int other_first) {
    const float count = real_units<kLength>(first), other_count = real_units<kOtherLength>(other_first);
    Part both{a.at + b.at};
#pragma unroll
    for (int i = Part::kSums; i < Part::kCount; ++i) {
      const float gap = a.at[i - Part::kSums] * inverse(count) - b.at[i - Part::kSums] * inverse(other_count);
      both.at[i] = fmaf(gap * gap, count * other_count * inverse(count + other_count), both.at[i]);
    }
    return both;
  }

  // Over kCount neighbouring lanes, which each have a run of kLength units.
  template <int kCount, int kLength, int kDistance = 1, class Part>
  static __device__ Part across_lanes(const Part& own, int first) {
    if constexpr (kDistance == kCount) {
      return own;
    } else {
      const Part other{generate<Part::kCount>([&](int i) { return __shfl_xor_sync(~0u, own.at[i], kDistance); })};
      const int other_first = threadIdx.x & kDistance ? first - kLength : first + kLength;
      return across_lanes<kCount, 2 * kLength, 2 * kDistance>(merged<kLength, kLength>(own, first, other, other_first),
                                                              min(first, other_first));
    }
  }

  __device__ auto word(int block, int i) const {
    return words_ + ((tag_ & 1) * kSlotBytes + (i * kBlocks + block) * 8);
  }

  template <class Part>
  __device__ void post(const Part& part) {
    ++tag_;
    constexpr int kCopies = kGrid ? 1 : kBlocks;
#pragma unroll
    for (int first = 0; first < kCopies; first += kLanes) {
      const int peer = first + cell_thread() % kLanes;
      if (!takes_part_ || peer >= kCopies) continue;
      auto to = word(rank_, 0);
      if constexpr (!kGrid) to = in_peer(to, peer);
#pragma unroll
      for (int i = 0; i < Part::kCount; ++i)
        store_relaxed_pair(to + i * kBlocks * 8, uint64_t(tag_) << 32 | __float_as_uint(part.at[i]));
    }
    __syncwarp();
  }

  // The parts of kParts blocks from `first` on, merged.
  template <class Part>
  __device__ Part receive(int first) const {
    Pack<uint64_t, kParts * Part::kCount> tagged = {};
    const auto exists = [&](int part) {
      return takes_part_ && (kReaders * kParts == kBlocks || first + part < kBlocks);
    };
    wait_until([&] {
      bool arrived = true;
#pragma unroll
      for (int i = 0; i < kParts * Part::kCount; ++i) {
        if (!exists(i / Part::kCount)) continue;
        tagged[i] = load_relaxed_pair(word(first + i / Part::kCount, i % Part::kCount));
        arrived &= uint32_t(tagged[i] >> 32) == tag_;
      }
      return __all_sync(~0u, arrived);
    });
    return merged_parts<Part, kParts>(tagged.at, first * kUnits);
  }

  template <class Part, int kCount>
  static __device__ Part merged_parts(const uint64_t* tagged, int first) {
    const Part last{generate<Part::kCount>(
        [&](int i) { return __uint_as_float(uint32_t(tagged[(kCount - 1) * Part::kCount + i])); })};
    if constexpr (kCount == 1) {
      return last;
    } else {
      constexpr int kBefore = (kCount - 1) * kUnits;
      return merged<kBefore, kUnits>(merged_parts<Part, kCount - 1>(tagged, first), first, last, first + kBefore);
    }
  }

  const int rank_;
  const bool takes_part_;
  uint32_t tag_ = 0;
  std::conditional_t<kGrid, uint8_t*, uint32_t> words_;  // [slot, sum, block] of this sequence
};

}  // namespace jaxgrad::rnn::cuda
