// What the convolutions' schedules get. An item is one sequence: (group, batch).
//
//   z[t, c] = bias[c] + Σ_k filter[t, c / depth, k] · x[t + k − padding, c]
//   y[t, c] = activation(z[t, c]) + residual · x[t + own tap − padding, c]
#pragma once

#include "common/random.h"

namespace jaxgrad::conv {

inline constexpr int kChunk = 128;  // steps whose gradients are summed in one go, except when sliding

struct Span {
  int64_t begin, end;

  JAXGRAD_INLINE bool holds(int64_t i) const { return i >= begin && i < end; }
  JAXGRAD_INLINE Span within(Span other) const { return {greater(begin, other.begin), lesser(end, other.end)}; }
};

// The real rows of one item.
struct Bounds {
  Span inputs, outputs;
};

template <class T>
struct Arguments {
  int64_t groups, batch;
  int64_t inputs, steps;  // rows of x, and of y
  int heads, depth, taps, padding;
  bool dynamic, softmax, renormalize;
  int64_t mask_stride;  // between steps, in the dropout mask

  const T* x;             // [item, inputs, channels]
  const T* weights;       // [group, heads, taps]; if dynamic [item, steps, heads, taps], or [item, steps, rank]
  const int32_t* bounds;  // [item, 3]: the first real input, the end of those, and the end of the outputs; or null
  Dropout<Wide<T>> dropout;
  T* y;  // [item, steps, channels]; null in the backward pass

  const T* d_y;
  T* d_x;
  T* d_weights;  // if dynamic
  // Or in the parts that plan.h gives: [item, chunks, heads, head parts, taps], and on a GPU with a basis [item, rank
  // parts, steps, rank].
  Wide<T>* d_parts;

  // Scratch of the direct schedule: as `weights` if dynamic, else [group, taps, channels] and [item, chunks, taps,
  // channels].
  Wide<T>*filters, *d_filters;

  // The extras, which only some schedules have (see plan.h). An array that is absent is null.
  const T* bias;          // [group, channels]
  const T* basis;         // [group, rank, heads, taps]
  const uint8_t* resets;  // [item, steps]: 1 where a cut lies just before the step, else 0
  int rank;
  bool silu, residual;
  Wide<T>* d_bias;   // [item, bias chunks, channels]
  Wide<T>* d_basis;  // [item, chunks, rank, heads, head parts, taps]

  JAXGRAD_INLINE int64_t items() const { return groups * batch; }
  JAXGRAD_INLINE int channels() const { return heads * depth; }
  JAXGRAD_INLINE int64_t chunks() const { return ceil_div(greater(inputs, steps), kChunk); }
  // The tap that lands on a step's own input. The inputs may start with a history.
  JAXGRAD_INLINE int own_tap() const { return padding + int(inputs - steps); }

  JAXGRAD_INLINE Bounds bounds_of(int64_t item) const {
    if (!bounds) return {{0, inputs}, {0, steps}};
    const int32_t* b = bounds + 3 * item;
    return {{greater(b[0], 0), lesser<int64_t>(b[1], inputs)}, {0, lesser<int64_t>(b[2], steps)}};
  }

  // The taps of a step that land on real inputs.
  JAXGRAD_INLINE Span real_taps(int64_t item, int64_t step) const {
    const Span real = bounds_of(item).inputs;
    const int64_t first = lesser<int64_t>(greater<int64_t>(real.begin - step + padding, 0), taps);
    return {first, greater(lesser<int64_t>(real.end - step + padding, taps), first)};
  }

  // The taps that no cut parts from tap `own`, which lands on `step`. The history's steps are negative.
  JAXGRAD_INLINE Span uncut_taps(int64_t item, int64_t step, int own) const {
    if (!resets) return {0, taps};
    const auto follows_cut = [&](int tap) {
      const int64_t at = step + tap - own;
      return at >= 0 && at < steps && resets[item * steps + at];
    };
    int begin = own, end = own + 1;
    while (begin > 0 && !follows_cut(begin)) --begin;
    while (end < taps && !follows_cut(end)) ++end;
    return {begin, end};
  }
};

template <class T>
JAXGRAD_INLINE Span uncut_taps_of_row(const Arguments<T>& a, int64_t item, int64_t row, bool transposed) {
  return transposed ? a.uncut_taps(item, row - (a.inputs - a.steps), a.taps - 1 - a.own_tap())
                    : a.uncut_taps(item, row, a.own_tap());
}

template <class Real>
JAXGRAD_INLINE Real silu(Real z) {
  return z * logistic(z);
}

template <class Real>
JAXGRAD_INLINE Real silu_slope(Real z) {
  const Real gate = logistic(z);
  return gate + gate * (z - z * gate);
}

}  // namespace jaxgrad::conv
