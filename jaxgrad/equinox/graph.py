"""The graph layers for Equinox. On a bipartite graph, `x` is a tuple of the senders' features and the receivers'."""

from collections.abc import Hashable
from typing import Any, ClassVar

import jax

from jaxgrad._layers import graph as designs
from jaxgrad._layers import graph_attention
from jaxgrad.equinox.base import Layer
from jaxgrad.graph import Graph
from jaxgrad.partition import PartitionedGraph


class GCNConv(Layer):
    """Graph convolution (Kipf and Welling, 2017), with self loops and symmetric normalisation."""

    def __init__(self, in_features: int, out_features: int, *, key: jax.Array, **options: Any) -> None:
        super().__init__(designs.GCNConv(in_features, out_features, **options), key)

    def __call__(
        self,
        graph: Graph | PartitionedGraph,
        x: jax.Array,
        edge_weights: Any = None,
        *,
        key: Any = None,
        axis_name: Hashable = None,
    ) -> jax.Array:
        return self.design(self.params, graph, x, edge_weights, axis_name=axis_name)


class SAGEConv(Layer):
    """GraphSAGE (Hamilton et al., 2017): a linear map of the neighbours' mean, plus one of the node itself."""

    def __init__(
        self, in_features: int | tuple[int, int], out_features: int, *, key: jax.Array, **options: Any
    ) -> None:
        super().__init__(designs.SAGEConv(in_features, out_features, **options), key)

    def __call__(
        self, graph: Graph | PartitionedGraph, x: Any, *, key: Any = None, axis_name: Hashable = None
    ) -> jax.Array:
        return self.design(self.params, graph, x, axis_name=axis_name)


class AttentionConv(Layer):
    _design_type: ClassVar[type[graph_attention.AttentionConv]]

    def __init__(
        self,
        in_features: int | tuple[int, int],
        out_features: int,
        num_heads: int = 1,
        *,
        key: jax.Array,
        inference: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(self._design_type(in_features, out_features, num_heads, **options), key, inference)


class GATConv(AttentionConv):
    """Graph attention (Veličković et al., 2018), with self loops. `out_features` is that of one head."""

    _design_type = graph_attention.GATConv

    def __call__(
        self, graph: Graph, x: Any, *, key: jax.Array | None = None, inference: bool | None = None
    ) -> jax.Array:
        return self.design(self.params, graph, x, self._key(inference, key))


class EdgeAttentionConv(AttentionConv):
    def __call__(
        self,
        graph: Graph,
        x: Any,
        edges: jax.Array | None = None,
        *,
        key: jax.Array | None = None,
        inference: bool | None = None,
    ) -> jax.Array:
        return self.design(self.params, graph, x, edges, self._key(inference, key))


class GATv2Conv(EdgeAttentionConv):
    """GATv2 (Brody et al., 2022), with self loops and any edge features."""

    _design_type = graph_attention.GATv2Conv


class TransformerConv(EdgeAttentionConv):
    """A graph transformer's attention (Shi et al., 2021), with any edge features."""

    _design_type = graph_attention.TransformerConv
