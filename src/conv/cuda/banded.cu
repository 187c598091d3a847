// The banded schedule: one pass each way, for wide heads. A block takes one head through one chunk of steps. Each
// warp's 16 steps are a small banded matrix, made in registers, times a window of rows, on the tensor cores.
#include "conv/cuda/blocks.cuh"
#include "conv/cuda/taps.cuh"
#include "conv/launch.h"

namespace jaxgrad::conv {
namespace {

constexpr int kSlabBytes = 128;             // of a row at a time
constexpr int kRowBytes = kSlabBytes + 16;  // the padding keeps ldmatrix off its own banks

__device__ int lane() { return threadIdx.x % 32; }
__device__ int warp_row() { return threadIdx.x / 32 * 16; }

// What the two directions share. A warp's band has kBlocks blocks of 16 columns.
template <class T, int kBlocks>
class Chunk {
 protected:
  static constexpr int kSlots = 4 * kBlocks, kHalo = 16 * (kBlocks - 1);
  using Taps = HeldTaps<kSlots, InBand>;
  using Band = Pack<Pack<float, kSlots>, 2>;                                // a lane's part of two rows, 8 apart
  static constexpr int kSlab = kSlabBytes / sizeof(T), kPiece = kSlab / 8;  // channels: in all, and in 16 bytes
  using Sums = Pack<Pack<float, 4>, kSlab / 8>;

  __device__ explicit Chunk(const Arguments<T>& a)
      : a_(a),
        head_(blockIdx.x % a.heads),
        item_(blockIdx.x / a.heads / uint32_t(a.chunks())),
        first_(int64_t(blockIdx.x / a.heads - item_ * a.chunks()) * kChunk),
        bounds_(a.bounds_of(item_)) {}

  // `array` is [item, rows, channels]. Rows that are not `real` become zeros.
  template <int kRows, int kThreads>
  __device__ void request_rows(uint32_t tile, const T* array, int64_t rows, Span real, int64_t first, int slab) const {
    const int column = threadIdx.x % 8 * kPiece, row = threadIdx.x / 8;
    const int begin = clamp(real.begin - first, kRows) - row,
              end = slab + column < a_.depth ? clamp(real.end - first, kRows) - row : 0;
    const T* from = array + (item_ * rows + first + row) * a_.channels() + (head_ * a_.depth + slab + column);
#pragma unroll
    for (int i = 0; i < kRows; i += kThreads / 8) {
      if (row + i >= kRows) break;
      copy_async(tile + (row + i) * kRowBytes + column * sizeof(T), from + int64_t(i) * a_.channels(),
                 i >= begin && i < end);
    }
  }

  static __device__ int clamp(int64_t x, int most) { return lesser<int64_t>(greater<int64_t>(x, 0), most); }
  static __device__ uint32_t pair_at(uint32_t row, int matrix) {
    return row + (matrix * 4 + lane() % 4) * sizeof(Pair<T>);
  }
  static __device__ int band_row(int half) { return lane() / 4 + 8 * half; }

  __device__ Filter<T, Taps> filter(int64_t first_step, int half) const {
    const int64_t step = first_step + warp_row() + band_row(half);
    return {a_, Taps{band_row(half)}, item_, step, head_, bounds_.outputs.holds(step)};
  }

  __device__ int64_t dynamic_offset(int64_t step) const {
    return ((item_ * a_.steps + step) * a_.heads + head_) * a_.taps;
  }

  __device__ Band normalised_band(int64_t first_step) const {
    using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
    // All loads are under way before the first is used.
    const auto loaded = generate<2>([&](int half) {
      const int64_t step = first_step + warp_row() + band_row(half);
      const T* weights =
          a_.weights + (a_.dynamic ? dynamic_offset(step)
                                   : (quotient_if_any(item_, a_.batch) * a_.heads + head_) * int64_t(a_.taps));
      const uint32_t count = bounds_.outputs.holds(step) ? a_.taps : 0;
      Pack<uint32_t, kSlots> bits;
      Taps{band_row(half)}.each(
          [&](int slot, int k) { bits[slot] = uint32_t(k) < count ? bit_cast<Bits>(weights[k]) : 0; });
      return bits;
    });
    Band band;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      band[half] = generate<kSlots>([&](int slot) { return widen(bit_cast<T>(Bits(loaded[half][slot]))); });
      filter(first_step, half).normalise(band[half].at);
    }
    return band;
  }

