"""The graph layers, with PyTorch Geometric's definitions and defaults."""

import abc
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxgrad._arrays import roomy, spread, usual_promotion, wide
from jaxgrad._layers.design import Design, Initializer, Parameter, Params, Scaled, initializer
from jaxgrad.graph import Graph, checked_graph
from jaxgrad.ops.graph import REDUCERS, send_e_recv, send_u_recv, send_ue_recv
from jaxgrad.partition import PartitionedGraph


class Ends(NamedTuple):
    """The features at both ends of the edges."""

    senders: jax.Array
    receivers: jax.Array
    is_pair: bool


class Part(NamedTuple):
    """One device's share of a graph, inside `shard_map`."""

    graph: PartitionedGraph
    axis_name: Hashable


@dataclasses.dataclass(frozen=True)
class GraphConv(Design):
    in_features: int | tuple[int, int]
    out_features: int
    _: dataclasses.KW_ONLY
    use_bias: bool = True
    kernel_init: Initializer = initializer(Scaled("glorot_uniform"))
    bias_init: Initializer = initializer(jax.nn.initializers.zeros)

    takes_parts = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.in_features, tuple) and len(self.in_features) != 2:
            raise self.check.error("in_features", "a width, or a pair (senders, receivers)", self.in_features)

    @property
    def widths(self) -> tuple[int, int]:
        """The senders' and the receivers'."""
        return self.in_features if isinstance(self.in_features, tuple) else (self.in_features, self.in_features)

    def _with_bias(self, width: int, **others: Parameter) -> Params:
        return others | ({"bias": Parameter(self.bias_init, (width,))} if self.use_bias else {})

    def _kernel(self, width: int, side: int = 0) -> Parameter:
        return Parameter(self.kernel_init, (self.widths[side], width))

    @usual_promotion()
    def __call__(self, params: Params, graph: Any, x: Any, *more: Any, axis_name: Hashable = None) -> jax.Array:
        """`x` is a pair on a bipartite graph."""
        graph, is_pair = self._checked(graph, axis_name), isinstance(x, tuple)
        if is_pair and len(x) != 2:
            raise self.check.error("x", "an array, or a pair (senders, receivers)", f"a tuple of {len(x)}")
        senders, receivers = (self.check.array("x", rows) for rows in (x if is_pair else (x, x)))
        counts = (
            graph.graph.node_ids.shape[1:] * 2 if isinstance(graph, Part) else (graph.num_senders, graph.num_receivers)
        )
        self.check.shape("x", senders, "(senders, in_features)", (counts[0], self.widths[0]))
        self.check.shape("x", receivers, "(receivers, in_features)", (counts[1], self.widths[1]))
        params, senders, receivers = self.cast(params, senders=senders, receivers=receivers)
        # Sums over edges are scaled afterwards, so they must not overflow on the way.
        params, *ends = jax.tree.map(lambda a: a.astype(roomy(a.dtype)), (params, senders, receivers))
        return self._convolve(params, graph, Ends(ends[0], ends[1], is_pair), *more).astype(senders.dtype)

    def _checked(self, graph: Any, axis_name: Hashable) -> Graph | Part:
        if isinstance(graph, PartitionedGraph) and self.takes_parts:
            if axis_name is None:
                raise self.check.error("axis_name", "the mesh axis that holds the parts of the graph", None)
            return Part(graph, axis_name)
        if not isinstance(graph, Graph):
            raise self.check.error("graph", "a Graph, as the first argument", type(graph).__name__, TypeError)
        if axis_name is not None:
            raise self.check.error("axis_name", "to be left out, unless the graph is a PartitionedGraph", axis_name)
        return checked_graph(self.check, graph)

    def _aggregate(self, graph: Graph | Part, x: jax.Array, reduce: Any = "sum", weights: Any = None) -> jax.Array:
        options: Any = {"reduce": reduce, "implementation": self.implementation}
        if isinstance(graph, Part):
            return graph.graph.aggregate(x, graph.axis_name, edge_weights=weights, **options)
        return send_u_recv(graph, x, **options) if weights is None else send_ue_recv(graph, x, weights, **options)

    @abc.abstractmethod
    def _convolve(self, params: Params, graph: Any, x: Ends, *more: Any) -> jax.Array: ...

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

    takes_parts = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.in_features, tuple):
            raise self.check.error("in_features", "one width, since it has one kernel", self.in_features)

    def parameters(self) -> Params:
        return self._with_bias(self.out_features, kernel=self._kernel(self.out_features))

    def _convolve(self, params: Params, graph: Any, x: Ends, *more: Any) -> jax.Array:
        adds_loops, dtype = self._adds_loops(self.add_self_loops, x, self.normalize), x.senders.dtype
        if isinstance(graph, Part):
            return self._on_part(params, graph, x.senders, *more, adds_loops=adds_loops)
        if self.normalize and graph.num_senders != graph.num_receivers:
            raise self.check.error(
                "graph", "one set of nodes, to be normalised", (graph.num_senders, graph.num_receivers)
            )
        if (edge_weights := self.check.optional("edge_weights", *more)) is not None:
            edge_weights = edge_weights.astype(dtype)
            self.check.shape("edge_weights", edge_weights, "(edges,)", (graph.num_edges,))
        if adds_loops:
            graph, edge_weights = self._with_self_loops(graph, edge_weights)

        def degrees() -> jax.Array:
            if edge_weights is None:
                return graph.in_degrees
            return send_e_recv(graph, edge_weights.astype(wide(dtype)), implementation=self.implementation)

        return self._scaled(params, x.senders, degrees, lambda rows: self._aggregate(graph, rows, weights=edge_weights))

    def _scaled(self, params: Params, x: jax.Array, degrees: Callable[[], jax.Array], total: Any) -> jax.Array:
        scale = jnp.ones((), x.dtype)
        if self.normalize:
            counts = degrees().astype(wide(x.dtype))[:, None]
            scale = jnp.where(counts != 0, jax.lax.rsqrt(jnp.where(counts != 0, counts, 1)), 0)
        return self._add_bias(params, total(((x @ params["kernel"]) * scale).astype(x.dtype)) * scale)

    def _on_part(self, params: Params, part: Part, x: jax.Array, weights: Any, *, adds_loops: bool) -> jax.Array:
        """A node's own row needs no edge."""
        own = jnp.zeros(len(x), wide(x.dtype))
        if weights is not None and not isinstance(weights, tuple):
            raise self.check.error("edge_weights", "the result of split_edges", type(weights).__name__, TypeError)
        if adds_loops:
            graph, loops = part.graph.without_self_loops()
            part, own = (
                part._replace(graph=graph),
                own + (1 if weights is None else _loop_weights(loops, len(x), weights[0][0])),
            )

        def degrees() -> jax.Array:
            if weights is None:
                return own + part.graph.in_degrees[0]
            return own + self._aggregate(part, jnp.ones_like(x[:, 0], own.dtype), weights=weights)

        def total(rows: jax.Array) -> jax.Array:
            sums = self._aggregate(part, rows, weights=weights)
            return sums + own[:, None] * rows if adds_loops else sums

        return self._scaled(params, x, degrees, total)

    def _with_self_loops(self, graph: Graph, weights: jax.Array | None) -> tuple[Graph, jax.Array | None]:
        if weights is None or graph.has_self_loops:
            return graph.with_self_loops(), weights
        nodes = jax.core.min_dim(graph.num_senders, graph.num_receivers)
        loops = jnp.where(graph.mask & (graph.senders == graph.receivers), graph.senders, nodes)
        return graph.with_self_loops(), jnp.concatenate([weights, _loop_weights(loops, nodes, weights)])


