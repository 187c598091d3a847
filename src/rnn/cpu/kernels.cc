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
  static JAXGRAD_INLINE V finite(V x) { return x; }
};

template <class Cell, class T, bool kBackward>
class BandSweep {
  using L = Lanes<T>;
  using V = typename L::V;
  using Units = Sweep<Cell, L, kBackward>;

 public:
  BandSweep(const Arguments<T, kBackward>& a, const Band<T>& band) : a_(a), band_(band), hidden_(a.shape.hidden) {}

  void run() const {
    for (int64_t pass = 0; pass <= a_.shape.steps; ++pass) {
      if (pass > 0) multiply(pass);
      for (int i = 0; i < band_.count; ++i) advance(pass, i);
    }
  }

 private:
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
  int list_active(int64_t pass, int i) const {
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
    return active(i)[0] = count;
  }

  void multiply(int64_t pass) const {
    if (band_.packed && !Cell::kSparse) return Products<T>::dense(band_, pass);
    int64_t rows = 0;
    for (int i = 0; i < band_.count; ++i) rows += list_active(pass, i);
    // A streamed row costs about four of the dense product's, which also reads every weight once.
    if (band_.packed && 4 * rows > int64_t(band_.count + 4) * hidden_) return Products<T>::dense(band_, pass);

    const int width = Cell::kGates * hidden_;
    const T* weights = a_.weights + band_.layer * hidden_ * width;
    for (int i = 0; i < band_.count; ++i) {
      if constexpr (kBackward) {
        std::memset(sums(i), 0, hidden_ * sizeof(T));
        Products<T>::dot_rows(weights, width, active(i) + 1, active(i)[0], sent(i), sums(i));
      } else {
        Products<T>::combine_rows(weights, width, active(i) + 1, active(i)[0], sent(i), sums(i));
      }
    }
  }

  const Arguments<T, kBackward> a_;
  const Band<T> band_;
  const int hidden_;
};

}  // namespace

template <Isa, class Cell, class T, bool kBackward>
JAXGRAD_ISA_ENTRY void sweep_band(const Arguments<T, kBackward>& a, const Band<T>& band) {
  BandSweep<Cell, T, kBackward>(a, band).run();
}

#define JAXGRAD_INSTANTIATE_TYPE(Cell, T)                                                     \
  template void sweep_band<kIsa, Cell, T, false>(const Arguments<T, false>&, const Band<T>&); \
  template void sweep_band<kIsa, Cell, T, true>(const Arguments<T, true>&, const Band<T>&);
#define JAXGRAD_INSTANTIATE(Cell) JAXGRAD_INSTANTIATE_TYPE(Cell, float) JAXGRAD_INSTANTIATE_TYPE(Cell, double)
JAXGRAD_CELLS(JAXGRAD_INSTANTIATE)

}  // namespace jaxgrad::rnn::cpu
