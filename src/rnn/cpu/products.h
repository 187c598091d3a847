// The recurrent product on the CPU: dense over packed weights, or streaming just the rows that matter.
#pragma once

#include "common/cpu/simd.h"
#include "rnn/cpu/kernels.h"

namespace jaxgrad::rnn::cpu {

template <class T>
struct Products {
  using S = Simd<T>;
  using V = typename S::V;
  static constexpr int kColumns = kStrip<kIsa, T>, kVectors = kColumns / S::kCount;
  static constexpr int kTileRows = 6;
  static constexpr int kDepthBlock = 128;           // of a strip, which then stays in L1 for all tiles
  static constexpr int kLoneStrips = 8 / kVectors;  // one sequence needs eight sums to hide the latency of each

  // Passes take the strips in alternate orders, so each starts on those that the last one left in the cache.
  static JAXGRAD_INLINE void dense(const Band<T>& b, int64_t pass, Share share) {
    const int tiles = ceil_div(b.count, kTileRows), strips = b.padded_columns / kColumns;
    const int begin = share.begin(strips), end = share.end(strips);
    const auto column = [&](int strip, int count) {
      return (pass % 2 ? begin + end - count - strip : strip) * kColumns;
    };
    int strip = begin;
    for (; b.count == 1 && strip + kLoneStrips <= end; strip += kLoneStrips)
      tile<1, kLoneStrips>(b, 1, 0, column(strip, kLoneStrips), 0, b.depth);
    for (; strip < end; ++strip) {
      for (int k = 0; k < b.depth; k += kDepthBlock) {
        for (int i = 0; i < tiles; ++i) {
          const int row = b.count * i / tiles, rows = b.count * (i + 1) / tiles - row;
          tile<kTileRows, 1>(b, rows, row, column(strip, 1), k, lesser(k + kDepthBlock, b.depth));
        }
      }
    }
  }

  // sums = Σ sent[row] · weights[row], over the listed rows. Passes take them in alternate orders, as above.
  static JAXGRAD_INLINE void combine_rows(const T* weights, int width, const int* rows, int count, const T* sent,
                                          T* sums, int64_t pass, Share share) {
    const int begin = share.begin(width / kHiddenMultiple) * kHiddenMultiple,
              end = share.end(width / kHiddenMultiple) * kHiddenMultiple;
    std::memset(sums + begin, 0, (end - begin) * sizeof(T));
    in_groups(count, [&]<int kRows>(int first) {
      const T* from[kRows];
      T scale[kRows];
      if (pass % 2) first = count - kRows - first;
      for (int r = 0; r < kRows; ++r)
        from[r] = weights + int64_t(rows[first + r]) * width, scale[r] = sent[rows[first + r]];
      for (int i = begin; i < end; i += S::kCount) {
        V sum = S::load(sums + i);
        JAXGRAD_UNROLL
        for (int r = 0; r < kRows; ++r) sum += scale[r] * S::load(from[r] + i);
        S::store(sums + i, sum);
      }
    });
  }

  // sums[row] = weights[row] · sent, for the listed rows.
  static JAXGRAD_INLINE void dot_rows(const T* weights, int width, const int* rows, int count, const T* sent, T* sums) {
    in_groups(count, [&]<int kRows>(int first) {
      const T* from[kRows];
      V sum[kRows] = {};
      for (int r = 0; r < kRows; ++r) from[r] = weights + int64_t(rows[first + r]) * width;
      for (int i = 0; i < width; i += S::kCount) {
        const V x = S::load(sent + i);
        JAXGRAD_UNROLL
        for (int r = 0; r < kRows; ++r) sum[r] += x * S::load(from[r] + i);
      }
      JAXGRAD_UNROLL
      for (int r = 0; r < kRows; ++r) sums[rows[first + r]] = S::sum(sum[r]);
    });
  }

 private:
  template <class F>
  static JAXGRAD_INLINE void in_groups(int count, F f) {
    int first = 0;
    for (; first + 8 <= count; first += 8) f.template operator()<8>(first);
    for (; first < count; ++first) f.template operator()<1>(first);
  }

  template <int kRows, int kStrips>
  static JAXGRAD_INLINE void tile(const Band<T>& b, int rows, int row, int column, int first, int end) {
    if constexpr (kRows > 1) {
      if (rows < kRows) return tile<kRows - 1, kStrips>(b, rows, row, column, first, end);
    }
    constexpr int kWide = kStrips * kVectors;
    const T* sent = b.sent + int64_t(row) * b.depth;
    const auto weights = [&](int v, int k) {
      return b.packed + int64_t(column + v / kVectors * kColumns) * b.depth + k * kColumns + v % kVectors * S::kCount;
    };
    const auto sums = [&](int i) {
      return b.sums + (row + i / kWide) * b.padded_columns + column + i % kWide * S::kCount;
    };
    V sum[kRows * kWide];
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kWide; ++i) sum[i] = first ? S::load(sums(i)) : V{};
    for (int k = first; k < end; ++k) {
#pragma GCC unroll 24
      for (int i = 0; i < kRows * kWide; ++i) sum[i] += sent[i / kWide * b.depth + k] * S::load(weights(i % kWide, k));
    }
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kWide; ++i) S::store(sums(i), sum[i]);
  }
};

}  // namespace jaxgrad::rnn::cpu
