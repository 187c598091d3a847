// A cell warp's thread: two units, of one sequence in each of its crew's slices.
#pragma once

#include "rnn/cuda/lanes.cuh"
#include "rnn/cuda/route.cuh"
#include "rnn/cuda/warming.cuh"

namespace jaxgrad::rnn::cuda {

// Units and sequences of padding take dead steps, and never touch global memory.
template <class Sweep>
class UnitPair {
  using T = typename Sweep::T;
  using V = typename Sweep::V;
  static constexpr int kWords = sizeof(T) / 2, kParked = parked_values(Sweep::kCarried);
  static constexpr int kBatch = sources_a_batch(Sweep::kSums);

 public:
  __device__ UnitPair(const typename Sweep::Arguments& a, const Member& member, int64_t layer, int64_t first_item)
      : a_(a),
        m_(member),
        plan_(member.plan),
        warmer_(std::type_identity<Sweep>{}, a, member, layer, first_item),
        fetching_(a.shape, 0, 0) {
    const int in_slice = cell_thread() * 2 / plan_.units, own = cell_thread() * 2 % plan_.units;
    const int unit = m_.rank * plan_.units + own;
    const int64_t item = first_item + in_slice;
    takes_part_ = in_slice < plan_.width;
    const Route route = find_route<Sweep>(a.shape, m_, layer, item, 0);
    real_slices_ = settled(takes_part_ && unit < a.shape.hidden ? route.real_slices : 0);
    sequence_ = a.shape.sequence(layer, item);
    find_rows(route, unit);
    find_places(own, in_slice % kSlice);

    if (real_slices_ > 0) sweep_.load_parameters(a, layer, unit);
    for (int slice = m_.slices - m_.crews + m_.crew; slice >= 0; slice -= m_.crews) {
      if (slice < real_slices_) sweep_.start(a, sequence(slice), unit);
      if (parks()) park(slice);
    }
    __syncwarp();
  }

  template <class Exchange, class Totals>
  __device__ void run(const Exchange& exchange, Totals totals, bool precise) {
    Turn turn{0, m_.crew, m_.crew - m_.slices};
    fetch(turn), sweep_.prepare(Sweep::stage_of(0)), fetch(m_.next_for_crew(turn));
    while (turn.index < 0) turn = take_turn<false>(turn, exchange, totals, precise);
    while (turn.index < m_.products) turn = take_turn<true>(turn, exchange, totals, precise);

    for (int slice = m_.crew; slice < real_slices_; slice += m_.crews) {
      if (parks()) unpark(slice);
      sweep_.suspend(a_, sequence(slice), fetching_.unit);
    }
    __syncwarp();
  }

 private:
  struct Move {
    int64_t rows, offset;
  };

  // From the sums' arrival to finish_turn() is the path that the whole team waits for. All else comes after it.
  template <bool kHasSums, class Exchange, class Totals>
  __device__ Turn take_turn(Turn turn, const Exchange& exchange, Totals& totals, bool precise) {
    const auto outbox = exchange.outbox(turn);
    V sums[Sweep::kSums] = {}, sent[Sweep::kSent];
    if constexpr (kHasSums) {
      const uint32_t partials = m_.sums(turn) + sums_at_;
      m_.wait_for_sums(turn);
      add_partials(partials, sums);
    }
    if constexpr (Sweep::kTotals > 0) {
      sweep_.step(sums, sent, totals);
    } else {
      sweep_.step(sums, sent);
    }
    const bool sends = turn.pass < steps();
#pragma unroll
    for (int i = 0; i < Sweep::kSent; ++i) {
      if (sends && takes_part_) exchange.put(outbox, sent_at_[i], as_operand(sent[i], precise));
    }
    if (sends) exchange.publish(outbox);
    m_.finish_turn(turn);

    if (takes_part_) exchange.template tidy<kWords>(turn, sent_at_);
    sweep_.settle();
    return move_on(turn);
  }

  // Loads run two turns ahead, so that even with several slices nothing waits for them.
  __device__ Turn move_on(Turn turn) {
    const Turn next = m_.next_for_crew(turn);
    At storing = fetching_;
    storing.offset = offsets_[0];
    if (is_real(turn)) sweep_.store(a_, storing);
    if (parks()) park(turn.slice), unpark(next.slice);
    sweep_.prepare(Sweep::stage_of(next.pass));
    fetch(m_.next_for_crew(next));
    warmer_.run(turn, m_.ends_crews_pass(turn), stays_on_row(turn));
    __syncwarp();
    return next;
  }

  __device__ void fetch(Turn turn) {
    is_real(turn) ? sweep_.fetch(a_, fetching_) : sweep_.skip();
    offsets_[0] = offsets_[1], offsets_[1] = fetching_.offset;
    const Move move = m_.ends_crews_pass(turn) ? to_next_pass_ : to_next_slice_;
    fetching_.row += move.rows, fetching_.offset += move.offset;
    if (stays_on_row(turn)) fetching_.row -= to_next_step_.rows, fetching_.offset -= to_next_step_.offset;
  }

