// Chooses how a GPU runs one sweep. Plain C++, so it is tested without one.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/device.h"
#include "rnn/plan.h"

namespace jaxgrad::rnn {

struct Problem {
  int64_t layers, batch, steps;  // a step with two products counts twice
  int hidden, sums, sent, carried, element_bytes;
  bool backward;
  bool precise;  // float32 products at full precision, as three TF32 ones
  bool fits_helpers;
  int read_bytes, written_bytes;  // for a unit, at a step
  // Sums over the units: the most that are taken together, and how often a step takes some, on average.
  int totals = 0;
  double totals_a_step = 0;

  auto operator<=>(const Problem&) const = default;
};

// Of a built-in cell.
Problem problem_of(std::string_view cell, const Shape& shape, int element_bytes, bool backward, bool precise);

std::string describe(const Plan& plan);

// Scratch memory that any device's plan makes do with. It must be known while tracing.
int64_t scratch_bytes(const Problem& problem);

// Every plan that fits, the fastest first.
std::vector<Plan> candidates(const Problem& problem, const DeviceLimits& device);

// The fastest plan of the wanted schedule, or a stepwise one if there is none.
Plan plan(const Problem& problem, const DeviceLimits& device, Schedule wanted, bool allow_stepwise);

}  // namespace jaxgrad::rnn
