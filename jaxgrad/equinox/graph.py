"""The graph layers for Equinox. On a bipartite graph, `x` is a tuple of the senders' features and the receivers'."""

from typing import Any

import jax

from jaxgrad._layers import graph as designs
from jaxgrad.equinox.base import Layer
from jaxgrad.graph import Graph


class GCNConv(Layer):
    """Graph convolution (Kipf and Welling, 2017), with self loops and symmetric normalisation."""

    def __init__(self, in_features: int, out_features: int, *, key: jax.Array, **options: Any) -> None:
        super().__init__(designs.GCNConv(in_features, out_features, **options), key)

    def __call__(
        self, graph: Graph, x: jax.Array, edge_weights: jax.Array | None = None, *, key: Any = None
    ) -> jax.Array:
        return self.design(self.params, graph, x, edge_weights)


class SAGEConv(Layer):
    """GraphSAGE (Hamilton et al., 2017): a linear map of the neighbours' mean, plus one of the node itself."""

    def __init__(self, in_features: int, out_features: int, *, key: jax.Array, **options: Any) -> None:
        super().__init__(designs.SAGEConv(in_features, out_features, **options), key)

    def __call__(self, graph: Graph, x: Any, *, key: Any = None) -> jax.Array:
        return self.design(self.params, graph, x)


class GATConv(Layer):
    """Graph attention (Veličković et al., 2018), with self loops. `out_features` is that of one head."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        num_heads: int = 1,
        *,
        key: jax.Array,
        inference: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(designs.GATConv(in_features, out_features, num_heads, **options), key, inference)

    def __call__(
        self, graph: Graph, x: Any, *, key: jax.Array | None = None, inference: bool | None = None
    ) -> jax.Array:
        return self.design(self.params, graph, x, self._key(inference, key))
