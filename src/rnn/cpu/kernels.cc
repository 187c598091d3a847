#include "rnn/cpu/kernels.h"

#include "rnn/cpu/products.h"

namespace jaxgrad::rnn::cpu {
namespace {

template <class Storage>
struct Lanes : Simd<Storage> {
  using T = Storage;
  using V = typename Simd<T>::V;
  using Fetched = V;

  static JAXGRAD_INLINE V fetch(const T* from) { return Simd<T>::load(from); }
  static JAXGRAD_INLINE V widen(V x) { return x; }
  template <class X>
  static JAXGRAD_INLINE X now(X x) {
    return x;
  }
  // These kernels stand in for float16's too. Python saturates what it narrows.
  static constexpr float kSavedScale = kHalfSavedScale;
  static JAXGRAD_INLINE V saturate(V x) { return x; }
};

template <class Cell, class T, bool kBackward>
class BandSweep {
  using L = Lanes<T>;
  using V = typename L::V;
  using Units = Sweep<Cell, L, kBackward>;

 public:
  BandSweep(const Arguments<T, kBackward>& a, const Band<T>& band) : a_(a), band_(band), hidden_(a.shape.hidden) {}

  void multiply(int64_t pass, Share share) const {
    if (is_dense()) return Products<T>::dense(band_, pass, share);
    const int width = Cell::kGates * hidden_;
    const T* weights = a_.weights + band_.layer * hidden_ * width;
    for (int i = 0; i < band_.count; ++i) {
      const int *rows = active(i) + 1, count = active(i)[0];
      if constexpr (kBackward) {
        const int first = share.begin(count);
        Products<T>::dot_rows(weights, width, rows + first, share.end(count) - first, sent(i), sums(i));
      } else {
        Products<T>::combine_rows(weights, width, rows, count, sent(i), sums(i), pass, share);
      }
    }
  }

  void advance(int64_t pass) const {
    for (int i = 0; i < band_.count; ++i) {
      advance(pass, i);
      if (always_dense() || pass == a_.shape.steps) continue;
      list_active(pass + 1, i);
      if (kBackward) std::memset(sums(i), 0, hidden_ * sizeof(T));  // for the rows that are not listed
    }
  }

 private:
  bool always_dense() const { return band_.packed && !Cell::kSparse; }

  // A streamed row costs about four of the dense product's, which also reads every weight once.
  bool is_dense() const {
    if (always_dense()) return true;
    int64_t rows = 0;
    for (int i = 0; i < band_.count; ++i) rows += active(i)[0];
    return band_.packed && 4 * rows > int64_t(band_.count + 4) * hidden_;
  }

  // The row of a pass's step, or -1 if it has none.
  int64_t row(int64_t pass, int i) const {
    const int64_t step = pass - Units::kFirstStepPass;
    return step >= 0 && step < a_.shape.steps ? Walk(a_.shape, band_.layer, band_.first + i, kBackward).row(step) : -1;
  }

  T* sent(int i) const { return band_.sent + i * band_.depth; }
  T* sums(int i) const { return band_.sums + i * band_.padded_columns; }
  int* active(int i) const { return band_.active + i * (hidden_ + 1); }

  void advance(int64_t pass, int i) const {
    const int64_t sequence = a_.shape.sequence(band_.layer, band_.first + i), at = row(pass, i);
    for (int unit = 0; unit < hidden_; unit += L::kCount) {
      run_pass<Units>(a_, {band_.layer, sequence, at, unit}, pass > 0 ? sums(i) : nullptr, sent(i));
    }
  }

  // Lists the rows of the weights that matter: forward those of units that fired, and backward those of units whose
  // gradient reaches anything.
  void list_active(int64_t pass, int i) const {
    int *list = active(i) + 1, count = 0;
    const int64_t at = row(pass, i);
    for (int unit = 0; unit < hidden_; unit += L::kCount) {
      V matters = V{} + 1;
      if constexpr (Cell::kSparse && kBackward) {
        if (at >= 0) {
          Units units;
          units.load_parameters(a_, band_.layer, unit), units.fetch(a_, {a_.shape, at, unit}), units.prepare();
          matters = units.needs_sums();
        }
      } else if constexpr (Cell::kSparse) {
        matters = L::load(sent(i) + unit);
      }
      for (int lane = 0; lane < L::kCount; ++lane) list[count] = unit + lane, count += matters[lane] != 0;
    }
    active(i)[0] = count;
  }

  const Arguments<T, kBackward> a_;
  const Band<T> band_;
  const int hidden_;
};

}  // namespace

template <Isa kIsa, class Cell, class T, bool kBackward>
JAXGRAD_ISA_ENTRY void Phases<kIsa, Cell, T, kBackward>::multiply(const Arguments<T, kBackward>& a, const Band<T>& band,
                                                                  int64_t pass, Share share) {
  BandSweep<Cell, T, kBackward>(a, band).multiply(pass, share);
}

template <Isa kIsa, class Cell, class T, bool kBackward>
JAXGRAD_ISA_ENTRY void Phases<kIsa, Cell, T, kBackward>::advance(const Arguments<T, kBackward>& a, const Band<T>& band,
                                                                 int64_t pass) {
  BandSweep<Cell, T, kBackward>(a, band).advance(pass);
}

#define JAXGRAD_INSTANTIATE_TYPE(Cell, T)       \
  template struct Phases<kIsa, Cell, T, false>; \
  template struct Phases<kIsa, Cell, T, true>;
#define JAXGRAD_INSTANTIATE(Cell) JAXGRAD_INSTANTIATE_TYPE(Cell, float) JAXGRAD_INSTANTIATE_TYPE(Cell, double)
JAXGRAD_CELLS(JAXGRAD_INSTANTIATE)

}  // namespace jaxgrad::rnn::cpu
