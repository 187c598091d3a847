"""The graph layers for Linen. On a bipartite graph, `x` is a tuple of the senders' features and the receivers'."""

from collections.abc import Hashable
from typing import Any

import jax
from flax import linen

from jaxgrad._layers import graph as designs
from jaxgrad._layers import graph_attention
from jaxgrad.graph import Graph
from jaxgrad.linen.base import Layer
from jaxgrad.partition import PartitionedGraph


class GraphConv(Layer):
    @linen.nowrap
    def _design_for(self, x: Any, **sizes: Any) -> Any:
        widths = tuple(dict.fromkeys(self._width("x", rows) for rows in (x if isinstance(x, tuple) else (x,))))
        return self._design(in_features=widths[0] if len(widths) == 1 else widths, **sizes)


class GCNConv(GraphConv, design=designs.GCNConv):
    """Graph convolution (Kipf and Welling, 2017), with self loops and symmetric normalisation."""

    @linen.compact
    def __call__(
        self, graph: Graph | PartitionedGraph, x: jax.Array, edge_weights: Any = None, *, axis_name: Hashable = None
    ) -> jax.Array:
        design = self._design_for(x)
        return design(self._params(design), graph, x, edge_weights, axis_name=axis_name)


class SAGEConv(GraphConv, design=designs.SAGEConv):
    """GraphSAGE (Hamilton et al., 2017): a linear map of the neighbours' mean, plus one of the node itself."""

    @linen.compact
    def __call__(self, graph: Graph | PartitionedGraph, x: Any, *, axis_name: Hashable = None) -> jax.Array:
        design = self._design_for(x)
        return design(self._params(design), graph, x, axis_name=axis_name)


class GATConv(GraphConv, design=graph_attention.GATConv):
    """Graph attention (Veličković et al., 2018), with self loops. `out_features` is that of one head."""

    @linen.compact
    def __call__(self, graph: Graph, x: Any, *, deterministic: bool | None = None) -> jax.Array:
        design = self._design_for(x)
        return design(self._params(design), graph, x, self._key(design, deterministic))


class EdgeAttentionConv(GraphConv):
    @linen.compact
    def __call__(
        self, graph: Graph, x: Any, edges: jax.Array | None = None, *, deterministic: bool | None = None
    ) -> jax.Array:
        design = self._design_for(x, edge_features=None if edges is None else self._width("edges", edges))
        return design(self._params(design), graph, x, edges, self._key(design, deterministic))


class GATv2Conv(EdgeAttentionConv, design=graph_attention.GATv2Conv):
    """GATv2 (Brody et al., 2022), with self loops and any edge features."""


class TransformerConv(EdgeAttentionConv, design=graph_attention.TransformerConv):
    """A graph transformer's attention (Shi et al., 2021), with any edge features."""
