// The generator behind every dropout mask: Philox4x32-7 (Salmon et al., SC 2011), indexed by an element's position.
// Seven rounds pass BigCrush, and ten would make 16-bit dropout slower than memory.
// jaxgrad/reference/dropout.py gives the same bits in plain JAX.
#pragma once

#include "common/scalar.h"

namespace jaxgrad {

// Three uint32 in a buffer. An element is kept if the upper 31 of its bits are at least the threshold.
struct Seed {
  uint32_t key[2], threshold;
};

// The bits of positions 4 · index to 4 · index + 3.
struct RandomBlock {
  uint32_t words[4];
};

JAXGRAD_INLINE RandomBlock philox(const Seed& seed, uint64_t index) {
  uint32_t a = index, b = index >> 32, c = 0, d = 0;
  JAXGRAD_UNROLL
  for (uint32_t round = 0; round < 7; ++round) {
    const uint64_t first = uint64_t(a) * 0xd2511f53u, second = uint64_t(c) * 0xcd9e8d57u;
    a = uint32_t(second >> 32) ^ b ^ (seed.key[0] + round * 0x9e3779b9u), b = second;
    c = uint32_t(first >> 32) ^ d ^ (seed.key[1] + round * 0xbb67ae85u), d = first;
  }
  return {{a, b, c, d}};
}

JAXGRAD_INLINE bool keeps(const Seed& seed, uint32_t bits) { return bits >> 1 >= seed.threshold; }

// The mask at any position. Neighbouring positions share their block.
class DropoutMask {
 public:
  JAXGRAD_INLINE explicit DropoutMask(const Seed& seed) : seed_(seed) {}

  JAXGRAD_INLINE bool keeps(uint64_t position) {
    if (position / 4 != index_) {
      const RandomBlock block = philox(seed_, index_ = position / 4);
      kept_ = 0;
      JAXGRAD_UNROLL
      for (int i = 0; i < 4; ++i) kept_ |= jaxgrad::keeps(seed_, block.words[i]) << i;
    }
    return kept_ >> position % 4 & 1;
  }

 private:
  Seed seed_;
  uint64_t index_ = UINT64_MAX;
  uint32_t kept_ = 0;
};

// A position travels as two uint32, since JAX may have no 64-bit integers.
struct Position {
  uint32_t low, high;

  JAXGRAD_INLINE uint64_t value() const { return uint64_t(high) << 32 | low; }
};

// The dropout of an op whose buffers lead with (group, batch).
template <class Real>
struct Dropout {
  const Seed* seeds;       // [group], or null without dropout
  const Real* scales;      // [group]
  const Position* starts;  // [group, batch]: the position of each item's first element
};

}  // namespace jaxgrad
