// The direct schedule, for any type and size: filters go through scratch memory, and threads slide windows of rows
// through their registers.
#include "conv/cuda/filter_rows.cuh"
#include "conv/launch.h"

namespace jaxgrad::conv {
namespace {

constexpr int kBlock = 128;
constexpr int kWindow = 8;  // steps of one thread, in convolve
constexpr int kTile = 4;    // steps and taps of one thread, in the correlations

// A thread's place in a grid of (item, block of rows, column), the column fastest.
struct Place {
  int64_t item, block;
  int column;

  __device__ Place(int64_t blocks, int columns) {
    const int64_t outer = global_thread() / columns;
    column = global_thread() - outer * columns;
    item = outer / blocks, block = outer - item * blocks;
  }
};

// N channels of one item's rows, with zeros for the rows that are not real.
template <class T, int N>
struct Rows {
  const T* first;
  Span real;
  int64_t stride;

  template <int kCount>
  __device__ auto load(int64_t row) const {
    const auto stored = generate<kCount>(
        [&](int i) { return real.holds(row + i) ? load_stored<N>(first + (row + i) * stride) : Stored<T, N>{}; });
    return generate<kCount>([&](int i) { return widen<T, N>(stored[i]); });
  }
};

// For each of kRows rows, the taps that stay within its packed sequence.
template <int kRows, bool kCuts>
class UncutTaps {
 public:
  template <class T>
  __device__ UncutTaps(const Arguments<T>& a, int64_t item, int64_t row, bool transposed) {
#pragma unroll
    for (int r = 0; r < kRows * kCuts; ++r) {
      const Span taps = item < a.items() ? uncut_taps_of_row(a, item, row + r, transposed) : Span{};
      first_[r] = taps.begin, count_[r] = taps.end - taps.begin;
    }
  }

  __device__ bool holds(int r, int tap) const { return !kCuts || uint32_t(tap - first_[r]) < uint32_t(count_[r]); }

