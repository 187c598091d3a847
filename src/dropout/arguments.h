// Dropout's arguments, and how an element finds its place in the mask.
#pragma once

#include "common/random.h"

namespace jaxgrad::dropout {

inline constexpr int kMostAxes = 12;

// Consecutive elements whose positions in the mask are evenly spaced.
struct Run {
  int64_t group, length;
  uint64_t position, stride;
};

template <class T>
struct Arguments {
  const T* x;  // [group, batch, elements]
  T* y;
  Dropout<Wide<T>> dropout;
  int64_t groups, batch, elements;
  // An item's axes, with their strides in the mask: 0 where it is shared, and gaps where this device has only a part.
  int rank;
  int64_t sizes[kMostAxes], strides[kMostAxes];

  JAXGRAD_INLINE int64_t size() const { return groups * batch * elements; }

  JAXGRAD_INLINE Run run_from(int64_t index) const {
    // Divisions are slow on a GPU, and the usual case, one contiguous item, needs none.
    const int64_t item = index < elements ? 0 : index / elements;
    int64_t rest = index - item * elements;
    Run run{groups == 1 ? 0 : item / batch, 0, dropout.starts[item].value(), uint64_t(strides[rank - 1])};
    for (int axis = rank - 1; axis >= 0; --axis) {
      const int64_t outer = axis == 0 ? 0 : rest / sizes[axis], at = rest - outer * sizes[axis];
      if (axis == rank - 1) run.length = sizes[axis] - at;
      run.position += at * strides[axis], rest = outer;
    }
    return run;
  }
};

}  // namespace jaxgrad::dropout
