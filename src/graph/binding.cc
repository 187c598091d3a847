// XLA's view of the graph kernels. arguments.h gives the layouts.
#include "graph/binding.h"

#include <cstring>

namespace jaxgrad::graph {

struct Options {
  int64_t kind, op, reduce, senders, receivers, summed_axes, innermost, mask_stride, chunk_bits;
  bool on_edges, by_sender, negate;
  Integers sizes, roles, strides;  // a role, and a stride along each axis, for each of a, b, g, p and q
};

}  // namespace jaxgrad::graph

#define JAXGRAD_FIELD(name) xla::ffi::StructMember<decltype(jaxgrad::graph::Options::name)>(#name)
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxgrad::graph::Options, JAXGRAD_FIELD(kind), JAXGRAD_FIELD(op),
                                      JAXGRAD_FIELD(reduce), JAXGRAD_FIELD(senders), JAXGRAD_FIELD(receivers),
                                      JAXGRAD_FIELD(summed_axes), JAXGRAD_FIELD(innermost), JAXGRAD_FIELD(mask_stride),
                                      JAXGRAD_FIELD(chunk_bits), JAXGRAD_FIELD(on_edges), JAXGRAD_FIELD(by_sender),
                                      JAXGRAD_FIELD(negate), JAXGRAD_FIELD(sizes), JAXGRAD_FIELD(roles),
                                      JAXGRAD_FIELD(strides));

