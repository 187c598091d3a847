// The direct schedule takes filters through scratch memory, a row at a time.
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

// Where one row's taps lie.
template <class T>
class FilterRow {
 public:
  __device__ FilterRow(const Arguments<T>& a, int64_t index, bool gradient)
      : a_(a), index_(index), gradient_(gradient), in_weights_(index * a.taps), in_scratch_(in_weights_) {
    if (a.dynamic) return;
    in_weights_ = (item() / a.batch * a.heads + head()) * a.taps;
    in_scratch_ = outer() * a.taps * a.channels() + head() * a.depth, stride_ = a.channels(), copies_ = a.depth;
  }

  __device__ int64_t item() const {
    return a_.dynamic ? outer() / a_.steps : gradient_ ? outer() / a_.chunks() : outer() * a_.batch;
  }
  __device__ int64_t step() const { return a_.dynamic ? outer() - item() * a_.steps : 0; }
  __device__ int head() const { return index_ - outer() * a_.heads; }

  __device__ T weight(int tap) const { return a_.weights[in_weights_ + tap]; }

  __device__ void store_filter(int tap, Wide<T> value) const {
    Wide<T>* to = a_.filters + in_scratch_ + int64_t(tap) * stride_;
    to[0] = value;
    for (int c = 1; c < copies_; ++c) to[c] = value;
  }

  __device__ Wide<T> filter_gradient(int tap) const {
    const Wide<T>* from = a_.d_filters + in_scratch_ + int64_t(tap) * stride_;
    Wide<T> sum = from[0];
    for (int c = 1; c < copies_; ++c) sum += from[c];
    return sum;
  }

  __device__ void store_gradient(int tap, Wide<T> value) const {
    const int64_t at = index_ * a_.taps + tap;
    a_.dynamic ? void(a_.d_weights[at] = narrow<T>(value)) : void(a_.d_chunks[at] = value);
  }

 private:
  __device__ int64_t outer() const { return index_ / a_.heads; }

  const Arguments<T>& a_;
  const int64_t index_;
  const bool gradient_;
  int64_t in_weights_, in_scratch_;
  int stride_ = 1, copies_ = 1;
};

// `w` and `d` have room for this thread's taps. A row past the last does nothing but
// keep its threads' company.
template <bool kGradient, class T, class Taps>
__device__ void process_filter_row(const Arguments<T>& a, int64_t index, Taps taps, Wide<T>* w, Wide<T>* d) {
  const FilterRow<T> row(a, index, kGradient);
  const bool exists = index < count_filter_rows(a, kGradient);
  const bool live = exists && (!a.dynamic || a.bounds_of(row.item()).outputs.holds(row.step()));
  const auto each_real = [&](auto f) {
    taps.each([&](int slot, int k) {
      if (exists && k < a.taps) f(slot, k);
    });
  };

  const Filter<T, Taps> filter(a, taps, row.item(), row.step(), row.head(), live);
  taps.each([&](int slot, int k) { w[slot] = live && k < a.taps ? widen(row.weight(k)) : 0; });
  filter.normalise(w);
  if constexpr (kGradient) {
    each_real([&](int slot, int k) { d[slot] = row.filter_gradient(k); });
    filter.pull_back(w, d);
    each_real([&](int slot, int k) { row.store_gradient(k, d[slot]); });
  } else {
    filter.drop(w);
    each_real([&](int slot, int k) { row.store_filter(k, w[slot]); });
  }
}

}  // namespace jaxgrad::conv
