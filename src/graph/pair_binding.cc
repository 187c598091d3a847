// XLA's view of dot-product and GATv2 attention. pair_attention.h gives the layouts.
#include <bit>

#include "graph/binding.h"

namespace jaxgrad::graph {

struct PairOptions {
  int64_t pass, heads, mask_stride, chunk_bits;
};

}  // namespace jaxgrad::graph

#define JAXGRAD_FIELD(name) xla::ffi::StructMember<int64_t>(#name)
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxgrad::graph::PairOptions, JAXGRAD_FIELD(pass), JAXGRAD_FIELD(heads),
                                      JAXGRAD_FIELD(mask_stride), JAXGRAD_FIELD(chunk_bits));

namespace jaxgrad::graph {
namespace {

constexpr size_t kKeys = 5, kQueries = 7, kSlope = 14, kScratch = 8;

template <class T>
PairArguments<T> read_arguments(Buffers& b, const PairOptions& o) {
  const int64_t senders = b.extent(kKeys, 2), receivers = b.extent(kQueries, 2), width = b.extent(kKeys, 3);
  const int64_t depth = o.heads > 0 && width <= INT32_MAX ? width / o.heads : 0;
  b.expect(std::has_single_bit(uint64_t(depth)) && depth >= kLeastPairDepth && depth <= kMostPairDepth &&
               depth * o.heads == width,
           "needs heads that are padded to a power of two");
  b.expect(o.pass >= 0 && o.pass <= int64_t(PairPass::kBySender), "has no such pass");
  PairArguments<T> a{};
  if (b.failed()) return a;
  a.groups = b.extent(kKeys, 0), a.batch = b.extent(kKeys, 1), a.edges = b.extent(0, 1);
  a.features = {.rank = 2, .sizes = {int(o.heads), int(depth)}, .count = int(width), .summed = 1, .innermost = 1};
  a.pass = PairPass(o.pass), a.mask_stride = o.mask_stride;
  const bool forward = a.pass == PairPass::kForward, by_sender = a.pass == PairPass::kBySender;
  const bool has_values = b.type(kSlope) == ffi::U8;
  b.expect(forward || by_sender || !has_values, "has no pass by receiver for products");
  const auto rows = [&](int64_t count, int64_t size) { return Extents{a.groups, a.batch, count, size}; };

  read_topology(b, a, senders, receivers, by_sender, false);
  const T* of_senders[] = {b.operand<T>("keys", rows(senders, width)),
                           b.operand<T>("values", rows(senders, width), !has_values)};
  const T* of_receivers[] = {b.operand<T>("queries", rows(receivers, width)),
                             b.operand<T>("d_out", rows(receivers, width), forward)};
  const auto gathered = [&](int i) {
    return Operand<T>{
        (by_sender ? of_receivers : of_senders)[i], Role::kNeighbour, a.index.other_nodes, int(width), {int(depth), 1}};
  };
  const T* const* own = by_sender ? of_senders : of_receivers;
  a.a = gathered(0), a.g = gathered(1), a.own_first = own[0], a.own_second = own[1];
  a.edge_keys = b.operand<T>("edge_keys", rows(a.edges, width), kOptional);
  a.edge_values = b.operand<T>("edge_values", rows(a.edges, width), kOptional);
  a.bias = b.operand<T>("bias", rows(a.edges, o.heads), kOptional);
  a.multipliers = b.operand<Wide<T>>("multipliers", rows(1, width));
  a.receiver_stats = b.operand<Wide<T>>("receiver_stats", rows(receivers, o.heads * kHeadStats), forward);
  a.slopes = b.operand<Wide<T>>("slope", {a.groups}, has_values);
  a.dropout = read_dropout<Wide<T>>(b, a.groups, a.batch, kOptional);

  read_results(b, a, a.index.nodes);
  a.d_values = b.result<T>("d_values", rows(senders, width), !(by_sender && has_values));
  a.d_edge_keys = b.result<T>("d_edge_keys", rows(a.edges, width), kOptional);
  a.d_edge_values = b.result<T>("d_edge_values", rows(a.edges, width), kOptional);
  a.d_scores = b.result<Wide<T>>("d_scores", rows(a.edges, o.heads), kOptional);
  a.d_products = b.result<Wide<T>>("d_products", rows(a.edges, o.heads), !(by_sender && has_values));
  a.reads_edges = a.has_edge_terms() || a.d_products;
  return a;
}

ffi::Error on_cpu(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results, PairOptions options) {
  auto b = Buffers::on_cpu("graph_pairs", operands, results);
  return dispatch_type<float, double>(b.type(kKeys), [&]<class T>(T) {
    const auto a = read_arguments<T>(b, options);
    return b.finish([&] { return aggregate_on_cpu(a, pool); });
  });
}

XLA_FFI_DEFINE_HANDLER(kCpu, on_cpu, bind_cpu().Attrs<PairOptions>());

#ifdef JAXGRAD_CUDA

ffi::Error on_cuda(Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results, PairOptions options) {
  Buffers b("graph_pairs", operands, results);
  return dispatch_type<float, double, BFloat16, Half>(b.type(kKeys), [&]<class T>(T) {
    const auto a = read_arguments<T>(b, options);
    return b.finish([&] { return aggregate_on_cuda(a, b, kScratch, options.chunk_bits, stream); });
  });
}

XLA_FFI_DEFINE_HANDLER(kCuda, on_cuda, bind_cuda().Attrs<PairOptions>(), {kReplayable});

#endif

}  // namespace

void add_pair_handlers(Handlers& handlers) {
  handlers.push_back({"graph_pairs", "cpu", kCpu});
#ifdef JAXGRAD_CUDA
  handlers.push_back(cuda_handler<kCuda>("graph_pairs"));
#endif
}

}  // namespace jaxgrad::graph
