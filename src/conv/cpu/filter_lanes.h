// Short filters fill no vector, so the CPU takes several at once.
#pragma once

#include "common/cpu/lanes.h"
#include "conv/filter_rows.h"

namespace jaxgrad::conv {

template <class T>
struct Unconverted {
  static T widen(T x) { return x; }
  static T narrow(T x) { return x; }
};

// As process_filter_row over [begin, end), for filters that drop nothing and are not renormalised. `a` is a copy, which
// no store to a lane can be taken to change.
template <class T>
JAXGRAD_INLINE void process_in_lanes(const Arguments<T> a, bool gradient, int64_t begin, int64_t end, T* work) {
  using Real = cpu::Lanes<T>;
  constexpr int kCount = cpu::Simd<T>::kCount;
  Real *w = reinterpret_cast<Real*>(work), *d = w + a.taps;
  const Filter<T, AllTaps, Real> filter(a, AllTaps{a.taps}, 0, 0, 0, true);
  std::memset(work, 0, 2 * a.taps * sizeof(Real));
  for (int64_t first = begin; first < end; first += kCount) {
    const auto each = [&](auto f) {
      // The lanes make the longer loop, but a lightweight row takes divisions to find.
      const int count = lesser<int64_t>(kCount, end - first);
      if (a.dynamic) {
        for (int k = 0; k < a.taps; ++k) {
          for (int lane = 0; lane < count; ++lane) f(FilterRow<T>(a, first + lane, gradient), k, lane);
        }
        return;
      }
      for (int lane = 0; lane < count; ++lane) {
        const FilterRow<T> row(a, first + lane, gradient);
        for (int k = 0; k < a.taps; ++k) f(row, k, lane);
      }
    };
    each([&](const auto& row, int k, int lane) {
      w[k][lane] = row.weight(k);
      if (gradient) d[k][lane] = row.filter_gradient(k);
    });
    filter.normalise(w);
    if (gradient) {
      filter.pull_back(w, d);
      each([&](const auto& row, int k, int lane) { row.template store_gradient<Unconverted<T>>(k, d[k][lane]); });
    } else {
      each([&](const auto& row, int k, int lane) { row.store_filter(k, w[k][lane]); });
    }
  }
  // Past a sequence's end the weights may be anything. Their filters are never read, and their gradient is 0.
  if (!gradient || !a.dynamic || !a.bounds) return;
  const int64_t rows = a.steps * a.heads;
  for (int64_t item = begin / rows; item * rows < end; ++item) {
    const int64_t live = greater<int64_t>(a.bounds_of(item).outputs.end, 0) * a.heads;
    const int64_t first = greater(item * rows + live, begin), last = lesser((item + 1) * rows, end);
    if (first < last) std::memset(a.d_weights + first * a.taps, 0, (last - first) * a.taps * sizeof(T));
  }
}

}  // namespace jaxgrad::conv
