// Compiled once for each cell, named by JAXGRAD_CELL, so that the cells build in parallel.
#include "rnn/cuda/launch.h"

#include "rnn/cuda/persistent.cuh"
#include "rnn/cuda/stepwise.cuh"

namespace jaxgrad::rnn::cuda {

template <class Cell, class T, bool kBackward>
Failure Launcher<Cell, T, kBackward>::persistent(const Arguments<T, kBackward>& a, const Plan& plan, bool precise,
                                                 uint8_t* scratch, Stream stream) {
  if constexpr (std::is_same_v<T, double>) {
    return "float64 runs stepwise only";
  } else {
    using Units = Sweep<Cell, Lanes<T>, kBackward>;
    const bool grid = plan.schedule == Schedule::kGrid;
    const auto kernel =
        grid ? (plan.helpers ? persistent_sweep<Units, true, true> : persistent_sweep<Units, true, false>)
             : (plan.helpers ? persistent_sweep<Units, false, true> : persistent_sweep<Units, false, false>);
    const int64_t teams = a.shape.layers() * plan.teams_a_layer;
    for (int64_t first = 0; first < teams; first += plan.teams_a_launch) {
      if (grid) JAXGRAD_TRY(fill(scratch, kEmpty & 0xff, plan.mailbox_bytes(), stream));
      const int64_t blocks = lesser(plan.teams_a_launch, teams - first) * plan.blocks;
      JAXGRAD_TRY(launch(kernel, {blocks, block_threads(plan.helpers), plan.shared_bytes, plan.cluster, grid}, stream,
                         a, plan, first, precise, scratch));
    }
    return nullptr;
  }
}

template <class Cell, class T, bool kBackward>
Failure Launcher<Cell, T, kBackward>::stepwise(const Arguments<T, kBackward>& a, const PassArguments<T>& pass,
                                               Stream stream) {
  constexpr int kBlock = 128;
  const int64_t pairs = a.shape.layers() * a.shape.batch * a.shape.hidden / 2;
  return launch(stepwise_pass<Sweep<Cell, Lanes<T>, kBackward>>, {ceil_div(pairs, kBlock), kBlock}, stream, a, pass);
}

#define JAXGRAD_INSTANTIATE(T)                      \
  template struct Launcher<JAXGRAD_CELL, T, false>; \
  template struct Launcher<JAXGRAD_CELL, T, true>;
JAXGRAD_FLOAT_TYPES(JAXGRAD_INSTANTIATE)

}  // namespace jaxgrad::rnn::cuda
