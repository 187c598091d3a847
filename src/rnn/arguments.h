// What a schedule gets: sizes and typed pointers.
//
// A layer is one set of weights: (group, direction). A sequence is (group, batch, direction), and a row is one of its
// steps, laid out as (group, batch, step, direction), so that both directions come out already concatenated.
// A traced step has one direction, and its rows may also be (step, batch, group), as `scan` has them.
#pragma once

#include "common/scalar.h"
#include "rnn/cells.h"

namespace jaxgrad::rnn {

// Callers pad the hidden size to a multiple of this.
inline constexpr int kHiddenMultiple = 16;

enum RowFlags : uint32_t {
  kDead = 1,   // carries the state and puts out zeros
  kClear = 2,  // starts from a zero state
};

struct Shape {
  int64_t groups, batch, steps;
  int directions, hidden;
  bool reverse;  // of the first direction; the second runs the other way
  bool time_major = false;

  JAXGRAD_INLINE int64_t layers() const { return groups * directions; }
  JAXGRAD_INLINE int64_t rows_a_group() const { return time_major ? 1 : batch * steps * directions; }
  JAXGRAD_INLINE int64_t rows_an_item() const { return time_major ? groups : steps * directions; }
  JAXGRAD_INLINE int64_t rows_a_step() const { return time_major ? batch * groups : directions; }
  JAXGRAD_INLINE int64_t sequence(int64_t layer, int64_t item) const {
    return (layer / directions * batch + item) * directions + layer % directions;
  }
};

// The rows of one sequence, in the order in which a sweep visits them.
struct Walk {
  int64_t first, stride;

  JAXGRAD_INLINE Walk(const Shape& shape, int64_t layer, int64_t item, bool backward) {
    const int direction = layer % shape.directions;
    const bool descending = shape.reverse ^ (direction == 1) ^ backward;
    const int64_t start = descending ? shape.steps - 1 : 0;
    first = layer / shape.directions * shape.rows_a_group() + item * shape.rows_an_item() +
            start * shape.rows_a_step() + direction;
    stride = descending ? -shape.rows_a_step() : shape.rows_a_step();
  }

  JAXGRAD_INLINE int64_t row(int64_t step) const { return first + step * stride; }
};

template <class T>
struct SweepArguments {
  Shape shape;
  const T* weights;           // [layer, fed back · hidden, gates · hidden]
  const Wide<T>* parameters;  // [layer, parameters, hidden]
  const uint32_t* flags;      // [row], or null. In words, the least that cp.async copies
  const Wide<T>* zoneout;     // [row, hidden], or null
  const Wide<T>* initial;     // [sequence, states, hidden]: the state, or the final state's cotangent
  Wide<T>* carried;           // [sequence, carried, hidden]: the final state, or its and the parameters' gradients
};

template <class T>
struct ForwardArguments : SweepArguments<T> {
  const T* input;            // [row, gates, hidden]
  T* outputs[kMostOutputs];  // [row, hidden]
  T* saved;                  // [row, saved, hidden], or null at inference
  T* previous;               // [row, hidden]: the fed-back state that each step started from; null with `saved`
};

template <class T>
struct BackwardArguments : SweepArguments<T> {
  const T* saved;
  const T* previous;
  const T* d_outputs[kMostOutputs];  // null where the cotangent is zero
  T* d_input;                        // [row, gates, hidden]
  T* d_recurrent;                    // the same, for cells with a split gradient
};

inline constexpr int kMostStreams = 16;

// Its layout is the same for every T, so one handler fills it for any step. `initial` has all that is carried.
template <class T>
struct TracedArguments : SweepArguments<T> {
  int units;                        // of the hidden size, those that are not padding
  const void* reads[kMostStreams];  // each [row, planes, hidden], of the type and planes that the step declares
  void* writes[kMostStreams];
};

// One pass of the stepwise schedule, between two of XLA's products.
template <class T>
struct PassArguments {
  const int32_t* pass;  // null at pass 0
  const Wide<T>* sums;  // [layer, batch, sums · hidden]; null at pass 0
  int32_t* next_pass;
  T* sent;  // [layer, batch, sent · hidden]
};

}  // namespace jaxgrad::rnn
