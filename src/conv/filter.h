// From one head's weights at one step to its filter, and back: the softmax and the dropout, for every schedule.
//
// A filter may be spread over several threads. `Taps` says which taps this one holds, and where:
//   each(f)          calls f(slot, tap) for each; a tap outside the filter marks a slot that is not in use
//   ask(question)    a function of the slot that gives question(tap)
//   across(x, op)    reduces x over the threads
#pragma once

#include "conv/arguments.h"

namespace jaxgrad::conv {

// One thread holds the whole filter.
struct AllTaps {
  int count;

  template <class F>
  JAXGRAD_INLINE void each(F f) const {
    for (int k = 0; k < count; ++k) f(k, k);
  }
  template <class Question>
  JAXGRAD_INLINE Question ask(Question question) const {
    return question;
  }
  template <class Real, class Op>
  JAXGRAD_INLINE Real across(Real x, Op) const {
    return x;
  }
};

// The softmax over `count` taps from `first` on, if there is one. `Real` may hold a tap of several filters.
template <class Taps, class Real>
class Softmax {
 public:
  JAXGRAD_INLINE Softmax(bool applies, Taps taps, int first, int count)
      : applies_(applies), taps_(taps), first_(first), count_(count) {}

  // Unused slots may hold anything, and get 0.
  JAXGRAD_INLINE void normalise(auto w) const {
    const Real absent = applies_ ? -INFINITY : 0;
    taps_.each([&](int slot, int k) { w[slot] = covers(k) ? w[slot] : absent; });
    if (!applies_) return;
    Real highest = -INFINITY, total = 0;
    taps_.each([&](int slot, int) { highest = maximum(highest, w[slot]); });
    highest = taps_.across(highest, [](Real x, Real y) { return maximum(x, y); });
    taps_.each([&](int slot, int) { total += w[slot] = exponential(w[slot] - highest); });
    const Real inverse = reciprocal(sum(total));
    taps_.each([&](int slot, int k) { w[slot] = covers(k) ? w[slot] * inverse : 0; });
  }

  // Turns the gradient of what normalise() made into that of the weights.
  JAXGRAD_INLINE void pull_back(auto normalised, auto d) const {
    taps_.each([&](int slot, int k) { d[slot] = covers(k) ? d[slot] : 0; });
    if (!applies_) return;
    Real mean = 0;
    taps_.each([&](int slot, int) { mean += normalised[slot] * d[slot]; });
    mean = sum(mean);
    taps_.each([&](int slot, int k) { d[slot] = covers(k) ? normalised[slot] * (d[slot] - mean) : 0; });
  }

 protected:
  JAXGRAD_INLINE bool covers(int tap) const { return uint32_t(tap - first_) < uint32_t(count_); }
  JAXGRAD_INLINE Real sum(Real x) const {
    return taps_.across(x, [](Real a, Real b) { return a + b; });
  }

  const bool applies_;
  const Taps taps_;
  int first_, count_;
};

// The softmax, and then dropout. Several filters in one `Real` must cover the same taps, and drop none.
template <class T, class Taps, class Real = Wide<T>>
class Filter : public Softmax<Taps, Real> {
  using Base = Softmax<Taps, Real>;
  using Base::count_, Base::first_, Base::taps_;

 public:
  // A lightweight filter is the same at every step, and is never renormalised. A filter that is not live has no taps.
  JAXGRAD_INLINE Filter(const Arguments<T>& a, Taps taps, int64_t item, int64_t step, int head, bool live)
      : Base(a.softmax, taps, 0, live ? a.taps : 0), a_(a) {
    if (a.renormalize && live) {
      const Span real = a.real_taps(item, step);
      first_ = real.begin, count_ = real.end - real.begin;
    }
    if (a.dropout.seeds && live) {
      group_ = item / a.batch;
      position_ = a.dropout.starts[item].value() + step * a.mask_stride + head * a.taps;
    }
  }

  JAXGRAD_INLINE void drop(auto w) const {
    if (!a_.dropout.seeds) return;
    DropoutMask mask(a_.dropout.seeds[group_]);
    const Real scale = a_.dropout.scales[group_];
    const auto is_kept = taps_.ask([&](int k) { return this->covers(k) && mask.keeps(position_ + k); });
    taps_.each([&](int slot, int) { w[slot] = is_kept(slot) ? w[slot] * scale : 0; });
  }

  // From the filter's gradient to the weights'.
  JAXGRAD_INLINE void pull_back(auto normalised, auto d) const { drop(d), Base::pull_back(normalised, d); }

 private:
  const Arguments<T>& a_;
  int64_t group_ = 0;
  uint64_t position_ = 0;
};

}  // namespace jaxgrad::conv
