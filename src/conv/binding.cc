// XLA's view of the convolutions. arguments.h gives the layouts.
#include "common/binding.h"

#include "common/cpu/parallel.h"
#include "conv/cpu/workspace.h"
#include "conv/launch.h"
#include "handlers.h"

namespace jaxgrad::conv {

struct Options {
  int64_t steps, heads, taps, padding, mask_stride;
  bool dynamic, softmax, renormalize, silu, residual, backward;
  bool extras;  // not left to the buffers, since an empty one may have a null address
};

}  // namespace jaxgrad::conv

#define JAXGRAD_FIELD(name) xla::ffi::StructMember<decltype(jaxgrad::conv::Options::name)>(#name)
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxgrad::conv::Options, JAXGRAD_FIELD(steps), JAXGRAD_FIELD(heads),
                                      JAXGRAD_FIELD(taps), JAXGRAD_FIELD(padding), JAXGRAD_FIELD(mask_stride),
                                      JAXGRAD_FIELD(dynamic), JAXGRAD_FIELD(softmax), JAXGRAD_FIELD(renormalize),
                                      JAXGRAD_FIELD(silu), JAXGRAD_FIELD(residual), JAXGRAD_FIELD(backward),
                                      JAXGRAD_FIELD(extras));

namespace jaxgrad::conv {
namespace {

template <class T>
Extents weights_shape(const Arguments<T>& a) {
  if (a.rank) return {a.groups, a.batch, a.steps, a.rank};
  return a.dynamic ? Extents{a.groups, a.batch, a.steps, a.heads, a.taps} : Extents{a.groups, a.heads, a.taps};
}

template <class T>
Arguments<T> read_operands(Buffers& b, const Options& o) {
  const int64_t groups = b.extent(0, 0), batch = b.extent(0, 1), inputs = b.extent(0, 2), channels = b.extent(0, 3);
  b.expect(o.heads > 0 && channels % o.heads == 0 && channels <= INT32_MAX, "the heads must divide the channels");
  b.expect(o.padding >= 0 && o.padding < o.taps && o.heads * o.taps <= INT32_MAX,
           "the padding must be under the width");
  b.expect(o.dynamic || !o.renormalize, "only dynamic filters are renormalised");
  if (b.failed()) return {};

  Arguments<T> a{groups,      batch,          inputs,    o.steps,   int(o.heads),  int(channels / o.heads),
                 int(o.taps), int(o.padding), o.dynamic, o.softmax, o.renormalize, o.mask_stride};
  a.rank = b.extent(1, 1), a.silu = o.silu, a.residual = o.residual;
  a.x = b.operand<T>("x", {groups, batch, inputs, channels});
  a.basis = b.operand<T>("basis", {groups, a.rank, o.heads, o.taps}, kOptional);
  a.weights = b.operand<T>("weights", weights_shape(a));
  a.bias = b.operand<T>("bias", {groups, channels}, kOptional);
  a.bounds = b.operand<int32_t>("bounds", {groups, batch, 3}, kOptional);
  a.resets = b.operand<uint8_t>("resets", {groups, batch, o.steps}, kOptional);
  a.dropout = read_dropout<Wide<T>>(b, groups, batch, kOptional);
  if (o.backward) a.d_y = b.operand<T>("d_y", {groups, batch, o.steps, channels});
  b.expect(a.dynamic || !a.basis, "only dynamic filters have a basis");
  b.expect(inputs >= o.steps && inputs - o.steps < o.taps - o.padding, "a tap must land on the step itself");
  return a;
}

template <class T>
void read_results(Buffers& b, Arguments<T>& a, bool backward, const Plan& p) {
  if (!backward) return void(a.y = b.result<T>("y", {a.groups, a.batch, a.steps, a.channels()}));
  a.d_x = b.result<T>("d_x", {a.groups, a.batch, a.inputs, a.channels()});
  if (!a.dynamic) {
    a.d_parts = b.result<Wide<T>>("d_weights", {a.groups, a.batch, p.chunks, a.heads, p.head_parts, a.taps});
  } else if (a.rank && p.schedule == Schedule::kSliding) {
    a.d_parts = b.result<Wide<T>>("d_weights", {a.groups, a.batch, p.rank_parts, a.steps, a.rank});
  } else {
    a.d_weights = b.result<T>("d_weights", weights_shape(a));
  }
  a.d_bias = b.result<Wide<T>>("d_bias", {a.groups, a.batch, p.bias_chunks, a.channels()}, !a.bias);
  a.d_basis =
      b.result<Wide<T>>("d_basis", {a.groups, a.batch, p.chunks, a.rank, a.heads, p.head_parts, a.taps}, !a.basis);
}

template <cpu::Isa kIsa, class T>
bool walk(const Arguments<T>& a, bool backward, const cpu::Workers& workers) {
  const int64_t cost = int64_t(a.channels() / 4 + a.heads * (4 + a.rank / 4)) * a.taps, size = Workspace(a).size;
  const int64_t rows = backward ? lesser<int64_t>(a.inputs, kChunk) : 1;
  return workers.run_ranges(a.items() * (backward ? a.chunks() : a.steps), cost * rows,
                            [&](int64_t begin, int64_t end) {
                              const auto work = cpu::allocate<T>(size);
                              const auto terms = cpu::allocate<const T*>(2 * int64_t(a.taps));
                              if (!work || !terms) throw std::bad_alloc();
                              std::fill_n(work.get(), size, T{});
                              walk_range<kIsa>(a, backward, {begin, end}, work.get(), terms.get());
                            });
}

ffi::Error on_cpu(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results, Options options) {
  auto b = Buffers::on_cpu("conv", operands, results);
  return dispatch_type<float, double>(b.type(0), [&]<class T>(T) {
    Arguments<T> a = read_operands<T>(b, options);
    read_results(b, a, options.backward, Plan(a.inputs));
    return b.finish([&] {
      return cpu::failure_unless(
          cpu::with_isa([&](auto isa) { return walk<isa()>(a, options.backward, cpu::Workers(pool)); }));
    });
  });
}

XLA_FFI_DEFINE_HANDLER(kCpu, on_cpu, bind_cpu().Attrs<Options>());

#ifdef JAXGRAD_CUDA

template <class T>
void read_scratch(Buffers& b, Arguments<T>& a, bool backward) {
  b.expect(!a.bias && !a.silu && !a.residual, "the direct schedule has no bias, activation or residual");
  const Extents chunks{a.groups, a.batch, a.chunks(), a.taps, a.channels()};
  a.filters = b.result<Wide<T>>("filters", a.dynamic ? weights_shape(a) : Extents{a.groups, a.taps, a.channels()});
  a.d_filters = b.result<Wide<T>>("d_filters", a.dynamic ? weights_shape(a) : chunks, !backward);
}

template <class T, bool kBackward>
Failure launch_on_chip(const Arguments<T>& a, const Plan& p, Stream stream) {
  if (p.schedule == Schedule::kBanded) return launch_banded<T, kBackward>(a, p, stream);
  if constexpr (!std::is_same_v<T, Half>) {
    if (a.rank) return launch_from_basis<T, kBackward>(a, p, stream);
  }
  return (a.dynamic ? launch_dynamic<T, kBackward> : launch_lightweight<T, kBackward>)(a, p, stream);
}

ffi::Error on_cuda(Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results, Options options) {
  Buffers b("conv", operands, results);
  return dispatch_type<float, double, BFloat16, Half>(b.type(0), [&]<class T>(T) {
    Arguments<T> a = read_operands<T>(b, options);
    const Plan p = plan({a.items(), a.inputs, a.heads, a.depth, a.taps, a.rank, sizeof(T), a.dynamic, options.backward,
                         options.extras});
    b.expect(options.extras || !(a.bias || a.resets || a.silu || a.residual), "the extras were not announced");
    b.expect(!a.basis || (p.schedule == Schedule::kSliding && !std::is_same_v<T, Half>), "no schedule has this basis");
    read_results(b, a, options.backward, p);
    if (p.schedule == Schedule::kDirect) read_scratch(b, a, options.backward);
    return b.finish([&]() -> Failure {
      if (a.items() == 0) return nullptr;
      if constexpr (sizeof(T) <= 4) {
        if (p.schedule != Schedule::kDirect)
          return (options.backward ? launch_on_chip<T, true> : launch_on_chip<T, false>)(a, p, stream);
      }
      return launch_direct(a, options.backward, stream);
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
