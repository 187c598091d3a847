// The CPU's sweep over a band of sequences, compiled once for each instruction set.
#pragma once

#include "common/cpu/isa.h"
#include "rnn/sweep.h"

namespace jaxgrad::rnn::cpu {

using namespace jaxgrad::cpu;

// The packed weights are [strip][depth][kStrip columns]. A strip is as wide as the registers allow for 6 sequences.
template <Isa kIsa, class T>
inline constexpr int kStrip = (kIsa == Isa::kAvx512 ? 4 : 2) * vector_bytes(kIsa) / sizeof(T);

// Some sequences of one layer, which one thread takes through all steps, and its working memory.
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

template <Isa kIsa, class Cell, class T, bool kBackward>
void sweep_band(const Arguments<T, kBackward>& a, const Band<T>& band);

}  // namespace jaxgrad::rnn::cpu
