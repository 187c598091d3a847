// The CPU schedule: the batch is cut into bands, and threads take whole bands through all steps without ever meeting.
#pragma once

#include <algorithm>

#include "common/cpu/parallel.h"
#include "common/device.h"
#include "rnn/cpu/kernels.h"

namespace jaxgrad::rnn::cpu {

template <int kColumns, bool kTransposed, class T>
void pack_strip(const T* weights, int depth, int columns, int first, T* strip) {
  const int real = lesser(kColumns, columns - first);
  if (real < kColumns) std::fill_n(strip, int64_t(depth) * kColumns, T{});
  for (int64_t block = 0; block < depth; block += kHiddenMultiple) {
    if constexpr (kTransposed) {
      for (int64_t c = 0; c < real; ++c) {
        for (int64_t k = block; k < block + kHiddenMultiple; ++k)
          strip[k * kColumns + c] = weights[(first + c) * depth + k];
      }
    } else {
      for (int64_t k = block; k < block + kHiddenMultiple; ++k)
        std::copy_n(weights + k * columns + first, real, strip + k * kColumns);
    }
  }
}

template <Isa kIsa, class Cell, class T, bool kBackward>
Failure sweep(const Arguments<T, kBackward>& a, const Workers& workers) {
  constexpr int kColumns = kStrip<kIsa, T>, kLargestBand = 96, kRowsWorthPacking = 8;
  using Sizes = SweepSizes<Cell, kBackward>;
  const Shape& shape = a.shape;
  const int depth = Sizes::kSent * shape.hidden, columns = Sizes::kSums * shape.hidden;
  const int strips = ceil_div(columns, kColumns), padded = strips * kColumns;

  const int64_t rounds = ceil_div(shape.layers() * shape.batch, workers.count() * kLargestBand);
  const int64_t bands = lesser(shape.batch, ceil_div(rounds * workers.count(), shape.layers()));
  const int64_t largest = ceil_div(shape.batch, bands);

  const bool packs = (largest > 1 || !Cell::kSparse) && shape.batch * shape.steps >= kRowsWorthPacking;
  const auto packed = allocate<T>(packs ? shape.layers() * padded * depth : 0);
  if (!packed) return failure_unless(false);
  workers.run_ranges(packs ? shape.layers() * strips : 0, depth * kColumns, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      pack_strip<kColumns, kBackward>(a.weights + i / strips * depth * columns, depth, columns, i % strips * kColumns,
                                      &packed[i * depth * kColumns]);
    }
  });

  return failure_unless(workers.run(shape.layers() * bands, [&](int64_t i) {
    const int64_t layer = i / bands, first = shape.batch * (i % bands) / bands;
    const int count = shape.batch * (i % bands + 1) / bands - first;
    const auto sent = allocate<T>(count * depth), sums = allocate<T>(count * padded);
    const auto active = allocate<int>(count * (shape.hidden + 1));
    if (!sent || !sums || !active) throw std::bad_alloc();
    const T* weights = packs ? &packed[layer * padded * depth] : nullptr;
    sweep_band<kIsa, Cell, T, kBackward>(
        a, {layer, first, count, depth, columns, padded, weights, sent.get(), sums.get(), active.get()});
  }));
}

}  // namespace jaxgrad::rnn::cpu
