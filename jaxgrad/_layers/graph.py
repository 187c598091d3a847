"""The graph layers, with PyTorch Geometric's definitions and defaults."""

import abc
import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxgrad._arrays import roomy, spread, usual_promotion, wide
from jaxgrad._layers.design import Design, Initializer, Parameter, Params, initializer
from jaxgrad.graph import Graph, checked_graph
from jaxgrad.ops.graph import REDUCERS, graph_attention, send_e_recv, send_u_recv, send_ue_recv


class Ends(NamedTuple):
    """The features at both ends of the edges."""

    senders: jax.Array
    receivers: jax.Array
    is_pair: bool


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

    @usual_promotion()
    def __call__(self, params: Params, graph: Any, x: Any, *more: Any) -> jax.Array:
        """`x` is a pair on a bipartite graph."""
        if not isinstance(graph, Graph):
            raise self.check.error("graph", "a Graph, as the first argument", type(graph).__name__, TypeError)
        graph, is_pair = checked_graph(self.check, graph), isinstance(x, tuple)
        if is_pair and len(x) != 2:
            raise self.check.error("x", "an array, or a pair (senders, receivers)", f"a tuple of {len(x)}")
        senders, receivers = (self.check.array("x", rows) for rows in (x if is_pair else (x, x)))
        self.check.shape("x", senders, "(senders, in_features)", (graph.num_senders, self.in_features))
        self.check.shape("x", receivers, "(receivers, in_features)", (graph.num_receivers, self.in_features))
        params, senders, receivers = self.cast(params, senders=senders, receivers=receivers)
        # Sums over edges are scaled afterwards, so they must not overflow on the way.
        params, *ends = jax.tree.map(lambda a: a.astype(roomy(a.dtype)), (params, senders, receivers))
        return self._convolve(params, graph, Ends(ends[0], ends[1], is_pair), *more).astype(senders.dtype)

    @abc.abstractmethod
    def _convolve(self, params: Params, graph: Graph, x: Ends, *more: Any) -> jax.Array: ...

    def _adds_loops(self, option: bool | None, x: Ends, default: bool) -> bool:
        if option is None and default and x.is_pair:
            reason = "since a loop joins sender i to receiver i, which two sets of nodes seldom want"
            raise self.check.error("add_self_loops", f"to be True or False when x is a pair, {reason}", None)
        return default if option is None else option

    def _add_bias(self, params: Params, y: jax.Array) -> jax.Array:
        return y + spread(params["bias"], y.shape) if self.use_bias else y


@dataclasses.dataclass(frozen=True)
class GCNConv(GraphConv):
    _: dataclasses.KW_ONLY
    add_self_loops: bool | None = None
    normalize: bool = True

    def parameters(self) -> Params:
        return self._with_bias(self.out_features, kernel=self._kernel(self.out_features))

    def _convolve(self, params: Params, graph: Graph, x: Ends, *more: Any) -> jax.Array:
        adds_loops, dtype = self._adds_loops(self.add_self_loops, x, self.normalize), x.senders.dtype
        if self.normalize and graph.num_senders != graph.num_receivers:
            raise self.check.error(
                "graph", "one set of nodes, to be normalised", (graph.num_senders, graph.num_receivers)
            )
        if (edge_weights := self.check.optional("edge_weights", *more)) is not None:
            edge_weights = edge_weights.astype(dtype)
            self.check.shape("edge_weights", edge_weights, "(edges,)", (graph.num_edges,))
        if adds_loops:
            graph, edge_weights = self._with_self_loops(graph, edge_weights)

        options: Any = {"implementation": self.implementation}
        scale = jnp.ones((), dtype)
        if self.normalize:
            degrees = (
                graph.in_degrees
                if edge_weights is None
                else send_e_recv(graph, edge_weights.astype(wide(dtype)), **options)
            )
            scale = jnp.where(degrees != 0, jax.lax.rsqrt(jnp.where(degrees != 0, degrees, 1).astype(wide(dtype))), 0)
            scale = scale[:, None]
        rows = ((x.senders @ params["kernel"]) * scale).astype(dtype)
        sums = (
            send_u_recv(graph, rows, **options)
            if edge_weights is None
            else send_ue_recv(graph, rows, edge_weights, **options)
        )
        return self._add_bias(params, sums * scale)

    def _with_self_loops(self, graph: Graph, weights: jax.Array | None) -> tuple[Graph, jax.Array | None]:
        """A new loop weighs 1, unless its node had one: then it takes the weight of the last."""
        if weights is None or graph.has_self_loops:
            return graph.with_self_loops(), weights
        nodes = min(graph.num_senders, graph.num_receivers)
        loops = jnp.where(graph.mask & (graph.senders == graph.receivers), graph.senders, nodes)
        last = jnp.full(nodes, -1).at[loops].max(jnp.arange(graph.num_edges), mode="drop")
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

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check.choice("reduce", self.reduce, REDUCERS)

    def parameters(self) -> Params:
        names = ("kernel", "root_kernel")[: 1 + self.root_weight]
        return self._with_bias(self.out_features, **dict.fromkeys(names, self._kernel(self.out_features)))

    def _convolve(self, params: Params, graph: Graph, x: Ends, *more: Any) -> jax.Array:
        senders, receivers, _ = x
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
    add_self_loops: bool | None = None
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

    def _convolve(self, params: Params, graph: Graph, x: Ends, *more: Any) -> jax.Array:
        (key,) = more
        values, queries = ((rows @ params["kernel"]).reshape(-1, self.num_heads, self.out_features) for rows in x[:2])
        y = graph_attention(
            graph.with_self_loops() if self._adds_loops(self.add_self_loops, x, True) else graph,
            values,
            jnp.sum(values * spread(params["sender_attention"], values.shape), -1),
            jnp.sum(queries * spread(params["receiver_attention"], queries.shape), -1),
            negative_slope=self.negative_slope,
            dropout_rate=0.0 if key is None else self.dropout_rate,
            key=key,
            implementation=self.implementation,
        )
        return self._add_bias(params, y.reshape(-1, self.num_heads * self.out_features) if self.concat else y.mean(1))
