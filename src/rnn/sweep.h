// A sweep takes a few units of one sequence through time: their loads, their cell, lengths and resets, their stores.
// It leaves one thing to the schedule: turning what all units sent into the next pass's sums, through the weights.
//
// T steps take T products and so T + 1 passes. The spare pass is a dead step: the forward sweep's first, which just
// sends the initial state, and the backward sweep's last, which just adds its sums to that state's gradient.
//
// A pass is fetch() or skip(), prepare(), step() and store(). They are apart so that a schedule can have the loads of
// later passes under way. Lanes supplies the storage type T, and the number type V with its functions.
#pragma once

#include "rnn/arguments.h"

namespace jaxgrad::rnn {

// Some units in one row of arrays shaped [row, planes, hidden].
struct At {
  int64_t row, offset;  // offset = row · hidden
  int unit, hidden;

  JAXGRAD_INLINE At(const Shape& shape, int64_t row, int unit)
      : row(row), offset(row * shape.hidden), unit(unit), hidden(shape.hidden) {}

  // Calls f with the address of each of N planes.
  template <int N, class U, class F>
  JAXGRAD_INLINE void each_plane(U* array, F f) const {
    U* first = array + unit + offset * N;
    JAXGRAD_UNROLL
    for (int i = 0; i < N; ++i) f(i, first + i * hidden);
  }
};

template <class Cell, bool kBackward>
struct SweepSizes {
  static constexpr int kSums = sums_a_unit(Cell::kGates, kBackward);
  static constexpr int kSent = sent_a_unit(Cell::kGates, kBackward);
  static constexpr int kCarried = Cell::kStates + (kBackward ? Cell::kLearned : 0);
  static constexpr int kFirstStepPass = kBackward ? 0 : 1;
};

template <class CellType, class LanesType, bool kIsBackward>
class SweepBase : public SweepSizes<CellType, kIsBackward> {
 public:
  using Cell = CellType;
  using Lanes = LanesType;
  using T = typename Lanes::T;
  using V = typename Lanes::V;
  using SweepSizes<Cell, kIsBackward>::kCarried;
  static constexpr bool kBackward = kIsBackward;

  V carry[kCarried] = {};

  JAXGRAD_INLINE void load_parameters(const SweepArguments<T>& a, int64_t layer, int unit) {
    load_planes<Cell::kParameters>(parameters_, a.parameters, {a.shape, layer, unit});
  }

  JAXGRAD_INLINE void start(const SweepArguments<T>& a, int64_t sequence, int unit) {
    clear(carry);
    load_planes<Cell::kStates>(carry, a.initial, {a.shape, sequence, unit});
  }

  JAXGRAD_INLINE void resume(const SweepArguments<T>& a, int64_t sequence, int unit) {
    load_planes<kCarried>(carry, a.carried, {a.shape, sequence, unit});
  }

  JAXGRAD_INLINE void suspend(const SweepArguments<T>& a, int64_t sequence, int unit) const {
    store_planes<kCarried>(a.carried, carry, {a.shape, sequence, unit});
  }

  JAXGRAD_INLINE void skip() { skipped_ = true; }

 protected:
  template <int N, class U>
  static JAXGRAD_INLINE void load_planes(V* to, const U* array, At at) {
    at.each_plane<N>(array, [&](int i, const U* from) { to[i] = Lanes::load(from); });
  }

  template <int N, class U>
  static JAXGRAD_INLINE void store_planes(U* array, const V* from, At at) {
    at.each_plane<N>(array, [&](int i, U* to) { Lanes::store(to, from[i]); });
  }

  template <int N>
  static JAXGRAD_INLINE void fetch_planes(typename Lanes::Fetched* to, const T* array, At at) {
    at.each_plane<N>(array, [&](int i, const T* from) { to[i] = Lanes::fetch(from); });
  }

  JAXGRAD_INLINE void fetch_options(const SweepArguments<T>& a, At at) {
    skipped_ = false;
    if (a.flags) fetched_flags_ = a.flags[at.row];
    if (a.zoneout) load_planes<1>(&fetched_zoneout_, a.zoneout, at);
  }

  template <class Step>
  JAXGRAD_INLINE void prepare_options(Step& step) {
    JAXGRAD_UNROLL
    for (int i = 0; i < Cell::kParameters; ++i) step.parameters[i] = parameters_[i];
    step.zoneout = Lanes::now(fetched_zoneout_);
    const uint32_t fetched = Lanes::now(fetched_flags_);
    flags_ = skipped_ ? uint32_t(kDead) : fetched;
  }

