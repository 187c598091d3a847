#pragma once

#include <string_view>

#include "rnn/planner.h"
#include "rnn/sweep.h"

namespace jaxgrad::rnn::cuda {

inline constexpr Failure kOtherGpu =
    "the schedule that was lowered does not fit this GPU; lower the program on the GPU that runs it";

template <class Cell, class T, bool kBackward>
struct Launcher {
  static Failure persistent(const Arguments<T, kBackward>& a, const Plan& plan, bool precise, uint8_t* scratch,
                            Stream stream);
  static Failure stepwise(const Arguments<T, kBackward>& a, const PassArguments<T>& pass, Stream stream);
};

// For the calling thread's GPU, which need not be the one that the program was lowered for.
Failure plan_here(const Problem& problem, Schedule wanted, Plan& chosen);

// These take any sweep's kernel, with the arguments that its type needs.
Failure launch_persistent(const void* kernel, const void* arguments, const Shape& shape, const Plan& plan, bool precise,
                          uint8_t* scratch, Stream stream);
// With a thread for each `lanes` units. The unitwise kernel has no `pass`.
Failure launch_plain(const void* kernel, const void* arguments, const Shape& shape, int lanes, const void* pass,
                     Stream stream);

// The kernel of that name in a binary from NVRTC. It stays loaded.
Failure load_kernel(std::string_view binary, std::string_view name, const void*& kernel);

}  // namespace jaxgrad::rnn::cuda
