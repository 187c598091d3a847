"""The graph layers for NNX. On a bipartite graph, `x` is a tuple of the senders' features and the receivers'."""

from collections.abc import Hashable
from typing import Any, ClassVar

import jax
from flax import nnx

from jaxgrad._layers import graph as designs
from jaxgrad._layers import graph_attention
from jaxgrad.graph import Graph
from jaxgrad.nnx.base import Layer, Randomness
from jaxgrad.partition import PartitionedGraph


class GCNConv(Layer):
    """Graph convolution (Kipf and Welling, 2017), with self loops and symmetric normalisation."""

    def __init__(self, in_features: int, out_features: int, *, rngs: nnx.Rngs, **options: Any) -> None:
        self._set_up(designs.GCNConv(in_features, out_features, **options), rngs, False)

    def __call__(
        self, graph: Graph | PartitionedGraph, x: jax.Array, edge_weights: Any = None, *, axis_name: Hashable = None
    ) -> jax.Array:
        return self.design(self._params(), graph, x, edge_weights, axis_name=axis_name)


class SAGEConv(Layer):
    """GraphSAGE (Hamilton et al., 2017): a linear map of the neighbours' mean, plus one of the node itself."""

    def __init__(
        self, in_features: int | tuple[int, int], out_features: int, *, rngs: nnx.Rngs, **options: Any
    ) -> None:
        self._set_up(designs.SAGEConv(in_features, out_features, **options), rngs, False)

    def __call__(self, graph: Graph | PartitionedGraph, x: Any, *, axis_name: Hashable = None) -> jax.Array:
        return self.design(self._params(), graph, x, axis_name=axis_name)


class AttentionConv(Layer):
    _design_type: ClassVar[type[graph_attention.AttentionConv]]

    def __init__(
        self,
        in_features: int | tuple[int, int],
        out_features: int,
        num_heads: int = 1,
        *,
        rngs: nnx.Rngs,
        deterministic: bool = False,
        **options: Any,
    ) -> None:
        self._set_up(self._design_type(in_features, out_features, num_heads, **options), rngs, deterministic)


class GATConv(AttentionConv):
    """Graph attention (Veličković et al., 2018), with self loops. `out_features` is that of one head."""

    _design_type = graph_attention.GATConv

    def __call__(
        self, graph: Graph, x: Any, *, deterministic: bool | None = None, rngs: Randomness = None
    ) -> jax.Array:
        return self.design(self._params(), graph, x, self._key(deterministic, rngs))


class EdgeAttentionConv(AttentionConv):
    def __call__(
        self,
        graph: Graph,
        x: Any,
        edges: jax.Array | None = None,
        *,
        deterministic: bool | None = None,
        rngs: Randomness = None,
    ) -> jax.Array:
        return self.design(self._params(), graph, x, edges, self._key(deterministic, rngs))


class GATv2Conv(EdgeAttentionConv):
    """GATv2 (Brody et al., 2022), with self loops and any edge features."""

    _design_type = graph_attention.GATv2Conv


class TransformerConv(EdgeAttentionConv):
    """A graph transformer's attention (Shi et al., 2021), with any edge features."""

    _design_type = graph_attention.TransformerConv
