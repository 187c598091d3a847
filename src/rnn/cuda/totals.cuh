// Sums over a sequence's units, among the cell warps of a team. All add in one order, and get the same bits.
//
// Each block posts its part with a tag, the count of sums so far, in one 64-bit word: to its peers' shared memory in a
// cluster, and to L2 in a grid. Readers poll for the tag. Two slots are enough, since no block can post a sum before it
// has everyone's part of the last.
#pragma once

#include "rnn/cuda/team.cuh"

namespace jaxgrad::rnn::cuda {

template <bool kGrid, int kMost>
class TeamTotals {
  using V = Pack<float, 2>;

 public:
  // All threads, before the team first meets. The launcher fills a grid's words.
  static __device__ void clear(const Member& m, int threads) {
    if constexpr (!kGrid && kMost > 0) {
      for (int at = threadIdx.x * kChunkBytes; at < m.plan.total_bytes; at += threads * kChunkBytes)
        store_shared(m.shared + m.plan.totals_at + at, Words<4>{});
    }
  }

  template <class Arguments>
  __device__ TeamTotals(const Arguments& a, const Member& member, uint8_t* scratch)
      : m_(member), lanes_(member.plan.units / 2) {
    if constexpr (kMost > 0) units_ = a.units;
    const int in_slice = cell_thread() / lanes_;
    lane_ = in_slice < m_.plan.width ? cell_thread() % lanes_ : m_.plan.blocks;
    const int own = (m_.crew * kSlice + in_slice) * 2 * slot_bytes();
    if constexpr (kGrid) {
      words_ = scratch + m_.plan.ring_bytes() + blockIdx.x / m_.plan.blocks * m_.plan.total_bytes + own;
    } else {
      words_ = m_.shared + m_.plan.totals_at + own;
    }
  }

  // Replaces the first kSums values by their sums over the real units. The first kSpreads of them also give
  // the sum of squares about their mean, after those. That is taken about each part's own mean, so nothing cancels.
  template <int kSums, int kSpreads>
  __device__ void add_up(V* values, Pack<bool, 2> real) {
    Pack<float, kSums + kSpreads> part;
    const auto sum_of = [&](V x) { return (real[0] ? x[0] : 0) + (real[1] ? x[1] : 0); };
    const auto count_of = [&](int block) { return float(max(min(units_ - block * m_.plan.units, m_.plan.units), 0)); };
#pragma unroll
    for (int i = 0; i < kSums; ++i) part[i] = sum_of(values[i]);
    add_lanes<kSums>(part.at);
#pragma unroll
    for (int i = 0; i < kSpreads; ++i) {
      const V distance = values[i] - mean(part[i], count_of(m_.rank));
      part[kSums + i] = sum_of(distance * distance);
    }
    add_lanes<kSpreads>(part.at + kSums);
    post(part);

    Pack<float, kSums + kSpreads> total = {};
    float count = 0;
#pragma unroll 1
    for (int block = lane_; block < m_.plan.blocks; block += lanes_) {
      part = receive<kSums + kSpreads>(block);
      const float more = count_of(block), weight = mean(count * more, count + more);
#pragma unroll
      for (int i = 0; i < kSpreads; ++i)
        part[kSums + i] += weight * square(mean(part[i], more) - mean(total[i], count));
      total = total + part, count += more;
    }
    __syncwarp();

    part = total;
    add_lanes<kSums>(total.at);
#pragma unroll
    for (int i = 0; i < kSpreads; ++i)
      total[kSums + i] += count * square(mean(part[i], count) - mean(total[i], units_));
    add_lanes<kSpreads>(total.at + kSums);
#pragma unroll
    for (int i = 0; i < kSums + kSpreads; ++i) values[i] = {total[i], total[i]};
  }

 private:
  static __device__ float square(float x) { return x * x; }
  static __device__ float mean(float sum, float count) { return sum * reciprocal(fmaxf(count, 1)); }

  __device__ int slot_bytes() const { return m_.plan.blocks * kMost * 8; }
  __device__ auto word(int block, int i) const {
    return words_ + ((tag_ & 1) * slot_bytes() + (i * m_.plan.blocks + block) * 8);
  }

  template <int N>
  __device__ void add_lanes(float* values) const {
#pragma unroll
    for (int distance = 1; distance < kMostUnits / 2; distance *= 2) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float other = __shfl_xor_sync(~0u, values[i], distance);
        if (distance < lanes_) values[i] += other;
      }
    }
  }

  template <int N>
  __device__ void post(const Pack<float, N>& part) {
    ++tag_;
#pragma unroll 1
    for (int peer = lane_; peer < (kGrid ? 1 : m_.plan.blocks); peer += lanes_) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const uint64_t tagged = uint64_t(tag_) << 32 | __float_as_uint(part[i]);
        if constexpr (kGrid) {
          store_relaxed_pair(word(m_.rank, i), tagged);
        } else {
          store_relaxed_pair(in_peer(word(m_.rank, i), peer), tagged);
        }
      }
    }
    __syncwarp();
  }

  template <int N>
  __device__ Pack<float, N> receive(int block) const {
    Pack<uint64_t, N> tagged;
    wait_until([&] {
      tagged = generate<N>([&](int i) { return load_relaxed_pair(word(block, i)); });
      bool arrived = true;
#pragma unroll
      for (int i = 0; i < N; ++i) arrived &= uint32_t(tagged[i] >> 32) == tag_;
      return arrived;
    });
    return generate<N>([&](int i) { return __uint_as_float(uint32_t(tagged[i])); });
  }

  const Member& m_;
  const int lanes_;  // of a sequence
  int lane_;         // past the blocks for a thread without a sequence
  int units_;
  uint32_t tag_ = 0;
  std::conditional_t<kGrid, uint8_t*, uint32_t> words_;  // [slot, sum, block] of this sequence
};

}  // namespace jaxgrad::rnn::cuda