  template <int N>
  static JAXGRAD_INLINE void clear(V (&values)[N]) {
    JAXGRAD_UNROLL
    for (int i = 0; i < N; ++i) values[i] = V{};
  }

  // A choice, where a product with 0 would let NaN through.
  static JAXGRAD_INLINE V zero_if(bool condition, V x) { return condition ? V{} : x; }

  template <int N>
  JAXGRAD_INLINE void store_unless_dead(T* array, const V* from, At at) const {
    at.each_plane<N>(array, [&](int i, T* to) { Lanes::store(to, zero_if(dead(), from[i])); });
  }

  JAXGRAD_INLINE bool dead() const { return flags_ & kDead; }
  JAXGRAD_INLINE bool clears() const { return flags_ & kClear; }

 private:
  V parameters_[Cell::kParameters] = {};
  V fetched_zoneout_ = V{} + 1;
  // Only loads write what is fetched. A value from elsewhere would need a copy, which waits for the loads.
  uint32_t fetched_flags_ = 0, flags_;
  bool skipped_ = true;
};

template <class Cell, class Lanes>
class ForwardSweep : public SweepBase<Cell, Lanes, false> {
  using Base = SweepBase<Cell, Lanes, false>;

 public:
  using V = typename Lanes::V;
  using Arguments = ForwardArguments<typename Lanes::T>;
  using Base::carry;

  // Calls f(array, planes) for each [row, planes, hidden] array that fetch() reads.
  template <class F>
  static JAXGRAD_INLINE void each_input(const Arguments& a, F f) {
    f(a.input, Cell::kGates), f(a.zoneout, 1);
  }

  JAXGRAD_INLINE void fetch(const Arguments& a, At at) {
    Base::template fetch_planes<Cell::kGates>(input_, a.input, at);
    this->fetch_options(a, at);
  }

  JAXGRAD_INLINE void prepare() {
    this->prepare_options(step_);
    JAXGRAD_UNROLL
    for (int g = 0; g < Cell::kGates; ++g) step_.input[g] = Lanes::now(Lanes::widen(input_[g]) + step_.parameters[g]);
  }

  JAXGRAD_INLINE void step(const V* sums, V* sent) {
    JAXGRAD_UNROLL
    for (int g = 0; g < Cell::kGates; ++g) step_.recurrent[g] = Base::zero_if(this->clears(), sums[g]);
    JAXGRAD_UNROLL
    for (int i = 0; i < Cell::kStates; ++i) step_.state[i] = carry[i] = Base::zero_if(this->clears(), carry[i]);
    previous_ = carry[0];

    Cell::template forward<Lanes>(step_);

    JAXGRAD_UNROLL
    for (int i = 0; i < Cell::kStates; ++i) carry[i] = this->dead() ? carry[i] : step_.state[i];
    sent[0] = carry[0];
  }

  // The backward pass discards what it makes of a dead step's `saved`.
  JAXGRAD_INLINE void store(const Arguments& a, At at) const {
    JAXGRAD_UNROLL
    for (int i = 0; i < Cell::kOutputs; ++i) this->template store_unless_dead<1>(a.outputs[i], &step_.outputs[i], at);
    if (!a.saved) return;
    Base::template store_planes<Cell::kSaved>(a.saved, step_.saved, at);
    this->template store_unless_dead<1>(a.previous, &previous_, at);
  }

 private:
  typename Lanes::Fetched input_[Cell::kGates] = {};
  ForwardStep<Cell, V> step_;
  V previous_;
};

template <class Cell, class Lanes>
class BackwardSweep : public SweepBase<Cell, Lanes, true> {
  using Base = SweepBase<Cell, Lanes, true>;

 public:
  using V = typename Lanes::V;
  using Arguments = BackwardArguments<typename Lanes::T>;
  using Base::carry;

  template <class F>
  static JAXGRAD_INLINE void each_input(const Arguments& a, F f) {
    f(a.saved, Cell::kSaved), f(a.previous, Cell::kReadsPrevious), f(a.zoneout, 1);
    JAXGRAD_UNROLL
    for (int i = 0; i < Cell::kOutputs; ++i) f(a.d_outputs[i], 1);
  }

