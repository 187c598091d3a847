// Times the likeliest plans of recurrent sweeps, as lines of JSON for tools/fit_costs.py.
// Build it with `make tools`. Usage: time_plans <plans of each schedule> <batch> <hidden> ...
#include <cstdio>
#include <cstdlib>
#include <map>
#include <tuple>

#include "common/cuda/launch.cuh"
#include "common/cuda/pack.cuh"
#include "rnn/cuda/launch.h"

namespace jaxgrad::rnn {
namespace {

constexpr int64_t kPoolBytes = int64_t(1) << 30;
constexpr int kFewSteps = 8, kManySteps = 136, kTilingsEach = 3;

template <class T>
__global__ void fill(T* data) {
  const uint32_t i = jaxgrad::cuda::global_thread();
  data[i] = jaxgrad::cuda::narrow<T>((i * 2654435761u >> 8) * 0x1p-28f - 0x1p-5f);
}

void check(Failure failure) {
  if (failure) fprintf(stderr, "%s\n", failure), exit(1);
}

const char* json(bool truth) { return truth ? "true" : "false"; }

// Buffer `index` of a few that are each large enough for any argument, full of small numbers.
template <class T>
T* pool(int index) {
  static std::map<int, T*> pools;
  if (!pools.contains(index)) {
    check(jaxgrad::cuda::failure_of(cudaMalloc(&pools[index], kPoolBytes)));
    fill<<<kPoolBytes / sizeof(T) / 256, 256>>>(pools[index]);
  }
  return pools[index];
}

template <class Cell, class T, bool kBackward>
float microseconds(const Plan& plan, int batch, int steps, int hidden) {
  Arguments<T, kBackward> a{{{1, batch, steps, 1, hidden, false},
                             pool<T>(0),
                             pool<float>(0),
                             nullptr,
                             nullptr,
                             pool<float>(0),
                             pool<float>(9)}};
  if constexpr (kBackward) {
    a.saved = pool<T>(1), a.previous = pool<T>(2), a.d_outputs[0] = pool<T>(3);
    a.d_input = pool<T>(4), a.d_recurrent = pool<T>(5);
  } else {
    a.input = pool<T>(1), a.saved = pool<T>(5), a.previous = pool<T>(6);
    for (int i = 0; i < Cell::kOutputs; ++i) a.outputs[i] = pool<T>(4) + int64_t(i) * batch * steps * hidden;
  }
  auto* scratch = reinterpret_cast<uint8_t*>(pool<T>(7));
  cudaEvent_t start, stop;
  cudaEventCreate(&start), cudaEventCreate(&stop);
  cudaMemsetAsync(pool<T>(8), 0, 96 << 20);  // evicts L2, and covers the launch's own time
  cudaEventRecord(start);
  check(cuda::Launcher<Cell, T, kBackward>::persistent(a, plan, false, scratch, nullptr));
  cudaEventRecord(stop);
  check(jaxgrad::cuda::failure_of(cudaEventSynchronize(stop)));
  float ms;
  cudaEventElapsedTime(&ms, start, stop);
  cudaEventDestroy(start), cudaEventDestroy(stop);
  return ms * 1e3;
}

template <class Cell, class T, bool kBackward>
void report(const DeviceLimits& device, int most, int batch, int hidden) {
  const Problem problem = problem_of(Cell::kName, {1, batch, 256, 1, hidden}, sizeof(T), kBackward, false);
  std::map<std::tuple<Schedule, int, int, int, int, bool>, int> tilings;
  std::map<Schedule, int> timed;
  for (const Plan& p : candidates(problem, device)) {
    if (++tilings[{p.schedule, p.units, p.split, p.slices, p.width, p.helpers}] > kTilingsEach) continue;
    if (++timed[p.schedule] > most) continue;
    for (const int steps : {kFewSteps, kManySteps}) {
      const auto time = [&] { return microseconds<Cell, T, kBackward>(p, batch, steps, hidden); };
      // The arguments of `cell_problem`, in order.
      printf(R"({"problem": ["%s", 1, %d, %d, %d, %zu, %s, false], "plan": "%s", "microseconds": %.2f})"
             "\n",
             Cell::kName, batch, steps, hidden, sizeof(T), json(kBackward), describe(p).c_str(),
             lesser(time(), time()));
    }
  }
}

template <class Cell, class T>
void report_both(const DeviceLimits& device, int most, int batch, int hidden) {
  report<Cell, T, false>(device, most, batch, hidden), report<Cell, T, true>(device, most, batch, hidden);
}

}  // namespace
}  // namespace jaxgrad::rnn

int main(int count, char** words) {
  using namespace jaxgrad;
  using namespace jaxgrad::rnn;
  DeviceLimits device;
  check(jaxgrad::cuda::device_limits(-1, device));
  printf("[%d, %d, [0", device.processors, device.shared_bytes);
  for (int size = 1; size <= kLargestCluster; ++size) printf(", %d", device.clusters[size]);
  printf("], %s]\n", json(device.moves_registers));
  for (int i = 2; i + 1 < count; i += 2) {
    const int most = atoi(words[1]), batch = atoi(words[i]), hidden = atoi(words[i + 1]);
    report_both<Lstm, BFloat16>(device, most, batch, hidden), report_both<Lstm, float>(device, most, batch, hidden);
    report_both<Gru, BFloat16>(device, most, batch, hidden), report_both<Gru, float>(device, most, batch, hidden);
    report_both<Egru, BFloat16>(device, most, batch, hidden), report_both<Egru, float>(device, most, batch, hidden);
  }
}
