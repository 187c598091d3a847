// The block schedule: a small layer in one block, which exchanges nothing and meets at one barrier a pass.
//
// A cell warp's thread runs one or two units of one sequence, on its own mma accumulators. Four more warps move rows.
#pragma once

#include "rnn/cuda/lanes.cuh"
#include "rnn/cuda/staging.cuh"

namespace jaxgrad::rnn::cuda {

// A tile of the weights is one gate of 8 units, by kTileBytes of the depth. Each sequence has two of mma's columns, for
// the two halves of that depth, and each unit two of its rows. So no row is wasted, however few the gates.
//
// The operand is [line][sequence][kLineBytes]. A line interleaves two tiles' depth, so that a lane loads both at once.
template <class Sweep, int kCapacity, bool kPrecise>
class LoneProduct {
  using T = typename Sweep::T;
  using V = typename Sweep::V;
  static constexpr int kSums = Sweep::kSums, kSent = Sweep::kSent, kLanes = Sweep::Lanes::kCount;
  static constexpr int kDepth = operand_tiles(kSent, kCapacity, sizeof(T)), kRows = kSums * kLanes;  // in tiles
  static constexpr int kHeld = lesser(kDepth * kRows, held_tiles(kCapacity, kMovesRegisters));
  static constexpr int kLineStride = kLoneSlice * kLineBytes,
                       kTileStride = (lone_threads(kCapacity) - kMoverThreads) * kChunkBytes;
  static constexpr bool kRounds = sizeof(T) == 4 && !kPrecise;

 public:
  static constexpr int kOperandBytes = ceil_div(kDepth, 2) * kLineStride;

  __device__ LoneProduct(const T* weights, int hidden, int unit, uint32_t spilled)
      : spilled_(settled(spilled)), read_at_(settled(swizzled(threadIdx.x % 8 * 16, threadIdx.x % 32 / 8))) {
#pragma unroll
    for (int i = 0; i < kSent; ++i) {
      const uint32_t byte = (i * kCapacity + unit) * sizeof(T),
                     in_line = byte % kTileBytes / 8 * 16 + byte / kTileBytes % 2 * 8 + byte % 8;
      sent_at_[i] = settled(byte / kLineBytes * kLineStride + swizzled(in_line, threadIdx.x % 4));
    }
    // In two loops, so that the registers are still free while the tiles that do not fit them pass through.
#pragma unroll 4
    for (int tile = kHeld; tile < kDepth * kRows; ++tile)
      store_shared(spilled_ + (tile - kHeld) * kTileStride, gather(weights, hidden, unit, tile));
#pragma unroll
    for (int tile = 0; tile < kHeld; ++tile) held_[tile] = gather(weights, hidden, unit, tile);
  }

  __device__ void put(uint8_t* operand, const V* sent) const {
#pragma unroll
    for (int i = 0; i < kSent; ++i) {
      V x = sent[i];
      if constexpr (kRounds)
        x = generate<kLanes>([&](int n) { return bit_cast<float>(round_to_tf32(bit_cast<uint32_t>(x[n]))); });
      store<kLanes>(reinterpret_cast<T*>(operand + sent_at_[i]), x);
    }
  }

  __device__ Pack<V, kSums> multiply(const uint8_t* operand) const {
    constexpr int kChains = lesser(greater(4 / kRows, 1), kDepth);  // independent sums hide the latency of mma
    Pack<float, 4> sums[kRows][kChains] = {};
    Words<4> b;
#pragma unroll
    for (int tile = 0; tile < kDepth * kRows; ++tile) {
      const int depth = tile / kRows, row = tile % kRows;
      if (depth % 2 == 0 && row == 0)
        b = load_stored<4>(reinterpret_cast<const uint32_t*>(operand + read_at_ + depth / 2 * kLineStride));
      const Words<4> a =
          tile < kHeld ? held_[tile % kHeld] : load_shared<Words<4>>(spilled_ + (tile - kHeld) * kTileStride);
      mma<T, kPrecise>(sums[row][depth % kChains], a, b[depth % 2 * 2], b[depth % 2 * 2 + 1]);
    }
    return generate<kSums>([&](int gate) {
      return generate<kLanes>([&](int n) {
        const auto& chains = sums[gate * kLanes + n];
        float sum = chains[0][0] + chains[0][3];
#pragma unroll
        for (int c = 1; c < kChains; ++c) sum += chains[c][0] + chains[c][3];
        return sum;
      });
    });
  }