  // As mma's first operand, after dropout.
  __device__ Pack<Block<T>, kBlocks> fragments(Band band, int64_t first_step) const {
    filter(first_step, 0).drop(band[0].at), filter(first_step, 1).drop(band[1].at);
    return generate<kBlocks>([&](int block) {
      return generate<4>([&](int i) {
        const int slot = 4 * block + i / 2 * 2;
        return narrow<T, 2>({band[i % 2][slot], band[i % 2][slot + 1]});
      });
    });
  }

  // band · tile[warp's row on]. Row r of the band has its taps from column r + shift on.
  __device__ Sums multiply(const Pack<Block<T>, kBlocks>& band, uint32_t tile, int shift) const {
    Sums sums = {};
#pragma unroll
    for (int i = 0; i < kBlocks * kSlab / 16; ++i) {
      const int block = i / (kSlab / 16), n = i % (kSlab / 16);
      const auto rows =
          load_transposed<T>(tile + (warp_row() + 16 * block) * kRowBytes + 16 * n * sizeof(T), kRowBytes);
      multiply_add<T>(sums[2 * n], band[block], rows[0], rows[1]);
      multiply_add<T>(sums[2 * n + 1], band[block], rows[2], rows[3]);
    }
    float zero = 0;
#pragma unroll
    for (int i = 0; i < kSlab / 2; ++i) zero += sums[i / 4][i % 4] * 0;
    return __all_sync(~0u, zero == 0) ? sums : multiply_tap_by_tap(band, tile, shift);
  }

  // The band's zeros would spread a NaN or an infinity beyond its window, so a warp that meets one does without mma.
  __device__ Sums multiply_tap_by_tap(const Pack<Block<T>, kBlocks>& band, uint32_t tile, int shift) const {
    Sums sums = {};
#pragma unroll 1
    for (int column = 0; column < 16 * kBlocks; ++column) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Pair<T> pair = {};
#pragma unroll
        for (int i = 0; i < 2 * kBlocks; ++i) {
          const Pair<T> candidate = band[i / 2][i % 2 * 2 + half];
          pair = generate<sizeof(T) / 2>([&](int n) { return i == column / 8 ? +candidate[n] : +pair[n]; });
        }
        const auto both = widen<T, 2>(pair);
        const float tap = __shfl_sync(~0u, column % 2 ? +both[1] : +both[0], column % 8 / 2, 4);
        if (uint32_t(column - shift - band_row(half)) >= a_.taps) continue;
#pragma unroll
        for (int n = 0; n < kSlab / 8; ++n) {
          const auto x = widen<T, 2>(load_shared<Pair<T>>(pair_at(tile + (warp_row() + column) * kRowBytes, n)));
          sums[n][2 * half] += tap * x[0], sums[n][2 * half + 1] += tap * x[1];
        }
      }
    }
    return sums;
  }

  // The results pass through the warp's rows of a tile that is no longer read, so that they leave in whole lines.
  __device__ void store_rows(const Sums& sums, uint32_t tile, T* array, int64_t rows, Span live, int slab) const {
#pragma unroll
    for (int i = 0; i < kSlab / 4; ++i) {
      const uint32_t to = pair_at(tile + (warp_row() + band_row(i % 2)) * kRowBytes, i / 2);
      store_shared(to, narrow<T, 2>({sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]}));
    }
    __syncwarp();
    const int column = lane() % 8 * kPiece, row = warp_row() + lane() / 8;
    const int begin = clamp(live.begin - first_, kChunk) - row, end = clamp(live.end - first_, kChunk) - row;
    const int existing = slab + column < a_.depth ? clamp(rows - first_, kChunk) - row : 0;
    T* to = array + (item_ * rows + first_ + row) * a_.channels() + (head_ * a_.depth + slab + column);
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
      const auto words =
          i >= begin && i < end ? load_shared<Words<4>>(tile + (row + i) * kRowBytes + column * sizeof(T)) : Words<4>{};
      if (i < existing) store_stored<kPiece>(to + int64_t(i) * a_.channels(), bit_cast<Stored<T, kPiece>>(words));
    }
  }

  const Arguments<T>& a_;
  const int head_;
  const uint32_t item_;
  const int64_t first_;
  const Bounds bounds_;
};

template <class T, int kBlocks>
class Forward : Chunk<T, kBlocks> {
  using B = Chunk<T, kBlocks>;
  using B::a_, B::bounds_, B::first_, B::kSlab;

 public:
  static constexpr int kThreads = 2 * kChunk, kRows = kChunk + B::kHalo, kSharedBytes = kRows * kRowBytes,
                       kResident = kBlocks > 3      ? 2
                                   : sizeof(T) == 2 ? 4
                                                    : 3;

