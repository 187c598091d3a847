// A warp's share of the recurrent product, with its weights held in registers and shared memory.
#pragma once

#include "rnn/cuda/layout.cuh"

namespace jaxgrad::rnn::cuda {

// kSums and kSent are the rows and the depth that one unit adds to the product.
template <class T, int kSums, int kSent, bool kBackward>
class Product {
 public:
  __device__ Product(const Plan& plan, uint32_t shared, int rank, bool precise)
      : plan_(plan), precise_(precise), own_rows_(kSums * plan.units), inverse_rows_(UINT32_MAX / own_rows_ + 1) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, depth_warp = warp / plan.row_warps;
    panels_ = depth_warp < plan.depth_warps ? plan.row_panels * plan.depth_panels : 0;
    first_row_ = warp % plan.row_warps * plan.row_panels * kPanelRows + lane / 4 * 4;
    operand_ = operand_offset(depth_warp * plan.depth_panels * kPanelChunks + lane / 8, lane % 8);
    source_ = (rank % plan.split * plan.depth_warps + depth_warp) * own_rows_ * kSlice * sizeof(float);
    spilled_ = shared + plan.panels_at + warp * (panels_ - kRegisterPanels) * kPanelBytes + lane * sizeof(Words<4>);
  }

  __device__ void load_weights(const T* weights, int hidden, int rank) {
#pragma unroll 1
    for (int i = 0; i < panels_; ++i) {
      const Panel panel = gather_panel(weights, hidden, rank, i);
#pragma unroll
      for (int r = 0; r < kRegisterPanels; ++r) {
        if (i == r) held_[r] = panel;
      }
      if (i < kRegisterPanels) continue;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) spilled_tile(i, tile) = panel.tiles[tile];
    }
  }

  // Calls deliver(owner, offset, sums) for each 16 bytes of partial sums; owner counts within the split.
  template <class Deliver>
  __device__ void multiply(uint32_t operand, Deliver deliver) const {
    Sums sums{};
    int depth = 0, row = first_row_;
    const auto take = [&](const Panel& panel) {
      accumulate(sums, panel, operand, depth);
      if (++depth < plan_.depth_panels) return;
      hand_over(sums, row, deliver);
      sums = {}, depth = 0, row += kPanelRows;
    };
#pragma unroll
    for (int i = 0; i < kRegisterPanels; ++i) {
      if (i >= panels_) return;
      take(held_[i]);
    }
#pragma unroll 1
    for (int i = kRegisterPanels; i < panels_; ++i) {
      Panel panel;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) panel.tiles[tile] = spilled_tile(i, tile);
      take(panel);
    }
  }

 private:
  static constexpr int kTiles = 8, kChunkElements = kChunkBytes / sizeof(T), kWordElements = 4 / sizeof(T);
  static constexpr int kGates = kSums * kSent;

  // Tile 2·k + m is step k of the depth for half m of the rows. Rows are dealt out so that a lane's accumulators hold
  // four consecutive ones.
  struct Panel {
    Words<4> tiles[kTiles];
  };
  struct Sums {
    Pack<float, 4> of[2][2];  // two chains, to hide the latency of mma, by two halves of the rows
  };

  __device__ Words<4>& spilled_tile(int panel, int tile) const {
    return shared_at<Words<4>>(spilled_ + (panel - kRegisterPanels) * kPanelBytes + tile * (kPanelBytes / kTiles));
  }

  // The offset in the weights of an index along the product's rows or depth, or -1 in the padding. An index counts
  // (owner, gate, unit); the side without gates selects a row of the weights, and the other a column.
  template <bool kHasGates>
  __device__ int weight_offset(int index, int first_owner, int owners, int hidden) const {
    const int plane = index / plan_.units, gates = kHasGates ? kGates : 1, owner = plane / gates;
    const int unit = (first_owner + owner) * plan_.units + index - plane * plan_.units;
    if (owner >= owners || unit >= hidden) return -1;
    return kHasGates ? plane % gates * hidden + unit : unit * kGates * hidden;
  }

  __device__ Panel gather_panel(const T* weights, int hidden, int rank, int index) const {
    const int part = rank % plan_.split, senders = plan_.blocks / plan_.split;
    const int row = weight_offset<!kBackward>(first_row_ + index / plan_.depth_panels * kPanelRows, rank - part,
                                              plan_.split, hidden);
    const int first_chunk =
        (threadIdx.x / 32 / plan_.row_warps * plan_.depth_panels + index % plan_.depth_panels) * kPanelChunks;
    const int row_stride = kBackward ? kGates * hidden : 1, depth_stride = kBackward ? 1 : kGates * hidden;
    Panel panel;
#pragma unroll
    for (int chunk = 0; chunk < kPanelChunks; ++chunk) {
      const int depth = weight_offset<kBackward>(
          (first_chunk + chunk) * kChunkElements + threadIdx.x % 4 * kWordElements, part * senders, senders, hidden);
      const T* from = weights + row + depth;
      Words<4> words{};  // of the lane's four rows
      if (row >= 0 && depth >= 0) {
        if constexpr (kBackward) {
          words = generate<4>([&](int r) { return *reinterpret_cast<const uint32_t*>(from + r * row_stride); });
        } else if constexpr (sizeof(T) == 4) {
          words = *reinterpret_cast<const Words<4>*>(from);
        } else {
          const auto low = load_stored<4>(from), high = load_stored<4>(from + depth_stride);
          words = generate<4>([&](int r) { return __byte_perm(low[r / 2], high[r / 2], r % 2 ? 0x7632 : 0x5410); });
        }
      }
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const bool rounds = sizeof(T) == 4 && !precise_;
        panel.tiles[chunk / 2 * 2 + r / 2][chunk % 2 * 2 + r % 2] = rounds ? round_to_tf32(words[r]) : words[r];
      }
    }
    return panel;
  }

  __device__ void accumulate(Sums& sums, const Panel& panel, uint32_t operand, int depth) const {
    const uint32_t first = operand + depth * kPanelChunks * kChunkStride;
    // Four chunks further on, the swizzle differs in one bit.
    const Words<4> b[2] = {load_matrices(first + operand_), load_matrices(first + (operand_ ^ 64) + 4 * kChunkStride)};
    const auto each_tile = [&](auto f) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const int k = tile / 2;
        f(sums.of[k % 2][tile % 2], panel.tiles[tile], b[k / 2][k % 2 * 2], b[k / 2][k % 2 * 2 + 1]);
      }
    };
    if (sizeof(T) == 4 && precise_) {
      each_tile([](auto& sum, const Words<4>& a, uint32_t b0, uint32_t b1) {
        mma<T>(sum, generate<4>([&](int i) { return tf32_remainder(a[i]); }), b0, b1);
        mma<T>(sum, a, tf32_remainder(b0), tf32_remainder(b1));
      });
    }
    each_tile([](auto& sum, const Words<4>& a, uint32_t b0, uint32_t b1) { mma<T>(sum, a, b0, b1); });
  }

  template <class Deliver>
  __device__ void hand_over(const Sums& sums, uint32_t row, Deliver deliver) const {
    const uint32_t owner = __umulhi(row, inverse_rows_);
    if (owner >= plan_.split) return;
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const auto rows = generate<4>([&](int r) {
        return __float_as_uint(sums.of[0][r / 2][r % 2 * 2 + odd] + sums.of[1][r / 2][r % 2 * 2 + odd]);
      });
      deliver(owner, source_ + partial_offset(own_rows_, row - owner * own_rows_, threadIdx.x % 4 * 2 + odd), rows);
    }
  }

  const Plan& plan_;
  const bool precise_;
  const uint32_t own_rows_, inverse_rows_;
  int panels_, first_row_;
  uint32_t operand_, source_, spilled_;
  Panel held_[kRegisterPanels];
};

}  // namespace jaxgrad::rnn::cuda
