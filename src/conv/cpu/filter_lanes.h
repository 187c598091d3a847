// Short filters fill no vector, so the CPU takes several at once.
#pragma once

#include "common/cpu/lanes.h"
#include "conv/filter.h"

namespace jaxgrad::conv {

// As process_filter_row over [begin, end), for dynamic filters that drop nothing and are not renormalised.
template <class T>
JAXGRAD_INLINE void process_in_lanes(const Arguments<T>& a, bool gradient, int64_t begin, int64_t end, T* work) {
  using Real = cpu::Lanes<T>;
  constexpr int kCount = cpu::Simd<T>::kCount;
  Real *w = reinterpret_cast<Real*>(work), *d = w + a.taps;
  const Filter<T, AllTaps, Real> filter(a, AllTaps{a.taps}, 0, 0, 0, true);
  std::memset(work, 0, 2 * a.taps * sizeof(Real));
  for (int64_t row = begin; row < end; row += kCount) {
    const int count = lesser<int64_t>(kCount, end - row);
    const auto each = [&](auto f) {
      for (int k = 0; k < a.taps; ++k) {
        for (int lane = 0; lane < count; ++lane) f(k, lane, (row + lane) * a.taps + k);
      }
    };
    each([&](int k, int lane, int64_t at) { w[k][lane] = a.weights[at]; });
    filter.normalise(w);
    if (!gradient) {
      each([&](int k, int lane, int64_t at) { a.filters[at] = w[k][lane]; });
      continue;
    }
    each([&](int k, int lane, int64_t at) { d[k][lane] = a.d_filters[at]; });
    filter.pull_back(w, d);
    each([&](int k, int lane, int64_t at) { a.d_weights[at] = d[k][lane]; });
  }
  // Past a sequence's end the weights may be anything. Their filters are never read, and their gradient is 0.
  const int64_t rows = a.steps * a.heads;
  for (int64_t item = begin / rows; gradient && a.bounds && item * rows < end; ++item) {
    const int64_t live = greater<int64_t>(a.bounds_of(item).outputs.end, 0) * a.heads;
    const int64_t first = greater(item * rows + live, begin), last = lesser((item + 1) * rows, end);
    if (first < last) std::memset(a.d_weights + first * a.taps, 0, (last - first) * a.taps * sizeof(T));
  }
}

}  // namespace jaxgrad::conv
