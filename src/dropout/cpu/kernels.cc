#include "common/cpu/simd.h"
#include "dropout/launch.h"

namespace jaxgrad::dropout {
namespace {

// Draws a batch of blocks and then applies it, as two loops that the compiler vectorises.
template <class T>
void drop_contiguous(const Seed seed, T scale, uint64_t position, const T* x, T* y, int64_t length) {
  constexpr int kBlocks = 64;
  uint32_t bits[4 * kBlocks];
  while (length > 0) {
    const int skipped = position % 4, count = lesser<int64_t>(length, 4 * kBlocks - skipped);
    for (int i = 0; i < ceil_div(skipped + count, 4); ++i) {
      const RandomBlock block = philox(seed, position / 4 + i);
      for (int word = 0; word < 4; ++word) bits[4 * i + word] = block.words[word];
    }
    for (int i = 0; i < count; ++i) {
      const T scaled = x[i] * scale;
      y[i] = keeps(seed, bits[skipped + i]) ? scaled : 0;
    }
    position += count, x += count, y += count, length -= count;
  }
}

}  // namespace

template <cpu::Isa, class T>
JAXGRAD_ISA_ENTRY void drop_range(const Arguments<T>& a, int64_t begin, int64_t end) {
  while (begin < end) {
    const Run run = a.run_from(begin);
    const int64_t length = lesser(run.length, end - begin);
    const Seed& seed = a.dropout.seeds[run.group];
    const T scale = a.dropout.scales[run.group];
    if (run.stride == 1) {
      drop_contiguous(seed, scale, run.position, a.x + begin, a.y + begin, length);
    } else {
      DropoutMask mask(seed);
      for (int64_t i = 0; i < length; ++i)
        a.y[begin + i] = mask.keeps(run.position + i * run.stride) ? a.x[begin + i] * scale : 0;
    }
    begin += length;
  }
}

template void drop_range<cpu::kIsa>(const Arguments<float>&, int64_t, int64_t);
template void drop_range<cpu::kIsa>(const Arguments<double>&, int64_t, int64_t);

}  // namespace jaxgrad::dropout
