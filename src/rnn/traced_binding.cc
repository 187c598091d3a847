// XLA's view of a traced step. Its binary is an attribute, so that a program that is cached or exported holds it.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <mutex>

#include "common/binding.h"
#include "handlers.h"
#include "rnn/planner.h"
#ifdef JAXGRAD_CUDA
#include "rnn/cuda/launch.h"
#endif

namespace jaxgrad::rnn {

struct TracedOptions {
  std::string_view binary, digest, entry;
  int64_t schedule, steps, hidden, units, lanes, blocks, block_units, parameters, sums, sent, carried, stages, totals,
      exchanges, element_bytes, real_bytes;
  bool reverse, backward, precise, helpers, reads_flags, time_major;
  Integers reads, writes;  // for each stream, its planes and then the bytes of an element
};

}  // namespace jaxgrad::rnn

#define JAXGRAD_FIELD(name) xla::ffi::StructMember<decltype(jaxgrad::rnn::TracedOptions::name)>(#name)
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxgrad::rnn::TracedOptions, JAXGRAD_FIELD(binary), JAXGRAD_FIELD(digest),
                                      JAXGRAD_FIELD(entry), JAXGRAD_FIELD(schedule), JAXGRAD_FIELD(steps),
                                      JAXGRAD_FIELD(hidden), JAXGRAD_FIELD(units), JAXGRAD_FIELD(lanes),
                                      JAXGRAD_FIELD(blocks), JAXGRAD_FIELD(block_units), JAXGRAD_FIELD(parameters),
                                      JAXGRAD_FIELD(sums), JAXGRAD_FIELD(sent), JAXGRAD_FIELD(carried),
                                      JAXGRAD_FIELD(stages), JAXGRAD_FIELD(totals), JAXGRAD_FIELD(exchanges),
                                      JAXGRAD_FIELD(element_bytes), JAXGRAD_FIELD(real_bytes), JAXGRAD_FIELD(reverse),
                                      JAXGRAD_FIELD(backward), JAXGRAD_FIELD(precise), JAXGRAD_FIELD(helpers),
                                      JAXGRAD_FIELD(reads_flags), JAXGRAD_FIELD(time_major), JAXGRAD_FIELD(reads),
                                      JAXGRAD_FIELD(writes));

