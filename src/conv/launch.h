#pragma once

#include "common/cpu/isa.h"
#include "common/device.h"
#include "conv/arguments.h"
#include "conv/plan.h"

namespace jaxgrad::conv {

// Over a range of (item, step) forward, and of (item, chunk) backward. `work` is zeroed, and laid out as `Workspace`.
// `terms` has room for two pointers a tap.
template <cpu::Isa kIsa, class T>
struct CpuKernels {
  static void forward(const Arguments<T>& a, Span range, T* work, const T** terms);
  static void backward(const Arguments<T>& a, Span range, T* work, const T** terms);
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
