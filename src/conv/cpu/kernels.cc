// A thread walks through the steps, and keeps only the filters and gradients of the last few.
#include "conv/cpu/filters.h"
#include "conv/launch.h"

namespace jaxgrad::conv {
namespace {

template <class T>
class Walk {
  using Lanes = cpu::Lanes<T>;
  using S = cpu::Simd<T>;

 public:
  Walk(const Arguments<T>& a, T* work, const T** terms)
      : a_(a),
        layout_(a),
        maker_(a_, layout_, work),
        work_(work),
        terms_(terms),
        channels_(a.channels()),
        in_place_((layout_.by_channel ? channels_ : a.depth) % S::kCount == 0) {}

  void start(int64_t item) {
    item_ = item, bounds_ = a_.bounds_of(item);
    if (item / a_.batch == group_) return;
    group_ = item / a_.batch;
    if (!a_.dynamic) maker_.make(item, 0, filters(0));
    if (a_.bias) copy_row(work_ + layout_.bias, a_.bias + group_ * channels_);
  }

  void forward(int64_t step) {
    T* y = a_.y + (item_ * a_.steps + step) * channels_;
    if (!bounds_.outputs.holds(step)) return clear(y, channels_);
    write_row(y, [&](T* to) {
      look_at(step), convolve(step, to);
      if (a_.silu) each_vector([&](int c) { S::store(to + c, silu(load(to + c)).v); });
      if (a_.residual && taps_.holds(a_.own_tap())) add_row(to, input(a_.own_tap()));
    });
  }

  // `own` is whole chunks. Their rows of d_x need the steps on either side as well.
  void backward(Span own) {
    const int64_t end = own.end + a_.padding;
    for (int64_t first = own.begin + a_.padding + 1 - a_.taps; first < end; first += layout_.turn) {
      const int64_t last = lesser(first + layout_.turn, end);
      for (int64_t step = first; step < last; ++step) visit(step, own);
      for (int64_t row = greater(first - a_.padding, own.begin); row < last - a_.padding; ++row) finish_row(row);
    }
  }

 private:
  T* sums() const { return work_ + layout_.sums; }
  T* gradient() const { return work_ + layout_.gradient; }
  int64_t slot(int64_t step) const { return layout_.ring > 1 ? step % layout_.ring : 0; }
  T* filters(int64_t slot) const { return work_ + layout_.filters + a_.dynamic * slot * a_.taps * layout_.pitch; }
  const T* d_y(int64_t step) const { return a_.d_y + (item_ * a_.steps + step) * channels_; }
  T* kept_d_z(int64_t slot) const { return work_ + layout_.d_z + slot * layout_.row; }
  bool keeps_d_z() const { return a_.silu || !in_place_; }
  const T* d_z(int64_t step, int64_t slot) const { return keeps_d_z() ? kept_d_z(slot) : d_y(step); }
  int64_t chunk(int64_t step) const { return item_ * a_.chunks() + step / kChunk; }
  const T* input(int tap) const { return window_ + (tap - taps_.begin) * channels_; }

  static Lanes load(const T* from) { return S::load(from); }
  static void clear(T* to, int64_t count) { std::memset(to, 0, count * sizeof(T)); }
  void copy_row(T* to, const T* from) const { std::memcpy(to, from, channels_ * sizeof(T)); }
  void add_row(T* __restrict to, const T* __restrict from) const {
    for (int c = 0; c < channels_; ++c) to[c] += from[c];
  }
  template <class F>
  void write_row(T* row, F fill) const {
    fill(in_place_ ? row : sums());
    if (!in_place_) copy_row(row, sums());
  }
  template <class F>
  void each_vector(F f) const {
    for (int c = 0; c < channels_; c += S::kCount) f(c);
  }
  template <class F>
  void with_head_vectors(F f) const {
    a_.depth * sizeof(T) <= 16 ? f(cpu::Simd<T, 16>{}) : f(S{});
  }

