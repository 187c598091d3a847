// The recurrent cells: one step of one unit, forward and backward, for both back ends.
//
// M supplies the number type M::V, which holds a few neighbouring units, and the functions on it. A cell declares:
//   kGates       columns of the weights for each unit
//   kStates      carried values; the first is fed back through the recurrent kernel
//   kOutputs     values put out at each step
//   kSaved       values that the backward step needs, besides the fed-back state that the step started from
//   kSlopes      values that linearise() leaves for the backward step
//   kParameters  constants of each unit, each gate's bias first; the first kLearned get gradients
#pragma once

#include "common/scalar.h"

namespace jaxgrad::rnn {

inline constexpr int kMostOutputs = 4;

template <class Cell, class V>
struct ForwardStep {
  V parameters[Cell::kParameters];
  V input[Cell::kGates];      // x · kernel + bias
  V recurrent[Cell::kGates];  // state[0] · recurrent_kernel
  V zoneout;
  V state[Cell::kStates];  // updated in place
  V outputs[Cell::kOutputs];
  V saved[Cell::kSaved];
};

template <class Cell, class V>
struct BackwardStep {
  V parameters[Cell::kParameters];
  V saved[Cell::kSaved];
  V previous;
  V zoneout;
  V slopes[Cell::kSlopes];
  V d_outputs[Cell::kOutputs];
  V d_state[Cell::kStates];  // updated in place, but for the path through the recurrent kernel
  V d_input[Cell::kGates];
  V d_recurrent[Cell::kGates];
  V d_parameters[Cell::kLearned];
};

struct CellDefaults {
  static constexpr int kStates = 1, kOutputs = 1;
  static constexpr int kSlopes = 1;  // unused, but an array cannot be empty
  // Whether d_recurrent differs from d_input, and so needs a buffer of its own.
  static constexpr bool kSplitGradient = false;
  // Whether the backward step reads `previous`.
  static constexpr bool kReadsPrevious = false;
  // Whether the fed-back state is mostly zero. Such a cell also defines needs_feedback.
  static constexpr bool kSparse = false;

  // The part of the backward step that needs no gradient, and so can be done while the step waits for one.
  template <class M, class Step>
  static JAXGRAD_INLINE void linearise(Step&) {}
};

// A value without bounds is saved at M::kSavedScale of its size, so that float16 holds it up to 2²⁴. Beyond that it
// saturates, since infinity would meet a zero slope as NaN.
template <class M, class V>
JAXGRAD_INLINE V shrink(V x) {
  return M::kSavedScale == 1 ? x : M::saturate(x * M::kSavedScale);
}

template <class M, class V>
JAXGRAD_INLINE V restore(V saved) {
  return M::kSavedScale == 1 ? saved : saved * (1 / M::kSavedScale);
}

inline constexpr float kHalfSavedScale = 0x1p-8f;

template <class M, class V>
JAXGRAD_INLINE V apply_zoneout(V mask, V old, V fresh) {
  return M::where(mask == 1, fresh, old + mask * (fresh - old));
}

// For cells whose gates see only input + recurrent + bias.
template <class Cell, class V>
JAXGRAD_INLINE void share_gate_gradients(BackwardStep<Cell, V>& s) {
  JAXGRAD_UNROLL
  for (int g = 0; g < Cell::kGates; ++g) s.d_parameters[g] = s.d_recurrent[g] = s.d_input[g];
}

struct Lstm : CellDefaults {
  static constexpr const char* kName = "lstm";
  static constexpr int kGates = 4, kStates = 2, kSaved = 5, kSlopes = 5, kParameters = 4, kLearned = 4;

  template <class M, class V>
  static JAXGRAD_INLINE void forward(ForwardStep<Lstm, V>& s) {
    const auto gate = [&](int g) { return s.input[g] + s.recurrent[g]; };
    const V i = M::sigmoid(gate(0)), f = M::sigmoid(gate(1)), g = M::tanh(gate(2)), o = M::sigmoid(gate(3));
    s.saved[0] = i, s.saved[1] = f, s.saved[2] = g, s.saved[3] = o, s.saved[4] = shrink<M>(s.state[1]);
    s.state[1] = f * s.state[1] + i * g;
    s.outputs[0] = s.state[0] = apply_zoneout<M>(s.zoneout, s.state[0], o * M::tanh(s.state[1]));
  }

