// The Python extension. It hands out the handlers, and answers the questions that Python asks while tracing.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "common/cpu/isa.h"
#include "conv/arguments.h"
#include "conv/plan.h"
#include "graph/pair_attention.h"
#include "handlers.h"
#include "rnn/tuning.h"

namespace nb = nanobind;

namespace jaxgrad {
namespace {

nb::list handlers() {
  Handlers all;
  for (auto add : {rnn::add_handlers, graph::add_handlers, conv::add_handlers, dropout::add_handlers}) add(all);
  nb::list list;
  for (const Handler& h : all) {
    nb::dict stages;
    stages["execute"] = nb::capsule(reinterpret_cast<void*>(h.execute));
    if (h.initialize) stages["initialize"] = nb::capsule(reinterpret_cast<void*>(h.initialize));
    // JAX's CPU client takes a lone handler.
    list.append(nb::make_tuple(h.name, h.platform, h.initialize ? nb::object(stages) : nb::object(stages["execute"])));
  }
  return list;
}

void define_device(nb::module_& m) {
  nb::class_<DeviceLimits>(m, "DeviceLimits")
      .def(nb::init<int, int, decltype(DeviceLimits::clusters), bool>())
      .def_ro("processors", &DeviceLimits::processors)
      .def_ro("shared_bytes", &DeviceLimits::shared_bytes)
      .def_ro("clusters", &DeviceLimits::clusters)
      .def_ro("moves_registers", &DeviceLimits::moves_registers);
#ifdef JAXGRAD_CUDA
  m.attr("cuda_architectures") = JAXGRAD_CUDA;
  m.def("device_limits", [](int ordinal) {
    DeviceLimits limits;
    if (const Failure failure = cuda::device_limits(ordinal, limits)) throw std::runtime_error(failure);
    return limits;
  });
#else
  m.attr("cuda_architectures") = "";
#endif
  m.def("cpu_isa", [] { return cpu::isa_name(cpu::best_isa()); });
}

void define_rnn_plans(nb::module_& m) {
  using namespace rnn;
  nb::enum_<Schedule>(m, "Schedule")
      .value("any", Schedule::kAny)
      .value("block", Schedule::kBlock)
      .value("cluster", Schedule::kCluster)
      .value("grid", Schedule::kGrid)
      .value("stepwise", Schedule::kStepwise)
      .value("unitwise", Schedule::kUnitwise);
  nb::dict cells;
#define JAXGRAD_SIZES(Cell)                                                                                      \
  cells[Cell::kName] = nb::make_tuple(Cell::kGates, Cell::kStates, Cell::kOutputs, Cell::kSaved, Cell::kLearned, \
                                      Cell::kSplitGradient, Cell::kSparse);
  JAXGRAD_CELLS(JAXGRAD_SIZES)
#undef JAXGRAD_SIZES
  m.attr("cell_sizes") = cells;
  m.def("lone_lanes", lone_lanes);
  m.attr("most_streams") = kMostStreams;
  m.attr("hidden_multiple") = kHiddenMultiple;
  nb::class_<Problem>(m, "Problem")
      .def(nb::init<int64_t, int64_t, int64_t, int, int, int, int, int, bool, bool, bool, int, int, int, double>(),
           nb::arg("layers"), nb::arg("batch"), nb::arg("steps"), nb::arg("hidden"), nb::arg("sums"), nb::arg("sent"),
           nb::arg("carried"), nb::arg("element_bytes"), nb::arg("backward"), nb::arg("precise"),
           nb::arg("fits_helpers"), nb::arg("read_bytes"), nb::arg("written_bytes"), nb::arg("totals"),
           nb::arg("totals_a_step"))
      .def_prop_ro("scratch_bytes", scratch_bytes);
  m.def("cell_problem", [](const std::string& cell, int64_t layers, int64_t batch, int64_t steps, int hidden,
                           int element_bytes, bool backward, bool precise) {
    return problem_of(cell, {layers, batch, steps, 1, hidden}, element_bytes, backward, precise);
  });
  nb::class_<Plan>(m, "Plan")
      .def_ro("schedule", &Plan::schedule)
      .def_ro("microseconds", &Plan::microseconds)
      .def_ro("blocks", &Plan::blocks)
      .def_ro("units", &Plan::units)
      .def_ro("slices", &Plan::slices)
      .def_ro("width", &Plan::width)
      .def_ro("helpers", &Plan::helpers)
      .def_ro("cluster", &Plan::cluster)
      .def_ro("teams_a_layer", &Plan::teams_a_layer)
      .def_ro("teams_a_launch", &Plan::teams_a_launch)
      .def_ro("shared_bytes", &Plan::shared_bytes)
      .def_prop_ro("mailbox_bytes", &Plan::mailbox_bytes)
      .def("__repr__", describe);
  m.def("plan", [](const Problem& problem, const DeviceLimits& device, Schedule wanted) {
    return plan(problem, device, wanted, true);
  });
}

// For tools/fit_costs.py.
void define_rnn_costs(nb::module_& m) {
  using namespace rnn;
  nb::class_<Costs> costs(m, "Costs");
  nb::list names;
#define JAXGRAD_FIELD(name, value) costs.def_rw(#name, &Costs::name), names.append(#name);
  JAXGRAD_COSTS(JAXGRAD_FIELD)
#undef JAXGRAD_FIELD
  costs.def(nb::init<>()).attr("names") = names;
  m.def("candidates", candidates);
  m.def("microseconds", [](const Problem& problem, const Plan& plan, const Costs& costs) {
    const double rounds = plan.microseconds / persistent_microseconds(problem, plan);
    return rounds * persistent_microseconds(problem, plan, costs);
  });
}

void define_conv_plans(nb::module_& m) {
  using namespace conv;
  nb::enum_<Schedule>(m, "ConvSchedule")
      .value("direct", Schedule::kDirect)
      .value("sliding", Schedule::kSliding)
      .value("banded", Schedule::kBanded);
  nb::class_<Plan>(m, "ConvPlan")
      .def(nb::init<int64_t>())
      .def_ro("schedule", &Plan::schedule)
      .def_ro("chunks", &Plan::chunks)
      .def_ro("bias_chunks", &Plan::bias_chunks)
      .def_ro("head_parts", &Plan::head_parts)
      .def_ro("rank_parts", &Plan::rank_parts);
  nb::class_<Problem>(m, "ConvProblem").def(nb::init<int64_t, int64_t, int, int, int, int, int, bool, bool, bool>());
  m.def("conv_plan", plan);
}

}  // namespace
}  // namespace jaxgrad

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // JAX's caches outlive the module, and keep a DeviceLimits alive
  m.def("handlers", jaxgrad::handlers);
  jaxgrad::define_device(m);
  jaxgrad::define_rnn_plans(m);
  jaxgrad::define_rnn_costs(m);
  jaxgrad::define_conv_plans(m);
  m.attr("pair_depths") = nb::make_tuple(jaxgrad::graph::kLeastPairDepth, jaxgrad::graph::kMostPairDepth);
}