  JAXGRAD_INLINE void fetch(const Arguments& a, At at) {
    Base::template fetch_planes<Cell::kSaved>(saved_, a.saved, at);
    if (Cell::kReadsPrevious) Base::template fetch_planes<1>(&previous_, a.previous, at);
    JAXGRAD_UNROLL
    for (int i = 0; i < Cell::kOutputs; ++i) {
      if (a.d_outputs[i]) Base::template fetch_planes<1>(&d_outputs_[i], a.d_outputs[i], at);
    }
    this->fetch_options(a, at);
  }

  JAXGRAD_INLINE void prepare() {
    this->prepare_options(step_);
    JAXGRAD_UNROLL
    for (int i = 0; i < Cell::kSaved; ++i) step_.saved[i] = Lanes::now(Lanes::widen(saved_[i]));
    JAXGRAD_UNROLL
    for (int i = 0; i < Cell::kOutputs; ++i) step_.d_outputs[i] = Lanes::now(Lanes::widen(d_outputs_[i]));
    if (Cell::kReadsPrevious) step_.previous = Lanes::now(Lanes::widen(previous_));
    Cell::template linearise<Lanes>(step_);
  }

  // For sparse cells: zero where the prepared step ignores its sums.
  JAXGRAD_INLINE V needs_sums() const { return this->dead() ? V{} + 1 : Cell::template needs_feedback<Lanes>(step_); }

  JAXGRAD_INLINE void step(const V* sums, V* sent) {
    carry[0] = carry[0] + sums[0];
    JAXGRAD_UNROLL
    for (int i = 0; i < Cell::kStates; ++i) step_.d_state[i] = carry[i];

    Cell::template backward<Lanes>(step_);

    JAXGRAD_UNROLL
    for (int g = 0; g < Cell::kGates; ++g)
      sent[g] = Base::zero_if(this->dead() || this->clears(), step_.d_recurrent[g]);
  }

  // Updates the carry. Apart from step(), since nothing waits for it.
  JAXGRAD_INLINE void settle() {
    if (this->dead()) return;
    JAXGRAD_UNROLL
    for (int i = 0; i < Cell::kStates; ++i) carry[i] = Base::zero_if(this->clears(), step_.d_state[i]);
    JAXGRAD_UNROLL
    for (int i = 0; i < Cell::kLearned; ++i)
      carry[Cell::kStates + i] = carry[Cell::kStates + i] + step_.d_parameters[i];
  }

  JAXGRAD_INLINE void store(const Arguments& a, At at) const {
    this->template store_unless_dead<Cell::kGates>(a.d_input, step_.d_input, at);
    if (Cell::kSplitGradient) this->template store_unless_dead<Cell::kGates>(a.d_recurrent, step_.d_recurrent, at);
  }

 private:
  typename Lanes::Fetched saved_[Cell::kSaved]{}, previous_{}, d_outputs_[Cell::kOutputs]{};
  BackwardStep<Cell, V> step_;
};

template <class Cell, class Lanes, bool kBackward>
using Sweep = std::conditional_t<kBackward, BackwardSweep<Cell, Lanes>, ForwardSweep<Cell, Lanes>>;

template <class T, bool kBackward>
using Arguments = std::conditional_t<kBackward, BackwardArguments<T>, ForwardArguments<T>>;

struct Place {
  int64_t layer, sequence;
  int64_t row;  // negative in the spare pass
  int unit;
};

// A whole pass, for schedules that keep the carry in memory. Both arrays are the sequence's; pass 0 has no sums.
template <class Units>
JAXGRAD_INLINE void run_pass(const typename Units::Arguments& a, Place at, const Wide<typename Units::T>* all_sums,
                             typename Units::T* all_sent) {
  Units units;
  typename Units::V sums[Units::kSums] = {}, sent[Units::kSent];
  all_sums ? units.resume(a, at.sequence, at.unit) : units.start(a, at.sequence, at.unit);
  JAXGRAD_UNROLL
  for (int i = 0; i < Units::kSums; ++i) {
    if (all_sums) sums[i] = Units::Lanes::load(all_sums + i * a.shape.hidden + at.unit);
  }

  units.load_parameters(a, at.layer, at.unit);
  at.row >= 0 ? units.fetch(a, {a.shape, at.row, at.unit}) : units.skip();
  units.prepare();
  units.step(sums, sent);
  if constexpr (Units::kBackward) units.settle();
  if (at.row >= 0) units.store(a, {a.shape, at.row, at.unit});

  units.suspend(a, at.sequence, at.unit);
  JAXGRAD_UNROLL
  for (int i = 0; i < Units::kSent; ++i) Units::Lanes::store(all_sent + i * a.shape.hidden + at.unit, sent[i]);
}

}  // namespace jaxgrad::rnn
