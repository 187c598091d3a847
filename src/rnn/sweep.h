// A sweep takes a few units of one sequence through time: their loads, their cell, lengths and resets, their stores.
// It leaves one thing to the schedule: turning what all units sent into the next pass's sums, through the weights.
//
// T steps take T products and so T + 1 passes. The forward sweep's first pass only sends the initial state, and the
// backward sweep's last only adds its sums to the initial state's gradient.
//
// Lanes supplies the storage type T, the number type V with its functions, and loads in two halves (fetch and widen),
// so that a schedule can do other work while a load is under way.
#pragma once

#include "rnn/arguments.h"

namespace jaxgrad::rnn {

// Some units in one row of arrays shaped [row, planes, hidden].
struct At {
  int64_t row, offset;  // offset = row · hidden
  int unit, hidden;

  JAXGRAD_INLINE At(const Shape& shape, int64_t row, int unit)
      : row(row), offset(row * shape.hidden), unit(unit), hidden(shape.hidden) {}

  JAXGRAD_INLINE At operator+(At step) const {
    step.row += row, step.offset += offset, step.unit = unit;
    return step;
  }
};

template <class Cell, bool kBackward>
struct SweepSizes {
  static constexpr int kSums = kBackward ? 1 : Cell::kGates;
  static constexpr int kSent = kBackward ? Cell::kGates : 1;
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
    JAXGRAD_UNROLL
    for (int i = Cell::kStates; i < kCarried; ++i) carry[i] = V{};
    load_planes<Cell::kStates>(carry, a.initial, {a.shape, sequence, unit});
  }

  JAXGRAD_INLINE void resume(const SweepArguments<T>& a, int64_t sequence, int unit) {
    load_planes<kCarried>(carry, a.carried, {a.shape, sequence, unit});
  }

  JAXGRAD_INLINE void suspend(const SweepArguments<T>& a, int64_t sequence, int unit) const {
    store_planes<kCarried>(a.carried, carry, {a.shape, sequence, unit});
  }

 protected:
  // Calls f with the address of each plane of array[index, N, unit].
  template <int N, class U, class F>
  static JAXGRAD_INLINE void each_plane(U* array, At at, F f) {
    U* first = array + at.unit + at.offset * N;
    JAXGRAD_UNROLL
    for (int i = 0; i < N; ++i) f(i, first + i * at.hidden);
  }

  template <int N, class U>
  static JAXGRAD_INLINE void load_planes(V* to, const U* array, At at) {
    each_plane<N>(array, at, [&](int i, const U* from) { to[i] = Lanes::load(from); });
  }

  template <int N, class U>
  static JAXGRAD_INLINE void store_planes(U* array, const V* from, At at) {
    each_plane<N>(array, at, [&](int i, U* to) { Lanes::store(to, from[i]); });
  }

  template <int N>
  static JAXGRAD_INLINE void fetch_planes(typename Lanes::Fetched* to, const T* array, At at) {
    each_plane<N>(array, at, [&](int i, const T* from) { to[i] = Lanes::fetch(from); });
  }

  template <int N, class U>
  static JAXGRAD_INLINE void warm_planes(const U* array, At at) {
    if (array) each_plane<N>(array, at, [](int, const U* address) { Lanes::warm(address); });
  }

  JAXGRAD_INLINE void fetch_options(const SweepArguments<T>& a, At at) {
    if (a.flags) flags_ = a.flags[at.row];
    if (a.zoneout) load_planes<1>(&zoneout_, a.zoneout, at);
  }

  static JAXGRAD_INLINE void warm_options(const SweepArguments<T>& a, At at) {
    if (a.flags) Lanes::warm(a.flags + at.row);
    warm_planes<1>(a.zoneout, at);
  }

  template <class Step>
  JAXGRAD_INLINE void fill_constants(Step& step) const {
    JAXGRAD_UNROLL
    for (int i = 0; i < Cell::kParameters; ++i) step.parameters[i] = parameters_[i];
    step.zoneout = zoneout_;
  }

  // A choice, where a product with 0 would let NaN through.
  template <int N>
  static JAXGRAD_INLINE void clear(V (&values)[N]) {
    JAXGRAD_UNROLL
    for (int i = 0; i < N; ++i) values[i] = V{};
  }

  V parameters_[Cell::kParameters] = {};
  V zoneout_ = V{} + 1;
  uint32_t flags_ = 0;
};

template <class Cell, class Lanes>
class ForwardSweep : public SweepBase<Cell, Lanes, false> {
  using Base = SweepBase<Cell, Lanes, false>;

 public:
  using V = typename Lanes::V;
  using Arguments = ForwardArguments<typename Lanes::T>;
  using Base::carry;

  // Asks for a row that is still some steps away to be brought into cache.
  static JAXGRAD_INLINE void warm(const Arguments& a, At at) {
    Base::template warm_planes<Cell::kGates>(a.input, at);
    Base::warm_options(a, at);
  }

  JAXGRAD_INLINE void fetch(const Arguments& a, At at) {
    Base::template fetch_planes<Cell::kGates>(input_, a.input, at);
    this->fetch_options(a, at);
  }

  JAXGRAD_INLINE void pass_without_step(const V*, V* sent) { sent[0] = carry[0]; }

  // The part of a step that needs what was fetched, but not the sums.
  JAXGRAD_INLINE void prepare() {
    this->fill_constants(step_);
    JAXGRAD_UNROLL
    for (int g = 0; g < Cell::kGates; ++g) step_.input[g] = Lanes::widen(input_[g]) + step_.parameters[g];
  }

