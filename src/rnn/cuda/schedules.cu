// The launches that the built-in cells and the traced steps share.
#include "common/cuda/launch.cuh"
#include "rnn/cuda/launch.h"
#include "rnn/cuda/mailbox.cuh"

namespace jaxgrad::rnn::cuda {

Failure plan_here(const Problem& problem, Schedule wanted, Plan& chosen) {
  DeviceLimits device;
  JAXGRAD_TRY(device_limits(-1, device));
  chosen = plan(problem, device, wanted, false);
  return chosen.schedule == Schedule::kStepwise ? kOtherGpu : nullptr;
}

Failure launch_persistent(const void* kernel, const void* arguments, const Shape& shape, const Plan& plan, bool precise,
                          uint8_t* scratch, Stream stream) {
  const bool grid = plan.schedule == Schedule::kGrid;
  const int64_t teams = shape.layers() * plan.teams_a_layer;
  for (int64_t first = 0; first < teams; first += plan.teams_a_launch) {
    if (grid) JAXGRAD_TRY(fill(scratch, kEmpty & 0xff, plan.mailbox_bytes(), stream));
    const int64_t blocks = lesser(plan.teams_a_launch, teams - first) * plan.blocks;
    const void* const addresses[] = {arguments, &plan, &first, &precise, &scratch};
    JAXGRAD_TRY(launch(kernel, {blocks, plan.threads(), plan.shared_bytes, plan.cluster, grid}, stream, addresses));
  }
  return nullptr;
}

Failure launch_plain(const void* kernel, const void* arguments, const Shape& shape, int lanes, const void* pass,
                     Stream stream) {
  const int64_t threads = shape.layers() * shape.batch * shape.hidden / lanes;
  const void* const addresses[] = {arguments, pass};
  return launch(kernel, {ceil_div(threads, kPlainThreads), kPlainThreads}, stream, addresses);
}

Failure load_kernel(std::string_view binary, std::string_view name, const void*& kernel) {
  // A lazy load reads the binary later, when the program that brought it may be gone.
  const std::string& kept = *new std::string(binary);
  cudaLibrary_t library;
  cudaKernel_t found;
  JAXGRAD_TRY(failure_of(cudaLibraryLoadData(&library, kept.data(), nullptr, nullptr, 0, nullptr, nullptr, 0)));
  JAXGRAD_TRY(failure_of(cudaLibraryGetKernel(&found, library, std::string(name).c_str())));
  kernel = found;
  return nullptr;
}

}  // namespace jaxgrad::rnn::cuda
