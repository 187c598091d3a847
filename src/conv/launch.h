#pragma once

#include "common/cpu/isa.h"
#include "common/device.h"
#include "conv/arguments.h"
#include "conv/plan.h"

namespace jaxgrad::conv {

// Over a range of (item, step) forward, and of (item, chunk) backward. `work` is zeroed, and laid out as `Workspace`.
// `terms` has room for two pointers a tap.
template <cpu::Isa kIsa, class T>
void walk_range(const Arguments<T>& a, bool backward, Span range, T* work, const T** terms);

template <class T>
Failure launch_direct(const Arguments<T>& a, bool backward, Stream stream);

template <class T, bool kBackward>
Failure launch_banded(const Arguments<T>& a, const Plan& plan, Stream stream);

// The sliding schedule, for each source of filters.
template <class T, bool kBackward>
Failure launch_lightweight(const Arguments<T>& a, const Plan& plan, Stream stream);
template <class T, bool kBackward>
Failure launch_dynamic(const Arguments<T>& a, const Plan& plan, Stream stream);
template <class T, bool kBackward>
Failure launch_from_basis(const Arguments<T>& a, const Plan& plan, Stream stream);

#define JAXGRAD_LAUNCH(name, T)                                              \
  template Failure name<T, false>(const Arguments<T>&, const Plan&, Stream); \
  template Failure name<T, true>(const Arguments<T>&, const Plan&, Stream);

}  // namespace jaxgrad::conv
