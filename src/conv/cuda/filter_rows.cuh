// The direct schedule takes filters of any length through scratch memory, and works on them in place.
#pragma once

#include "conv/cuda/taps.cuh"

namespace jaxgrad::conv {

// Rows are numbered (item, step, head) if dynamic. If not, they are numbered (group, head) on the way in and
// (item, chunk, head) for the gradient, and scratch has a copy of each tap, or a share of its gradient, for each
// channel.
template <class T>
__host__ __device__ int64_t count_filter_rows(const Arguments<T>& a, bool gradient) {
  return (a.dynamic ? a.items() * a.steps : gradient ? a.items() * a.chunks() : a.groups) * a.heads;
}

// Neighbouring lanes take turns at the taps.
struct DealtTaps : AllTaps {
  int lanes;

  template <class F>
  __device__ void each(F f) const {
    for (int k = threadIdx.x & (lanes - 1); k < count; k += lanes) f(k, k);
  }
  template <class Real, class Op>
  __device__ Real across(Real x, Op op) const {
    return reduce_lanes(x, lanes, op);
  }
};

template <class Real>
struct Spaced {
  Real* first;
  int64_t stride;

  __device__ Real& operator[](int tap) const { return first[tap * stride]; }
};

// A row past the last has no taps, and just keeps its threads' company.
template <class T, bool kGradient>
__global__ void process_filters(const __grid_constant__ Arguments<T> a, int lane_bits) {
  const int64_t row = global_thread() >> lane_bits, outer = row / a.heads, head = row - outer * a.heads;
  const int64_t item = a.dynamic ? outer / a.steps : kGradient ? outer / a.chunks() : outer * a.batch;
  const int64_t step = a.dynamic ? outer - item * a.steps : 0;
  const bool exists = row < count_filter_rows(a, kGradient);
  const bool live = exists && (!a.dynamic || a.bounds_of(item).outputs.holds(step));
  const T* weights = a.weights + (a.dynamic ? row : item / a.batch * a.heads + head) * a.taps;
  const int64_t at = a.dynamic ? row * a.taps : outer * a.taps * a.channels() + head * a.depth;
  const int stride = a.dynamic ? 1 : a.channels(), copies = a.dynamic ? 1 : a.depth;
  // The gradient of a lightweight filter has its normalised taps where its result will go.
  using Row = Spaced<Wide<T>>;
  const Row w = kGradient && !a.dynamic ? Row{a.d_parts + row * a.taps, 1} : Row{a.filters + at, stride};
  const Row d{a.d_filters + at, stride};

  const DealtTaps taps{{exists ? a.taps : 0}, 1 << lane_bits};
  const Filter<T, DealtTaps> filter(a, taps, item, step, head, live);
  taps.each([&](int, int k) { w[k] = live ? widen(weights[k]) : 0; });
  filter.normalise(w);
  if (!kGradient) filter.drop(w);
  taps.each([&](int, int k) {
    for (int c = 1; c < copies; ++c) kGradient ? d[k] += (&d[k])[c] : (&w[k])[c] = w[k];
  });
  if (!kGradient) return;
  filter.pull_back(w, d);
  taps.each([&](int, int k) { a.dynamic ? void(a.d_weights[at + k] = narrow<T>(d[k])) : void(w[k] = d[k]); });
}

}  // namespace jaxgrad::conv
