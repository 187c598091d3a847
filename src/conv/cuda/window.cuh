// The sliding schedule, for short filters, in one pass each way. A thread slides a window of a few channels through a
// run of steps, in registers, while the next rows are on their way to its own slots in shared memory.
//
// `Filters` says where the taps come from, and takes their gradient:
//   request(r, memory, j)      starts any copies of its own for the group of steps from j on
//   taps(j, i)                 the filter of the group's step i, after dropout: a number or a vector for each tap
//   learn(j, i, step, d_z, x)  the gradient of tap k is d_z · x[k], where step.learns(k)
//   finish(memory)             after the last step, with the rows' shared memory to spare
#pragma once

#include "common/cuda/ptx.cuh"
#include "conv/cuda/taps.cuh"
#include "conv/launch.h"

namespace jaxgrad::conv {

inline constexpr int kGroup = 4;  // steps at a time

// All that lengths, resets and the ends of a run mean for one step. A block works it out once for all its channels.
struct Step {
  // Whether its output is real, and the run's own; whether its newest row is real; whether it ends a row, and a real
  // one.
  enum : uint32_t { kLive = 1 << 16, kOwn = 1 << 17, kArrives = 1 << 18, kStores = 1 << 19, kKeeps = 1 << 20 };
  uint32_t bits;

  __device__ bool is(uint32_t flags) const { return (bits & flags) == flags; }
  __device__ bool reaches(int tap) const { return bits & 1 << tap; }
  __device__ bool learns(int tap) const { return bits & 256 << tap; }
};

// A thread's run and channels. Its steps count from the first that it visits: backward, its rows of d_x need some
// steps on either side as well.
template <class Element, int kLanes, int kWindow, bool kIsBackward, int kColumnCount = 32, int kRing = 2>
class Run {
 public:
  using T = Element;
  using V = Pack<float, kLanes>;
  using Row = Pack<float, kWindow>;
  static constexpr int N = kLanes, kTaps = kWindow, kColumns = kColumnCount, kThreads = kRuns * kColumns;
  static constexpr bool kBackward = kIsBackward;
  static constexpr uint32_t kWhole = ((1u << kTaps) - 1) * 257 | 31 * Step::kLive;  // every tap and flag
  static constexpr int kMostSteps = kLongestRun + kTaps, kRingGroups = kRing;       // that shared memory holds
  using Table = Pack<uint32_t, kGroup>[kRuns][(kTaps + kMostSteps) / kGroup + kRingGroups];

  const Arguments<T>& a;
  const Plan& plan;
  const uint32_t across = ceil_div(a.channels(), kColumns* N), chunk = blockIdx.x / across, part = blockIdx.x % across;
  const int64_t item = chunk / uint32_t(plan.chunks), chunk_start = (chunk - item * plan.chunks) * kRuns * plan.run;
  const int run, channel, begin = kBackward ? a.padding + 1 - a.taps : 0, count = plan.run + kBackward * (a.taps - 1);
  bool whole = false;  // see with_group()

  __device__ Run(const Arguments<T>& a, const Plan& plan, Table& table, int run, int column)
      : a(a), plan(plan), run(run), channel((part * kColumns + column) * N), table_(table) {
    const Bounds bounds = a.bounds_of(item);
    for (uint32_t i = threadIdx.x; i < (kTaps + round_up(count, kGroup) + kRingGroups * kGroup) * kRuns; i += kThreads)
      table[i % kRuns][i / kRuns / kGroup][i / kRuns % kGroup] = describe(bounds, i % kRuns, int(i / kRuns) - kTaps);
    __syncthreads();
    const int j = threadIdx.x % 32 * kGroup;
    uint32_t common = j < count && (part + 1) * kColumns * N <= a.channels() ? ~0u : 0;
#pragma unroll
    for (int i = 0; i < kRuns * kGroup; ++i) common &= step(lesser(j, count) + i % kGroup, i / kGroup).bits;
    const bool is_plain = !(a.dynamic && (a.softmax || a.dropout.seeds)) && (!a.residual || a.own_tap() == kTaps - 1);
    whole_groups_ = __ballot_sync(~0u, is_plain && common == kWhole);
  }