  __device__ explicit Forward(const Arguments<T>& a) : B(a) {}

  __device__ void run(uint32_t tile) const {
    const auto request = [&](int slab) {
      B::template request_rows<kRows, kThreads>(tile, a_.x, a_.inputs, bounds_.inputs, first_ - a_.padding, slab);
    };
    request(0);
    const auto band = B::fragments(B::normalised_band(first_), first_);
    for (int slab = 0; slab < a_.depth; slab += kSlab) {
      if (slab > 0) __syncthreads(), request(slab);
      wait_for_copies();
      __syncthreads();
      const auto sums = B::multiply(band, tile, 0);
      __syncthreads();
      B::store_rows(sums, tile, a_.y, a_.steps, bounds_.outputs, slab);
    }
  }
};

// The chunk's rows of d_x need the filters of a few more steps, so there are a few more warps. Their bands meet in
// shared memory, to be read transposed. A warp's steps start at `first_step_` + its row, and the columns of its band
// at the chunk's row + its row − kHalo.
template <class T, int kBlocks>
class Backward : Chunk<T, kBlocks> {
  using B = Chunk<T, kBlocks>;
  using Band = typename B::Band;
  using B::a_, B::bounds_, B::first_, B::kHalo, B::kSlab;
  static constexpr int kSteps = kChunk + kHalo, kInputs = kSteps + kHalo, kBandBytes = 16 * kBlocks * sizeof(T) + 16;

 public:
  static constexpr int kThreads = 2 * kSteps, kSharedBytes = (kSteps + kInputs) * kRowBytes + kSteps * kBandBytes,
                       kResident = kBlocks > 3                      ? 1
                                   : kBlocks == 2 && sizeof(T) == 2 ? 3
                                                                    : 2;

  __device__ explicit Backward(const Arguments<T>& a) : B(a), first_step_(first_ + a.padding - kHalo) {}

  __device__ void run(uint32_t d_y) const {
    const uint32_t x = d_y + kSteps * kRowBytes, bands = x + kInputs * kRowBytes;
    request(d_y, x, 0);
    const Band normalised = B::normalised_band(first_step_);
    share_band(B::fragments(normalised, first_step_), bands);

    // The filters' gradient first, so that its registers are free for that of x. With several slabs d_y is read twice.
    Band gradient = {};
    for (int slab = 0; slab < a_.depth; slab += kSlab) {
      if (slab > 0) __syncthreads(), request(d_y, x, slab);
      wait_for_copies();
      __syncthreads();
      correlate(gradient, d_y, x);
    }
    B::filter(first_step_, 0).pull_back(normalised[0].at, gradient[0].at);
    B::filter(first_step_, 1).pull_back(normalised[1].at, gradient[1].at);
    a_.dynamic ? store_each_step(gradient) : store_sum_of_steps(gradient, x);

    const int last = (a_.depth - 1) / kSlab * kSlab;
    for (int slab = last; slab >= 0; slab -= kSlab) {
      __syncthreads();
      if (slab < last) request_d_y(d_y, slab), wait_for_copies(), __syncthreads();
      if (warp_row() >= kChunk) continue;
      const auto sums = B::multiply(transposed_band(bands), d_y, kHalo + 1 - a_.taps);
      B::store_rows(sums, x, a_.d_x, a_.inputs, bounds_.inputs, slab);
    }
  }

 private:
  __device__ void request_d_y(uint32_t d_y, int slab) const {
    const Span real = needed(bounds_.outputs, a_.taps - 1 - a_.padding);
    B::template request_rows<kSteps, kThreads>(d_y, a_.d_y, a_.steps, real, first_step_, slab);
  }

  __device__ void request(uint32_t d_y, uint32_t x, int slab) const {
    request_d_y(d_y, slab);
    B::template request_rows<kInputs, kThreads>(x, a_.x, a_.inputs, needed(bounds_.inputs, a_.padding), first_ - kHalo,
                                                slab);
  }

  // The real rows within a filter's reach of the chunk.
  __device__ Span needed(Span real, int before) const {
    return real.within({first_ - before, first_ - before + kChunk + a_.taps - 1});
  }

  __device__ void share_band(const Pack<Block<T>, kBlocks>& band, uint32_t bands) const {
#pragma unroll
    for (int i = 0; i < 4 * kBlocks; ++i) {
      store_shared(B::pair_at(bands + (warp_row() + B::band_row(i % 2)) * kBandBytes, i / 2), band[i / 4][i % 4]);
    }
  }