def _loop_weights(loops: jax.Array, nodes: int, weights: jax.Array) -> jax.Array:
    """A new loop weighs 1, unless its node had one: then as much as the last. `loops` is `nodes` for other edges."""
    last = jnp.full(nodes, -1).at[loops].max(jnp.arange(loops.size), mode="drop")
    if weights.size == 0:
        return jnp.ones_like(last, weights.dtype)
    return weights.at[last].get(mode="fill", fill_value=1, wrap_negative_indices=False)


@dataclasses.dataclass(frozen=True)
class SAGEConv(GraphConv):
    _: dataclasses.KW_ONLY
    reduce: Literal["sum", "mean", "max", "min"] = "mean"
    root_weight: bool = True
    normalize: bool = False

    takes_parts = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check.choice("reduce", self.reduce, REDUCERS)

    def parameters(self) -> Params:
        names = ("kernel", "root_kernel")[: 1 + self.root_weight]
        return self._with_bias(
            self.out_features, **{name: self._kernel(self.out_features, i) for i, name in enumerate(names)}
        )

    def _convolve(self, params: Params, graph: Any, x: Ends, *more: Any) -> jax.Array:
        senders, receivers, _ = x
        # A linear reduction commutes with the kernel, so it can take the narrower rows.
        if self.reduce in ("sum", "mean") and self.out_features < self.widths[0]:
            y = self._aggregate(graph, senders @ params["kernel"], self.reduce)
        else:
            y = self._aggregate(graph, senders, self.reduce) @ params["kernel"]
        y = self._add_bias(params, y + receivers @ params["root_kernel"] if self.root_weight else y)
        if not self.normalize:
            return y
        squares = jnp.square(y.astype(wide(y.dtype))).sum(-1, keepdims=True)
        return (y * jax.lax.rsqrt(jnp.maximum(squares, 1e-24))).astype(y.dtype)