  // The slopes of c in the first three gates, and of h in the last and in c.
  template <class M, class V>
  static JAXGRAD_INLINE void linearise(BackwardStep<Lstm, V>& s) {
    const V i = s.saved[0], f = s.saved[1], g = s.saved[2], o = s.saved[3], old_c = restore<M>(s.saved[4]);
    const V squashed = M::tanh(f * old_c + i * g), open = s.zoneout * o;
    s.slopes[0] = g * i * (1 - i);
    s.slopes[1] = old_c * f * (1 - f);
    s.slopes[2] = i * (1 - g * g);
    s.slopes[3] = open * squashed * (1 - o);
    s.slopes[4] = open * (1 - squashed * squashed);
  }

  template <class M, class V>
  static JAXGRAD_INLINE void backward(BackwardStep<Lstm, V>& s) {
    const V d_h = s.d_state[0] + s.d_outputs[0], d_c = s.d_state[1] + d_h * s.slopes[4];
    JAXGRAD_UNROLL
    for (int g = 0; g < kGates; ++g) s.d_input[g] = (g < 3 ? d_c : d_h) * s.slopes[g];
    s.d_state[0] = d_h * (1 - s.zoneout);
    s.d_state[1] = d_c * s.saved[1];
    share_gate_gradients(s);
  }
};

template <bool kRelu>
struct Elman : CellDefaults {
  static constexpr const char* kName = kRelu ? "relu" : "tanh";
  static constexpr int kGates = 1, kSaved = 1, kParameters = 1, kLearned = 1;

  template <class M, class V>
  static JAXGRAD_INLINE void forward(ForwardStep<Elman, V>& s) {
    const V sum = s.input[0] + s.recurrent[0];
    s.saved[0] = kRelu ? M::where(0 > sum, V{}, sum) : M::tanh(sum);
    s.outputs[0] = s.state[0] = apply_zoneout<M>(s.zoneout, s.state[0], s.saved[0]);
  }

  template <class M, class V>
  static JAXGRAD_INLINE void backward(BackwardStep<Elman, V>& s) {
    const V fresh = s.saved[0], d_h = s.d_state[0] + s.d_outputs[0], d_fresh = d_h * s.zoneout;
    s.d_input[0] = kRelu ? M::where(fresh > 0, d_fresh, V{}) : d_fresh * (1 - fresh * fresh);
    s.d_state[0] = d_h * (1 - s.zoneout);
    share_gate_gradients(s);
  }
};
using Tanh = Elman<false>;
using Relu = Elman<true>;

// Parameters: the biases of r, z and n, then n's recurrent bias, which the reset gate scales.
struct Gru : CellDefaults {
  static constexpr const char* kName = "gru";
  static constexpr int kGates = 3, kSaved = 4, kSlopes = 5, kParameters = 4, kLearned = 4;
  static constexpr bool kSplitGradient = true, kReadsPrevious = true;

  template <class M, class Step, class V>
  static JAXGRAD_INLINE V update(Step& s, V old) {
    const V r = M::sigmoid(s.input[0] + s.recurrent[0]);
    const V z = M::sigmoid(s.input[1] + s.recurrent[1]);
    const V gated = s.recurrent[2] + s.parameters[3];
    const V n = M::tanh(s.input[2] + r * gated);
    s.saved[0] = r, s.saved[1] = z, s.saved[2] = n, s.saved[3] = shrink<M>(gated);
    return apply_zoneout<M>(s.zoneout, old, z * old + (1 - z) * n);
  }

  // The update's slopes in the three gates, in n's recurrent part, and in `old`.
  template <class M, class Step, class V>
  static JAXGRAD_INLINE void linearise_update(Step& s, V old) {
    const V r = s.saved[0], z = s.saved[1], n = s.saved[2], gated = restore<M>(s.saved[3]),
            renewed = s.zoneout * (1 - z);
    s.slopes[2] = renewed * (1 - n * n);
    s.slopes[3] = s.slopes[2] * r;
    s.slopes[0] = s.slopes[3] * (gated * (1 - r));
    s.slopes[1] = renewed * z * (old - n);
    s.slopes[4] = (1 - s.zoneout) + s.zoneout * z;
  }

  // Returns the gradient of `old`.
  template <class Step, class V>
  static JAXGRAD_INLINE V update_backward(Step& s, V d_updated) {
    JAXGRAD_UNROLL
    for (int g = 0; g < kGates; ++g) s.d_parameters[g] = s.d_recurrent[g] = s.d_input[g] = d_updated * s.slopes[g];
    s.d_parameters[3] = s.d_recurrent[2] = d_updated * s.slopes[3];
    return d_updated * s.slopes[4];
  }

