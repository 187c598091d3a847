// A traced step on the CPU, one unit at a time. It is there to check steps without a GPU, and is not tuned.
#pragma once

#include "rnn/traced.h"

namespace jaxgrad::rnn::cpu {

template <class Real>
struct Lanes {
  static constexpr int kCount = 1;
  using T = Real;
  using V = Pack<Real, 1>;
  template <class>
  using Held = V;

  static V load(const T* from) { return {*from}; }
  static V fetch(const T* from) { return {*from}; }
  static void store(T* to, V x) { *to = x[0]; }
  template <class>
  static V widen(V x) {
    return x;
  }
  template <class X>
  static X now(X x) {
    return x;
  }
};

template <class Sweep>
void stepwise_pass(const typename Sweep::Arguments& a, const PassArguments<typename Sweep::T>& p) {
  for (int64_t i = 0; i < a.shape.layers() * a.shape.batch * a.shape.hidden; ++i) run_stepwise<Sweep>(a, p, i);
}

template <class Sweep>
void unitwise_sweep(const typename Sweep::Arguments& a, const PassArguments<typename Sweep::T>&) {
  const Shape& shape = a.shape;
  for (int64_t sequence = 0; sequence < shape.layers() * shape.batch; ++sequence) {
    const Walk walk(shape, sequence / shape.batch, sequence % shape.batch, Sweep::kBackward);
    for (int unit = 0; unit < shape.hidden; ++unit) {
      Sweep sweep;
      sweep.start(a, sequence, unit);
      for (int64_t step = 0; step < shape.steps; ++step) {
        typename Sweep::Fetched fetched{};
        const At at(shape, walk.row(step), unit);
        Sweep::fetch_into(fetched, a, at), sweep.run_alone(a, fetched, at);
      }
      sweep.suspend(a, sequence, unit);
    }
  }
}

}  // namespace jaxgrad::rnn::cpu
