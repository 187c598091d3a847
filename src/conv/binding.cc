// XLA's view of the convolutions. arguments.h gives the layouts.
#include "common/binding.h"

#include "common/cpu/parallel.h"
#include "conv/filter_rows.h"
#include "conv/launch.h"
#include "handlers.h"

namespace jaxgrad::conv {
namespace {

struct Options {
  int64_t steps, heads, taps, padding, mask_stride;
  bool dynamic, softmax, renormalize, backward;
  bool fused;  // any schedule but the direct one, which alone needs scratch
};

}  // namespace
}  // namespace jaxgrad::conv

#define JAXGRAD_FIELD(name) xla::ffi::StructMember<decltype(jaxgrad::conv::Options::name)>(#name)
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxgrad::conv::Options, JAXGRAD_FIELD(steps), JAXGRAD_FIELD(heads),
                                      JAXGRAD_FIELD(taps), JAXGRAD_FIELD(padding), JAXGRAD_FIELD(mask_stride),
                                      JAXGRAD_FIELD(dynamic), JAXGRAD_FIELD(softmax), JAXGRAD_FIELD(renormalize),
                                      JAXGRAD_FIELD(backward), JAXGRAD_FIELD(fused));

namespace jaxgrad::conv {
namespace {

template <class T>
Schedule schedule_of(const Arguments<T>& a, const Options& o) {
  return o.fused ? choose_schedule(a.dynamic, sizeof(T), a.heads, a.depth, a.taps) : Schedule::kDirect;
}

template <class T>
Arguments<T> read_arguments(Buffers& b, const Options& o) {
  const int64_t groups = b.extent(0, 0), batch = b.extent(0, 1), inputs = b.extent(0, 2), channels = b.extent(0, 3);
  b.expect(o.heads > 0 && channels % o.heads == 0 && channels <= INT32_MAX, "the heads must divide the channels");
  b.expect(o.padding >= 0 && o.padding < o.taps && o.heads * o.taps <= INT32_MAX,
           "the padding must be under the width");
  b.expect(o.dynamic || !o.renormalize, "only dynamic filters are renormalised");
  if (b.failed()) return {};

  Arguments<T> a{groups,      batch,          inputs,    o.steps,   int(o.heads),  int(channels / o.heads),
                 int(o.taps), int(o.padding), o.dynamic, o.softmax, o.renormalize, o.mask_stride};
  const Extents x{groups, batch, inputs, channels}, y{groups, batch, o.steps, channels};
  const Extents per_step{groups, batch, o.steps, o.heads, o.taps};
  a.x = b.operand<T>("x", x);
  a.weights = b.operand<T>("weights", o.dynamic ? per_step : Extents{groups, o.heads, o.taps});
  a.bounds = b.operand<int32_t>("bounds", {groups, batch, 3}, kOptional);
  a.dropout = read_dropout<Wide<T>>(b, groups, batch, kOptional);
  if (o.backward) {
    a.d_y = b.operand<T>("d_y", y);
    a.d_x = b.result<T>("d_x", x);
    if (o.dynamic) a.d_weights = b.result<T>("d_weights", per_step);
    const int64_t parts = a.chunks() * gradient_parts(schedule_of(a, o), a.depth);
    if (!o.dynamic) a.d_chunks = b.result<Wide<T>>("d_weights", {groups, batch, parts, o.heads, o.taps});
  } else {
    a.y = b.result<T>("y", y);
  }
  if (o.fused) return a;
  a.filters = b.result<Wide<T>>("filters", o.dynamic ? per_step : Extents{groups, o.taps, channels});
  a.d_filters = b.result<Wide<T>>(
      "d_filters", o.dynamic ? per_step : Extents{groups, batch, a.chunks(), o.taps, channels}, !o.backward);
  return a;
}

template <class Kernels, class T>
Failure run_phases(const Arguments<T>& a, bool backward, const cpu::Workers& workers) {
  const auto on_filters = [&](bool gradient) {
    return workers.run_ranges(count_filter_rows(a, gradient), 16 * a.taps, [&](int64_t begin, int64_t end) {
      const auto work = cpu::allocate<T>(2 * int64_t(a.taps) * cpu::vector_bytes(cpu::Isa::kAvx512) / sizeof(T));
      if (!work) throw std::bad_alloc();
      Kernels::process_filters(a, gradient, begin, end, work.get());
    });
  };
  const auto on_rows = [&](auto phase, int64_t rows, int64_t steps_a_row) {
    workers.run_ranges(a.items() * rows, steps_a_row * a.channels() * a.taps / 4,
                       [&](int64_t begin, int64_t end) { phase(a, begin, end); });
  };
  if (!on_filters(false)) return cpu::failure_unless(false);
  on_rows(Kernels::convolve, backward ? a.inputs : a.steps, 1);
  if (!backward) return nullptr;
  a.dynamic ? on_rows(Kernels::correlate, a.steps, 1) : on_rows(Kernels::correlate, a.chunks(), kChunk);
  return cpu::failure_unless(on_filters(true));
}

ffi::Error on_cpu(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results, Options options) {
  auto b = Buffers::on_cpu("conv", operands, results);
  b.expect(!options.fused, "the CPU has no fused schedule");
  return dispatch_type<float, double>(b.type(0), [&]<class T>(T) {
    const Arguments<T> a = read_arguments<T>(b, options);
    return b.finish([&]() -> Failure {
      if (a.items() == 0) return nullptr;
      return cpu::with_isa(
          [&](auto isa) { return run_phases<CpuKernels<isa(), T>>(a, options.backward, cpu::Workers(pool)); });
    });
  });
}

XLA_FFI_DEFINE_HANDLER(kCpu, on_cpu, bind_cpu().Attrs<Options>());

#ifdef JAXGRAD_CUDA

ffi::Error on_cuda(Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results, Options options) {
  Buffers b("conv", operands, results);
  return dispatch_type<float, double, BFloat16, Half>(b.type(0), [&]<class T>(T) {
    const Arguments<T> a = read_arguments<T>(b, options);
    const Schedule schedule = schedule_of(a, options);
    b.expect(!options.fused || schedule != Schedule::kDirect, "no fused schedule fits these sizes");
    Wide<T>* rows = a.taps > kMostHeldTaps ? b.result<Wide<T>>("rows", {kLongFilterWarps, 2, a.taps}) : nullptr;
    return b.finish([&]() -> Failure {
      if (a.items() == 0) return nullptr;
      if (schedule == Schedule::kNarrow) return launch_narrow(a, options.backward, stream);
      if constexpr (sizeof(T) <= 4) {
        if (schedule == Schedule::kSliding)
          return (a.dynamic ? launch_sliding_dynamic<T> : launch_sliding_lightweight<T>)(a, options.backward, stream);
        if (schedule == Schedule::kTiled) return launch_tiled(a, options.backward, stream);
      }
      if constexpr (sizeof(T) == 2) {
        if (schedule == Schedule::kBanded) return launch_banded(a, options.backward, stream);
      }
      return launch_direct(a, options.backward, rows, stream);
    });
  });
}

XLA_FFI_DEFINE_HANDLER(kCuda, on_cuda, bind_cuda().Attrs<Options>(), {kReplayable});

#endif

}  // namespace

void add_handlers(Handlers& handlers) {
  handlers.push_back({"conv", "cpu", kCpu});
#ifdef JAXGRAD_CUDA
  handlers.push_back(cuda_handler<kCuda>("conv"));
#endif
}

}  // namespace jaxgrad::conv
