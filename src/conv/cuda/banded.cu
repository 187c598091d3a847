// The banded schedule: one pass each way, for 16-bit types. A block takes one head through one chunk of steps, and each
// warp's 16 steps are a small banded matrix times a window of rows, on the tensor cores.
#include "common/cuda/launch.cuh"
#include "common/cuda/ptx.cuh"
#include "conv/filter.h"
#include "conv/launch.h"

namespace jaxgrad::conv {
namespace {

using namespace cuda;

constexpr int kBlock = kChunk / 16 * 32;
constexpr int kSlab = 64;              // channels at a time
constexpr int kRowStride = kSlab + 8;  // the padding keeps ldmatrix off its own banks

// Sizes and byte offsets in shared memory.
struct Layout {
  int window;  // rows that a warp reads: 15 + taps, rounded up to 16
  int tile_rows, band_stride, filter_rows, filter_stride;
  int inputs_at, band_at, filters_at, gradients_at, bytes;
  uint32_t inverse_taps;

  Layout(int taps, bool backward)
      : window(round_up(15 + taps, 16)),
        tile_rows(kChunk - 16 + window),
        band_stride(window + 8),
        filter_rows(backward ? kChunk + taps - 1 : kChunk),
        filter_stride(taps | 1),
        inputs_at(tile_rows * kRowStride * 2),
        band_at(inputs_at * (1 + backward)),
        filters_at(band_at + kChunk * band_stride * 2),
        gradients_at(filters_at + filter_rows * filter_stride * 4),
        bytes(gradients_at + backward * kChunk * filter_stride * 4),
        inverse_taps((1 << 20) / taps + 1) {}
};

template <class T>
__device__ __noinline__ float exact_sum(const T* band, const T* column, int taps) {
  float sum = 0;
  for (int k = 0; k < taps; ++k) sum += widen(band[k]) * widen(column[k * kRowStride]);
  return sum;
}

template <class T, bool kBackward>
class Chunk {
 public:
  __device__ Chunk(const Arguments<T>& a, const Layout& layout, uint8_t* memory)
      : a_(a),
        layout_(layout),
        head_(blockIdx.x % a.heads),
        item_(blockIdx.x / a.heads / uint32_t(a.chunks())),
        first_((blockIdx.x / a.heads - item_ * a.chunks()) * kChunk),
        pass_(a, item_, kBackward),
        tile_(reinterpret_cast<T*>(memory)),
        inputs_(reinterpret_cast<T*>(memory + layout.inputs_at)),
        band_(reinterpret_cast<T*>(memory + layout.band_at)),
        filters_(reinterpret_cast<float*>(memory + layout.filters_at)),
        gradients_(reinterpret_cast<float*>(memory + layout.gradients_at)) {}

  __device__ void run() const {
    for (int slab = 0; slab < a_.depth; slab += kSlab) {
      const int channel = head_ * a_.depth + slab, width = lesser(kSlab, a_.depth - slab);
      if (slab > 0) __syncthreads();
      request_rows(tile_, pass_.from + channel, pass_.readable, pass_.padding, width);
      if (kBackward)
        request_rows(inputs_, a_.x + item_ * a_.inputs * a_.channels() + channel, pass_.live, a_.padding, width);
      if (slab == 0) make_band();
      wait_for_copies();
      __syncthreads();
      if (kBackward) correlate(width, slab == 0);
      convolve(channel, width);
    }
    if (kBackward) pull_back_filters();
  }

 private:
  using Sums = Pack<Pack<float, 4>, kSlab / 8>;

  static __device__ int lane() { return threadIdx.x % 32; }
  static __device__ int warp_row() { return threadIdx.x / 32 * 16; }

  // The backward pass needs the filters of all the rows that it reads.
  __device__ int lead() const { return kBackward ? pass_.padding : 0; }
  __device__ bool is_output(int64_t step) const { return (kBackward ? pass_.readable : pass_.live).holds(step); }

  __device__ void request_rows(T* tile, const T* from, Span real, int padding, int width) const {
    const int column = threadIdx.x % 8 * 8;
    if (column >= width) return;
    for (int row = threadIdx.x / 8; row < layout_.tile_rows; row += kBlock / 8) {
      const int64_t step = first_ - padding + row;
      const uint32_t to = shared_address(tile + row * kRowStride + column);
      real.holds(step) ? copy_async(to, from + step * a_.channels() + column) : store_shared(to, Words<4>{});
    }
  }