  __device__ bool stays_on_row(Turn turn) const { return !Sweep::ends_step(turn.pass) && m_.ends_crews_pass(turn); }

  __device__ void find_rows(const Route& route, int unit) {
    const auto move = [&](int64_t rows) { return Move{settled(rows), settled(rows * a_.shape.hidden)}; };
    fetching_ = {a_.shape, route.first_row, unit};
    to_next_slice_ = move(route.to_next_slice), to_next_pass_ = move(route.to_next_pass);
    to_next_step_ = {route.to_next_step, route.to_next_step * a_.shape.hidden};
  }

  __device__ void find_places(int own, int in_slice) {
    constexpr int kChunk = kChunkBytes / sizeof(T);
    const int first_chunk = m_.rank % (plan_.blocks / plan_.split) * (plan_.sent_bytes / kChunkStride);
#pragma unroll
    for (int i = 0; i < Sweep::kSent; ++i) {
      const int element = i * plan_.units + own;
      sent_at_[i] = settled(operand_offset(first_chunk + element / kChunk, in_slice) - first_chunk * kChunkStride +
                            element % kChunk * uint32_t(sizeof(T)));
    }
    sums_at_ = settled(partial_offset(plan_.units, Sweep::kSums, own / 4, in_slice) + own % 4 * 4);
    carries_ = settled(m_.shared + plan_.carries_at + cell_thread() * kParked * uint32_t(sizeof(V)));

    sources_ = plan_.split * plan_.depth_warps;
    source_stride_ = settled(Sweep::kSums * plan_.units * kSlice * 4);
#pragma unroll
    for (int s = 0; s < kBatch; ++s) source_at_[s] = settled(lesser(s, sources_ - 1) * source_stride_);
  }

  __device__ int steps() const { return a_.shape.steps * Sweep::kStages; }  // counted in passes
  __device__ int64_t sequence(int slice) const { return sequence_ + slice * plan_.width * a_.shape.directions; }
  __device__ bool is_real(Turn turn) const {
    return turn.slice < real_slices_ && uint32_t(turn.pass - Sweep::kFirstStepPass) < steps();
  }

  static __device__ Words<kWords> as_operand(V x, bool precise) {
    const auto words = bit_cast<Words<kWords>>(narrow<T, 2>(x));
    return generate<kWords>([&](int i) { return sizeof(T) == 4 && !precise ? round_to_tf32(words[i]) : words[i]; });
  }

  // In a fixed order, so that the bits repeat. Further batches are whole, and so may overlap the one before. The first
  // comes last, with no branch between it and the cell.
  __device__ void add_partials(uint32_t from, V* sums) const {
#pragma unroll 1
    for (int first = kBatch; first < sources_; first += kBatch) {
      const int overlap = greater(first + kBatch - sources_, 0);
      add_batch(from + (first - overlap) * source_stride_, sums, [&](int s) { return s >= overlap; });
    }
    add_batch(from, sums, [&](int s) { return s == 0 || s < sources_; });
  }

  template <class Counts>
  __device__ void add_batch(uint32_t from, V* sums, Counts counts) const {
#pragma unroll
    for (int i = 0; i < Sweep::kSums; ++i) {
      const auto terms =
          generate<kBatch>([&](int s) { return load_shared<V>(from + (s ? source_at_[s] : 0) + i * kGateStride); });
#pragma unroll
      for (int s = 0; s < kBatch; ++s) {
        if (counts(s)) sums[i] = sums[i] + terms[s];
      }
    }
  }

  // Slices that are not running keep their carry in shared memory.
  __device__ bool parks() const { return m_.slices > m_.crews; }
  __device__ uint32_t parked(int slice) const { return carries_ + slice * (kParked * kSlice * 4) * plan_.units; }
  __device__ void park(int slice) const {
    if (!takes_part_) return;
#pragma unroll
    for (int i = 0; i < Sweep::kCarried; ++i) store_shared(parked(slice) + i * sizeof(V), sweep_.carry[i]);
  }
  __device__ void unpark(int slice) {
    if (!takes_part_) return;
#pragma unroll
    for (int i = 0; i < Sweep::kCarried; ++i) sweep_.carry[i] = load_shared<V>(parked(slice) + i * sizeof(V));
  }

  const typename Sweep::Arguments& a_;
  const Member& m_;
  const Plan& plan_;
  Warmer warmer_;
  At fetching_;
  int64_t offsets_[2] = {};  // of the two turns that were fetched last
  Move to_next_slice_, to_next_pass_, to_next_step_;
  int64_t sequence_;
  bool takes_part_;
  int real_slices_, sources_;
  uint32_t sent_at_[Sweep::kSent], sums_at_, source_stride_, source_at_[kBatch], carries_;
  Sweep sweep_;
};

}  // namespace jaxgrad::rnn::cuda
