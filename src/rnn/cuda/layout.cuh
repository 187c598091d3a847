// Where the operand and the partial sums lie in shared memory. Both are swizzled to keep accesses off each other's
// banks.
#pragma once

#include "common/cuda/ptx.cuh"
#include "rnn/plan.h"

namespace jaxgrad::rnn::cuda {

using namespace jaxgrad::cuda;

// The operand is [chunk][sequence][16 bytes]: each chunk is one matrix of ldmatrix, and a block's share is one run.
inline constexpr int kChunkStride = kSlice * kChunkBytes;

__device__ inline uint32_t operand_offset(int chunk, int sequence) {
  return chunk * kChunkStride + (sequence ^ chunk % 8) * kChunkBytes;
}

// A lane's accumulators hold two neighbouring columns. A narrow slice needs only the first.
__device__ inline int sequence_in_column(int column) { return column / 2 + column % 2 * 4; }
__device__ inline int lane_sequence(int odd) { return sequence_in_column(threadIdx.x % 4 * 2 + odd); }

// The product's rows go by (quad of units, gate, unit). One source's partial sums are
// [sequence / 4][row / 4][sequence % 4][4 rows], as mma's accumulators hold them. This is the offset of 16 bytes.
inline constexpr int kGateStride = 64;

__device__ inline uint32_t partial_offset(int units, int gates, int quad, int sequence) {
  const int column = (sequence ^ (gates == 1 ? quad & 2 | quad / 4 & 1 : quad)) % 4;
  return (sequence / 4 * units / 4 + quad) * gates * kGateStride + column * 16;
}

}  // namespace jaxgrad::rnn::cuda
