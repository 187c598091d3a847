// All heads' filters at one step, on the CPU. A filter fills no vector, so the lanes take a head each.
#pragma once

#include "common/cpu/lanes.h"
#include "conv/cpu/workspace.h"
#include "conv/filter.h"

namespace jaxgrad::conv {

// Weights are [heads, taps], and filters [taps, pitch].
template <class T>
class StepFilters {
  using S = cpu::Simd<T>;

 public:
  JAXGRAD_INLINE StepFilters(const Arguments<T>& a, const Workspace& layout, T* work)
      : a_(a),
        pitch_(layout.pitch),
        size_(a.heads * a.taps),
        lanes_(work + layout.lanes),
        weights_(work + layout.weights),
        normalised_(work + layout.normalised) {}

  JAXGRAD_INLINE void make(int64_t item, int64_t step, T* filters) const {
    const T* weights = weights_at(item, step);
    const Span uncut = a_.renormalize ? a_.uncut_taps(item, step, a_.own_tap()) : Span{0, a_.taps};
    each_heads(item, step, [&]<class Real>(const auto& filter, int head, int count, Real* w) {
      each_weight<Real>(head, count, [&](int64_t at, int64_t in_lanes) { lanes_[in_lanes] = weights[at]; });
      for (int k = 0; k < uncut.begin; ++k) w[k] = T(-INFINITY);
      for (int k = uncut.end; k < a_.taps; ++k) w[k] = T(-INFINITY);
      filter.normalise(w);
      if (a_.d_y && a_.softmax) store(w, head, normalised_);
      filter.drop(w);
      store(w, head, filters);
    });
    if (!a_.dynamic && a_.depth > 1) spread(filters);
  }

  // For the filters that were made last. `gradient` is used up.
  JAXGRAD_INLINE void pull_back(int64_t item, int64_t step, T* gradient) const {
    const int64_t chunk = item * a_.chunks() + step / kChunk, row = item * a_.steps + step;
    T* to = a_.basis ? weights_ : a_.dynamic ? a_.d_weights + row * size_ : a_.d_parts + chunk * size_;
    if (!a_.dynamic && a_.depth > 1) gather(gradient);
    each_heads(item, step, [&]<class Real>(const auto& filter, int head, int count, Real* w) {
      Real* d = w + a_.taps;
      if (a_.softmax) load(normalised_, head, w);
      load(gradient, head, d);
      filter.pull_back(w, d);
      each_weight<Real>(head, count, [&](int64_t at, int64_t in_lanes) { to[at] = reinterpret_cast<T*>(d)[in_lanes]; });
    });
    for (int64_t r = 0; a_.basis && r < a_.rank; ++r) {
      a_.d_weights[row * a_.rank + r] = dot(to, basis(item, r));
      add_multiple(a_.weights[row * a_.rank + r], to, a_.d_basis + (chunk * a_.rank + r) * size_);
    }
  }

 private:
  JAXGRAD_INLINE const T* basis(int64_t item, int r) const {
    return a_.basis + (item / a_.batch * a_.rank + r) * size_;
  }

  JAXGRAD_INLINE const T* weights_at(int64_t item, int64_t step) const {
    const int64_t row = a_.dynamic ? item * a_.steps + step : item / a_.batch;
    if (!a_.basis) return a_.weights + row * size_;
    std::memset(weights_, 0, size_ * sizeof(T));
    for (int r = 0; r < a_.rank; ++r) add_multiple(a_.weights[row * a_.rank + r], basis(item, r), weights_);
    return weights_;
  }

  JAXGRAD_INLINE void add_multiple(T scale, const T* __restrict from, T* __restrict to) const {
    for (int i = 0; i < size_; ++i) to[i] += scale * from[i];
  }

  JAXGRAD_INLINE T dot(const T* x, const T* y) const {
    typename S::V sums = {};
    int i = 0;
    for (; i + S::kCount <= size_; i += S::kCount) sums += S::load(x + i) * S::load(y + i);
    T sum = S::sum(sums);
    for (; i < size_; ++i) sum += x[i] * y[i];
    return sum;
  }

  // Calls f(filter, first head, heads, room for two filters). Each head has a mask of its own, so dropout takes one.
  template <class F>
  JAXGRAD_INLINE void each_heads(int64_t item, int64_t step, F f) const {
    const auto by = [&]<class Real>(Real* w) {
      constexpr int kCount = sizeof(Real) / sizeof(T);
      for (int head = 0; head < a_.heads; head += kCount)
        f(Filter<T, AllTaps, Real>(a_, {a_.taps}, item, step, head, true), head, lesser(kCount, a_.heads - head), w);
    };
    if (a_.dropout.seeds) return by(lanes_);
    if (a_.heads <= Workspace::kFewHeads) return by(reinterpret_cast<cpu::Lanes<T, cpu::Simd<T, 16>>*>(lanes_));
    by(reinterpret_cast<cpu::Lanes<T>*>(lanes_));
  }

  // Calls f(index in the weights, index in the lanes).
  template <class Real, class F>
  JAXGRAD_INLINE void each_weight(int head, int count, F f) const {
    constexpr int kCount = sizeof(Real) / sizeof(T), kUsualTaps = 4;
    const auto each = [&](int lanes, int taps) {
      for (int k = 0; k < taps; ++k) {
        for (int lane = 0; lane < lanes; ++lane) f((head + lane) * taps + k, k * kCount + lane);
      }
    };
    if (count < kCount || a_.taps != kUsualTaps) return count == kCount ? each(kCount, a_.taps) : each(count, a_.taps);
    // With the sizes known, the compiler transposes in registers.
#pragma GCC ivdep
    for (int64_t lane = 0; lane < kCount; ++lane) {
      JAXGRAD_UNROLL
      for (int k = 0; k < kUsualTaps; ++k) f((head + lane) * kUsualTaps + k, k * kCount + lane);
    }
  }

  template <class Real>
  JAXGRAD_INLINE void store(const Real* w, int head, T* filters) const {
    for (int k = 0; k < a_.taps; ++k) *reinterpret_cast<Real*>(filters + k * pitch_ + head) = w[k];
  }
  template <class Real>
  JAXGRAD_INLINE void load(const T* filters, int head, Real* w) const {
    for (int k = 0; k < a_.taps; ++k) w[k] = *reinterpret_cast<const Real*>(filters + k * pitch_ + head);
  }

  // In place, from a number for each head to one for each channel, and back by summing.
  JAXGRAD_INLINE void spread(T* filters) const {
    for (T* tap = filters; tap < filters + a_.taps * pitch_; tap += pitch_) {
      for (int head = a_.heads - 1; head >= 0; --head) {
        const T value = tap[head];
        for (int c = 0; c < a_.depth; ++c) tap[head * a_.depth + c] = value;
      }
    }
  }
  JAXGRAD_INLINE void gather(T* gradient) const {
    for (T* tap = gradient; tap < gradient + a_.taps * pitch_; tap += pitch_) {
      for (int head = 0; head < a_.heads; ++head) {
        T sum = 0;
        for (int c = 0; c < a_.depth; ++c) sum += tap[head * a_.depth + c];
        tap[head] = sum;
      }
    }
  }

  const Arguments<T>& a_;
  const int64_t pitch_;
  const int size_;
  T *const lanes_, *const weights_, *const normalised_;
};

}  // namespace jaxgrad::conv
