// The direct schedules take filters through scratch memory, a row at a time.
#pragma once

#include "conv/filter.h"

namespace jaxgrad::conv {

// Rows are numbered (item, step, head) if dynamic. If not, they are numbered (group, head) on the way in and
// (item, chunk, head) for the gradient, and scratch has a copy of each tap, or a share of its gradient, for each
// channel.
template <class T>
JAXGRAD_INLINE int64_t count_filter_rows(const Arguments<T>& a, bool gradient) {
  return (a.dynamic ? a.items() * a.steps : gradient ? a.items() * a.chunks() : a.groups) * a.heads;
}

// `Convert` widens and narrows T. `w` and `d` have room for this thread's taps. A row past the last does nothing but
// keep its threads' company.
template <bool kGradient, class Convert, class T, class Taps>
JAXGRAD_INLINE void process_filter_row(const Arguments<T>& a, int64_t row, Taps taps, Wide<T>* w, Wide<T>* d) {
  const bool exists = row < count_filter_rows(a, kGradient);
  const int64_t outer = row / a.heads, head = row - outer * a.heads;
  const int64_t item = a.dynamic ? outer / a.steps : kGradient ? outer / a.chunks() : outer * a.batch;
  const int64_t step = a.dynamic ? outer - item * a.steps : 0;
  const bool live = exists && (!a.dynamic || a.bounds_of(item).outputs.holds(step));
  const T* weights = a.weights + (a.dynamic ? row : item / a.batch * a.heads + head) * a.taps;
  const int copies = a.dynamic ? 1 : a.depth, stride = a.dynamic ? 1 : a.channels();
  const int64_t first = a.dynamic ? row * a.taps : outer * a.taps * stride + head * a.depth;
  const auto each_real = [&](auto f) {
    taps.each([&](int slot, int k) {
      if (exists && k < a.taps) f(slot, k, first + int64_t(k) * stride);
    });
  };

  const Filter<T, Taps> filter(a, taps, item, step, head, live);
  taps.each([&](int slot, int k) { w[slot] = live && k < a.taps ? Convert::widen(weights[k]) : 0; });
  filter.normalise(w);
  if constexpr (kGradient) {
    each_real([&](int slot, int, int64_t at) {
      Wide<T> sum = a.d_filters[at];
      for (int c = 1; c < copies; ++c) sum += a.d_filters[at + c];
      d[slot] = sum;
    });
    filter.pull_back(w, d);
    each_real([&](int slot, int k, int64_t) {
      a.dynamic ? void(a.d_weights[row * a.taps + k] = Convert::narrow(d[slot]))
                : void(a.d_chunks[row * a.taps + k] = d[slot]);
    });
  } else {
    filter.drop(w);
    each_real([&](int slot, int, int64_t at) {
      a.filters[at] = w[slot];
      for (int c = 1; c < copies; ++c) a.filters[at + c] = w[slot];
    });
  }
}

}  // namespace jaxgrad::conv
