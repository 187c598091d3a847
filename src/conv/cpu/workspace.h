// The working memory of a thread that walks through some steps on the CPU.
#pragma once

#include "conv/arguments.h"

namespace jaxgrad::conv {

// Offsets, in elements. A vector may run past the end of a row.
struct Workspace {
  static constexpr int64_t kLanes = 16, kFewHeads = 4;  // of the widest vector; that take the narrowest

  bool by_channel;     // whether a filter's tap has a number for each channel, or for each head
  int64_t row, pitch;  // the strides of rows, and of a filter's taps
  int64_t turn;        // backward, so many steps and then as many rows of d_x, so that each loop's filters stay in L1
  int64_t ring;        // backward, the steps whose d_z and filters a turn's rows need

  int64_t lanes, weights;                 // two filters of vectors; [heads, taps]
  int64_t filters, normalised, gradient;  // each [taps, pitch], and a ring of the first if dynamic
  int64_t sums, bias, d_z, window;        // rows: one, one, a ring, and one for each tap
  int64_t size = 0;

  template <class T>
  JAXGRAD_INLINE explicit Workspace(const Arguments<T>& a)
      : by_channel(!a.dynamic || a.depth == 1),
        row(round_up(a.channels(), kLanes) + kLanes),
        pitch(by_channel ? row : round_up(a.heads, a.heads <= kFewHeads ? kFewHeads : kLanes)),
        turn(a.dynamic ? 1 : 32),
        ring(a.d_y ? greater<int64_t>(lesser<int64_t>(a.taps + turn - 1, a.steps), 1) : 1) {
    const auto take = [&](int64_t count) {
      const int64_t offset = size;
      size += round_up(count, kLanes);
      return offset;
    };
    const int64_t filter = a.taps * pitch, if_backward = a.d_y != nullptr;
    lanes = take(2 * kLanes * a.taps), weights = take(a.basis ? a.heads * a.taps : 0);
    filters = take(filter * (a.dynamic ? ring : 1));
    normalised = take(filter * if_backward), gradient = take(filter * if_backward);
    sums = take(row), bias = take(row), d_z = take(row * ring * if_backward);
    window = take(row * lesser<int64_t>(a.taps, a.inputs));
  }
};

}  // namespace jaxgrad::conv
