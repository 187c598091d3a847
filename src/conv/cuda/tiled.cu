// The tiled schedule: any heads and up to kMostTiledTaps, in one launch each way. A block takes a few heads through a
// tile of rows. It makes their filters in shared memory, and stages their channels there a slab at a time.
#include <bit>

#include "conv/cuda/rows.cuh"
#include "conv/launch.h"

namespace jaxgrad::conv {
namespace {

constexpr int kBlock = 128, kTapsALane = 8;
using Quad = Pack<float, 4>;
using Taps = HeldTaps<kTapsALane, Dealt>;

// Shared memory has a line of floats for each channel, along the rows, and likewise for each tap of a dynamic head.
// A lightweight head has one line along its taps, and its gradient has one for each channel of a slab.
struct Tiling {
  int rows, heads, slab;                // of a block
  uint32_t along, across;               // blocks of one item
  int filter_bits, sum_bits;            // of the lanes that share a filter, and a sum of its gradient
  int line, window_line, filter_bytes;  // in bytes: the tile's rows, those that they reach, and one head's filters
  int window_at, upstream_at;           // the filters come first, and their gradients later take their place
};

// Four neighbouring elements of two quads, from the one at `first` on.
__device__ Quad shifted(const Quad& low, const Quad& high, int first) {
  return generate<4>([&](int i) { return first + i < 4 ? low[(first + i) % 4] : high[(first + i) % 4]; });
}

// Calls f(task, exists) with whole warps, in which each task has 2^bits lanes.
template <class F>
__device__ void each_task(int tasks, int bits, F f) {
#pragma unroll 1
  for (uint32_t thread = threadIdx.x; thread / 32 * 32 < tasks << bits; thread += kBlock) {
    f(lesser<uint32_t>(thread >> bits, tasks - 1), thread >> bits < tasks);
  }
}

// Keeps the compiler from working a global address out again, in 64 bits, for each element near it.
template <class T>
__device__ T* pinned(T* address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// One channel of an item, from some row on.
template <class T>
class Channel {
 public:
  template <class U>
  __device__ Channel(const Arguments<U>& a, T* item, int64_t row, int channel, Span real)
      : rows_{pinned(item + row * a.channels() + channel), a.channels() * int(sizeof(T))},
        begin_(clipped(real.begin - row)),
        end_(clipped(real.end - row)) {}

  // Up to 16 rows, which are this block's own before `end`.
  __device__ Rows<T> from(int row, int end) const {
    const auto before = [&](int limit) { return (1u << lesser(greater(limit - row, 0), 16)) - 1; };
    return {rows_.at(row), rows_.stride, before(lesser(end_, end)) & ~before(begin_), before(end)};
  }

 private:
  static __device__ int clipped(int64_t row) { return lesser<int64_t>(greater<int64_t>(row, 0), 2 * kChunk); }

  const Rows<T> rows_;
  const int begin_, end_;
};

template <class T, bool kDynamic, bool kBackward>
class Tile {
 public:
  __device__ Tile(const Arguments<T>& a, const Tiling& tiling, uint32_t shared)
      : a_(a),
        tiling_(tiling),
        shared_(shared),
        item_(blockIdx.x / tiling.across / tiling.along),
        first_(int64_t(blockIdx.x / tiling.across % tiling.along) * tiling.rows),
        rows_(lesser<int64_t>(round_up(greater(a.inputs * kBackward, a.steps) - first_, 8), tiling.rows)),
        head_(blockIdx.x % tiling.across * tiling.heads),
        heads_(lesser(tiling.heads, a.heads - head_)),
        bounds_(a.bounds_of(item_)),
        column_(threadIdx.x % tiling.slab),
        turns_(uint32_t(kBlock) / tiling.slab) {}

  // Backward, a row takes each tap from another step's filter.
  __device__ void make_filters() const {
    const int halo = kDynamic && kBackward ? a_.taps - 1 : 0;
    each_filter(halo ? a_.padding - halo : 0, rows_ + halo,
                [&](const auto& filter, auto each_tap, int row, int head, float* w) {
                  filter.drop(w);
                  each_tap([&](int slot, int k) {
                    const int tap = kBackward ? a_.taps - 1 - k : k, own = kDynamic && kBackward ? row - tap : row;
                    if (uint32_t(own) < rows_) store_shared(filter_at(head, tap, own), w[slot]);
                  });
                });
  }

  __device__ void convolve() const {
    const Pass<T> pass(a_, item_, kBackward);
    const int rows = lesser<int64_t>(pass.rows - first_, rows_), head = uint32_t(column_) / a_.depth;
    each_slab([&](int channel, int, int turn) {
      stage({a_, pass.from, first_ - pass.padding, channel, pass.readable}, turn, window_rows(), window_at(column_, 0));
      __syncthreads();
      const Channel<T> results(a_, pass.to, first_, channel, pass.live);
#pragma unroll 1
      for (int row = turn * 8; row < rows; row += turns_ * 8) {
        const Pack<Quad, 2> sums = convolve_eight(row, head);
        const Rows<T> to = results.from(row, rows);
#pragma unroll
        for (int r = 0; r < 8; ++r) {
          const T result = narrow<T>(to.is_real(r) ? sums[r / 4][r % 4] : 0);
          if (to.is_own(r)) *to.at(r) = result;
        }
      }
    });
  }

  __device__ void correlate() const {
    const T *x = a_.x + item_ * a_.inputs * a_.channels(), *d_y = a_.d_y + item_ * a_.steps * a_.channels();
    each_slab([&](int channel, int width, int turn) {
      stage({a_, x, first_ - a_.padding, channel, bounds_.inputs}, turn, window_rows(), window_at(column_, 0));
      stage({a_, d_y, first_, channel, bounds_.outputs}, turn, rows_, upstream_at(column_, 0));
      __syncthreads();
      correlate_slab(width, channel - column_ == head_ * a_.depth);
    });
  }

  __device__ void store_gradients() const {
    each_filter(0, rows_, [&](const auto& filter, auto each_tap, int row, int head, float* w) {
      const int lines = kDynamic ? 1 : lesser(a_.depth, tiling_.slab), first = kDynamic ? head : head * a_.depth;
      float d[kTapsALane] = {};
      each_tap([&](int slot, int k) {
#pragma unroll 4
        for (int line = 0; line < lines; ++line) d[slot] += load_shared<float>(filter_at(first + line, k, row));
      });
      filter.pull_back(w, d);
      const int64_t outer = kDynamic ? item_ * a_.steps + first_ + row : blockIdx.x / tiling_.across;
      const auto store_into = [&]<class U>(U* gradients) {
        U* to = pinned(gradients + (outer * a_.heads + head_ + head) * a_.taps);
        each_tap([&](int slot, int k) { to[k] = narrow<U>(d[slot]); });
      };
      if (!kDynamic) store_into(a_.d_chunks);
      if (kDynamic && first_ + row < a_.steps) store_into(a_.d_weights);
    });
  }

 private:
  __device__ int window_rows() const { return rows_ + round_up(uint32_t(a_.taps), 4); }

  __device__ uint32_t filter_at(int head, int tap, int row) const {
    return shared_ + head * tiling_.filter_bytes + (kDynamic ? tap * tiling_.line + row * 4 : tap * 4);
  }
  __device__ uint32_t window_at(int channel, int row) const {
    return shared_ + tiling_.window_at + channel * tiling_.window_line + row * 4;
  }
  __device__ uint32_t upstream_at(int channel, int row) const {
    return shared_ + tiling_.upstream_at + channel * tiling_.line + row * 4;
  }

  // Calls f(channel, width, turn). Threads lie across a slab, and take turns at its rows; a spare one has no turn.
  template <class F>
  __device__ void each_slab(F f) const {
    const int turn = threadIdx.x / tiling_.slab, end = (head_ + heads_) * a_.depth;
#pragma unroll 1
    for (int first = head_ * a_.depth; first < end; first += tiling_.slab) {
      const int width = lesser(tiling_.slab, end - first);
      f(first + column_, width, column_ < width && turn < turns_ ? turn : kChunk);
      __syncthreads();
    }
  }

  // Calls f(filter, each_tap, row, head, normalised) for the steps from `offset` after the tile's first.
  template <class F>
  __device__ void each_filter(int offset, int rows, F f) const {
    const Taps taps{1 << tiling_.filter_bits};
    each_task(heads_ * (kDynamic ? rows : 1), tiling_.filter_bits, [&](uint32_t task, bool exists) {
      const int row = kDynamic ? task / heads_ : 0, head = task - row * heads_;
      const int64_t step = kDynamic ? first_ + offset + row : 0,
                    outer = kDynamic ? item_ * a_.steps + step : item_ / a_.batch;
      const bool live = !kDynamic || bounds_.outputs.holds(step);
      const T* weights = pinned(a_.weights + (outer * a_.heads + head_ + head) * a_.taps);
      float w[kTapsALane];
      taps.each([&](int slot, int k) { w[slot] = widen(live && k < a_.taps ? weights[k] : T{}); });
      const Filter<T, Taps> filter(a_, taps, item_, step, head_ + head, live);
      filter.normalise(w);
      const auto each_tap = [&](auto g) {
        taps.each([&](int slot, int k) {
          if (exists && k < a_.taps) g(slot, k);
        });
      };
      f(filter, each_tap, row, head, w);
    });
  }

  // Copies a channel into its line, with zeros for the rows that are not real.
  __device__ void stage(const Channel<const T>& channel, int turn, int rows, uint32_t line) const {
    constexpr int kAtOnce = 16;
#pragma unroll 1
    for (int row = turn * kAtOnce; row < rows; row += turns_ * kAtOnce) {
      const Rows<const T> from = channel.from(row, rows);
      const auto fetched = generate<kAtOnce>([&](int i) { return from.is_real(i) ? *from.at(i) : T{}; });
#pragma unroll
      for (int i = 0; i < kAtOnce; i += 4) {
        const Quad quad = generate<4>([&](int j) { return widen(fetched[i + j]); });
        if (from.is_own(i)) store_shared(line + (row + i) * 4, quad);
      }
    }
  }

  __device__ Pack<Quad, 2> convolve_eight(int row, int head) const {
    Pack<Quad, 2> sums = {};
    Quad low = load_shared<Quad>(window_at(column_, row)), middle = load_shared<Quad>(window_at(column_, row + 4));
#pragma unroll 3
    for (int tap = 0; tap < a_.taps; tap += 4) {
      const Quad high = load_shared<Quad>(window_at(column_, row + tap + 8));
      const Quad lightweight = kDynamic ? Quad{} : load_shared<Quad>(filter_at(head, tap, 0));
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        if (k > 0 && tap + k >= a_.taps) break;
        const auto weights = [&](int r) {
          return kDynamic ? load_shared<Quad>(filter_at(head, tap + k, row + r))
                          : generate<4>([&](int) { return lightweight[k]; });
        };
        sums[0] = sums[0] + weights(0) * shifted(low, middle, k);
        sums[1] = sums[1] + weights(4) * shifted(middle, high, k);
      }
      low = middle, middle = high;
    }
    return sums;
  }

  // A task has four taps: of four steps over a head's channels, or if lightweight, of one channel over all steps.
  __device__ void correlate_slab(int width, bool is_first) const {
    const int lanes = 1 << tiling_.sum_bits, lane = threadIdx.x & (lanes - 1);
    const uint32_t quads = rows_ / 4, tap_quads = ceil_div(uint32_t(a_.taps), 4);
    const uint32_t kept = kDynamic ? quads : width, summed = kDynamic ? lesser(a_.depth, width) : quads;
    each_task(kept * tap_quads * (kDynamic ? heads_ : 1), tiling_.sum_bits, [&](uint32_t task, bool exists) {
      const int own = task % kept, head = kDynamic ? task / kept / tap_quads : 0,
                tap = (task / kept - head * tap_quads) * 4;
      Pack<Quad, 4> dots = {};
#pragma unroll 2
      for (int i = lane; i < summed; i += lanes) {
        const int channel = kDynamic ? head * a_.depth + i : own, row = 4 * (kDynamic ? own : i);
        const Quad d_y = load_shared<Quad>(upstream_at(channel, row)),
                   low = load_shared<Quad>(window_at(channel, row + tap)),
                   high = load_shared<Quad>(window_at(channel, row + tap + 4));
#pragma unroll
        for (int k = 0; k < 4; ++k) dots[k] = dots[k] + d_y * shifted(low, high, k);
      }
      if (!kDynamic) dots[0] = generate<4>([&](int k) { return dots[k][0] + dots[k][1] + dots[k][2] + dots[k][3]; });
      constexpr int kQuads = kDynamic ? 4 : 1;
      for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
        for (int i = 0; i < 4 * kQuads; ++i) dots[i / 4][i % 4] += __shfl_xor_sync(~0u, dots[i / 4][i % 4], distance);
      }
#pragma unroll
      for (int k = 0; k < kQuads; ++k) {
        if (!exists || lane > 0 || tap + k >= a_.taps) break;
        const uint32_t total = filter_at(kDynamic ? head : own, tap + k, 4 * own);
        store_shared(total, is_first ? dots[k] : load_shared<Quad>(total) + dots[k]);
      }
    });
  }

