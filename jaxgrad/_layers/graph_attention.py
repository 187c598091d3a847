"""The graph layers with attention, with PyTorch Geometric's definitions and defaults."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxgrad._arrays import spread
from jaxgrad._layers.design import Initializer, Parameter, Params, Scaled, initializer
from jaxgrad._layers.graph import Ends, GraphConv
from jaxgrad.graph import Graph
from jaxgrad.ops.graph import graph_attention, send_e_recv
from jaxgrad.ops.graph_attention import graph_attention_v2, graph_dot_attention
from jaxgrad.reference.graph import where_real


@dataclasses.dataclass(frozen=True)
class AttentionConv(GraphConv):
    num_heads: int = 1
    _: dataclasses.KW_ONLY
    concat: bool = True
    dropout_rate: float = 0.0

    @property
    def _width(self) -> int:
        return self.num_heads * self.out_features

    @property
    def _output_width(self) -> int:
        return self._width if self.concat else self.out_features

    def _linear(self, name: str, side: int) -> Params:
        own = self._with_bias(self._width, kernel=self._kernel(self._width, side))
        return {f"{name}_{part}": parameter for part, parameter in own.items()}

    def _heads(self, x: jax.Array, kernel: jax.Array, bias: jax.Array | None = None) -> jax.Array:
        y = x @ kernel
        return (y if bias is None else y + spread(bias, y.shape)).reshape(-1, self.num_heads, self.out_features)

    def _mapped(self, params: Params, name: str, x: jax.Array) -> jax.Array:
        return self._heads(x, params[f"{name}_kernel"], params.get(f"{name}_bias"))

    def _options(self, key: Any) -> dict[str, Any]:
        rate = 0.0 if key is None else self.dropout_rate
        return {"dropout_rate": rate, "key": key, "implementation": self.implementation}

    def _joined(self, y: jax.Array) -> jax.Array:
        return y.reshape(-1, self._width) if self.concat else y.mean(1)


@dataclasses.dataclass(frozen=True)
class AdditiveAttentionConv(AttentionConv):
    _: dataclasses.KW_ONLY
    negative_slope: float = 0.2
    add_self_loops: bool | None = None
    attention_init: Initializer = initializer(Scaled("glorot_uniform"))

    @property
    def _attention(self) -> Parameter:
        return Parameter(self.attention_init, (self.num_heads, self.out_features))


@dataclasses.dataclass(frozen=True)
class GATConv(AdditiveAttentionConv):
    def parameters(self) -> Params:
        attention = self._attention
        second = {"receiver_kernel": self._kernel(self._width, 1)} if isinstance(self.in_features, tuple) else {}
        own = {"kernel": self._kernel(self._width), "sender_attention": attention, "receiver_attention": attention}
        return self._with_bias(self._output_width, **own, **second)

    def _convolve(self, params: Params, graph: Any, x: Ends, *more: Any) -> jax.Array:
        values = self._heads(x.senders, params["kernel"])
        queries = self._heads(x.receivers, params["receiver_kernel" if "receiver_kernel" in params else "kernel"])
        y = graph_attention(
            graph.with_self_loops() if self._adds_loops(self.add_self_loops, x, True) else graph,
            values,
            jnp.sum(values * spread(params["sender_attention"], values.shape), -1),
            jnp.sum(queries * spread(params["receiver_attention"], queries.shape), -1),
            negative_slope=self.negative_slope,
            **self._options(*more),
        )
        return self._add_bias(params, self._joined(y))


@dataclasses.dataclass(frozen=True)
class EdgeAttentionConv(AttentionConv):
    _: dataclasses.KW_ONLY
    edge_features: int | None = None

    def _edge_kernel(self) -> Params:
        return (
            {"edge_kernel": Parameter(self.kernel_init, (self.edge_features, self._width))}
            if self.edge_features
            else {}
        )

    def _edges(self, graph: Graph, edges: Any, dtype: Any) -> Any:
        """With zeros for the masked ones, which would reach the kernel's gradient."""
        if (edges is None) != (self.edge_features is None):
            needed = "to be given exactly if the layer has edge_features"
            raise self.check.error("edges", needed, f"edge_features={self.edge_features}, and {type(edges).__name__}")
        if self.edge_features is None:
            return None
        edges = self.check.array("edges", edges)
        self.check.shape("edges", edges, "(edges, edge_features)", (graph.num_edges, self.edge_features))
        return where_real(edges.astype(dtype), graph.senders, 0)


@dataclasses.dataclass(frozen=True)
class GATv2Conv(AdditiveAttentionConv, EdgeAttentionConv):
    def parameters(self) -> Params:
        own = self._linear("sender", 0) | self._linear("receiver", 1) | self._edge_kernel()
        return self._with_bias(self._output_width, attention=self._attention, **own)

    def _convolve(self, params: Params, graph: Any, x: Ends, *more: Any) -> jax.Array:
        edges, key = self._edges(graph, more[0], x.senders.dtype), more[1]
        if self._adds_loops(self.add_self_loops, x, True) and not graph.has_self_loops:
            if edges is not None:  # a loop has the mean of its node's other incoming edges
                others = graph.with_mask(graph.senders != graph.receivers)
                means = send_e_recv(others, edges, "mean", implementation=self.implementation)
                edges = jnp.concatenate([edges, means[: graph.num_senders]])
            graph = graph.with_self_loops()
        y = graph_attention_v2(
            graph,
            self._mapped(params, "sender", x.senders),
            self._mapped(params, "receiver", x.receivers),
            params["attention"],
            edges=None if edges is None else self._mapped(params, "edge", edges),
            negative_slope=self.negative_slope,
            **self._options(key),
        )
        return self._add_bias(params, self._joined(y))


@dataclasses.dataclass(frozen=True)
class TransformerConv(EdgeAttentionConv):
    _: dataclasses.KW_ONLY
    root_weight: bool = True
    beta: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.beta and not self.root_weight:
            raise self.check.error("beta", "root_weight=True, since it gates the node's own features", False)

    def parameters(self) -> Params:
        own = self._linear("query", 1) | self._linear("key", 0) | self._linear("value", 0) | self._edge_kernel()
        if self.root_weight:
            own |= self._with_bias(self._output_width, root_kernel=self._kernel(self._output_width, 1))
        return own | ({"beta_kernel": Parameter(self.kernel_init, (3 * self._output_width, 1))} if self.beta else {})

    def _convolve(self, params: Params, graph: Any, x: Ends, *more: Any) -> jax.Array:
        edges, key = self._edges(graph, more[0], x.senders.dtype), more[1]
        edges = None if edges is None else self._mapped(params, "edge", edges)
        y = graph_dot_attention(
            graph,
            self._mapped(params, "query", x.receivers),
            self._mapped(params, "key", x.senders),
            self._mapped(params, "value", x.senders),
            edge_keys=edges,
            edge_values=edges,
            **self._options(key),
        )
        y = self._joined(y)
        if not self.root_weight:
            return y
        root = self._add_bias(params, x.receivers @ params["root_kernel"])
        if not self.beta:
            return y + root
        share = jax.nn.sigmoid(jnp.concatenate([y, root, y - root], -1) @ params["beta_kernel"])
        return share * root + (1 - share) * y