namespace jaxgrad::rnn {
namespace {

struct Call {
  TracedArguments<void> sweep{};
  PassArguments<void> pass{};
};

// In the stepwise schedule, further operands are the buffers that the results alias.
Call read_call(Buffers& b, const TracedOptions& o) {
  const Schedule schedule = Schedule(o.schedule);
  const int64_t groups = b.extent(0, 0), batch = b.extent(0, 1), hidden = o.hidden;
  const bool is_persistent = schedule != Schedule::kStepwise && schedule != Schedule::kUnitwise;
  const int64_t multiple = is_persistent ? kHiddenMultiple : o.lanes;
  b.expect(multiple > 0 && hidden % multiple == 0 && hidden < (1 << 24) && o.units <= hidden,
           "needs a padded hidden size under 2^24");
  b.expect(o.steps > 0 && o.stages > 0 && o.steps < INT32_MAX / o.stages, "needs from 1 to 2^31 passes");
  b.expect(std::max(o.reads.size(), o.writes.size()) <= 2 * kMostStreams, "has too many streams");
  Call call;
  if (b.failed()) return call;

  TracedArguments<void>& a = call.sweep;
  a.shape = {groups, batch, o.steps, 1, int(hidden), o.reverse, o.time_major};
  const Extents all_rows = o.time_major ? Extents{o.steps, batch, groups} : Extents{groups, batch, o.steps};
  const auto stream = [&](int64_t planes) { return Extents{all_rows[0], all_rows[1], all_rows[2], planes * hidden}; };
  a.units = o.units;
  a.initial = b.sized_operand("initial", {groups, batch, o.carried, hidden}, o.real_bytes);
  a.parameters = b.sized_operand("parameters", {groups, o.parameters, hidden}, o.real_bytes, o.parameters == 0);
  const int64_t rows = (o.backward ? o.sums : o.sent) * hidden, columns = (o.backward ? o.sent : o.sums) * hidden;
  a.weights = b.sized_operand("weights", {groups, rows, columns}, o.element_bytes, !is_persistent);
  a.flags = b.operand<uint32_t>("flags", all_rows, !o.reads_flags);
  for (size_t i = 0; i < o.reads.size() / 2; ++i)
    a.reads[i] = b.sized_operand("a stream", stream(o.reads[2 * i]), o.reads[2 * i + 1]);
  a.carried = b.sized_result("carried", {groups, batch, o.carried, hidden}, o.real_bytes);
  for (size_t i = 0; i < o.writes.size() / 2; ++i)
    a.writes[i] = b.sized_result("a stream", stream(o.writes[2 * i]), o.writes[2 * i + 1]);
  if (schedule != Schedule::kStepwise) return call;

  PassArguments<void>& p = call.pass;
  p.pass = b.operand<int32_t>("pass", {}, kOptional);
  p.sums = b.sized_operand("sums", {groups, batch, o.sums * hidden}, o.real_bytes, !p.pass);
  p.next_pass = b.result<int32_t>("next_pass", {});
  p.sent = b.sized_result("sent", {groups, batch, o.sent * hidden}, o.real_bytes);
  return call;
}

// Each binary is loaded once.
template <Failure kLoad(std::string_view, std::string_view, const void*&)>
Failure find_entry(const TracedOptions& o, const void*& entry) {
  static std::mutex mutex;
  static std::map<std::string, const void*, std::less<>> loaded;
  const std::lock_guard lock(mutex);
  if (const auto found = loaded.find(o.digest); found != loaded.end()) return entry = found->second, nullptr;
  if (const Failure failure = kLoad(o.binary, o.entry, entry)) return failure;
  loaded.emplace(o.digest, entry);
  return nullptr;
}

// The loader knows a library by its path, and the number of a closed file comes round again. So each gets a spelling of
// its own: the count of those before it, as a series of "./" and "/".
Failure load_function(std::string_view binary, std::string_view name, const void*& function) {
  static uint64_t count = 0;
  const int file = memfd_create("jaxgrad", MFD_CLOEXEC);
  if (file < 0) return "cannot make a file for the compiled step";
  std::string path = "/proc/self/fd/";
  for (uint64_t bits = ++count; bits; bits /= 2) path += bits % 2 ? "./" : "/";
  const bool is_written = write(file, binary.data(), binary.size()) == ssize_t(binary.size());
  void* library = is_written ? dlopen((path + std::to_string(file)).c_str(), RTLD_NOW | RTLD_LOCAL) : nullptr;
  close(file);
  function = library ? dlsym(library, std::string(name).c_str()) : nullptr;
  return function ? nullptr : "cannot load the compiled step";
}

ffi::Error on_cpu(ffi::ThreadPool, ffi::RemainingArgs operands, ffi::RemainingRets results, TracedOptions options) {
  Buffers b("scan", operands, results);
  const Call call = read_call(b, options);
  return b.finish([&]() -> Failure {
    const void* entry;
    if (const Failure failure = find_entry<load_function>(options, entry)) return failure;
    reinterpret_cast<void (*)(const void*, const void*)>(entry)(&call.sweep, &call.pass);
    return nullptr;
  });
}

XLA_FFI_DEFINE_HANDLER(kCpu, on_cpu, bind_cpu().Attrs<TracedOptions>());

#ifdef JAXGRAD_CUDA

int bytes_a_unit(Integers streams) {
  int bytes = 0;
  for (size_t i = 0; i + 1 < streams.size(); i += 2) bytes += streams[i] * streams[i + 1];
  return bytes;
}

ffi::Error on_cuda(Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results, TracedOptions o) {
  Buffers b("scan", operands, results);
  const Call call = read_call(b, o);
  const Shape& shape = call.sweep.shape;
  return b.finish([&]() -> Failure {
    const void* kernel;
    if (const Failure failure = find_entry<cuda::load_kernel>(o, kernel)) return failure;
    const Schedule schedule = Schedule(o.schedule);
    if (schedule == Schedule::kStepwise || schedule == Schedule::kUnitwise)
      return cuda::launch_plain(kernel, &call.sweep, shape, o.lanes, &call.pass, stream);

    const Problem problem{
        shape.groups, shape.batch,           shape.steps * o.stages, shape.hidden,  int(o.sums),
        int(o.sent),  int(o.carried),        int(o.element_bytes),   o.backward,    o.precise,
        o.helpers,    bytes_a_unit(o.reads), bytes_a_unit(o.writes), int(o.totals), double(o.exchanges) / o.stages};
    uint8_t* scratch = b.result<uint8_t>("scratch", {scratch_bytes(problem)});
    if (b.failed()) return nullptr;
    Plan plan;
    if (const Failure failure = cuda::plan_here(problem, schedule, plan)) return failure;
    const bool fits_totals = o.totals == 0 || (plan.blocks == o.blocks && plan.units == o.block_units);
    if (plan.helpers != o.helpers || !fits_totals) return cuda::kOtherGpu;
    return cuda::launch_persistent(kernel, &call.sweep, shape, plan, o.precise, scratch, stream);
  });
}

XLA_FFI_DEFINE_HANDLER(kCuda, on_cuda, bind_cuda().Attrs<TracedOptions>(), {kReplayable});

#endif

}  // namespace

void add_traced_handlers(Handlers& handlers) {
  handlers.push_back({"scan", "cpu", kCpu});
#ifdef JAXGRAD_CUDA
  handlers.push_back(cuda_handler<kCuda>("scan"));
#endif
}

}  // namespace jaxgrad::rnn
