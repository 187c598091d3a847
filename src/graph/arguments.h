// What the graph schedules get. An item is one set of features on one group's graph: (group, batch).
#pragma once

#include "common/random.h"

namespace jaxgrad::graph {

inline constexpr int kMostAxes = 8;

// Python numbers these alike.
enum class Role : int64_t { kNeighbour, kOwn, kEdge };
enum class Op : int64_t { kCopy, kAdd, kSub, kMul, kDiv };
enum class Kind : int64_t {
  kMessage,          // a ∘ b
  kLeftGradient,     // g · ∂(a ∘ b)/∂a, where a ∘ b equals p, if there is a p
  kRightGradient,    // the same for b
  kSoftmax,          // as a reduction: the greatest a, and the inverse sum; on edges: exp(a − p) · q
  kSoftmaxGradient,  // a · (g − p)
  kAttention,
  kAttentionGradient,
};
enum class Reduce : int64_t { kSum, kMean, kMax, kMin };

// An aggregation's own node is the one that it reduces into. A map's is the receiver.
struct Edge {
  int32_t neighbour, own, id;
};

// The feature axes that the operands broadcast to. A map puts those that it sums over last.
struct Features {
  int rank;
  int sizes[kMostAxes];
  int count, summed;
  int innermost;  // the axis along which operands are contiguous or constant

  JAXGRAD_INLINE bool sums_innermost() const { return summed > 1 && innermost == rank - 1; }

  JAXGRAD_INLINE int offset(uint32_t feature, const int (&strides)[kMostAxes]) const {
    int sum = 0;
    JAXGRAD_ROLLED
    for (int axis = rank - 1; axis > 0; --axis) sum += feature % sizes[axis] * strides[axis], feature /= sizes[axis];
    return sum + feature * strides[0];
  }
};

// [item, rows, width], with a row for each node or edge.
template <class T>
struct Operand {
  const T* data;  // or null
  Role role;
  int64_t rows;
  int width;
  int strides[kMostAxes];
  bool spread;  // constant along the innermost axis
};

// The edges in order of the node that they are reduced into. Masked ones come last, past the last offset.
struct Index {
  const int32_t* offsets;      // [group, nodes + 1]
  const int32_t* neighbours;   // [group, edges]: the node at the other end
  const int32_t* ids;          // [group, edges]: the place in the caller's order
  int64_t nodes, other_nodes;  // at this end, and at the neighbours'
  uint32_t reach;              // the greatest offset that is followed: the edges, or 0 if they can have no neighbour
};

template <class T>
struct Arguments {
  int64_t groups, batch, edges;
  const int32_t *neighbours, *owners;  // [group, edges] in the caller's order, negative where masked
  Index index;
  Features features;

  Kind kind;
  Op op;
  Reduce reduce;
  bool negate;
  bool reads_edges;  // whether an edge's id is needed
  Operand<T> a, b, g;
  Operand<Wide<T>> p, q;

  const Wide<T>* slopes;  // [group]: of attention's leaky relu
  Dropout<Wide<T>> dropout;
  int64_t mask_stride;  // between edges

  // [item, nodes or edges, features]. The main result is one of the first two.
  T* out;
  Wide<T>* wide_out;
  Wide<T>* extra;       // or null
  Wide<T>* head_stats;  // [item, nodes, heads, kHeadStats], or null

  JAXGRAD_INLINE int64_t items() const { return groups * batch; }

  // An edge that leads out of the graph counts as masked.
  JAXGRAD_INLINE bool is_real(const Edge& e) const {
    return uint32_t(e.neighbour) < uint32_t(index.other_nodes) && uint32_t(e.own) < uint32_t(index.nodes);
  }
};

inline constexpr int kHeadStats = 4;

// One group's part of an index. `tree.map` can put any numbers in a Graph, so all that it gives is kept in range.
class Segments {
 public:
  template <class T>
  JAXGRAD_INLINE Segments(const Arguments<T>& a, int64_t group)
      : offsets_(a.index.offsets + group * (a.index.nodes + 1)),
        neighbours_(a.index.neighbours + group * a.edges),
        ids_(a.index.ids + group * a.edges),
        reach_(a.index.reach),
        last_neighbour_(a.index.other_nodes - 1),
        needs_ids_(a.reads_edges) {}

  JAXGRAD_INLINE int32_t begin(int32_t node) const { return lesser<uint32_t>(offsets_[node], end(node)); }
  JAXGRAD_INLINE int32_t end(int32_t node) const { return lesser<uint32_t>(offsets_[node + 1], reach_); }
  JAXGRAD_INLINE int32_t id(uint32_t position) const { return lesser<uint32_t>(ids_[position], reach_ - 1); }
  JAXGRAD_INLINE Edge edge(int32_t node, uint32_t position) const { return in_range(fetch(node, position, 0, true)); }

  // edge() in two halves, so that the loads of several edges can be under way at once. One that is not real is 0.
  JAXGRAD_INLINE Edge fetch(int32_t node, uint32_t position, int further, bool is_real) const {
    return {is_real ? (neighbours_ + position)[further] : 0, node,
            is_real && needs_ids_ ? (ids_ + position)[further] : 0};
  }
  JAXGRAD_INLINE Edge in_range(const Edge& e) const {
    return {int32_t(lesser<uint32_t>(e.neighbour, last_neighbour_)), e.own,
            int32_t(lesser<uint32_t>(e.id, reach_ - 1))};
  }

 private:
  const int32_t *offsets_, *neighbours_, *ids_;
  uint32_t reach_, last_neighbour_;
  bool needs_ids_;
};

}  // namespace jaxgrad::graph