  // Calls f for the group from j on. Most groups of a long sequence are whole for all the block, and get a copy of f in
  // which this class's answers are constants: that has no branches, and about half the instructions.
  __device__ void with_group(int j, auto f) {
    const bool is_whole = kTaps == 4 && uint64_t(whole_groups_) >> j / kGroup & 1;
    is_whole ? (whole = true, f(), void(whole = false)) : f();
  }

  __device__ int taps() const { return whole ? kTaps : a.taps; }
  static __device__ uint32_t ring_slot(int j) { return uint32_t(j + kTaps) / kGroup % kRingGroups; }
  __device__ int64_t time(int j, int run) const { return chunk_start + run * plan.run + begin + j; }
  __device__ Step step(int j, int run) const {
    return {whole ? kWhole : reinterpret_cast<const uint32_t*>(table_[run])[kTaps + j]};
  }
  __device__ Step step(int j) const { return {whole ? kWhole : step(j, run).bits & exists_}; }

  __device__ Pack<Step, kGroup> group(int j) const {
    if (whole) return generate<kGroup>([](int) { return Step{kWhole}; });
    const auto bits = load_shared<Words<kGroup>>(shared_address(table_[run]) + (kTaps + j) * 4);
    return generate<kGroup>([&](int i) { return Step{bits[i] & exists_}; });
  }

  // This thread's place at its step 0, in an [item, rows, width] array.
  __device__ auto* in(auto* array, int64_t rows, int width, int offset) const {
    return array + (item * rows + time(0, run)) * width + offset;
  }

  // From dynamic heads' weights to their filters. `w` is left as it was before dropout.
  template <int kHeads>
  __device__ Pack<Row, kHeads> make_filters(int j, const Pack<int, kHeads>& heads, Pack<Row, kHeads>& w) const {
    if (a.softmax && !whole) {
      const Step counted = a.renormalize ? step(j) : Step{~0u};
#pragma unroll
      for (Row& row : w.at) {
        row = generate<kTaps>([&](int k) { return counted.reaches(k) ? row[k] : -INFINITY; });
        softmax(j).normalise(row.at);
      }
    }
    return dropped(j, heads, w);
  }

  template <int kHeads>
  __device__ void pull_back(int j, const Pack<int, kHeads>& heads, const Pack<Row, kHeads>& w,
                            Pack<Row, kHeads>& d) const {
    d = dropped(j, heads, d);
    if (!a.softmax || whole) return;
#pragma unroll
    for (int h = 0; h < kHeads; ++h) softmax(j).pull_back(w[h].at, d[h].at);
  }

 private:
  using Taps = HeldTaps<kTaps, Alone>;

  __device__ Softmax<Taps, float> softmax(int j) const { return {true, {}, 0, step(j).is(Step::kLive) ? a.taps : 0}; }

  // Out of line, since it is long and mostly not needed.
  static __device__ __noinline__ Row drop(const Arguments<T>& a, int64_t item, int64_t time, int head, Row row) {
    return Filter<T, Taps>(a, {}, item, time, head, true).drop(row.at), row;
  }

  template <int kHeads>
  __device__ Pack<Row, kHeads> dropped(int j, const Pack<int, kHeads>& heads, const Pack<Row, kHeads>& rows) const {
    if (!a.dropout.seeds || whole) return rows;
    return generate<kHeads>([&](int h) { return drop(a, item, time(j, run), heads[h], rows[h]); });
  }

