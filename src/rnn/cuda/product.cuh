// A product warp's share of the recurrent product, with its weights held in registers and shared memory.
#pragma once

#include "rnn/cuda/layout.cuh"

namespace jaxgrad::rnn::cuda {

// Where a lane's partial sums go: four rows of two sequences.
struct Destination {
  uint32_t owner;      // within the split; past it for rows of padding
  uint32_t offset[2];  // in a slot of partial sums
};

template <int kRows>
using PartialSums = Pack<Pack<Words<4>, 2>, kRows>;

template <class T, int kSums, int kSent, bool kBackward>
class Product {
 public:
  __device__ Product(const Plan& plan, uint32_t shared, int rank)
      : plan_(plan), rank_(rank), warp_(__shfl_sync(~0u, threadIdx.x / 32, 0)) {
    const int lane = threadIdx.x % 32;
    operand_ = operand_offset(depth_warp() * plan.depth_panels * kPanelChunks + lane / 8, sequence_in_column(lane % 8));
    spilled_ = shared + plan.panels_at + warp_ * (plan.depth_panels - kRegisterPanels) * kPanelBytes + lane * 16;
  }

  __device__ bool has_work() const { return depth_warp() < plan_.depth_warps; }

  __device__ uint32_t lane_offset() const { return operand_; }  // in the operand

  __device__ void load_weights(const T* weights, int hidden, bool precise) {
    if (!has_work()) return;
    // In two loops, so that the registers are still free while the panels that do not fit them pass through.
#pragma unroll 1
    for (int depth = kRegisterPanels; depth < plan_.depth_panels; ++depth) {
      const Panel panel = gather_panel(weights, hidden, precise, 0, depth);
#pragma unroll
      for (int i = 0; i < kTiles; ++i) store_shared(spilled(depth, i), panel[i]);
    }
#pragma unroll
    for (int i = 0; i < kRegisterPanels; ++i) {
      if (i >= plan_.row_panels * plan_.depth_panels) break;
      held_[i] = gather_panel(weights, hidden, precise, i % plan_.row_panels, i / plan_.row_panels);
    }
  }

  __device__ Destination destination(int row_panel) const {
    const Row row = lane_row(row_panel);
    const uint32_t source = rank_ % plan_.split * plan_.depth_warps + depth_warp();
    const uint32_t first = source * kSums * plan_.units * kSlice * sizeof(float) + row.gate * kGateStride;
    const auto offset = [&](int odd) {
      return first + partial_offset(plan_.units, kSums, row.quad, lane_sequence(odd));
    };
    return {has_work() && lane_sequence(0) < plan_.width ? uint32_t(row.owner) : ~0u, {offset(0), offset(1)}};
  }