  __device__ int row_of(int element) const { return element * layout_.inverse_taps >> 20; }

  __device__ void load_weights() const {
    constexpr int kAtOnce = 8;
    const int stride = a_.dynamic ? a_.heads * a_.taps : 0, count = layout_.filter_rows * a_.taps;
    const int64_t first = first_ - lead();
    const T* weights = a_.weights + head_ * a_.taps +
                       (a_.dynamic ? (item_ * a_.steps + first) * stride : item_ / a_.batch * a_.heads * a_.taps);
    for (int base = threadIdx.x; base < count; base += kAtOnce * kBlock) {
      const auto loaded = generate<kAtOnce>([&](int i) {
        const int element = base + i * kBlock, row = row_of(element);
        return element < count && is_output(first + row) ? weights[int64_t(row) * stride + (element - row * a_.taps)]
                                                         : T{};
      });
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int element = base + i * kBlock;
        if (element < count) filters_[element + row_of(element) * (layout_.filter_stride - a_.taps)] = widen(loaded[i]);
      }
    }
  }

  // Row r of the band holds, from column r % 16 on, the weights of the rows that result r reads.
  __device__ void make_band() const {
    for (int at = threadIdx.x * 8; at < kChunk * layout_.band_stride; at += kBlock * 8)
      store_shared(shared_address(band_ + at), Words<4>{});
    load_weights();
    __syncthreads();
    const int row = threadIdx.x;
    if (row >= layout_.filter_rows || !is_output(first_ - lead() + row)) return;
    const Filter<T> filter(a_, item_, first_ - lead() + row, head_);
    filter.normalise(filters_ + row * layout_.filter_stride);
    filter.drop(filters_ + row * layout_.filter_stride, [&](int k, float tap) {
      const uint32_t result = kBackward ? row + k - (a_.taps - 1) : row, read = kBackward ? row : row + k;
      if (result < kChunk) band_[result * layout_.band_stride + read - result / 16 * 16] = narrow<T>(tap);
    });
  }

  __device__ Sums multiply(int width) const {
    Sums sums = {};
    for (int k = 0; k < layout_.window; k += 16) {
      const auto band =
          load_matrices(shared_address(band_ + (warp_row() + lane() % 16) * layout_.band_stride + k + lane() / 16 * 8));
#pragma unroll
      for (int n = 0; n < kSlab / 16; ++n) {
        if (n * 16 >= width) break;
        const auto rows = load_transposed_matrices(
            shared_address(tile_ + (warp_row() + k + lane() % 16) * kRowStride + n * 16 + lane() / 16 * 8));
        mma<T>(sums[2 * n], band, rows[0], rows[1]), mma<T>(sums[2 * n + 1], band, rows[2], rows[3]);
      }
    }
    return sums;
  }

  // The band's zeros would spread a NaN or an infinity beyond its window. Such a warp does its sums again, tap by tap.
  __device__ void confine_non_finite(Sums& sums) const {
    float zero = 0;
#pragma unroll
    for (int i = 0; i < kSlab / 2; ++i) zero += sums[i / 4][i % 4] * 0;
    if (zero == 0) return;
#pragma unroll
    for (int i = 0; i < kSlab / 2; ++i) {
      const int row = warp_row() + lane() / 4 + i % 4 / 2 * 8, column = i / 4 * 8 + lane() % 4 * 2 + i % 2;
      sums[i / 4][i % 4] =
          exact_sum(band_ + row * layout_.band_stride + row % 16, tile_ + row * kRowStride + column, a_.taps);
    }
  }