  Span taps_within(Span readable, int64_t row, bool transposed) const {
    const int64_t first = row - (transposed ? a_.taps - 1 - a_.padding : a_.padding);
    return uncut_taps_of_row(a_, item_, row, transposed).within({readable.begin - first, readable.end - first});
  }

  // Makes a live step's filters, and finds its window. The last windows are copied, lest a vector run past x.
  void look_at(int64_t step) {
    if (a_.dynamic) maker_.make(item_, step, filters(slot(step)));
    taps_ = taps_within(bounds_.inputs, step, false);
    const int64_t first = (item_ * a_.inputs + step + taps_.begin - a_.padding) * channels_;
    const int64_t size = (taps_.end - taps_.begin) * channels_;
    if (size <= 0) return;
    window_ = a_.x + first;
    if (first + size + S::kCount > a_.items() * a_.inputs * channels_)
      window_ = static_cast<T*>(std::memcpy(work_ + layout_.window, window_, size * sizeof(T)));
  }

  void convolve(int64_t step, T* to) const {
    const T **term = terms_, *filter = filters(slot(step));
    for (int64_t k = taps_.begin; k < taps_.end; ++k) *term++ = filter + k * layout_.pitch, *term++ = input(k);
    sum_terms(term, to);
    if (a_.bias) add_row(to, work_ + layout_.bias);
  }

  // A term is two pointers: to a tap of the filters, and to a row. The next head mends what a vector overwrites.
  void sum_terms(const T* const* end, T* to) const {
    const auto sum = [&]<class Vectors>(Vectors, int c, int last, auto tap) {
      const auto block = [&]<int kCount>() {
        typename Vectors::V sum[kCount] = {};
        for (const T* const* term = terms_; term < end; term += 2) {
          JAXGRAD_UNROLL
          for (int i = 0; i < kCount; ++i)
            sum[i] += tap(term[0], c + i * Vectors::kCount) * Vectors::load(term[1] + c + i * Vectors::kCount);
        }
        JAXGRAD_UNROLL
        for (int i = 0; i < kCount; ++i, c += Vectors::kCount) Vectors::store(to + c, sum[i]);
      };
      while (c + 4 * Vectors::kCount <= last) block.template operator()<4>();
      while (c < last) block.template operator()<1>();
    };
    if (layout_.by_channel) return sum(S{}, 0, channels_, [](const T* tap, int c) { return S::load(tap + c); });
    with_head_vectors([&](auto vectors) {
      for (int head = 0; head < a_.heads; ++head)
        sum(vectors, head * a_.depth, (head + 1) * a_.depth, [&](const T* tap, int) { return tap[head]; });
    });
  }

  void visit(int64_t step, Span own) {
    const bool is_live = bounds_.outputs.holds(step);
    if (is_live) look_at(step), pull_back_activation(step);
    if (!own.holds(step)) return;
    if (step % kChunk == 0) start_chunk(step);
    if (step < a_.steps) is_live ? learn(step) : learn_nothing(step);
    if (!a_.dynamic && ((step + 1) % kChunk == 0 || step + 1 == own.end)) maker_.pull_back(item_, step, gradient());
  }

  void pull_back_activation(int64_t step) const {
    T* to = kept_d_z(slot(step));
    if (keeps_d_z()) copy_row(to, d_y(step));
    if (!a_.silu) return;
    convolve(step, sums());
    each_vector([&](int c) { S::store(to + c, (load(to + c) * silu_slope(load(sums() + c))).v); });
  }

  void start_chunk(int64_t step) const {
    const int64_t basis = int64_t(a_.rank) * a_.heads * a_.taps;
    if (!a_.dynamic) clear(gradient(), a_.taps * layout_.pitch);
    if (a_.bias) clear(a_.d_bias + chunk(step) * channels_, channels_);
    if (a_.basis) clear(a_.d_basis + chunk(step) * basis, basis);
  }

