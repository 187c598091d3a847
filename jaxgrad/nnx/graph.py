"""The graph layers for NNX. On a bipartite graph, `x` is a tuple of the senders' features and the receivers'."""

from typing import Any

import jax
from flax import nnx

from jaxgrad._layers import graph as designs
from jaxgrad.graph import Graph
from jaxgrad.nnx.base import Layer, Randomness


class GCNConv(Layer):
    """Graph convolution (Kipf and Welling, 2017), with self loops and symmetric normalisation."""

    def __init__(self, in_features: int, out_features: int, *, rngs: nnx.Rngs, **options: Any) -> None:
        self._set_up(designs.GCNConv(in_features, out_features, **options), rngs, False)

    def __call__(self, graph: Graph, x: jax.Array, edge_weights: jax.Array | None = None) -> jax.Array:
        return self.design(self._params(), graph, x, edge_weights)


class SAGEConv(Layer):
    """GraphSAGE (Hamilton et al., 2017): a linear map of the neighbours' mean, plus one of the node itself."""

    def __init__(self, in_features: int, out_features: int, *, rngs: nnx.Rngs, **options: Any) -> None:
        self._set_up(designs.SAGEConv(in_features, out_features, **options), rngs, False)

    def __call__(self, graph: Graph, x: Any) -> jax.Array:
        return self.design(self._params(), graph, x)


class GATConv(Layer):
    """Graph attention (Veličković et al., 2018), with self loops. `out_features` is that of one head."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        num_heads: int = 1,
        *,
        rngs: nnx.Rngs,
        deterministic: bool = False,
        **options: Any,
    ) -> None:
        self._set_up(designs.GATConv(in_features, out_features, num_heads, **options), rngs, deterministic)

    def __call__(
        self, graph: Graph, x: Any, *, deterministic: bool | None = None, rngs: Randomness = None
    ) -> jax.Array:
        return self.design(self._params(), graph, x, self._key(deterministic, rngs))