 private:
  // So that the sequences' stores keep off each other's banks.
  static __device__ uint32_t swizzled(uint32_t in_line, uint32_t sequence) {
    return sequence * kLineBytes + (in_line ^ sequence % 2 * 64);
  }

  // Padding loads the first weight and drops it, which needs no branch.
  static __device__ Words<4> gather(const T* weights, int hidden, int unit, uint32_t tile) {
    return generate<4>([&](int r) {
      const uint32_t depth = (tile / kRows * kTileBytes + r % 2 * 32 + threadIdx.x % 4 * 8 + r / 2 * 4) / sizeof(T);
      const int plane = depth / kCapacity, sender = depth % kCapacity, row = tile % kRows;
      const int summed = row / kLanes * hidden + unit + row % kLanes, sent = plane * hidden + sender;
      const bool is_real = plane < kSent && sender < hidden;
      const T* from = weights + (!is_real           ? 0
                                 : Sweep::kBackward ? summed * kSent * hidden + sent
                                                    : sent * kSums * hidden + summed);
      const uint32_t word =
          Sweep::kBackward
              ? *reinterpret_cast<const uint32_t*>(from)
              : bit_cast<uint32_t>(generate<4 / sizeof(T)>([&](int n) { return from[n * kSums * hidden]; }));
      return !is_real ? 0 : kRounds ? round_to_tf32(word) : word;
    });
  }

  uint32_t spilled_, read_at_, sent_at_[kSent];
  Words<4> held_[kHeld];
};

// Forward, the spare pass is the last of step -1.
template <class Sweep>
__device__ int step_of(int pass) {
  return int(uint32_t(pass + 2 * Sweep::kStages - Sweep::kFirstStepPass) / Sweep::kStages) - 2;
}

template <class Sweep, int kCapacity>
class LoneBlock {
  using Arguments = typename Sweep::Arguments;

 public:
  __device__ LoneBlock(const Arguments& a, const Plan& plan, uint8_t* memory)
      : a_(a),
        operands_(memory),
        records_(memory + 2 * LoneProduct<Sweep, kCapacity, false>::kOperandBytes),
        spilled_(shared_address(memory) + plan.panels_at),
        threads_(kMoverThreads + kLoneSlice * a.shape.hidden / Sweep::Lanes::kCount),
        layer_(blockIdx.x / uint32_t(plan.teams_a_layer)),
        first_item_((blockIdx.x - layer_ * plan.teams_a_layer) * plan.width),
        sequences_(lesser<int64_t>(a.shape.batch - first_item_, plan.width)),
        last_pass_(a.shape.steps * Sweep::kStages) {}

  // Both roles meet before each pass, and once more when the last one's results are in their record.
  __device__ void run_movers() const {
    using Own = Mover<Sweep, kCapacity>;
    const Own mover(a_, shared_address(records_), {a_.shape, layer_, first_item_ + Own::sequence(), Sweep::kBackward},
                    Own::sequence() < sequences_, Sweep::kStages == 1 ? step_of<Sweep>(0) : 0);
#pragma unroll 1
    for (int pass = 0; pass <= last_pass_; ++pass) {
      meet();
      if (Sweep::stage_of(pass) == 0) mover.move(step_of<Sweep>(pass));
    }
    meet(), meet();
#pragma unroll 1
    for (int step = step_of<Sweep>(last_pass_) + 1 - Own::kLag; step < a_.shape.steps; ++step) mover.send(step);
  }