  // The results pass through the tile, so that they leave in whole lines.
  __device__ void convolve(int channel, int width) const {
    Sums sums = multiply(width);
    confine_non_finite(sums);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kSlab / 4; ++i) {
      T* to = tile_ + (warp_row() + lane() / 4 + i % 2 * 8) * kRowStride + i / 2 * 8 + lane() % 4 * 2;
      store<2>(to, Pack<float, 2>{sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]});
    }
    __syncwarp();
    const int column = lane() % 8 * 8;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = warp_row() + i * 4 + lane() / 8;
      const auto words = load_shared<Words<4>>(shared_address(tile_ + row * kRowStride + column));
      if (first_ + row >= pass_.rows || column >= width) continue;
      store_stored<8>(pass_.to + (first_ + row) * a_.channels() + channel + column,
                      pass_.live.holds(first_ + row) ? words : Words<4>{});
    }
  }

  // d_y · xᵀ over the window, of which the band is the filters' gradient.
  __device__ void correlate(int width, bool is_first_slab) const {
    for (int n = 0; n < layout_.window; n += 16) {
      Pack<float, 4> dots[2] = {};
#pragma unroll
      for (int c = 0; c < kSlab; c += 16) {
        if (c >= width) break;
        const auto d_y = load_matrices(
            shared_address(tile_ + (lead() + warp_row() + lane() % 16) * kRowStride + c + lane() / 16 * 8));
        const auto x =
            load_matrices(shared_address(inputs_ + (warp_row() + n + lane() % 16) * kRowStride + c + lane() / 16 * 8));
        mma<T>(dots[0], d_y, x[0], x[2]), mma<T>(dots[1], d_y, x[1], x[3]);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = lane() / 4 + i % 4 / 2 * 8;
        const uint32_t tap = n + i / 4 * 8 + lane() % 4 * 2 + i % 2 - row;
        if (tap >= a_.taps) continue;
        float& gradient = gradients_[(warp_row() + row) * layout_.filter_stride + tap];
        gradient = is_first_slab ? dots[i / 4][i % 4] : gradient + dots[i / 4][i % 4];
      }
    }
  }

  __device__ void pull_back_filters() const {
    const int row = threadIdx.x, stride = layout_.filter_stride;
    if (row < kChunk && is_output(first_ + row)) {
      Filter<T>(a_, item_, first_ + row, head_)
          .pull_back(filters_ + (lead() + row) * stride, gradients_ + row * stride);
    }
    __syncthreads();
    const auto gradient = [&](int row, int k) { return is_output(first_ + row) ? gradients_[row * stride + k] : 0; };
    if (a_.dynamic) {
      T* to = a_.d_weights + ((item_ * a_.steps + first_) * a_.heads + head_) * a_.taps;
      const int count = lesser<int64_t>(kChunk, a_.steps - first_) * a_.taps;
      for (int element = threadIdx.x; element < count; element += kBlock) {
        const int row = row_of(element), k = element - row * a_.taps;
        to[int64_t(row) * a_.heads * a_.taps + k] = narrow<T>(gradient(row, k));
      }
      return;
    }
    for (int k = threadIdx.x / 32; k < a_.taps; k += kBlock / 32) {
      float sum = 0;
#pragma unroll
      for (int row = 0; row < kChunk; row += 32) sum += gradient(row + lane(), k);
#pragma unroll
      for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
      if (lane() == 0) a_.d_chunks[int64_t(blockIdx.x) * a_.taps + k] = sum;
    }
  }

  const Arguments<T>& a_;
  const Layout& layout_;
  const int head_;
  const int64_t item_, first_;
  const Pass<T> pass_;
  T *const tile_, *const inputs_, *const band_;
  float *const filters_, *const gradients_;
};

template <class T, bool kBackward>
__global__ __launch_bounds__(kBlock, 4) void banded(const __grid_constant__ Arguments<T> a,
                                                    const __grid_constant__ Layout layout) {
  extern __shared__ __align__(16) uint8_t memory[];
  Chunk<T, kBackward>(a, layout, memory).run();
}

}  // namespace

template <class T>
Failure launch_banded(const Arguments<T>& a, bool backward, Stream stream) {
  const Layout layout(a.taps, backward);
  return launch(backward ? banded<T, true> : banded<T, false>, {a.items() * a.chunks() * a.heads, kBlock, layout.bytes},
                stream, a, layout);
}

template Failure launch_banded(const Arguments<BFloat16>&, bool, Stream);
template Failure launch_banded(const Arguments<Half>&, bool, Stream);

}  // namespace jaxgrad::conv