  __device__ uint32_t describe(const Bounds& bounds, int run, int j) const {
    if (j >= count) return 0;
    const int64_t t = time(j, run), row = kBackward ? t - a.padding : t;
    const bool live = j >= 0 && bounds.outputs.holds(t), own = uint32_t(begin + j) < plan.run && t < a.steps;
    Span taps = live ? a.uncut_taps(item, t, a.own_tap()) : Span{};
    if (a.renormalize && live) taps = taps.within(a.real_taps(item, t));
    const bool stores = kBackward ? j >= a.taps - 1 && row < a.inputs : own;
    return (((1u << taps.end) - 1) & ~0u << taps.begin) * (own ? 257 : 1) | live * Step::kLive | own * Step::kOwn |
           (j > -kTaps && bounds.inputs.holds(t + kTaps - 1 - a.padding)) * Step::kArrives | stores * Step::kStores |
           (kBackward ? bounds.inputs.holds(row) : live) * Step::kKeeps;
  }

  const Table& table_;
  uint32_t whole_groups_;
  const uint32_t exists_ = channel < a.channels() ? ~0u : 0;
};

template <class Filters>
struct WindowMemory {
  using R = typename Filters::R;
  Stored<typename R::T, R::N> rows[R::kRingGroups][kGroup][1 + R::kBackward][R::kThreads];
  typename R::Table table;
  typename Filters::Memory own;
};

template <class Filters, class R = typename Filters::R, class T = typename R::T>
__global__ __launch_bounds__(R::kThreads, Filters::kResident) void slide(const __grid_constant__ Arguments<T> a,
                                                                         const __grid_constant__ Plan plan) {
  using V = typename R::V;
  constexpr int N = R::N, kTaps = R::kTaps, kRingGroups = R::kRingGroups;
  extern __shared__ __align__(16) uint8_t shared[];
  auto& memory = *reinterpret_cast<WindowMemory<Filters>*>(shared);
  R r(a, plan, memory.table, Filters::run(), Filters::column());

  const int channels = a.channels(), stride = channels * sizeof(T);
  const T *const newest = strided(r.in(a.x, a.inputs, channels, r.channel), stride, kTaps - 1 - a.padding),
                 *const d_y = r.in(a.d_y, a.steps, channels, r.channel);
  T* const results = R::kBackward ? strided(r.in(a.d_x, a.inputs, channels, r.channel), stride, -a.padding)
                                  : r.in(a.y, a.steps, channels, r.channel);
  const uint32_t ring = settled(shared_address(&memory.rows[0][0][0][threadIdx.x]));
  const auto slot = [&](int j, int i, int array) -> uint32_t {
    return ring + ((R::ring_slot(j) * kGroup + i) * (1 + R::kBackward) + array) * sizeof(memory.rows[0][0][0]);
  };
  const auto request = [&](int j) {
    const auto steps = r.group(j);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      copy_async<N * sizeof(T)>(slot(j, i, 0), strided(newest, stride, j + i), steps[i].is(Step::kArrives));
      if (R::kBackward) copy_async<N * sizeof(T)>(slot(j, i, 1), strided(d_y, stride, j + i), steps[i].is(Step::kLive));
    }
    Filters::request(r, memory.own, j);
    commit_copies();
  };
  const auto arrived = [&](int j, int i, int array) {
    return widen<T, N>(load_shared<Stored<T, N>>(slot(j, i, array)));
  };
  const auto shift = [](const Pack<V, kTaps>& window, const V& next) {
    return generate<kTaps>([&](int k) { return k + 1 < kTaps ? window[(k + 1) % kTaps] : next; });
  };

#pragma unroll
  for (int group = 0; group < kRingGroups; ++group) request(group * kGroup - kTaps);
  Filters filters(r, memory.own);
  V bias = {}, d_bias = {};
  if (a.bias && r.channel < channels) bias = load<N>(a.bias + r.item / a.batch * channels + r.channel);

  // Slot k of both windows is row step + k − padding.
  Pack<V, kTaps> x, d_x = {};
#pragma unroll
  for (int j = -kTaps; j < 0; j += kGroup) {
    wait_for_copies<kRingGroups - 1>();
#pragma unroll
    for (int i = 0; i < kGroup; ++i) x[kTaps + j + i] = arrived(j, i, 0);
    if (j + kGroup < 0) request(j + kRingGroups * kGroup);
  }

