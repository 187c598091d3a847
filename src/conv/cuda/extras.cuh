// The bias, activation, residual and resets of a thread that slides a window. Without kEnabled, none costs anything.
#pragma once

#include "conv/cuda/rows.cuh"

namespace jaxgrad::conv {

template <class T, int N, int kTaps, bool kEnabled>
class Extras {
  using V = Pack<Wide<T>, N>;
  using Window = Pack<V, kTaps>;

 public:
  __device__ Extras(const Arguments<T>& a, const Run& run, int channel, int first_step)
      : a_(a),
        own_(a.own_tap()),
        residual_taps_(a.residual << own_),
        resets_(a.resets, a.steps, 1, 0, run, a.resets ? run.bounds.outputs : Span{}) {
    if constexpr (kEnabled) {
      if (a.bias) bias_ = load<N>(a.bias + quotient_if_any(run.item, a.batch) * int64_t(a.channels()) + channel);
      const auto earlier = resets_.from(first_step - own_);
#pragma unroll
      for (int k = 1; k + 1 < kTaps; ++k) shift(reset_at(earlier, k));
    }
  }

  // For each of kSteps steps, whether a cut lies before the row that then enters the window.
  template <int kSteps>
  __device__ Pack<uint32_t, kSteps> fetch(int first) const {
    const auto newest = resets_.from(first + kTaps - 1 - own_);
    return generate<kSteps>([&](int i) { return kEnabled ? reset_at(newest, i) : 0; });
  }
  __device__ void shift(uint32_t reset) { cuts_ = cuts_ >> 1 | reset << (kTaps - 1); }

  __device__ bool reaches(int tap) const { return !kEnabled || !(cuts_ & (((2u << tap) - 1) ^ ((2u << own_) - 1))); }
  // A choice, where a product with 0 would let a neighbour's NaN through.
  __device__ Window uncut(const Window& x) const {
    return generate<kTaps>([&](int k) { return reaches(k) ? x[k] : V{}; });
  }

  __device__ V bias() const { return bias_; }
  __device__ bool activates() const { return kEnabled && a_.silu; }

  __device__ V finish(V z, const Window& x) const {
    if (activates()) z = generate<N>([&](int n) { return silu(z[n]); });
    at_residual([&](int k) { z = z + x[k]; });
    return z;
  }

  // The gradient of z, which matters only to the activation.
  __device__ V pull_back(const V& z, const V& d_y, Window& d_x) const {
    at_residual([&](int k) { d_x[k] = d_x[k] + d_y; });
    return activates() ? d_y * generate<N>([&](int n) { return silu_slope(z[n]); }) : d_y;
  }

  __device__ void learn(const V& d_z) { d_bias_ = d_bias_ + d_z; }

  __device__ void store_gradient(const Run& run, int channel) const {
    const int64_t part = run.first / kRun;
    if (kEnabled && a_.bias && part < a_.runs())
      store<N>(a_.d_bias + (run.item * a_.runs() + part) * a_.channels() + channel, d_bias_);
  }

 private:
  static __device__ uint32_t reset_at(const Rows<const uint8_t>& rows, int i) {
    return rows.is_real(i) ? rows.first[i] : 0;
  }

  // By a mask: the compiler turns a comparison into an index, which moves the window out of the registers.
  template <class F>
  __device__ void at_residual(F f) const {
    if (kEnabled && a_.residual) {
#pragma unroll
      for (int k = 0; k < kTaps; ++k) {
        if (residual_taps_ >> k & 1) f(k);
      }
    }
  }

  const Arguments<T>& a_;
  const int own_, residual_taps_;
  const Column<const uint8_t> resets_;
  V bias_ = {}, d_bias_ = {};
  uint32_t cuts_ = 0;  // bit k: a cut lies between slots k − 1 and k of the window
};

}  // namespace jaxgrad::conv
