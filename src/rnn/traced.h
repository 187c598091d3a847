// The sweep of a step that was traced from JAX, for the same schedules as the built-in cells'. jaxgrad/_compiler writes
// a Step for each way through time, with:
//   Sizes, kParameters  as in sweep.h. The first kFed of the carry are what the first product multiplies
//   Held                one member for each plane that it reads, which each_read() lists with its place
//   each_written()      the same for the planes that a stage writes
//   prepare()           what needs no sums
//   step()              from the sums to what is sent, which the team waits for
//   settle()            the rest, with the next carry
#pragma once

#include "common/pack.h"
#include "rnn/arithmetic.h"
#include "rnn/sweep.h"

namespace jaxgrad::rnn {

// One plane of an array of [row, kPlanes, kHidden].
template <class Element, int kStream, int kPlanes, int kPlane, int kHidden>
struct Plane {
  using U = Element;
  static constexpr int kStreamPlanes = kPlanes, kIndex = kStream;

  template <class Stream>
  static JAXGRAD_INLINE U* in(Stream* const* streams, const At& at) {
    return static_cast<U*>(const_cast<void*>(streams[kStream])) + at.unit + at.offset * kPlanes + kPlane * kHidden;
  }
};

template <template <class> class StepOf, class Lanes, class Step = StepOf<Lanes>>
class TracedSweep : public Carrier<typename Step::Sizes, Lanes, Step::kParameters, Step::Sizes::kCarried> {
  using Base = Carrier<typename Step::Sizes, Lanes, Step::kParameters, Step::Sizes::kCarried>;

 public:
  using V = typename Lanes::V;
  using Arguments = TracedArguments<typename Lanes::T>;
  using Base::carry;
  static constexpr bool kFitsHelpers = true;  // or it is compiled again without them

  struct Fetched {
    typename Step::Held planes;
    uint32_t flags;
  };

  template <class A, class F>
  static JAXGRAD_INLINE constexpr void each_input(A& a, F f) {
    Step::each_read_stream([&]<class P>(P) { f(a.reads[P::kIndex], P::kStreamPlanes, sizeof(typename P::U)); });
  }

  template <class A, class F>
  static JAXGRAD_INLINE constexpr void each_output(A& a, F f) {
    Step::each_written_stream([&]<class P>(P) { f(a.writes[P::kIndex], P::kStreamPlanes, sizeof(typename P::U)); });
  }

  JAXGRAD_INLINE void load_parameters(const Arguments& a, int64_t layer, int unit) {
    Base::load_parameters(a, layer, unit);
    JAXGRAD_UNROLL
    for (int lane = 0; lane < Lanes::kCount; ++lane) real_[lane] = unit + lane < a.units;
  }

  static JAXGRAD_INLINE void fetch_into(Fetched& to, const Arguments& a, At at) {
    Step::each_read(to.planes, [&]<class P>(P, auto& held, int) { held = Lanes::fetch(P::in(a.reads, at)); });
    if (Step::kReadsFlags) to.flags = a.flags[at.row];
  }

  JAXGRAD_INLINE void fetch(const Arguments& a, At at) { this->skipped_ = false, fetch_into(fetched_, a, at); }

  JAXGRAD_INLINE void prepare(int stage) {
    stage_ = stage, dead_ = this->skipped_;
    prepare_from(fetched_);
  }

  // Units of padding hold anything, even NaN, so they send zeros.
  template <class... Totals>
  JAXGRAD_INLINE void step(const V* sums, V* sent, Totals&... totals) {
    V fresh[Base::kSent] = {};
    step_.step(stage_, sums, fresh, [&]<int kSums, int kSpreads>(V* values) {
      (totals.template add_up<kSums, kSpreads>(values, real_), ...);
    });
    const auto is_live = generate<Lanes::kCount>([&](int lane) { return real_[lane] && !dead_; });
    JAXGRAD_UNROLL
    for (int i = 0; i < Base::kSent; ++i)
      sent[i] = select(is_live, fresh[i], !Base::kBackward && i < Step::kFed && dead_ ? carry[i] : V{});
    JAXGRAD_UNROLL
    for (int i = 0; i < Step::kFed * Base::kBackward; ++i) carry[i] = dead_ ? carry[i] + sums[i] : carry[i];
  }

  JAXGRAD_INLINE void settle() {
    if (!dead_) step_.settle(stage_, carry);
  }

  // XLA multiplies the gradients by padded weights, whose zeros would not stop a NaN.
  JAXGRAD_INLINE void store(const Arguments& a, At at) const {
    step_.each_written(stage_, [&]<class P>(P, const V& x) {
      Lanes::store(P::in(a.writes, at), Base::kBackward && Step::kIsPadded ? select(real_, x, V{}) : x);
    });
  }

  // A whole step, for units that never meet.
  JAXGRAD_INLINE void run_alone(const Arguments& a, Fetched fetched, At at) {
    stage_ = 0;
    prepare_from(fetched), step_.settle(0, carry), store(a, at);
  }

 private:
  JAXGRAD_INLINE void prepare_from(Fetched& fetched) {
    V read[Step::kRead + 1];
    Step::each_read(fetched.planes, [&]<class P>(P, auto& held, int i) {
      read[i] = Lanes::now(Lanes::template widen<typename P::U>(held));
    });
    step_ = {};  // or the compiler would keep one stage's values through the others
    step_.prepare(stage_, read, Step::kReadsFlags ? Lanes::now(fetched.flags) : 0, this->parameters_, carry);
  }

  Step step_;
  Fetched fetched_ = {};
  Pack<bool, Lanes::kCount> real_ = {};
  int stage_;
  bool dead_;
};

}  // namespace jaxgrad::rnn
