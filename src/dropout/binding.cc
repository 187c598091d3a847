// XLA's view of dropout. The backward pass is the same call on the cotangent.
#include "common/binding.h"

#include "common/cpu/parallel.h"
#include "dropout/launch.h"
#include "handlers.h"

namespace jaxgrad::dropout {
namespace {

template <class... Types, class Run>
ffi::Error with_arguments(Buffers b, Integers sizes, Integers strides, Run run) {
  return dispatch_type<Types...>(b.type(0), [&]<class T>(T) {
    Arguments<T> a{.groups = b.extent(0, 0), .batch = b.extent(0, 1), .elements = 1, .rank = int(sizes.size())};
    b.expect(a.rank >= 1 && a.rank <= kMostAxes && strides.size() == sizes.size(), "needs 1 to 12 sizes and strides");
    for (int i = 0; i < a.rank && !b.failed(); ++i) a.elements *= a.sizes[i] = sizes[i], a.strides[i] = strides[i];
    a.x = b.operand<T>("x", {a.groups, a.batch, a.elements});
    a.dropout = read_dropout<Wide<T>>(b, a.groups, a.batch, !kOptional);
    a.y = b.result<T>("y", {a.groups, a.batch, a.elements});
    return b.finish([&] { return run(a); });
  });
}

ffi::Error on_cpu(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results, Integers sizes,
                  Integers strides) {
  return with_arguments<float, double>(Buffers::on_cpu("dropout", operands, results), sizes, strides,
                                       [&](const auto& a) -> Failure {
                                         cpu::Workers(pool).run_ranges(a.size(), 2, [&](int64_t begin, int64_t end) {
                                           cpu::with_isa([&](auto isa) { drop_range<isa()>(a, begin, end); });
                                         });
                                         return nullptr;
                                       });
}

XLA_FFI_DEFINE_HANDLER(kCpu, on_cpu, bind_cpu().Attr<Integers>("sizes").Attr<Integers>("strides"));

#ifdef JAXGRAD_CUDA

ffi::Error on_cuda(Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results, Integers sizes,
                   Integers strides) {
  return with_arguments<float, double, BFloat16, Half>({"dropout", operands, results}, sizes, strides,
                                                       [&](const auto& a) { return launch_on_cuda(a, stream); });
}

XLA_FFI_DEFINE_HANDLER(kCuda, on_cuda, bind_cuda().Attr<Integers>("sizes").Attr<Integers>("strides"), {kReplayable});

#endif

}  // namespace

void add_handlers(Handlers& handlers) {
  handlers.push_back({"dropout", "cpu", kCpu});
#ifdef JAXGRAD_CUDA
  handlers.push_back(cuda_handler<kCuda>("dropout"));
#endif
}

}  // namespace jaxgrad::dropout