  template <bool kPrecise>
  __device__ void run_cells() const {
    using Product = LoneProduct<Sweep, kCapacity, kPrecise>;
    if (threadIdx.x >= threads_) return;
    const int hidden = a_.shape.hidden, thread = threadIdx.x - kMoverThreads;
    const int unit = settled(thread / kLoneSlice * Sweep::Lanes::kCount), own = settled(thread % kLoneSlice);
    const int64_t sequence = a_.shape.sequence(layer_, first_item_ + own);
    const At at(Shape{.hidden = kCapacity}, 0, unit);
    const Product product(a_.weights + layer_ * hidden * hidden * Sweep::kSums * Sweep::kSent, hidden, unit,
                          spilled_ + thread * kChunkBytes);
    Sweep sweep{};
    sweep.load_parameters(a_, layer_, unit);
    if (own < sequences_) sweep.start(a_, sequence, unit);
    sweep.prepare(0);  // a dead pass before the first, so that each pass can finish the one before

    const auto staged = [&](int pass) {
      return Records<Sweep, kCapacity>::arguments(a_, records_, step_of<Sweep>(pass), own);
    };
    const auto finish = [&](int pass) { sweep.settle(), sweep.store(staged(pass), at); };
    // All but step() and what it sends is done while the product is under way.
    const auto take_pass = [&](int pass) {
      meet();
      const auto sums = product.multiply(operands_ + (pass & 1) * Product::kOperandBytes);
      sweep.fetch(staged(pass), at);
      if (uint32_t(pass - Sweep::kFirstStepPass) >= last_pass_) sweep.skip();
      finish(pass - 1);
      sweep.prepare(Sweep::stage_of(pass));
      typename Sweep::V sent[Sweep::kSent];
      sweep.step(sums.at, sent);
      product.put(operands_ + (~pass & 1) * Product::kOperandBytes, sent);
    };

    // In pairs, which makes most slots and stages constants.
#pragma unroll 1
    for (int pair = 0; 2 * pair <= last_pass_; ++pair) {
      take_pass(2 * pair);
      if (2 * pair < last_pass_) take_pass(2 * pair + 1);
    }
    meet(), finish(last_pass_), meet();
    if (own < sequences_) sweep.suspend(a_, sequence, unit);
  }

 private:
  __device__ void meet() const { meet_at(1, threads_); }

  const Arguments& a_;
  uint8_t *const operands_, *const records_;
  const uint32_t spilled_;
  const int threads_;
  const int64_t layer_, first_item_;
  const int sequences_, last_pass_;
};

// It has the parameters of persistent_sweep(), and room for kCapacity units.
template <class Sweep, int kCapacity>
__global__ __launch_bounds__(lone_threads(kCapacity),
                             1) void block_sweep(const __grid_constant__ typename Sweep::Arguments a,
                                                 const __grid_constant__ Plan plan, int64_t, bool precise, uint8_t*) {
  constexpr int kBytes = sizeof(typename Sweep::T);
  extern __shared__ __align__(128) uint8_t memory[];
  for (int at = threadIdx.x * kChunkBytes; at < plan.panels_at; at += blockDim.x * kChunkBytes)
    *reinterpret_cast<uint4*>(memory + at) = {};
  __syncthreads();

  const LoneBlock<Sweep, kCapacity> block(a, plan, memory);
  constexpr bool kNeedsRegisters = kMovesRegisters && Sweep::Lanes::kCount > 1;
  if (__shfl_sync(~0u, threadIdx.x, 0) < kMoverThreads) {
    if constexpr (kNeedsRegisters) give_registers<kMoverRegisters>();
    return block.run_movers();
  }
  if constexpr (kNeedsRegisters) take_registers<kWideCellRegisters>();
  if constexpr (kBytes == 4) {
    if (precise) return block.template run_cells<true>();
  }
  block.template run_cells<false>();
}

}  // namespace jaxgrad::rnn::cuda
