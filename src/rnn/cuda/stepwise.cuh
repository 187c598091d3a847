// The stepwise kernel: one pass of a sweep, in place in the whole sequence's buffers. XLA does the products.
#pragma once

#include "rnn/cuda/lanes.cuh"
#include "rnn/sweep.h"

namespace jaxgrad::rnn::cuda {

template <class Sweep>
__global__ void stepwise_pass(const __grid_constant__ typename Sweep::Arguments a, PassArguments<typename Sweep::T> p) {
  run_stepwise<Sweep>(a, p, global_thread() * Sweep::Lanes::kCount);
}

}  // namespace jaxgrad::rnn::cuda