  // The warp has kRows panels by kDepth in registers; with kRegisterPanels in one row, it may have more beyond.
  template <int kRows, int kDepth, bool kPrecise>
  __device__ PartialSums<kRows> multiply(uint32_t operand) const {
    // Where registers are to spare, a second chain of sums hides the latency of mma.
    constexpr int kChains = kRows == 1 && kDepth < kRegisterPanels ? 2 : 1;
    Pack<float, 4> sums[kChains][kRows][2] = {};
    const auto accumulate = [&](int depth, auto tile) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        // Four chunks further on, the swizzle differs in one bit.
        const Words<4> b = load_matrices((operand ^ half * 64) + (depth * kPanelChunks + half * 4) * kChunkStride);
#pragma unroll
        for (int i = 0; i < 4 * kRows; ++i) {
          const int k = i / (2 * kRows), row = i / 2 % kRows, m = i % 2;
          mma<T, kPrecise>(sums[k % kChains][row][m], tile(row, half * 4 + k * 2 + m), b[2 * k], b[2 * k + 1]);
        }
      }
    };
#pragma unroll
    for (int depth = 0; depth < kDepth; ++depth)
      accumulate(depth, [&](int row, int i) { return held_[depth * kRows + row][i]; });
    if constexpr (kDepth == kRegisterPanels) {
#pragma unroll 1
      for (int depth = kDepth; depth < plan_.depth_panels; ++depth) {
        accumulate(depth, [&](int, int i) { return load_shared<Words<4>>(spilled(depth, i)); });
      }
    }
    return generate<kRows>([&](int row) {
      return generate<2>([&](int odd) {
        return generate<4>([&](int r) {
          const auto chain = [&](int c) { return sums[c][row][r / 2][r % 2 * 2 + odd]; };
          return __float_as_uint(kChains == 1 ? chain(0) : chain(0) + chain(kChains - 1));
        });
      });
    });
  }

 private:
  static constexpr int kTiles = 8, kChunkElements = kChunkBytes / sizeof(T), kWordElements = 4 / sizeof(T);

  // Tile 2·k + m is step k of the depth for half m of the rows. Rows are dealt out so that a lane's accumulators hold
  // one gate of four neighbouring units.
  using Panel = Pack<Words<4>, kTiles>;
  struct Row {
    int owner, quad, gate;
  };

  __device__ int depth_warp() const { return warp_ / plan_.row_warps; }

  __device__ uint32_t spilled(int depth, int tile) const {
    return spilled_ + (depth - kRegisterPanels) * kPanelBytes + tile * (kPanelBytes / kTiles);
  }

  __device__ Row lane_row(int row_panel) const {
    const int index =
        (warp_ % plan_.row_warps * plan_.row_panels + row_panel) * (kPanelRows / 4) + threadIdx.x % 32 / 4;
    return {index / kSums / (plan_.units / 4), index / kSums % (plan_.units / 4), index % kSums};
  }

  // The depth goes by (sender, gate, unit). Padding loads the first weights and drops them, which needs no branch.
  __device__ Panel gather_panel(const T* weights, int hidden, bool precise, int row_panel, int depth_panel) const {
    const int part = rank_ % plan_.split, senders = plan_.blocks / plan_.split,
              width = (kBackward ? kSent : kSums) * hidden;
    const Row row = lane_row(row_panel);
    const int row_unit = (rank_ - part + row.owner) * plan_.units + row.quad * 4;
    const int first = (depth_warp() * plan_.depth_panels + depth_panel) * kPanelChunks * kChunkElements;
    int plane = first / plan_.units, own = first - plane * plan_.units;
    Panel panel;
#pragma unroll
    for (int chunk = 0; chunk < kPanelChunks; ++chunk) {
      const int unit = (part * senders + plane / kSent) * plan_.units + own + threadIdx.x % 4 * kWordElements;
      const bool real = row.owner < plan_.split && row_unit < hidden && plane / kSent < senders && unit < hidden;
      const int summed = row.gate * hidden + row_unit, sent = plane % kSent * hidden + unit;
      const int offset = kBackward ? summed * width + sent : sent * width + summed;
      const Words<4> words = load_four_rows(weights + (real ? offset : 0), width);
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const uint32_t word = sizeof(T) == 4 && !precise ? round_to_tf32(words[r]) : words[r];
        panel[chunk / 2 * 2 + r / 2][chunk % 2 * 2 + r % 2] = real ? word : 0;
      }
      if ((own += kChunkElements) == plan_.units) own = 0, ++plane;
    }
    return panel;
  }

  // One word of depth for each of a lane's rows, which run down the weights backward and across them forward.
  static __device__ Words<4> load_four_rows(const T* from, int width) {
    if constexpr (kBackward) {
      return generate<4>([&](int r) { return __ldg(reinterpret_cast<const uint32_t*>(from + r * width)); });
    } else if constexpr (sizeof(T) == 4) {
      return bit_cast<Words<4>>(__ldg(reinterpret_cast<const uint4*>(from)));
    } else {
      const auto low = load_stored<4>(from), high = load_stored<4>(from + width);
      return generate<4>([&](int r) { return __byte_perm(low[r / 2], high[r / 2], r % 2 ? 0x7632 : 0x5410); });
    }
  }

  const Plan& plan_;
  const int rank_, warp_;
  uint32_t operand_, spilled_;
  Panel held_[kRegisterPanels];
};

}  // namespace jaxgrad::rnn::cuda
