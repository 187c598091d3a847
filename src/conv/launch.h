#pragma once

#include "common/cpu/isa.h"
#include "common/device.h"
#include "conv/arguments.h"
#include "conv/plan.h"

namespace jaxgrad::conv {

// The phases of the direct schedule on the CPU, each over a range of its rows. `work` holds two filters of vectors.
template <cpu::Isa kIsa, class T>
struct CpuKernels {
  static void process_filters(const Arguments<T>& a, bool gradient, int64_t begin, int64_t end, T* work);
  static void convolve(const Arguments<T>& a, int64_t begin, int64_t end);
  static void correlate(const Arguments<T>& a, int64_t begin, int64_t end);
};

// `rows` is scratch for filters too long for registers.
template <class T>
Failure launch_direct(const Arguments<T>& a, bool backward, Wide<T>* rows, Stream stream);

template <class T>
Failure launch_banded(const Arguments<T>& a, bool backward, Stream stream);

template <class T>
Failure launch_tiled(const Arguments<T>& a, bool backward, Stream stream);

template <class T>
Failure launch_narrow(const Arguments<T>& a, bool backward, Stream stream);

template <class T>
Failure launch_sliding_dynamic(const Arguments<T>& a, bool backward, Stream stream);

template <class T>
Failure launch_sliding_lightweight(const Arguments<T>& a, bool backward, Stream stream);

}  // namespace jaxgrad::conv