  __device__ Pack<Block<T>, kBlocks> transposed_band(uint32_t bands) const {
    return generate<kBlocks>([&](int block) {
      const auto m = load_transposed<T>(
          bands + (warp_row() + 16 * block) * kBandBytes + (kHalo - 16 * block) * sizeof(T), kBandBytes);
      return Block<T>{m[0], m[2], m[1], m[3]};
    });
  }

  // d_y · xᵀ, of which the band is the filters' gradient.
  __device__ void correlate(Band& gradient, uint32_t d_y, uint32_t x) const {
#pragma unroll
    for (int byte = 0; byte < kSlabBytes; byte += 32) {
      const auto upstream = load_matrices(matrices_at(d_y + warp_row() * kRowBytes + byte, kRowBytes));
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const auto rows = load_matrices(matrices_at(x + (warp_row() + 16 * block) * kRowBytes + byte, kRowBytes));
#pragma unroll
        for (int n = 0; n < 2; ++n) {
          const auto at = [&](int i) -> float& { return gradient[i / 2][4 * block + 2 * n + i % 2]; };
          auto dots = generate<4>([&](int i) { return at(i); });
          mma<T, sizeof(T) == 4>(dots, upstream, rows[n], rows[n + 2]);
          at(0) = dots[0], at(1) = dots[1], at(2) = dots[2], at(3) = dots[3];
        }
      }
    }
  }

  // Calls put(row, tap, gradient) for those of the warp's steps that are the chunk's own, and under `rows` in it.
  template <class Put>
  __device__ void each_own(const Band& gradient, int rows, Put put) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t row = a_.padding - kHalo + warp_row() + B::band_row(half), count = row < rows ? a_.taps : 0;
      typename B::Taps{B::band_row(half)}.each([&](int slot, int k) {
        if (uint32_t(k) < count) put(row, k, gradient[half][slot]);
      });
    }
  }

  __device__ void store_each_step(const Band& gradient) const {
    T* first = a_.d_weights + B::dynamic_offset(first_);
    const int64_t stride = a_.heads * a_.taps;
    each_own(gradient, B::clamp(a_.steps - first_, kChunk),
             [&](int row, int k, float d) { (first + row * stride)[k] = narrow<T>(d); });
  }

  __device__ void store_sum_of_steps(const Band& gradient, uint32_t free_tile) const {
    constexpr int kStride = 4 * (kHalo + 1);
    static_assert(kChunk == 128);
    __syncthreads();
    each_own(gradient, kChunk, [&](int row, int k, float d) { store_shared(free_tile + row * kStride + 4 * k, d); });
    __syncthreads();
    for (int k = threadIdx.x / 32; k < a_.taps; k += kThreads / 32) {
      const auto part = [&](int row) { return load_shared<float>(free_tile + (row + lane()) * kStride + 4 * k); };
      const float sum = sum_lanes(part(0) + part(32) + part(64) + part(96), 32);
      if (lane() == 0) a_.d_parts[int64_t(blockIdx.x) * a_.taps + k] = sum;
    }
  }

  const int64_t first_step_;
};

template <class Direction, class T>
__global__ __launch_bounds__(Direction::kThreads,
                             Direction::kResident) void banded(const __grid_constant__ Arguments<T> a) {
  extern __shared__ __align__(16) uint8_t memory[];
  Direction(a).run(shared_address(memory));
}

template <class T, bool kBackward, int kBlocks>
Failure launch_blocks(const Arguments<T>& a, const Plan& plan, Stream stream) {
  using D = std::conditional_t<kBackward, Backward<T, kBlocks>, Forward<T, kBlocks>>;
  return launch(banded<D, T>, {a.items() * plan.chunks * a.heads, D::kThreads, D::kSharedBytes}, stream, a);
}

}  // namespace

template <class T, bool kBackward>
Failure launch_banded(const Arguments<T>& a, const Plan& plan, Stream stream) {
  constexpr int kMostBlocks = most_banded_taps(sizeof(T)) / 16 + 1;
  const auto with = a.taps <= 17   ? launch_blocks<T, kBackward, 2>
                    : a.taps <= 33 ? launch_blocks<T, kBackward, 3>
                                   : launch_blocks<T, kBackward, kMostBlocks>;
  return with(a, plan, stream);
}

JAXGRAD_LAUNCH(launch_banded, float) JAXGRAD_LAUNCH(launch_banded, BFloat16) JAXGRAD_LAUNCH(launch_banded, Half)

}  // namespace jaxgrad::conv
