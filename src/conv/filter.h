// From one head's weights at one step to its filter, and back: the softmax and the dropout, for every schedule.
#pragma once

#include <cmath>

#include "conv/arguments.h"

namespace jaxgrad::conv {

template <class T>
class Filter {
  using Real = Wide<T>;

 public:
  // A lightweight filter is the same at every step, and is never renormalised.
  JAXGRAD_INLINE Filter(const Arguments<T>& a, int64_t item, int64_t step, int head) : a_(a), end_(a.taps) {
    if (a.renormalize) {
      const Span real = a.bounds_of(item).inputs;
      begin_ = lesser<int64_t>(greater<int64_t>(real.begin - step + a.padding, 0), a.taps);
      end_ = greater<int64_t>(lesser<int64_t>(real.end - step + a.padding, a.taps), begin_);
    }
    if (a.dropout.seeds) {
      group_ = item / a.batch;
      position_ = a.dropout.starts[item].value() + step * a.mask_stride + head * a.taps;
    }
  }

  // Turns weights into their softmax, if there is one.
  JAXGRAD_INLINE void normalise(Real* w) const {
    if (!a_.softmax) return;
    Real highest = -INFINITY, total = 0;
    for (int k = begin_; k < end_; ++k) highest = greater(highest, w[k]);
    for (int k = begin_; k < end_; ++k) total += w[k] = exponential(w[k] - highest);
    const Real inverse = 1 / total;
    for (int k = 0; k < a_.taps; ++k) w[k] = k >= begin_ && k < end_ ? w[k] * inverse : 0;
  }

  // Calls put(k, tap) with each of `w` after dropout.
  template <class Put>
  JAXGRAD_INLINE void drop(const Real* w, Put put) const {
    if (!a_.dropout.seeds) {
      for (int k = 0; k < a_.taps; ++k) put(k, w[k]);
      return;
    }
    DropoutMask mask(a_.dropout.seeds[group_]);
    const Real scale = a_.dropout.scales[group_];
    for (int k = 0; k < a_.taps; ++k) put(k, mask.keeps(position_ + k) ? w[k] * scale : 0);
  }

  JAXGRAD_INLINE void drop(Real* w) const {
    if (a_.dropout.seeds) drop(w, [&](int k, Real tap) { w[k] = tap; });
  }

  // Turns the filter's gradient into the weights', given what normalise() made of them.
  JAXGRAD_INLINE void pull_back(const Real* normalised, Real* d) const {
    drop(d);
    if (!a_.softmax) return;
    Real mean = 0;
    for (int k = begin_; k < end_; ++k) mean += normalised[k] * d[k];
    for (int k = 0; k < a_.taps; ++k) d[k] = k >= begin_ && k < end_ ? normalised[k] * (d[k] - mean) : 0;
  }

 private:
  const Arguments<T>& a_;
  int begin_ = 0, end_;  // the taps that the softmax covers
  int64_t group_ = 0;
  uint64_t position_ = 0;
};

// The direct schedules go through rows of filters, numbered (item, step, head) if dynamic. If not, they are numbered
// (group, head) on the way in and (item, chunk, head) for the gradient.
template <class T>
struct FilterRow {
  int64_t item, step;
  int head;
  const T* weights;
  bool live;

  static JAXGRAD_INLINE int64_t count(const Arguments<T>& a, bool gradient) {
    return (a.dynamic ? a.items() * a.steps : gradient ? a.items() * a.chunks() : a.groups) * a.heads;
  }

  JAXGRAD_INLINE FilterRow(const Arguments<T>& a, int64_t row, bool gradient) : head(row % a.heads) {
    const int64_t outer = row / a.heads;
    item = a.dynamic ? outer / a.steps : gradient ? outer / a.chunks() : outer * a.batch;
    step = a.dynamic ? outer - item * a.steps : 0;
    weights = a.weights + (a.dynamic ? row : item / a.batch * a.heads + head) * a.taps;
    live = !a.dynamic || a.bounds_of(item).outputs.holds(step);
  }
};

// Where a lightweight row's tap starts in scratch, which has a copy or a share for each of the head's channels.
template <class T>
JAXGRAD_INLINE int64_t per_channel_offset(const Arguments<T>& a, int64_t row, int tap) {
  return (row / a.heads * a.taps + tap) * a.channels() + row % a.heads * a.depth;
}

template <class T>
JAXGRAD_INLINE void store_tap(const Arguments<T>& a, int64_t row, int tap, Wide<T> value) {
  if (a.dynamic) return void(a.filters[row * a.taps + tap] = value);
  Wide<T>* copies = a.filters + per_channel_offset(a, row, tap);
  for (int c = 0; c < a.depth; ++c) copies[c] = value;
}

template <class T>
JAXGRAD_INLINE Wide<T> load_tap_gradient(const Arguments<T>& a, int64_t row, int tap) {
  if (a.dynamic) return a.d_filters[row * a.taps + tap];
  const Wide<T>* shares = a.d_filters + per_channel_offset(a, row, tap);
  Wide<T> sum = 0;
  for (int c = 0; c < a.depth; ++c) sum += shares[c];
  return sum;
}

}  // namespace jaxgrad::conv
