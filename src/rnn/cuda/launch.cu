// Compiled once for each cell, named by JAXGRAD_CELL, so that the cells build in parallel.
#include "rnn/cuda/launch.h"

#include "rnn/cuda/lone_block.cuh"
#include "rnn/cuda/persistent.cuh"
#include "rnn/cuda/stepwise.cuh"

namespace jaxgrad::rnn::cuda {

template <class Cell, class T, bool kBackward, int kCapacity>
constexpr auto kBlockSweep = block_sweep<Sweep<Cell, Lanes<T, lone_lanes(kCapacity)>, kBackward>, kCapacity>;

template <class Cell, class T, bool kBackward>
Failure Launcher<Cell, T, kBackward>::persistent(const Arguments<T, kBackward>& a, const Plan& plan, bool precise,
                                                 uint8_t* scratch, Stream stream) {
  if constexpr (std::is_same_v<T, double>) {
    return "float64 runs stepwise only";
  } else {
    using Units = Sweep<Cell, Lanes<T>, kBackward>;
    const auto lone = plan.capacity == kCapacities[0]   ? kBlockSweep<Cell, T, kBackward, kCapacities[0]>
                      : plan.capacity == kCapacities[1] ? kBlockSweep<Cell, T, kBackward, kCapacities[1]>
                      : plan.capacity == kCapacities[2] ? kBlockSweep<Cell, T, kBackward, kCapacities[2]>
                                                        : kBlockSweep<Cell, T, kBackward, kCapacities[3]>;
    const auto grid = plan.helpers ? persistent_sweep<Units, true, true> : persistent_sweep<Units, true, false>;
    const auto cluster = plan.helpers ? persistent_sweep<Units, false, true> : persistent_sweep<Units, false, false>;
    const auto kernel = plan.schedule == Schedule::kBlock ? lone : plan.schedule == Schedule::kGrid ? grid : cluster;
    return launch_persistent(reinterpret_cast<const void*>(kernel), &a, a.shape, plan, precise, scratch, stream);
  }
}

template <class Cell, class T, bool kBackward>
Failure Launcher<Cell, T, kBackward>::stepwise(const Arguments<T, kBackward>& a, const PassArguments<T>& pass,
                                               Stream stream) {
  const auto kernel = stepwise_pass<Sweep<Cell, Lanes<T>, kBackward>>;
  return launch_plain(reinterpret_cast<const void*>(kernel), &a, a.shape, Lanes<T>::kCount, &pass, stream);
}

#define JAXGRAD_INSTANTIATE(T)                      \
  template struct Launcher<JAXGRAD_CELL, T, false>; \
  template struct Launcher<JAXGRAD_CELL, T, true>;
JAXGRAD_FLOAT_TYPES(JAXGRAD_INSTANTIATE)

}  // namespace jaxgrad::rnn::cuda