  template <class M, class V>
  static JAXGRAD_INLINE void forward(ForwardStep<Gru, V>& s) {
    s.outputs[0] = s.state[0] = update<M>(s, s.state[0]);
  }

  template <class M, class V>
  static JAXGRAD_INLINE void linearise(BackwardStep<Gru, V>& s) {
    linearise_update<M>(s, s.previous);
  }

  template <class M, class V>
  static JAXGRAD_INLINE void backward(BackwardStep<Gru, V>& s) {
    s.d_state[0] = update_backward(s, s.d_state[0] + s.d_outputs[0]);
  }
};

// The event-based GRU. States: y, h, trace. Outputs: y, h, events, trace.
struct Egru : CellDefaults {
  static constexpr const char* kName = "egru";
  static constexpr int kGates = 3, kStates = 3, kOutputs = 4, kSaved = 6, kSlopes = Gru::kSlopes;
  static constexpr int kParameters = 8, kLearned = 5;
  static constexpr bool kSplitGradient = true, kSparse = true;
  enum Parameter { kThreshold = Gru::kParameters, kDampening, kSupport, kDecay };
  enum Saved { kOldH = Gru::kSaved, kShortfall };

  template <class M, class V>
  static JAXGRAD_INLINE void forward(ForwardStep<Egru, V>& s) {
    const V threshold = s.parameters[kThreshold], decay = s.parameters[kDecay];
    const V c = Gru::update<M>(s, s.state[1]);
    const auto fired = c > threshold;
    const V events = M::where(fired, V{} + 1, V{});
    // The sign bit is the event. It survives rounding to any type, even to zero.
    s.saved[kOldH] = shrink<M>(s.state[1]), s.saved[kShortfall] = shrink<M>(threshold - c);
    s.outputs[0] = s.state[0] = events * c;
    s.outputs[1] = s.state[1] = M::where(fired, c - threshold, c);
    s.outputs[2] = events;
    s.outputs[3] = s.state[2] = decay * s.state[2] + (1 - decay) * s.state[0];
  }

  template <class M, class V>
  static JAXGRAD_INLINE V surrogate(const BackwardStep<Egru, V>& s) {
    const V height = 1 - s.parameters[kSupport] * M::abs(restore<M>(s.saved[kShortfall]));
    return s.parameters[kDampening] * M::where(0 > height, V{}, height);
  }

  // Zero where the gradient of y reaches nothing: the unit was silent, and far from its threshold.
  template <class M, class V>
  static JAXGRAD_INLINE V needs_feedback(const BackwardStep<Egru, V>& s) {
    return M::where(M::sign_bit(s.saved[kShortfall]), V{} + 1, surrogate<M>(s));
  }

  template <class M, class V>
  static JAXGRAD_INLINE void linearise(BackwardStep<Egru, V>& s) {
    Gru::linearise_update<M>(s, restore<M>(s.saved[kOldH]));
  }

  template <class M, class V>
  static JAXGRAD_INLINE void backward(BackwardStep<Egru, V>& s) {
    const V threshold = s.parameters[kThreshold], decay = s.parameters[kDecay];
    const V c = threshold - restore<M>(s.saved[kShortfall]);
    const V events = M::where(M::sign_bit(s.saved[kShortfall]), V{} + 1, V{});
    const V d_trace = s.d_state[2] + s.d_outputs[3], d_h = s.d_state[1] + s.d_outputs[1];
    const V d_y = s.d_state[0] + s.d_outputs[0] + (1 - decay) * d_trace;
    const V d_margin = (s.d_outputs[2] + d_y * c - d_h * threshold) * surrogate<M>(s);
    s.d_parameters[kThreshold] = V{} - d_margin - d_h * events;
    s.d_state[0] = V{};
    s.d_state[1] = Gru::update_backward(s, d_y * events + d_h + d_margin);
    s.d_state[2] = decay * d_trace;
  }
};

// Every cell, for dispatch and instantiation. CMakeLists.txt reads the names from this line.
#define JAXGRAD_CELLS(X) X(Lstm) X(Gru) X(Tanh) X(Relu) X(Egru)

}  // namespace jaxgrad::rnn
