// The CPU schedule: the batch is cut into bands, and threads take whole bands through all steps without ever meeting.
// Only a large layer with too few sequences to go round is shared by a team, which meets at every step.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "common/cpu/pages.h"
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

struct alignas(64) Counter : std::atomic<int64_t> {
  using std::atomic<int64_t>::operator=;
};

// Cuts each product into shares, and whoever finishes the last advances the cells. A thread takes its own share first,
// whose weights are in its cache. A share is claimed only once it can start: on a busy machine, a thread that yields
// its core must not take work with it.
template <class Phases, class Arguments, class T>
void sweep_as_team(const Arguments& a, const Band<T>& band, int shares, const Workers& workers) {
  constexpr int kPollsAYield = 8192;  // a few microseconds
  std::vector<Counter> claimed(shares);
  Counter multiplied{}, advanced{};
  Phases::advance(a, band, 0);
  workers.run(shares, [&](int64_t own) {
    for (int64_t pass; (pass = advanced + 1) <= a.shape.steps;) {
      for (int i = 0; i < shares; ++i) {
        const int share = (own + i) % shares;
        int64_t last = pass - 1;
        if (claimed[share] != last || !claimed[share].compare_exchange_strong(last, pass)) continue;
        Phases::multiply(a, band, pass, {share, shares});
        if (++multiplied < pass * shares) continue;
        Phases::advance(a, band, pass), advanced = pass;
        break;
      }
      for (int poll = 1; advanced < pass; ++poll) {
        if (poll % kPollsAYield == 0) std::this_thread::yield();
      }
    }
  });
}

template <class Phases, class Arguments, class T>
void sweep_alone(const Arguments& a, const Band<T>& band) {
  Phases::advance(a, band, 0);
  for (int64_t pass = 1; pass <= a.shape.steps; ++pass)
    Phases::multiply(a, band, pass, {0, 1}), Phases::advance(a, band, pass);
}

template <Isa kIsa, class Cell, class T, bool kBackward>
Failure sweep(const Arguments<T, kBackward>& a, const Workers& workers) {
  constexpr int kColumns = kStrip<kIsa, T>, kLargestBand = 96, kRowsWorthPacking = 8, kLoneStepsWorthPacking = 24;
  constexpr int kBytesAMeeting = 1 << 16, kBytesWorthATeam = 1 << 23, kLargestTeamBatch = 4;
  constexpr int kCellInRows = 64, kProductsAWakening = 1 << 21;  // of the weights; of a thread
  using Sizes = CellSizes<Cell, kBackward>;
  using Steps = Phases<kIsa, Cell, T, kBackward>;
  const Shape& shape = a.shape;
  const int depth = Sizes::kSent * shape.hidden, columns = Sizes::kSums * shape.hidden;
  const int strips = ceil_div(columns, kColumns), padded = strips * kColumns;

  // A step's product shrinks with the team, and its meeting grows, so the best size goes with the root of the weights'.
  const double bytes = double(depth) * columns * sizeof(T);
  const int64_t sequences = shape.layers() * shape.batch,
                shares = bytes * shape.steps < kBytesWorthATeam ? 1 : std::sqrt(bytes / kBytesAMeeting);
  const int64_t largest_team = lesser(shares, workers.count() / shape.layers());
  const int team = shape.batch <= kLargestTeamBatch && shape.batch <= largest_team ? largest_team : 1;
  const double products = double(sequences) * shape.steps * (depth + kCellInRows) * columns;
  const int64_t threads = std::clamp<double>(products / kProductsAWakening, 1, workers.count());
  const int64_t rounds = ceil_div(sequences, threads * kLargestBand);
  const int64_t bands = team > 1 ? 1 : lesser(shape.batch, ceil_div(rounds * threads, shape.layers()));
  const int64_t largest = ceil_div(shape.batch, bands);

  const bool packs = largest > 1 ? shape.batch * shape.steps >= kRowsWorthPacking
                                 : !Cell::kSparse && shape.steps >= kLoneStepsWorthPacking;
  const auto packed = allocate<T>(packs ? shape.layers() * padded * depth : 0);
  if (!packed) return failure_unless(false);
  if (packs) prefer_huge_pages(packed.get(), shape.layers() * padded * depth * sizeof(T));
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
    const Band<T> band{layer, first, count, depth, columns, padded, weights, sent.get(), sums.get(), active.get()};
    team > 1 ? sweep_as_team<Steps>(a, band, team, workers) : sweep_alone<Steps>(a, band);
  }));
}

}  // namespace jaxgrad::rnn::cpu