  const Arguments<T>& a_;
  const Tiling& tiling_;
  const uint32_t shared_;
  const int64_t item_, first_;
  const int rows_, head_, heads_;
  const Bounds bounds_;
  const int column_, turns_;
};

template <class T, bool kDynamic, bool kBackward>
__global__ __launch_bounds__(kBlock, 6) void tiled(const __grid_constant__ Arguments<T> a,
                                                   const __grid_constant__ Tiling tiling) {
  extern __shared__ __align__(16) uint8_t memory[];
  const Tile<T, kDynamic, kBackward> tile(a, tiling, settled(shared_address(memory)));
  tile.make_filters();
  tile.convolve();
  if constexpr (kBackward) tile.correlate(), tile.store_gradients();
}

// The size of parts that are as few as `most` allows, and even.
int evened(int count, int most) { return ceil_div(count, ceil_div(count, most)); }

// At an odd number of quads, neighbouring lines share no bank.
int line_bytes(int floats) { return (ceil_div(floats, 4) | 1) * sizeof(Quad); }

template <class T>
Tiling choose_tiling(const Arguments<T>& a, int64_t rows, bool backward) {
  constexpr int kWindowBytes = 26 << 10, kFilterBytes = 16 << 10, kEnoughBlocks = 512;
  const int most_rows = backward && !a.dynamic ? kChunk : kChunk / 2;  // a lightweight gradient needs whole chunks
  Tiling t{.rows = int(lesser<int64_t>(round_up(rows, 8), most_rows))};
  t.along = ceil_div(rows, t.rows);
  t.line = line_bytes(t.rows), t.window_line = line_bytes(t.rows + a.taps);
  t.filter_bytes = a.dynamic ? (a.taps | 1) * t.line : line_bytes(a.taps);

  const int widest = std::bit_floor<unsigned>(lesser(kWindowBytes / t.window_line, kBlock));
  const int fitting = lesser(widest / a.depth, kFilterBytes / t.filter_bytes);
  const int64_t spreading = a.items() * t.along * a.heads / kEnoughBlocks;
  t.heads = evened(a.heads, greater<int64_t>(lesser<int64_t>(fitting, spreading), 1));
  t.across = ceil_div(a.heads, t.heads);
  t.slab = evened(t.heads * a.depth, widest);

  t.filter_bits = bits_for(a.dynamic ? ceil_div(a.taps, kTapsALane) : a.taps, 5);
  const int tasks = ceil_div(a.taps, 4) * (a.dynamic ? t.heads * t.rows / 4 : t.slab);
  t.sum_bits = bits_for(lesser(kBlock / tasks, (a.dynamic ? a.depth : t.rows / 4) / 4), 3);
  t.window_at = (a.dynamic ? t.heads : t.slab) * t.filter_bytes;
  t.upstream_at = t.window_at + t.slab * t.window_line;
  return t;
}

}  // namespace

template <class T>
Failure launch_tiled(const Arguments<T>& a, bool backward, Stream stream) {
  const int64_t rows = backward ? greater(a.inputs, a.steps) : a.steps;
  if (rows == 0) return nullptr;
  const Tiling t = choose_tiling(a, rows, backward);
  const auto kernel = a.dynamic ? (backward ? tiled<T, true, true> : tiled<T, true, false>)
                                : (backward ? tiled<T, false, true> : tiled<T, false, false>);
  return launch(kernel, {a.items() * t.along * t.across, kBlock, t.upstream_at + backward * t.slab * t.line}, stream, a,
                t);
}

template Failure launch_tiled(const Arguments<float>&, bool, Stream);
template Failure launch_tiled(const Arguments<BFloat16>&, bool, Stream);
template Failure launch_tiled(const Arguments<Half>&, bool, Stream);

}  // namespace jaxgrad::conv