namespace jaxgrad::graph {
namespace {

constexpr size_t kOperands = 5, kFirstOperand = 5;

Features read_features(Buffers& b, const Options& o) {
  const int rank = o.sizes.size();
  b.expect(rank >= 1 && rank <= kMostAxes, "needs 1 to 8 feature axes");
  b.expect(o.roles.size() == kOperands && o.strides.size() == kOperands * rank,
           "needs a role and strides for each operand");
  b.expect(o.summed_axes >= 0 && o.summed_axes <= (o.on_edges ? rank : 0), "cannot sum over those axes");
  b.expect(o.innermost >= 0 && (o.innermost == rank - 1 || o.innermost == rank - 1 - o.summed_axes),
           "has no such innermost axis");
  Features features{.rank = rank, .count = 1, .summed = 1, .innermost = int(o.innermost)};
  for (int axis = 0; axis < rank && !b.failed(); ++axis) {
    b.expect(o.sizes[axis] > 0 && o.sizes[axis] <= INT32_MAX / features.count, "needs from 1 to 2^31 - 1 features");
    features.count *= features.sizes[axis] = o.sizes[axis];
    if (axis >= rank - o.summed_axes) features.summed *= o.sizes[axis];
  }
  return features;
}

template <class U, class T>
Operand<U> read_operand(Buffers& b, const Options& o, const Arguments<T>& a, int which, const char* name, bool needed,
                        int span = 1) {
  const Role role = Role(o.roles[which]);
  const bool of_senders = (role == Role::kOwn) == o.by_sender;
  const int64_t rows = role == Role::kEdge ? a.edges : of_senders ? o.senders : o.receivers;
  const int64_t width = b.extent(kFirstOperand + which, 3);
  Operand<U> x{b.operand<U>(name, {a.groups, a.batch, rows, width}, !needed), role, rows, int(width)};
  int64_t reach = span;
  for (int axis = 0; axis < a.features.rank; ++axis) {
    x.strides[axis] = o.strides[which * a.features.rank + axis];
    reach += int64_t(uint32_t(x.strides[axis])) * (a.features.sizes[axis] - 1);
  }
  const bool has_inner = a.features.sizes[a.features.innermost] > 1;
  x.spread = has_inner && x.strides[a.features.innermost] == 0;
  b.expect(!x.data || (reach == width && (!has_inner || x.strides[a.features.innermost] <= 1)),
           std::string(name) + " does not fit its strides");
  return x;
}

template <class T>
Arguments<T> read_arguments(Buffers& b, const Options& o) {
  Arguments<T> a{.groups = b.extent(0, 0),
                 .batch = b.result_extent(0, 1),
                 .edges = b.extent(0, 1),
                 .features = read_features(b, o),
                 .kind = Kind(o.kind),
                 .op = Op(o.op),
                 .reduce = Reduce(o.reduce),
                 .negate = o.negate,
                 .mask_stride = o.mask_stride};
  const bool backward = a.kind == Kind::kAttentionGradient, attends = a.kind == Kind::kAttention || backward;
  b.expect(!attends || (a.features.rank == 2 && !o.on_edges), "attention needs features of (heads, depth)");
  b.expect(a.kind == Kind::kMessage || !std::is_integral_v<T>, "integers have only messages");
  if (b.failed()) return a;

  read_topology(b, a, o.senders, o.receivers, o.by_sender, o.on_edges);
  a.a = read_operand<T>(b, o, a, 0, "a", a.kind == Kind::kAttention);
  a.b = read_operand<T>(b, o, a, 1, "b", attends);
  a.g = read_operand<T>(b, o, a, 2, "g", backward);
  a.p = read_operand<Wide<T>>(b, o, a, 3, "p", attends, backward ? kHeadStats : 1);
  a.q = read_operand<Wide<T>>(b, o, a, 4, "q", false);
  b.expect(!attends || !(backward ? a.g : a.a).spread, "attention needs whole rows");
  b.expect(!attends || ((backward ? a.g : a.a).role == Role::kNeighbour &&
                        a.b.role == (backward ? Role::kOwn : Role::kNeighbour) &&
                        a.p.role == (backward ? Role::kNeighbour : Role::kOwn)),
           "attention's operands have the wrong rows");
  a.slopes = b.operand<Wide<T>>("slope", {a.groups}, !attends);
  a.dropout = read_dropout<Wide<T>>(b, a.groups, a.batch, kOptional);

  const auto on_edges = [](const Operand<T>& x) { return x.data && x.role == Role::kEdge; };
  a.reads_edges = on_edges(a.a) || on_edges(a.b) || on_edges(a.g) || a.dropout.seeds;

  read_results(b, a, o.on_edges ? a.edges : a.index.nodes);
  return a;
}

// The element type is that of the first operand that is there.
template <class... Types, class Run>
ffi::Error with_arguments(Buffers& b, const Options& options, Run run) {
  size_t typed = kFirstOperand;
  while (typed < kFirstOperand + 2 && b.type(typed) == ffi::U8) ++typed;
  return dispatch_type<Types...>(b.type(typed), [&]<class T>(T) {
    const Arguments<T> a = read_arguments<T>(b, options);
    const int64_t rows = a.items() * (options.on_edges ? a.edges : a.index.nodes);
    return b.finish([&]() -> Failure { return rows == 0 ? nullptr : run(T{}, a, rows); });
  });
}

ffi::Error on_cpu(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results, Options options) {
  auto b = Buffers::on_cpu("graph", operands, results);
  return with_arguments<float, double, int32_t, int64_t>(
      b, options, [&]<class T>(T, const auto& a, int64_t rows) -> Failure {
        if (!options.on_edges) return aggregate_on_cpu(a, pool);
        cpu::Workers(pool).run_ranges(rows, a.features.count + 8, [&](int64_t begin, int64_t end) {
          cpu::with_isa([&](auto isa) { map_rows<isa()>(a, begin, end); });
        });
        return nullptr;
      });
}

// Python finds the first index that is out of range. This turns its report into an error, or else gives a zero that the
// graph's index is made to depend on.
struct Report {
  uint32_t culprit;  // 0 for none, 1 for a sender, 2 for a receiver
  uint32_t edge, nodes, is_negative;
  Position value;
};

template <class Fetch, class Clear>
ffi::Error check_indices(Buffers b, Fetch fetch, Clear clear) {
  const uint32_t* data = b.operand<uint32_t>("report", {sizeof(Report) / 4});
  int32_t* zero = b.result<int32_t>("zero", {});
  return b.finish([&]() -> Failure {
    Report r;
    if (const Failure failure = fetch(&r, data, sizeof(Report))) return failure;
    const uint64_t bits = r.value.value();
    b.expect(r.culprit == 0, std::string(r.culprit == 1 ? "senders[" : "receivers[") + std::to_string(r.edge) +
                                 "] needs an index in [0, " + std::to_string(r.nodes) + "), got " +
                                 (r.is_negative ? std::to_string(int64_t(bits)) : std::to_string(bits)));
    return clear(zero, sizeof(int32_t));
  });
}

ffi::Error check_on_cpu(ffi::ThreadPool, ffi::RemainingArgs operands, ffi::RemainingRets results) {
  return check_indices(
      {"Graph.from_edges", operands, results},
      [](void* to, const void* from, int64_t bytes) -> Failure { return std::memcpy(to, from, bytes), nullptr; },
      [](void* to, int64_t bytes) -> Failure { return std::memset(to, 0, bytes), nullptr; });
}

XLA_FFI_DEFINE_HANDLER(kCpu, on_cpu, bind_cpu().Attrs<Options>());
XLA_FFI_DEFINE_HANDLER(kCheckOnCpu, check_on_cpu, bind_cpu());

#ifdef JAXGRAD_CUDA

ffi::Error on_cuda(Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results, Options options) {
  Buffers b("graph", operands, results);
  return with_arguments<float, double, BFloat16, Half, int32_t, int64_t>(
      b, options, [&]<class T>(T, const auto& a, int64_t) -> Failure {
        return options.on_edges ? launch_map(a, stream) : aggregate_on_cuda(a, b, 3, options.chunk_bits, stream);
      });
}

ffi::Error check_on_cuda(Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results) {
  return check_indices(
      {"Graph.from_edges", operands, results},
      [&](void* to, const void* from, int64_t bytes) { return cuda::copy_to_host(to, from, bytes, stream); },
      [&](void* to, int64_t bytes) { return cuda::fill(to, 0, bytes, stream); });
}

ffi::Error sort_on_cuda(Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results, int64_t senders,
                        int64_t receivers) {
  Buffers b("Graph.from_edges", operands, results);
  const int64_t groups = b.extent(0, 0), batch = b.extent(0, 1), edges = b.extent(0, 2);
  Sorting s{groups * batch, int(edges)};
  for (int side = 0; side < 2; ++side) {
    const int64_t nodes = side ? receivers : senders;
    b.expect(nodes >= 0 && greater(nodes, edges) < (1 << 30), "needs under 2^30 nodes and edges");
    s.nodes[side] = nodes, s.ends[side] = b.operand<int32_t>("ends", {groups, batch, edges});
    s.offsets[side] = b.result<int32_t>("offsets", {groups, batch, nodes + 1});
    s.neighbours[side] = b.result<int32_t>("neighbours", {groups, batch, edges});
    s.ids[side] = b.result<int32_t>("ids", {groups, batch, edges});
  }
  return b.finish([&] { return launch_sort(s, stream); });
}

XLA_FFI_DEFINE_HANDLER(kSortOnCuda, sort_on_cuda, bind_cuda().Attr<int64_t>("senders").Attr<int64_t>("receivers"),
                       {kReplayable});
XLA_FFI_DEFINE_HANDLER(kCuda, on_cuda, bind_cuda().Attrs<Options>(), {kReplayable});
XLA_FFI_DEFINE_HANDLER(kCheckOnCuda, check_on_cuda, bind_cuda());  // synchronises, so it cannot be replayed

#endif

}  // namespace

void add_handlers(Handlers& handlers) {
  add_pair_handlers(handlers);
  handlers.push_back({"graph", "cpu", kCpu});
  handlers.push_back({"graph_check", "cpu", kCheckOnCpu});
#ifdef JAXGRAD_CUDA
  handlers.push_back(cuda_handler<kCuda>("graph"));
  handlers.push_back(cuda_handler<kSortOnCuda>("graph_sort"));
  handlers.push_back({"graph_check", "CUDA", kCheckOnCuda});
#endif
}

}  // namespace jaxgrad::graph
