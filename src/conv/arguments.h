// What the convolutions' schedules get. An item is one sequence: (group, batch).
//
//   y[t, c] = Σ_k filter[t, c / depth, k] · x[t + k − padding, c]
#pragma once

#include "common/random.h"

namespace jaxgrad::conv {

// A lightweight filter's gradient comes out as partial sums for each chunk of this many steps.
inline constexpr int kChunk = 128;

struct Span {
  int64_t begin, end;

  JAXGRAD_INLINE bool holds(int64_t i) const { return i >= begin && i < end; }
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
  const T* weights;       // [item, steps, heads, taps] if dynamic, else [group, heads, taps]
  const int32_t* bounds;  // [item, 3]: the first real input, the end of those, and the end of the outputs; or null
  Dropout<Wide<T>> dropout;
  T* y;  // [item, steps, channels]; null in the backward pass

  const T* d_y;
  T* d_x;
  T* d_weights;       // if dynamic
  Wide<T>* d_chunks;  // if not: [item, chunks, parts, heads, taps], with the parts that plan.h gives

  // Scratch of the direct schedules: as `weights` if dynamic, else [group, taps, channels] and [item, chunks, taps,
  // channels].
  Wide<T>*filters, *d_filters;

  JAXGRAD_INLINE int64_t items() const { return groups * batch; }
  JAXGRAD_INLINE int channels() const { return heads * depth; }
  JAXGRAD_INLINE int64_t chunks() const { return ceil_div(greater(inputs, steps), kChunk); }

  JAXGRAD_INLINE Bounds bounds_of(int64_t item) const {
    if (!bounds) return {{0, inputs}, {0, steps}};
    const int32_t* b = bounds + 3 * item;
    return {{greater(b[0], 0), lesser<int64_t>(b[1], inputs)}, {0, lesser<int64_t>(b[2], steps)}};
  }
};

// The forward pass reads x and writes y. The gradient of x is the same sum from d_y to d_x, with the taps reversed
// and each taken from the filter of the row that is read.
template <class T>
struct Pass {
  const T* from;
  T* to;
  Span readable, live;
  int64_t rows;  // of `to`
  int padding;

  JAXGRAD_INLINE Pass(const Arguments<T>& a, int64_t item, bool transposed) {
    const Bounds bounds = a.bounds_of(item);
    const int64_t x = item * a.inputs * a.channels(), y = item * a.steps * a.channels();
    from = transposed ? a.d_y + y : a.x + x;
    to = transposed ? a.d_x + x : a.y + y;
    readable = transposed ? bounds.outputs : bounds.inputs;
    live = transposed ? bounds.inputs : bounds.outputs;
    rows = transposed ? a.inputs : a.steps;
    padding = transposed ? a.taps - 1 - a.padding : a.padding;
  }
};

}  // namespace jaxgrad::conv
