// A sweep takes a few units of one sequence through time: their loads, their cell, lengths and resets, their stores.
// It leaves one thing to the schedule: turning what all units sent into the next pass's sums, through the weights.
//
// T steps take T products and so T + 1 passes. The spare pass is a dead step: the forward sweep's first, which just
// sends the initial state, and the backward sweep's last, which just adds its sums to that state's gradient.
//
// A traced step may have several stages, and then takes a pass for each.
//
// A pass is fetch() or skip(), prepare(), step(), settle() and store(). They are apart so that a schedule can have the
// loads of later passes under way. Lanes supplies the storage type T, and the number type V with its functions.
#pragma once

#include "rnn/arguments.h"
#include "rnn/plan.h"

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

// What a schedule knows of a sweep.
template <bool kIsBackward, int kSumsAUnit, int kSentAUnit, int kCarriedAUnit, int kStagesAStep = 1,
          int kTotalsAtOnce = 0>
struct SweepSizes {
  static constexpr bool kBackward = kIsBackward;
  // A unit gets so many sums from the product at each pass, and sends so many values into the next.
  static constexpr int kSums = kSumsAUnit, kSent = kSentAUnit;
  static constexpr int kCarried = kCarriedAUnit, kStages = kStagesAStep;
  static constexpr int kTotals = kTotalsAtOnce;  // the most sums over the units that a pass takes together
  static constexpr int kFirstStepPass = kBackward ? 0 : 1;

  static JAXGRAD_INLINE int stage_of(int pass) { return uint32_t(pass + kStages - kFirstStepPass) % kStages; }
  static JAXGRAD_INLINE bool ends_step(int pass) { return stage_of(pass) == kStages - 1; }
};

template <class Cell, bool kBackward>
struct CellSizes : SweepSizes<kBackward, kBackward ? 1 : Cell::kGates, kBackward ? Cell::kGates : 1,
                              Cell::kStates + (kBackward ? Cell::kLearned : 0)> {
  // Calls f(array, planes, bytes of an element) for each [row, planes, hidden] array that fetch() reads.
  template <class Arguments, class F>
  static JAXGRAD_INLINE constexpr void each_input(Arguments& a, F f) {
    if constexpr (kBackward) {
      f(a.saved, Cell::kSaved, sizeof(*a.saved)), f(a.previous, Cell::kReadsPrevious, sizeof(*a.previous));
      JAXGRAD_UNROLL
      for (int i = 0; i < Cell::kOutputs; ++i) f(a.d_outputs[i], 1, sizeof(**a.d_outputs));
    } else {
      f(a.input, Cell::kGates, sizeof(*a.input));
    }
    f(a.zoneout, 1, sizeof(*a.zoneout));
  }

  // The same for those that store() writes.
  template <class Arguments, class F>
  static JAXGRAD_INLINE constexpr void each_output(Arguments& a, F f) {
    constexpr int kBytes = sizeof(*a.weights);
    if constexpr (kBackward) {
      f(a.d_input, Cell::kGates, kBytes), f(a.d_recurrent, Cell::kGates * Cell::kSplitGradient, kBytes);
    } else {
      JAXGRAD_UNROLL
      for (int i = 0; i < Cell::kOutputs; ++i) f(a.outputs[i], 1, kBytes);
      f(a.saved, Cell::kSaved, kBytes), f(a.previous, 1, kBytes);
    }
  }
};

// What a sweep reads and writes for one unit at one step.
struct RowBytes {
  int read, written;
};

template <class Sizes, class Arguments>
JAXGRAD_INLINE constexpr RowBytes row_bytes() {
  Arguments a{};
  RowBytes sum{};
  Sizes::each_input(a, [&](const void*, int planes, int bytes) { sum.read += planes * bytes; });
  Sizes::each_output(a, [&](const void*, int planes, int bytes) { sum.written += planes * bytes; });
  return sum;
}

// What stays with the units from pass to pass. The first kInitial of the carry are given, and the others start at zero.
template <class Sizes, class LanesType, int kParameters, int kInitial>
class Carrier : public Sizes {
 public:
  using Lanes = LanesType;
  using T = typename Lanes::T;
  using V = typename Lanes::V;
  using Sizes::kCarried;

  V carry[kCarried] = {};

  JAXGRAD_INLINE void load_parameters(const SweepArguments<T>& a, int64_t layer, int unit) {
    load_planes<kParameters>(parameters_, a.parameters, {a.shape, layer, unit});
  }