  void learn(int64_t step) const {
    const T* upstream = d_z(step, slot(step));
    if (a_.bias) add_row(a_.d_bias + chunk(step) * channels_, upstream);
    if (a_.dynamic) clear(gradient(), a_.taps * layout_.pitch);
    for (int64_t k = taps_.begin; k < taps_.end; ++k) {
      T* to = gradient() + k * layout_.pitch;
      const T* x = input(k);
      if (layout_.by_channel) {
        each_vector([&](int c) { S::store(to + c, S::load(to + c) + S::load(upstream + c) * S::load(x + c)); });
        continue;
      }
      with_head_vectors([&](auto vectors) {
        for (int head = 0; head < a_.heads; ++head)
          to[head] = dot_over_head(vectors, upstream + head * a_.depth, x + head * a_.depth);
      });
    }
    if (a_.dynamic) maker_.pull_back(item_, step, gradient());
  }

  template <class Vectors>
  T dot_over_head(Vectors, const T* x, const T* y) const {
    typename Vectors::V sums = {};
    const auto product = [&](int c) { return Vectors::load(x + c) * Vectors::load(y + c); };
    int c = 0;
    for (; c + Vectors::kCount <= a_.depth; c += Vectors::kCount) sums += product(c);
    if (c < a_.depth) sums += Vectors::where(Vectors::first(a_.depth - c), product(c), typename Vectors::V{});
    return Vectors::sum(sums);
  }

  void learn_nothing(int64_t step) const {
    const int64_t size = a_.basis ? a_.rank : a_.heads * a_.taps;
    if (a_.dynamic) clear(a_.d_weights + (item_ * a_.steps + step) * size, size);
  }

  void finish_row(int64_t row) const {
    T* d_x = a_.d_x + (item_ * a_.inputs + row) * channels_;
    if (!bounds_.inputs.holds(row)) return clear(d_x, channels_);
    const Span taps = taps_within(bounds_.outputs, row, true);
    const int64_t first = row + a_.padding + 1 - a_.taps, own = row - (a_.inputs - a_.steps);
    const T** term = terms_;
    for (int64_t k = taps.begin, at = slot(first + k); k < taps.end; ++k) {
      *term++ = filters(at) + (a_.taps - 1 - k) * layout_.pitch, *term++ = d_z(first + k, at);
      if (++at == layout_.ring) at = 0;
    }
    write_row(d_x, [&](T* to) {
      sum_terms(term, to);
      if (a_.residual && bounds_.outputs.holds(own)) add_row(to, d_y(own));
    });
  }

  const Arguments<T> a_;  // a copy, which no store of a vector can be taken to change
  const Workspace layout_;
  const StepFilters<T> maker_;
  T* const work_;
  const T** const terms_;
  const int64_t channels_;
  const bool in_place_;  // whether no vector runs past a row, so that rows need no copies

  int64_t item_ = 0, group_ = -1;
  Bounds bounds_ = {};
  Span taps_ = {};  // of the last step that was looked at, those that land on its own sequence
  const T* window_ = nullptr;
};

}  // namespace

template <cpu::Isa kIsa, class T>
JAXGRAD_ISA_ENTRY void walk_range(const Arguments<T>& a, bool backward, Span range, T* work, const T** terms) {
  Walk<T> walk(a, work, terms);
  const int64_t count = backward ? a.chunks() : a.steps;
  for (int64_t item = range.begin / count; item * count < range.end; ++item) {
    const Span own = Span{range.begin - item * count, range.end - item * count}.within({0, count});
    walk.start(item);
    if (backward) {
      walk.backward({own.begin * kChunk, lesser(own.end * kChunk, a.inputs)});
    } else {
      for (int64_t step = own.begin; step < own.end; ++step) walk.forward(step);
    }
  }
}

template void walk_range<cpu::kIsa>(const Arguments<float>&, bool, Span, float*, const float**);
template void walk_range<cpu::kIsa>(const Arguments<double>&, bool, Span, double*, const double**);

}  // namespace jaxgrad::conv
