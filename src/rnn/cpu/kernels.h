// The two phases of a pass over a band of sequences, compiled once for each instruction set.
#pragma once

#include "common/cpu/isa.h"
#include "rnn/sweep.h"

namespace jaxgrad::rnn::cpu {

using namespace jaxgrad::cpu;

// The packed weights are [strip][depth][kStrip columns]. A strip is as wide as the registers allow for 6 sequences.
template <Isa kIsa, class T>
inline constexpr int kStrip = (kIsa == Isa::kAvx512 ? 4 : 2) * vector_bytes(kIsa) / sizeof(T);

// Some sequences of one layer that go through all steps together, and their working memory.
template <class T>
struct Band {
  int64_t layer, first;
  int count;
  int depth, columns, padded_columns;  // of the product
  const T* packed;                     // null where packing would not pay
  T* sent;                             // [count, depth]
  T* sums;                             // [count, padded_columns]
  int* active;                         // [count, hidden + 1]: a count, then the rows of the weights that matter
};

// One of several even parts of a product. How it is cut changes no bit of the result.
struct Share {
  int index, count;

  JAXGRAD_INLINE int begin(int64_t size) const { return size * index / count; }
  JAXGRAD_INLINE int end(int64_t size) const { return size * (index + 1) / count; }
};

// Every pass but the first multiplies, and then each advances the cells.
template <Isa kIsa, class Cell, class T, bool kBackward>
struct Phases {
  static void multiply(const Arguments<T, kBackward>& a, const Band<T>& band, int64_t pass, Share share);
  static void advance(const Arguments<T, kBackward>& a, const Band<T>& band, int64_t pass);
};

}  // namespace jaxgrad::rnn::cpu