  JAXGRAD_INLINE void start(const SweepArguments<T>& a, int64_t sequence, int unit) {
    JAXGRAD_UNROLL
    for (int i = kInitial; i < kCarried; ++i) carry[i] = V{};
    load_planes<kInitial>(carry, a.initial, {a.shape, sequence, unit});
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

  V parameters_[greater(kParameters, 1)] = {};
  bool skipped_ = true;
};

// The sweeps of the built-in cells.
template <class Cell, class Lanes, bool kBackward>
class SweepBase : public Carrier<CellSizes<Cell, kBackward>, Lanes, Cell::kParameters, Cell::kStates> {
 public:
  using T = typename Lanes::T;
  using V = typename Lanes::V;
  static constexpr bool kFitsHelpers = fits_helpers(CellSizes<Cell, kBackward>::kCarried);

 protected:
  template <int N>
  static JAXGRAD_INLINE void fetch_planes(typename Lanes::Fetched* to, const T* array, At at) {
    at.each_plane<N>(array, [&](int i, const T* from) { to[i] = Lanes::fetch(from); });
  }

  JAXGRAD_INLINE void fetch_options(const SweepArguments<T>& a, At at) {
    this->skipped_ = false;
    if (a.flags) fetched_flags_ = a.flags[at.row];
    if (a.zoneout) this->template load_planes<1>(&fetched_zoneout_, a.zoneout, at);
  }

  template <class Step>
  JAXGRAD_INLINE void prepare_options(Step& step) {
    JAXGRAD_UNROLL
    for (int i = 0; i < Cell::kParameters; ++i) step.parameters[i] = this->parameters_[i];
    step.zoneout = Lanes::now(fetched_zoneout_);
    const uint32_t fetched = Lanes::now(fetched_flags_);
    flags_ = this->skipped_ ? uint32_t(kDead) : fetched;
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
  V fetched_zoneout_ = V{} + 1;
  // Only loads write what is fetched. A value from elsewhere would need a copy, which waits for the loads.
  uint32_t fetched_flags_ = 0, flags_;
};

template <class Cell, class Lanes>
class ForwardSweep : public SweepBase<Cell, Lanes, false> {
  using Base = SweepBase<Cell, Lanes, false>;

 public:
  using V = typename Lanes::V;
  using Arguments = ForwardArguments<typename Lanes::T>;
  using Base::carry;

  JAXGRAD_INLINE void fetch(const Arguments& a, At at) {
    Base::template fetch_planes<Cell::kGates>(input_, a.input, at);
    this->fetch_options(a, at);
  }

  JAXGRAD_INLINE void prepare(int /*stage*/ = 0) {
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

  JAXGRAD_INLINE void settle() {}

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

  JAXGRAD_INLINE void fetch(const Arguments& a, At at) {
    Base::template fetch_planes<Cell::kSaved>(saved_, a.saved, at);
    if (Cell::kReadsPrevious) Base::template fetch_planes<1>(&previous_, a.previous, at);
    JAXGRAD_UNROLL
    for (int i = 0; i < Cell::kOutputs; ++i) {
      if (a.d_outputs[i]) Base::template fetch_planes<1>(&d_outputs_[i], a.d_outputs[i], at);
    }
    this->fetch_options(a, at);
  }

  JAXGRAD_INLINE void prepare(int /*stage*/ = 0) {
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
  int unit, stage = 0;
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
  units.prepare(at.stage);
  units.step(sums, sent);
  units.settle();
  if (at.row >= 0) units.store(a, {a.shape, at.row, at.unit});

  units.suspend(a, at.sequence, at.unit);
  JAXGRAD_UNROLL
  for (int i = 0; i < Units::kSent; ++i) Units::Lanes::store(all_sent + i * a.shape.hidden + at.unit, sent[i]);
}

// A pass of the stepwise schedule, for the units from `first` on, which counts (layer, batch, hidden).
template <class Units>
JAXGRAD_INLINE void run_stepwise(const typename Units::Arguments& a, const PassArguments<typename Units::T>& p,
                                 int64_t first) {
  const Shape& shape = a.shape;
  const int64_t index = first / shape.hidden, layer = index / shape.batch, item = index - layer * shape.batch;
  const int unit = first - index * shape.hidden, pass = p.pass ? *p.pass : 0, taken = pass - Units::kFirstStepPass;
  if (first == 0) *p.next_pass = pass + 1;
  if (layer >= shape.layers()) return;

  const int step = taken / Units::kStages;
  const int64_t row = taken >= 0 && step < shape.steps ? Walk(shape, layer, item, Units::kBackward).row(step) : -1;
  run_pass<Units>(a, {layer, shape.sequence(layer, item), row, unit, Units::stage_of(pass)},
                  p.sums ? p.sums + index * Units::kSums * shape.hidden : nullptr,
                  p.sent + index * Units::kSent * shape.hidden);
}

}  // namespace jaxgrad::rnn
