#pragma once

#include "common/cpu/isa.h"
#include "common/device.h"
#include "dropout/arguments.h"

namespace jaxgrad::dropout {

template <cpu::Isa kIsa, class T>
void drop_range(const Arguments<T>& a, int64_t begin, int64_t end);

template <class T>
Failure launch_on_cuda(const Arguments<T>& a, Stream stream);

}  // namespace jaxgrad::dropout
