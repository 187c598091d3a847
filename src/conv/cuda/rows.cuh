// How a thread addresses the rows near its run of steps.
#pragma once

#include "common/cuda/ptx.cuh"
#include "conv/cuda/taps.cuh"

namespace jaxgrad::conv {

// The first `count` of N elements, in one access if that is all of them.
template <int N, class T>
__device__ Stored<T, N> load_some(const T* from, int count) {
  if (count == N) return load_stored<N>(from);
  return bit_cast<Stored<T, N>>(generate<N>([&](int k) { return k < count ? from[k] : T{}; }));
}

template <int N, class T>
__device__ void store_some(T* to, const Pack<Wide<T>, N>& x, int count) {
  if (count == N) return store<N>(to, x);
#pragma unroll
  for (int k = 0; k < N; ++k) {
    if (k < count) to[k] = narrow<T>(x[k]);
  }
}

// One item's run of steps.
struct Run {
  int64_t item, first;
  Bounds bounds;
};

// A thread's part of some rows of an array. Masks and a 32-bit stride keep a row's overhead to a few instructions.
template <class T>
struct Rows {
  T* first;
  int stride;  // in bytes
  uint32_t real, own;

  __device__ bool is_real(int i) const { return real & 1u << i; }
  __device__ bool is_own(int i) const { return own & 1u << i; }
  // In one instruction, where the compiler would take up to eight.
  __device__ T* at(int i) const {
    T* address;
    asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(address) : "r"(stride), "r"(i), "l"(first));
    __builtin_assume(__isGlobal(address));
    return address;
  }

  // Zeros for a row that is not real.
  template <int N>
  __device__ auto fetch(int i) const {
    return is_real(i) ? load_stored<N>(at(i)) : Stored<std::remove_const_t<T>, N>{};
  }
};

// Its part of all those near a run, in an [item, rows, width] array. Rows count from the run's start.
template <class T>
class Column {
 public:
  // No row from `reach` on is needed.
  __device__ Column(T* array, int64_t rows, int width, int offset, const Run& run, Span real,
                    int reach = kRun + kMargin)
      : rows_{array + (run.item * rows + run.first) * width + offset, width * int(sizeof(T))} {
    const auto before = [&](int64_t row, int most) {
      return (1ull << greater<int64_t>(lesser<int64_t>(row - run.first, most) + kMargin, 0)) - 1;
    };
    real_ = before(real.end, reach) & ~before(real.begin, reach);
    own_ = before(rows, kRun) >> kMargin << kMargin;
  }

  __device__ Rows<T> from(int row) const {
    return {rows_.at(row), rows_.stride, uint32_t(real_ >> (row + kMargin)), uint32_t(own_ >> (row + kMargin))};
  }

 private:
  static constexpr int kMargin = 15;  // rows on either side
  Rows<T> rows_;
  uint64_t real_, own_;
};

}  // namespace jaxgrad::conv
