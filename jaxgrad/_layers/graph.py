"""The graph layers, with PyTorch Geometric's definitions and defaults."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxgrad._arrays import wide
from jaxgrad._layers.design import Design, Initializer, Parameter, Params, initializer
from jaxgrad.graph import Graph
from jaxgrad.ops.graph import graph_attention, send_e_recv, send_u_recv, send_ue_recv


@dataclasses.dataclass(frozen=True)
class GraphConv(Design):
    in_features: int
    out_features: int
    _: dataclasses.KW_ONLY
    use_bias: bool = True
    kernel_init: Initializer = initializer(jax.nn.initializers.glorot_uniform())
    bias_init: Initializer = initializer(jax.nn.initializers.zeros)

    def _with_bias(self, width: int, **others: Parameter) -> Params:
        return others | ({"bias": Parameter(self.bias_init, (width,))} if self.use_bias else {})

    def _kernel(self, width: int) -> Parameter:
        return Parameter(self.kernel_init, (self.in_features, width))

    def _inputs(self, params: Params, graph: Graph, x: Any) -> tuple[Any, ...]:
        """The parameters, the senders' features and the receivers'. `x` is a pair on a bipartite graph."""
        if not isinstance(graph, Graph):
            raise self.check.error("graph", "a Graph, as the first argument", type(graph).__name__, TypeError)
        params, x = self.cast(params, x)
        senders, receivers = x if isinstance(x, tuple) else (x, x)
        self.check.shape("x", senders, "(senders, in_features)", (graph.num_senders, self.in_features))
        self.check.shape("x", receivers, "(receivers, in_features)", (graph.num_receivers, self.in_features))
        return params, senders, receivers

    def _add_bias(self, params: Params, y: jax.Array) -> jax.Array:
        return y + params["bias"][None] if self.use_bias else y


@dataclasses.dataclass(frozen=True)
class GCNConv(GraphConv):
    _: dataclasses.KW_ONLY
    add_self_loops: bool = True
    normalize: bool = True

    def parameters(self) -> Params:
        return self._with_bias(self.out_features, kernel=self._kernel(self.out_features))

    def __call__(self, params: Params, graph: Graph, x: Any, edge_weights: Any = None) -> jax.Array:
        params, x, _ = self._inputs(params, graph, x)
        if self.normalize and graph.num_senders != graph.num_receivers:
            raise self.check.error(
                "graph", "one set of nodes, to be normalised", (graph.num_senders, graph.num_receivers)
            )
        if edge_weights is not None:
            edge_weights = jnp.asarray(edge_weights, x.dtype)
            self.check.shape("edge_weights", edge_weights, "(edges,)", (graph.num_edges,))
        if self.add_self_loops and self.normalize:
            graph, edge_weights = self._with_self_loops(graph, edge_weights)

        options: Any = {"implementation": self.implementation}
        scale = jnp.ones((), x.dtype)
        if self.normalize:
            degrees = (
                graph.in_degrees
                if edge_weights is None
                else send_e_recv(graph, edge_weights.astype(wide(x.dtype)), **options)
            )
            scale = jnp.where(
                degrees != 0, jax.lax.rsqrt(jnp.where(degrees != 0, degrees, 1).astype(wide(x.dtype))), 0
            )[:, None]
        rows = ((x @ params["kernel"]) * scale).astype(x.dtype)
        sums = (
            send_u_recv(graph, rows, **options)
            if edge_weights is None
            else send_ue_recv(graph, rows, edge_weights, **options)
        )
        return self._add_bias(params, (sums * scale).astype(x.dtype))

    def _with_self_loops(self, graph: Graph, weights: jax.Array | None) -> tuple[Graph, jax.Array | None]:
        """A new loop weighs 1, unless its node had one: then it takes the weight of the last."""
        if weights is None or graph.has_self_loops:
            return graph.with_self_loops(), weights
        loops = jnp.where(graph.mask & (graph.senders == graph.receivers), graph.senders, graph.num_senders)
        last = jnp.full(graph.num_senders, -1).at[loops].max(jnp.arange(graph.num_edges), mode="drop")
        own = (
            weights.at[last].get(mode="fill", fill_value=1, wrap_negative_indices=False)
            if len(weights)
            else jnp.ones_like(last, weights.dtype)
        )
        return graph.with_self_loops(), jnp.concatenate([weights, own])


@dataclasses.dataclass(frozen=True)
class SAGEConv(GraphConv):
    _: dataclasses.KW_ONLY
    reduce: Literal["sum", "mean", "max", "min"] = "mean"
    root_weight: bool = True
    normalize: bool = False

    def parameters(self) -> Params:
        names = ("kernel", "root_kernel")[: 1 + self.root_weight]
        return self._with_bias(self.out_features, **dict.fromkeys(names, self._kernel(self.out_features)))

    def __call__(self, params: Params, graph: Graph, x: Any) -> jax.Array:
        params, senders, receivers = self._inputs(params, graph, x)
        # A linear reduction commutes with the kernel, so it can take the narrower rows.
        if self.reduce in ("sum", "mean") and self.out_features < self.in_features:
            y = send_u_recv(graph, senders @ params["kernel"], self.reduce, implementation=self.implementation)
        else:
            y = send_u_recv(graph, senders, self.reduce, implementation=self.implementation) @ params["kernel"]
        y = self._add_bias(params, y + receivers @ params["root_kernel"] if self.root_weight else y)
        if not self.normalize:
            return y
        squares = jnp.square(y.astype(wide(y.dtype))).sum(-1, keepdims=True)
        return (y * jax.lax.rsqrt(jnp.maximum(squares, 1e-24))).astype(y.dtype)


@dataclasses.dataclass(frozen=True)
class GATConv(GraphConv):
    num_heads: int = 1
    _: dataclasses.KW_ONLY
    concat: bool = True
    negative_slope: float = 0.2
    dropout_rate: float = 0.0
    add_self_loops: bool = True
    attention_init: Initializer = initializer(jax.nn.initializers.glorot_uniform())

    def parameters(self) -> Params:
        width, attention = (
            self.num_heads * self.out_features,
            Parameter(self.attention_init, (self.num_heads, self.out_features)),
        )
        return self._with_bias(
            width if self.concat else self.out_features,
            kernel=self._kernel(width),
            sender_attention=attention,
            receiver_attention=attention,
        )

    def __call__(self, params: Params, graph: Graph, x: Any, key: jax.Array | None) -> jax.Array:
        params, *ends = self._inputs(params, graph, x)
        values, queries = (
            (rows @ params["kernel"]).reshape(len(rows), self.num_heads, self.out_features) for rows in ends
        )
        y = graph_attention(
            graph.with_self_loops() if self.add_self_loops else graph,
            values,
            (values * params["sender_attention"][None]).sum(-1),
            (queries * params["receiver_attention"][None]).sum(-1),
            negative_slope=self.negative_slope,
            dropout_rate=0.0 if key is None else self.dropout_rate,
            key=key,
            implementation=self.implementation,
        )
        return self._add_bias(
            params, y.reshape(len(y), self.num_heads * self.out_features) if self.concat else y.mean(1)
        )
