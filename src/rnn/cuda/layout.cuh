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

// One source's partial sums are [sequence % 2][row / 4][sequence / 2][4 rows], as mma's accumulators hold them.
__device__ inline uint32_t partial_offset(int rows, uint32_t row, uint32_t sequence) {
  const uint32_t odd = sequence % 2, column = (sequence / 2 ^ row / 8 ^ odd * 2) % 4;
  return odd * rows * 16 + row / 4 * 64 + column * 16 + row % 4 * 4;
}

}  // namespace jaxgrad::rnn::cuda
