// Brings the rows that a block will read a few steps from now into L2, at one plane of one sequence a thread.
#pragma once

#include "rnn/cuda/route.cuh"
#include "rnn/sweep.h"

namespace jaxgrad::rnn::cuda {

class Warmer {
 public:
  static constexpr int kAhead = 5;  // steps: enough to hide a trip to device memory

  template <class Sweep>
  __device__ Warmer(std::type_identity<Sweep>, const typename Sweep::Arguments& a, const Member& m, int64_t layer,
                    int64_t first_item) {
    const int first_unit = m.rank * m.plan.units, units = lesser(m.plan.units, a.shape.hidden - first_unit);
    int plane = cell_thread() / kSlice, row_bytes = 0;
    if (plane-- == 0 && a.flags) next_ = reinterpret_cast<const uint8_t*>(a.flags), row_bytes = sizeof(*a.flags);
    Sweep::each_input(a, [&](const void* array, int planes, int bytes) {
      if (array && plane >= 0 && plane < planes) {
        next_ = static_cast<const uint8_t*>(array) + (plane * a.shape.hidden + first_unit) * bytes;
        row_bytes = planes * a.shape.hidden * bytes, last_ = (units - 1) * bytes;
      }
      plane -= planes;
    });

    const int in_slice = cell_thread() % kSlice;
    const Route route = find_route<Sweep>(a.shape, m, layer, first_item + in_slice, kAhead);
    slices_ = settled(next_ && units > 0 && in_slice < m.plan.width ? route.real_slices : 0);
    passes_ = settled(greater<int>((a.shape.steps - kAhead) * Sweep::kStages + Sweep::kFirstStepPass, 0));
    next_ += route.first_row * row_bytes;
    to_next_slice_ = settled(route.to_next_slice * row_bytes);
    to_next_pass_ = settled(route.to_next_pass * row_bytes);
    to_next_step_ = route.to_next_step * row_bytes;
  }

  __device__ void run(Turn turn, bool ends_pass, bool stays_on_row) {
    if (turn.slice < slices_ && turn.pass < passes_) prefetch_to_l2(next_), prefetch_to_l2(next_ + last_);
    next_ += ends_pass ? to_next_pass_ : to_next_slice_;
    if (stays_on_row) next_ -= to_next_step_;
  }

 private:
  const uint8_t* next_ = nullptr;
  int64_t to_next_slice_, to_next_pass_, to_next_step_;
  uint32_t last_ = 0;
  int slices_, passes_;
};

}  // namespace jaxgrad::rnn::cuda
