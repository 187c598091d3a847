#pragma once

#include "common/device.h"
#include "rnn/plan.h"
#include "rnn/sweep.h"

namespace jaxgrad::rnn::cuda {

template <class Cell, class T, bool kBackward>
struct Launcher {
  static Failure persistent(const Arguments<T, kBackward>& a, const Plan& plan, bool precise, uint8_t* scratch,
                            Stream stream);
  static Failure stepwise(const Arguments<T, kBackward>& a, const PassArguments<T>& pass, Stream stream);
};

}  // namespace jaxgrad::rnn::cuda