  JAXGRAD_INLINE void step(const V* sums, V* sent) {
    JAXGRAD_UNROLL
    for (int g = 0; g < Cell::kGates; ++g) step_.recurrent[g] = sums[g];
    if (this->flags_ & kClear) Base::clear(carry), Base::clear(step_.recurrent);
    JAXGRAD_UNROLL
    for (int i = 0; i < Cell::kStates; ++i) step_.state[i] = carry[i];
    previous_ = carry[0];

    Cell::template forward<Lanes>(step_);

    if (this->flags_ & kDead) {
      Base::clear(step_.outputs), Base::clear(step_.saved), previous_ = V{};
    } else {
      JAXGRAD_UNROLL
      for (int i = 0; i < Cell::kStates; ++i) carry[i] = step_.state[i];
    }
    sent[0] = carry[0];
  }

  JAXGRAD_INLINE void store(const Arguments& a, At at) const {
    JAXGRAD_UNROLL
    for (int i = 0; i < Cell::kOutputs; ++i) {
      Base::template store_planes<1>(a.outputs[i], &step_.outputs[i], at);
    }
    if (!a.saved) return;
    Base::template store_planes<Cell::kSaved>(a.saved, step_.saved, at);
    Base::template store_planes<1>(a.previous, &previous_, at);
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

  static JAXGRAD_INLINE void warm(const Arguments& a, At at) {
    Base::template warm_planes<Cell::kSaved>(a.saved, at);
    if (Cell::kReadsPrevious) Base::template warm_planes<1>(a.previous, at);
    JAXGRAD_UNROLL
    for (int i = 0; i < Cell::kOutputs; ++i) Base::template warm_planes<1>(a.d_outputs[i], at);
    Base::warm_options(a, at);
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
    this->fill_constants(step_);
    JAXGRAD_UNROLL
    for (int i = 0; i < Cell::kSaved; ++i) step_.saved[i] = Lanes::widen(saved_[i]);
    JAXGRAD_UNROLL
    for (int i = 0; i < Cell::kOutputs; ++i) step_.d_outputs[i] = Lanes::widen(d_outputs_[i]);
    step_.previous = Lanes::widen(previous_);
  }

  // For sparse cells: zero where the prepared step ignores its sums.
  JAXGRAD_INLINE V needs_sums() { return this->flags_ & kDead ? V{} + 1 : Cell::template needs_feedback<Lanes>(step_); }

  JAXGRAD_INLINE void pass_without_step(const V* sums, V*) { carry[0] = carry[0] + sums[0]; }

  JAXGRAD_INLINE void step(const V* sums, V* sent) {
    carry[0] = carry[0] + sums[0];
    JAXGRAD_UNROLL
    for (int i = 0; i < Cell::kStates; ++i) step_.d_state[i] = carry[i];

    Cell::template backward<Lanes>(step_);

    if (this->flags_ & kDead) {
      Base::clear(step_.d_input), Base::clear(step_.d_recurrent);
    } else {
      if (this->flags_ & kClear) Base::clear(step_.d_state);
      JAXGRAD_UNROLL
      for (int i = 0; i < Cell::kStates; ++i) carry[i] = step_.d_state[i];
      JAXGRAD_UNROLL
      for (int i = 0; i < Cell::kLearned; ++i)
        carry[Cell::kStates + i] = carry[Cell::kStates + i] + step_.d_parameters[i];
    }
    JAXGRAD_UNROLL
    for (int g = 0; g < Cell::kGates; ++g) sent[g] = this->flags_ & kClear ? V{} : step_.d_recurrent[g];
  }

  JAXGRAD_INLINE void store(const Arguments& a, At at) const {
    Base::template store_planes<Cell::kGates>(a.d_input, step_.d_input, at);
    if (Cell::kSplitGradient) Base::template store_planes<Cell::kGates>(a.d_recurrent, step_.d_recurrent, at);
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
  int64_t row;  // negative in the pass without a step
  int unit;
};

// A whole pass, for schedules that keep the carry in memory. `sums` and `sent` are the sequence's; pass 0 has no sums.
template <class Units>
JAXGRAD_INLINE void run_pass(const typename Units::Arguments& a, Place at, const Wide<typename Units::T>* all_sums,
                             typename Units::T* all_sent) {
  Units units;
  typename Units::V sums[Units::kSums] = {}, sent[Units::kSent] = {};
  all_sums ? units.resume(a, at.sequence, at.unit) : units.start(a, at.sequence, at.unit);
  JAXGRAD_UNROLL
  for (int i = 0; i < Units::kSums; ++i) {
    if (all_sums) sums[i] = Units::Lanes::load(all_sums + i * a.shape.hidden + at.unit);
  }

  if (at.row >= 0) {
    units.load_parameters(a, at.layer, at.unit);
    units.fetch(a, {a.shape, at.row, at.unit});
    units.prepare();
    units.step(sums, sent);
    units.store(a, {a.shape, at.row, at.unit});
  } else {
    units.pass_without_step(sums, sent);
  }

  units.suspend(a, at.sequence, at.unit);
  JAXGRAD_UNROLL
  for (int i = 0; i < Units::kSent; ++i) Units::Lanes::store(all_sent + i * a.shape.hidden + at.unit, sent[i]);
}

}  // namespace jaxgrad::rnn
