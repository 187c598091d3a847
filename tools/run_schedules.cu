// Runs every recurrent schedule, cell and type on buffers of exactly their size, for compute-sanitizer to watch.
// Build it with `make tools`. Usage: run_schedules <batch> <hidden> ...
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <set>
#include <tuple>

#include "common/cuda/launch.cuh"
#include "rnn/cuda/launch.h"

namespace jaxgrad::rnn {
namespace {

using jaxgrad::cuda::failure_of;

constexpr int kSteps = kMailboxSlots + 2, kDirections = 2;  // enough steps to go round the grid's ring

void check(Failure failure) {
  if (failure) fprintf(stderr, "%s\n", failure), exit(1);
}

class Memory {
 public:
  // Results start uninitialised, as XLA's do.
  template <class T>
  T* result(int64_t count) {
    void* data;
    check(failure_of(cudaMalloc(&data, count * sizeof(T))));
    return static_cast<T*>(held_.emplace_back(data, cudaFree).get());
  }

  template <class T>
  T* operand(int64_t count) {
    T* data = result<T>(count);
    check(failure_of(cudaMemset(data, 0x20, count * sizeof(T))));  // a small number in every type, and no flag
    return data;
  }

 private:
  std::vector<std::shared_ptr<void>> held_;
};

template <class Cell, class T, bool kBackward>
Arguments<T, kBackward> make_arguments(Memory& m, int batch, int hidden) {
  const int64_t sequences = batch * kDirections, rows = sequences * kSteps, plane = rows * hidden;
  Arguments<T, kBackward> a{{{1, batch, kSteps, kDirections, hidden, false},
                             m.operand<T>(kDirections * hidden * Cell::kGates * hidden),
                             m.operand<Wide<T>>(kDirections * Cell::kParameters * hidden),
                             m.operand<uint32_t>(rows),
                             m.operand<Wide<T>>(plane),
                             m.operand<Wide<T>>(sequences * Cell::kStates * hidden),
                             m.result<Wide<T>>(sequences * CellSizes<Cell, kBackward>::kCarried * hidden)}};
  if constexpr (kBackward) {
    a.saved = m.operand<T>(Cell::kSaved * plane), a.previous = m.operand<T>(plane);
    for (int i = 0; i < Cell::kOutputs; ++i) a.d_outputs[i] = m.operand<T>(plane);
    a.d_input = m.result<T>(Cell::kGates * plane);
    if (Cell::kSplitGradient) a.d_recurrent = m.result<T>(Cell::kGates * plane);
  } else {
    a.input = m.operand<T>(Cell::kGates * plane);
    for (int i = 0; i < Cell::kOutputs; ++i) a.outputs[i] = m.result<T>(plane);
    a.saved = m.result<T>(Cell::kSaved * plane), a.previous = m.result<T>(plane);
  }
  return a;
}

template <class Cell, class T, bool kBackward>
void run(const DeviceLimits& device, int batch, int hidden) {
  using Sizes = CellSizes<Cell, kBackward>;
  using Launcher = cuda::Launcher<Cell, T, kBackward>;
  Memory m;
  const auto a = make_arguments<Cell, T, kBackward>(m, batch, hidden);
  const auto report = [&](const Plan& plan) {
    check(failure_of(cudaDeviceSynchronize()));
    printf("%s, %zu bytes, %s, %d x %d: %s\n", Cell::kName, sizeof(T), kBackward ? "backward" : "forward", batch,
           hidden, describe(plan).c_str());
  };

  const Problem problem = problem_of(Cell::kName, a.shape, sizeof(T), kBackward, false);
  std::set<std::tuple<Schedule, bool, bool>> kernels;
  for (const Plan& chosen : candidates(problem, device)) {
    if (!kernels.emplace(chosen.schedule, chosen.helpers, chosen.width < kSlice).second) continue;
    check(Launcher::persistent(a, chosen, false, m.result<uint8_t>(scratch_bytes(problem)), nullptr));
    report(chosen);
  }

  const int64_t units = kDirections * batch * hidden;
  int32_t* passes = m.result<int32_t>(kSteps + 1);
  const Wide<T>* sums = m.operand<Wide<T>>(Sizes::kSums * units);
  T* sent = m.result<T>(Sizes::kSent * units);
  for (int i = 0; i <= kSteps; ++i)
    check(Launcher::stepwise(a, {i ? passes + i - 1 : nullptr, i ? sums : nullptr, passes + i, sent}, nullptr));
  report(Plan{});
}

template <class Cell, class... Types>
void run_types(const DeviceLimits& device, int batch, int hidden) {
  ((run<Cell, Types, false>(device, batch, hidden), run<Cell, Types, true>(device, batch, hidden)), ...);
}

}  // namespace
}  // namespace jaxgrad::rnn

int main(int count, char** words) {
  using namespace jaxgrad;
  using namespace jaxgrad::rnn;
  setvbuf(stdout, nullptr, _IOLBF, 0);
  DeviceLimits device;
  check(jaxgrad::cuda::device_limits(-1, device));
  for (int i = 1; i + 1 < count; i += 2) {
    const int batch = atoi(words[i]), hidden = round_up(atoi(words[i + 1]), kHiddenMultiple);
#define JAXGRAD_RUN(Cell) run_types<Cell, BFloat16, float, Half, double>(device, batch, hidden);
    JAXGRAD_CELLS(JAXGRAD_RUN)
  }
}