 private:
  int first_[kRows], count_[kRows];
};

// From x to y. The gradient of x is the same sum `transposed`: from d_y, with the taps reversed and each taken from the
// filter of the row that is read.
template <class T, int N, bool kDynamic, bool kCuts>
__global__ __launch_bounds__(kBlock) void convolve(const __grid_constant__ Arguments<T> a, bool transposed,
                                                   int64_t blocks) {
  using V = Pack<Wide<T>, N>;
  const Place place(blocks, a.channels() / N);
  if (place.item >= a.items()) return;
  const int channel = place.column * N;
  const int64_t t = place.block * kWindow, step_stride = a.heads * a.taps;
  const Bounds bounds = a.bounds_of(place.item);
  const int64_t count = transposed ? a.inputs : a.steps, others = transposed ? a.steps : a.inputs;
  const int padding = transposed ? a.taps - 1 - a.padding : a.padding;
  const Rows<T, N> rows{(transposed ? a.d_y : a.x) + place.item * others * a.channels() + channel,
                        transposed ? bounds.outputs : bounds.inputs, a.channels()};
  const Wide<T>* filter = a.filters + (kDynamic ? place.item * a.steps * step_stride + channel / a.depth * a.taps
                                                : place.item / a.batch * a.taps * a.channels() + channel);

  const UncutTaps<kWindow, kCuts> uncut(a, place.item, t, transposed);
  Pack<V, kWindow> sums = {};
  for (int first = 0; first < a.taps; first += kTile) {
    const auto window = rows.template load<kWindow + kTile - 1>(t + first - padding);
#pragma unroll
    for (int i = 0; i < kTile; ++i) {
      if (first + i >= a.taps) break;
      const int tap = transposed ? a.taps - 1 - first - i : first + i;
      if constexpr (kDynamic) {
        const int64_t step = transposed ? t + first + i - padding : t;
#pragma unroll
        for (int r = 0; r < kWindow; ++r) {
          const Wide<T> weight = uint64_t(step + r) < a.steps ? filter[(step + r) * step_stride + tap] : 0;
          if (uncut.holds(r, first + i)) sums[r] = sums[r] + weight * window[r + i];
        }
      } else {
        const V weight = load<N>(filter + int64_t(tap) * a.channels());
#pragma unroll
        for (int r = 0; r < kWindow; ++r) {
          if (uncut.holds(r, first + i)) sums[r] = sums[r] + weight * window[r + i];
        }
      }
    }
  }
  T* to = (transposed ? a.d_x : a.y) + (place.item * count + t) * a.channels() + channel;
  const Span live = transposed ? bounds.inputs : bounds.outputs;
#pragma unroll
  for (int r = 0; r < kWindow; ++r) {
    if (t + r < count) store<N>(to + int64_t(r) * a.channels(), live.holds(t + r) ? sums[r] : V{});
  }
}

// Calls add(r, i, d_y[t + r] · x[t + r + tap + i − padding]) over a tile of steps and taps.
template <class T, int N, class Uncut, class Add>
__device__ void correlate_tile(const Arguments<T>& a, int64_t item, const Bounds& bounds, int channel, int64_t t,
                               int tap, const Uncut& uncut, Add add) {
  const Rows<T, N> d_y{a.d_y + item * a.steps * a.channels() + channel, bounds.outputs, a.channels()};
  const Rows<T, N> x{a.x + item * a.inputs * a.channels() + channel, bounds.inputs, a.channels()};
  const auto upstream = d_y.template load<kTile>(t);
  const auto window = x.template load<2 * kTile - 1>(t + tap - a.padding);
#pragma unroll
  for (int each = 0; each < kTile * kTile; ++each) {
    const int r = each / kTile, i = each % kTile;
    if (uncut.holds(r, tap + i)) add(r, i, upstream[r], window[r + i]);
  }
}

// `lanes` neighbouring threads share a head's channels.
template <class T, int N, bool kCuts>
__global__ __launch_bounds__(kBlock) void correlate_dynamic(const __grid_constant__ Arguments<T> a, int lanes) {
  const Place place(ceil_div(a.steps, kTile), a.heads * lanes);
  const bool exists = place.item < a.items();
  const int head = place.column / lanes, lane = place.column % lanes;
  const int64_t t = place.block * kTile;
  const Bounds bounds = exists ? a.bounds_of(place.item) : Bounds{};
  const UncutTaps<kTile, kCuts> uncut(a, place.item, t, false);
  for (int tap = 0; tap < a.taps; tap += kTile) {
    Wide<T> dots[kTile * kTile] = {};
    for (int c = lane * N; c < a.depth; c += lanes * N) {
      correlate_tile<T, N>(a, place.item, bounds, head * a.depth + c, t, tap, uncut,
                           [&](int r, int i, auto d_y, auto x) {
#pragma unroll
                             for (int n = 0; n < N; ++n) dots[r * kTile + i] += d_y[n] * x[n];
                           });
    }
#pragma unroll
    for (auto& dot : dots) dot = sum_lanes(dot, lanes);
    if (!exists || lane > 0) continue;
#pragma unroll
    for (int i = 0; i < kTile * kTile; ++i) {
      const int64_t step = t + i / kTile, k = tap + i % kTile;
      if (step < a.steps && k < a.taps)
        a.d_filters[((place.item * a.steps + step) * a.heads + head) * a.taps + k] = dots[i];
    }
  }
}

template <class T, int N, bool kCuts>
__global__ __launch_bounds__(kBlock) void correlate_lightweight(const __grid_constant__ Arguments<T> a) {
  const int tiles = ceil_div(a.taps, kTile);
  const Place place(a.chunks() * tiles, a.channels() / N);
  if (place.item >= a.items()) return;
  const int64_t chunk = place.block / tiles;
  const int tap = place.block % tiles * kTile, channel = place.column * N;
  const Bounds bounds = a.bounds_of(place.item);
  Pack<Wide<T>, N> sums[kTile] = {};
  for (int64_t t = chunk * kChunk; t < lesser((chunk + 1) * kChunk, bounds.outputs.end); t += kTile) {
    correlate_tile<T, N>(a, place.item, bounds, channel, t, tap, UncutTaps<kTile, kCuts>(a, place.item, t, false),
                         [&](int, int i, auto d_y, auto x) { sums[i] = sums[i] + d_y * x; });
  }
#pragma unroll
  for (int i = 0; i < kTile; ++i) {
    if (tap + i < a.taps)
      store<N>(a.d_filters + ((place.item * a.chunks() + chunk) * a.taps + tap + i) * a.channels() + channel, sums[i]);
  }
}

template <class T, bool kGradient>
Failure launch_filters(const Arguments<T>& a, Stream stream) {
  // Lightweight rows are few, and long in scratch, so they get all the lanes that they can use.
  const int lane_bits = bits_for(a.dynamic ? ceil_div(a.taps, 2) : a.taps, 5);
  const int64_t threads = count_filter_rows(a, kGradient) << lane_bits;
  return launch(process_filters<T, kGradient>, {ceil_div(threads, kBlock), kBlock}, stream, a, lane_bits);
}

template <class T, int N, bool kCuts>
Failure launch_all(const Arguments<T>& a, bool backward, Stream stream) {
  const auto grid = [&](int64_t threads_an_item) {
    return Grid{ceil_div(a.items() * threads_an_item, kBlock), kBlock};
  };
  const int64_t blocks = ceil_div(backward ? a.inputs : a.steps, kWindow), columns = a.channels() / N;
  JAXGRAD_TRY((launch_filters<T, false>(a, stream)));
  JAXGRAD_TRY(launch(a.dynamic ? convolve<T, N, true, kCuts> : convolve<T, N, false, kCuts>, grid(blocks * columns),
                     stream, a, backward, blocks));
  if (!backward) return nullptr;

  if (a.dynamic) {
    const int lanes = std::bit_floor(unsigned(lesser(greater(a.depth / N, 1), 8)));
    JAXGRAD_TRY(
        launch(correlate_dynamic<T, N, kCuts>, grid(ceil_div(a.steps, kTile) * a.heads * lanes), stream, a, lanes));
  } else {
    JAXGRAD_TRY(
        launch(correlate_lightweight<T, N, kCuts>, grid(a.chunks() * ceil_div(a.taps, kTile) * columns), stream, a));
  }
  return launch_filters<T, true>(a, stream);
}

}  // namespace

template <class T>
Failure launch_direct(const Arguments<T>& a, bool backward, Stream stream) {
  constexpr int kVector = 16 / sizeof(Wide<T>);
  const bool aligned = (a.dynamic ? a.depth : a.channels()) % kVector == 0;
  if (a.resets) return launch_all<T, 1, true>(a, backward, stream);
  return (aligned ? launch_all<T, kVector, false> : launch_all<T, 1, false>)(a, backward, stream);
}

#define JAXGRAD_INSTANTIATE(T) template Failure launch_direct(const Arguments<T>&, bool, Stream);
JAXGRAD_FLOAT_TYPES(JAXGRAD_INSTANTIATE)

}  // namespace jaxgrad::conv