  // A choice, where a product with 0 would let a neighbour's NaN through. By a mask, since the compiler would turn a
  // comparison into an index, which moves the window out of the registers.
  const auto each_tap = [](Step step, auto f) {
#pragma unroll
    for (int k = 0; k < kTaps; ++k) {
      if (step.reaches(k)) f(k);
    }
  };
  const auto take = [&](int j, bool activates) {
    const auto steps = r.group(j);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const Step step = steps[i], own_tap{1u << (r.whole ? kTaps - 1 : a.own_tap())};
      const auto taps = filters.taps(j, i);
      x = shift(x, arrived(j, i, 0)), d_x = shift(d_x, V{});
      V z = bias;
      if (!R::kBackward || activates) each_tap(step, [&](int k) { z = z + taps[k] * x[k]; });
      if constexpr (R::kBackward) {
        V d_z = arrived(j, i, 1);
        if (a.residual) each_tap(own_tap, [&](int k) { d_x[k] = d_x[k] + d_z; });
        if (activates) d_z = d_z * generate<N>([&](int n) { return silu_slope(z[n]); });
        each_tap(step, [&](int k) { d_x[k] = d_x[k] + taps[k] * d_z; });
        if (step.is(Step::kOwn | Step::kLive)) d_bias = d_bias + d_z;
        filters.learn(j, i, step, d_z, x);
        z = d_x[0];
      } else {
        if (activates) z = generate<N>([&](int n) { return silu(z[n]); });
        if (a.residual) each_tap(own_tap, [&](int k) { z = z + x[k]; });
      }
      const auto result = step.is(Step::kKeeps) ? narrow<T, N>(z) : Stored<T, N>{};
      if (step.is(Step::kStores)) store_stored<N>(strided(results, stride, j + i), result);
    }
  };
#pragma unroll 1
  for (int j = 0; j < r.count; j += kGroup) {
    r.with_group(j + (kRingGroups - 1) * kGroup, [&] { request(j + (kRingGroups - 1) * kGroup); });
    wait_for_copies<kRingGroups - 1>();
    r.with_group(j, [&] { r.whole&& a.silu ? take(j, true) : take(j, !r.whole && a.silu); });
  }
  wait_for_copies();
  if constexpr (R::kBackward) {
    if (a.bias && r.channel < channels)
      store<N>(a.d_bias + (int64_t(r.chunk) * kRuns + r.run) * channels + r.channel, d_bias);
    filters.finish(memory.rows);
  }
}

template <class Filters, class T>
Failure launch_window(const Arguments<T>& a, const Plan& plan, Stream stream) {
  using R = typename Filters::R;
  const int64_t blocks = a.items() * plan.chunks * ceil_div(a.channels(), R::kColumns * R::N);
  return launch(slide<Filters>, {blocks, R::kThreads, sizeof(WindowMemory<Filters>)}, stream, a, plan);
}

// The first `count` taps of each of kHeads neighbouring filters, in one access if that is all of them.
template <int kHeads, int kTaps, class T>
__device__ Stored<T, kHeads * kTaps> load_filters(const T* from, int count) {
  if (count == kTaps) return load_stored<kHeads * kTaps>(from);
  return bit_cast<Stored<T, kHeads * kTaps>>(
      generate<kHeads * kTaps>([&](int i) { return i % kTaps < count ? from[i / kTaps * count + i % kTaps] : T{}; }));
}

template <int kHeads, int kTaps, class T>
__device__ void store_filters(T* to, const Pack<Pack<float, kTaps>, kHeads>& filters, int count) {
  if (count == kTaps) return store<kHeads * kTaps>(to, bit_cast<Pack<float, kHeads * kTaps>>(filters));
#pragma unroll
  for (int i = 0; i < kHeads * kTaps; ++i) {
    if (i % kTaps < count) to[i / kTaps * count + i % kTaps] = narrow<T>(filters[i / kTaps][i % kTaps]);
  }
}

}  // namespace jaxgrad::conv
