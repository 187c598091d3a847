// Products of 16 × 16 blocks on the tensor cores, in 16 bits or in float32, which takes three TF32 products for each.
#pragma once

#include "common/cuda/ptx.cuh"

namespace jaxgrad::conv {

using namespace cuda;

// Of an 8 × 8 matrix, lane l holds the pair in row l / 4 from column 2 · (l % 4) on. A block's four go down, then
// across.
template <class T>
using Pair = Stored<T, 2>;
template <class T>
using Block = Pack<Pair<T>, 4>;

// sum[16 × 8] += a · (left, right)ᵀ
template <class T>
__device__ void multiply_add(Pack<float, 4>& sum, const Block<T>& a, Pair<T> left, Pair<T> right) {
  if constexpr (sizeof(T) == 2) {
    mma<T>(sum, bit_cast<Words<4>>(a), left[0], right[0]);
  } else {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto b = bit_cast<Words<2>>(half ? right : left);
      mma<T, true>(sum, generate<4>([&](int i) { return __float_as_uint(a[2 * half + i % 2][i / 2]); }), b[0], b[1]);
    }
  }
}

template <class Pair>
__device__ Pair transposed(Pair x) {
  const auto words = bit_cast<Words<sizeof(x) / 4>>(x);
  if constexpr (sizeof(x) == 4) {
    return {transpose_matrix(words[0])};
  } else {
    const uint32_t low = transpose_matrix(__byte_perm(words[0], words[1], 0x5410)),
                   high = transpose_matrix(__byte_perm(words[0], words[1], 0x7632));
    return bit_cast<Pair>(Words<2>{__byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632)});
  }
}

// This lane's address for ldmatrix of 16 rows of 32 bytes.
__device__ inline uint32_t matrices_at(uint32_t corner, int row_bytes) {
  return corner + threadIdx.x % 16 * row_bytes + threadIdx.x % 32 / 16 * 16;
}

// A block from shared memory, with each of its four matrices transposed.
template <class T>
__device__ Block<T> load_transposed(uint32_t corner, int row_bytes) {
  if constexpr (sizeof(T) == 2) {
    return bit_cast<Block<T>>(load_transposed_matrices(matrices_at(corner, row_bytes)));
  } else {
    const uint32_t own = corner + threadIdx.x % 4 * 2 * row_bytes + threadIdx.x % 32 / 4 * 4;
    return generate<4>([&](int i) {
      return generate<2>([&](int n) { return load_shared<float>(own + (i % 2 * 8 + n) * row_bytes + i / 2 * 32); });
    });
  }
}

}  // namespace jaxgrad::conv
