// XLA's view of the recurrent sweeps. arguments.h gives the layouts.
#include "common/binding.h"

#include "handlers.h"
#include "rnn/cpu/launch.h"
#include "rnn/planner.h"
#ifdef JAXGRAD_CUDA
#include "rnn/cuda/launch.h"
#endif

namespace jaxgrad::rnn {
namespace {

template <class F>
ffi::Error dispatch_cell(std::string_view name, F&& f) {
#define JAXGRAD_MATCH(Cell) \
  if (name == Cell::kName) return f(Cell{});
  JAXGRAD_CELLS(JAXGRAD_MATCH)
#undef JAXGRAD_MATCH
  return ffi::Error::InvalidArgument("rnn: unknown cell " + std::string(name));
}

template <class Cell, class T, bool kBackward>
Arguments<T, kBackward> read_arguments(Buffers& b, bool reverse) {
  const int64_t groups = b.extent(5, 0), batch = b.extent(5, 1), steps = b.extent(5, 2);
  const int64_t directions = b.extent(0, 1), hidden = b.extent(0, 2), width = Cell::kGates * hidden;
  b.expect(directions == 1 || directions == 2, "needs one or two directions");
  b.expect(hidden > 0 && hidden % kHiddenMultiple == 0 && hidden < (1 << 24), "needs a padded hidden size under 2^24");
  const auto rows = [&](int64_t last) { return Extents{groups, batch, steps, directions, last}; };

  Arguments<T, kBackward> a{};
  a.shape = {groups, batch, steps, int(directions), int(hidden), reverse};
  a.weights = b.operand<T>("weights", {groups, directions, hidden, width});
  a.parameters = b.operand<Wide<T>>("parameters", {groups, directions, Cell::kParameters, hidden});
  a.flags = b.operand<uint32_t>("flags", {groups, batch, steps, directions}, kOptional);
  a.zoneout = b.operand<Wide<T>>("zoneout", rows(hidden), kOptional);
  a.initial = b.operand<Wide<T>>("initial", {groups, batch, directions, Cell::kStates, hidden});
  a.carried = b.result<Wide<T>>("carried", {groups, batch, directions, CellSizes<Cell, kBackward>::kCarried, hidden});
  if constexpr (kBackward) {
    a.saved = b.operand<T>("saved", rows(Cell::kSaved * hidden));
    a.previous = b.operand<T>("previous", rows(hidden));
    for (auto& d_output : a.d_outputs) d_output = b.operand<T>("d_outputs", rows(hidden), kOptional);
    a.d_input = b.result<T>("d_input", rows(width));
    a.d_recurrent = b.result<T>("d_recurrent", rows(width), !Cell::kSplitGradient);
  } else {
    a.input = b.operand<T>("input", rows(width));
    a.saved = b.result<T>("saved", rows(Cell::kSaved * hidden), kOptional);
    a.previous = b.result<T>("previous", rows(hidden), !a.saved);
    for (int i = 0; i < kMostOutputs; ++i) a.outputs[i] = b.result<T>("outputs", rows(hidden), i >= Cell::kOutputs);
  }
  return a;
}

// Calls run(Cell{}, T{}, arguments), unless there is nothing to do. It returns null or a failure.
template <bool kBackward, class... Types, class Run>
ffi::Error with_arguments(Buffers& buffers, std::string_view cell, bool reverse, Run run) {
  return dispatch_cell(cell, [&]<class Cell>(Cell) {
    return dispatch_type<Types...>(buffers.type(0), [&]<class T>(T) {
      const auto a = read_arguments<Cell, T, kBackward>(buffers, reverse);
      return buffers.finish([&] { return a.shape.layers() * a.shape.batch == 0 ? nullptr : run(Cell{}, T{}, a); });
    });
  });
}

template <bool kBackward>
ffi::Error on_cpu(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view cell,
                  bool reverse) {
  auto buffers = Buffers::on_cpu(cell, operands, results);
  return with_arguments<kBackward, float, double>(
      buffers, cell, reverse, [&]<class Cell, class T>(Cell, T, const auto& a) {
        return cpu::with_isa([&](auto isa) { return cpu::sweep<isa(), Cell, T, kBackward>(a, cpu::Workers(pool)); });
      });
}

template <class Binding>
auto with_cell(Binding binding) {
  return std::move(binding).template Attr<std::string_view>("cell").template Attr<bool>("reverse");
}

XLA_FFI_DEFINE_HANDLER(kCpuForward, on_cpu<false>, with_cell(bind_cpu()));
XLA_FFI_DEFINE_HANDLER(kCpuBackward, on_cpu<true>, with_cell(bind_cpu()));

#ifdef JAXGRAD_CUDA

template <bool kBackward>
ffi::Error persistent(Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view cell,
                      bool reverse, bool precise, int32_t schedule) {
  Buffers buffers(cell, operands, results);
  const auto run = [&]<class Cell, class T>(Cell, T, const auto& a) -> Failure {
    const Problem problem = problem_of(cell, a.shape, sizeof(T), kBackward, precise);
    uint8_t* scratch = buffers.result<uint8_t>("scratch", {scratch_bytes(problem)});
    if (buffers.failed()) return nullptr;
    Plan chosen;
    if (const Failure failure = cuda::plan_here(problem, Schedule(schedule), chosen)) return failure;
    return cuda::Launcher<Cell, T, kBackward>::persistent(a, chosen, precise, scratch, stream);
  };
  return with_arguments<kBackward, float, BFloat16, Half>(buffers, cell, reverse, run);
}

// Further operands, after `pass` and `sums`, are the buffers that the results alias.
template <bool kBackward>
ffi::Error stepwise(Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view cell,
                    bool reverse) {
  Buffers buffers(cell, operands, results);
  const auto run = [&]<class Cell, class T>(Cell, T, const auto& a) -> Failure {
    using Sizes = CellSizes<Cell, kBackward>;
    const Shape& s = a.shape;
    PassArguments<T> pass;
    pass.pass = buffers.operand<int32_t>("pass", {}, kOptional);
    pass.sums = buffers.operand<Wide<T>>("sums", {s.layers(), s.batch, Sizes::kSums * s.hidden}, !pass.pass);
    pass.next_pass = buffers.result<int32_t>("next_pass", {});
    pass.sent = buffers.result<T>("sent", {s.layers(), s.batch, Sizes::kSent * s.hidden});
    return buffers.failed() ? nullptr : cuda::Launcher<Cell, T, kBackward>::stepwise(a, pass, stream);
  };
  return with_arguments<kBackward, float, double, BFloat16, Half>(buffers, cell, reverse, run);
}

auto bind_persistent() { return with_cell(bind_cuda()).Attr<bool>("precise").Attr<int32_t>("schedule"); }

XLA_FFI_DEFINE_HANDLER(kCudaForward, persistent<false>, bind_persistent(), {kReplayable});
XLA_FFI_DEFINE_HANDLER(kCudaBackward, persistent<true>, bind_persistent(), {kReplayable});
XLA_FFI_DEFINE_HANDLER(kCudaForwardPass, stepwise<false>, with_cell(bind_cuda()), {kReplayable});
XLA_FFI_DEFINE_HANDLER(kCudaBackwardPass, stepwise<true>, with_cell(bind_cuda()), {kReplayable});

#endif

}  // namespace

void add_handlers(Handlers& handlers) {
  add_traced_handlers(handlers);
  handlers.push_back({"rnn_forward", "cpu", kCpuForward});
  handlers.push_back({"rnn_backward", "cpu", kCpuBackward});
#ifdef JAXGRAD_CUDA
  handlers.push_back(cuda_handler<kCudaForward>("rnn_forward"));
  handlers.push_back(cuda_handler<kCudaBackward>("rnn_backward"));
  handlers.push_back(cuda_handler<kCudaForwardPass>("rnn_forward_pass"));
  handlers.push_back(cuda_handler<kCudaBackwardPass>("rnn_backward_pass"));
#endif
}

}  // namespace jaxgrad::rnn
