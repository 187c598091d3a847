"""Attention over edges, put together from the graph kernels. It stores a score for each edge and head."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxgrad._arrays import usual_promotion, wide
from jaxgrad._checks import Checks
from jaxgrad._transforms.implementation import Implementation
from jaxgrad.graph import Graph, checked_graph
from jaxgrad.ops.dropout import active_rate, dropout
from jaxgrad.ops.graph import ON_EDGES, checked_heads, edge_softmax, send
from jaxgrad.reference.graph import where_real


@usual_promotion()
@jax.named_scope("jaxgrad.graph_dot_attention")
def graph_dot_attention(
    graph: Graph,
    queries: ArrayLike,
    keys: ArrayLike,
    values: ArrayLike,
    *,
    edge_keys: ArrayLike | None = None,
    edge_values: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    dropout_rate: ArrayLike = 0.0,
    key: jax.Array | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """The attention of graph transformers::

        weights = dropout(edge_softmax(scale * queries[receiver] · (keys[sender] + edge_keys) + bias))
        out[receiver] = sum(weights * (values[sender] + edge_values))

    Args:
        graph: the edges. No self loops are added.
        queries: `[receivers, heads, depth]`.
        keys: `[senders, heads, depth]`.
        values: `[senders, heads, value_depth]`.
        edge_keys: `[edges, heads, depth]`.
        edge_values: `[edges, heads, value_depth]`.
        bias: `[edges, heads]`.
        scale: by default `depth ** -0.5`.
        dropout_rate: of the weights, with the mask that `dropout` gives an array of `[edges, heads]`.
        key: needed if that dropout is active.
        implementation: `"kernel"`, `"reference"` (plain JAX), or `None` for the best on the platform.
    """
    check = Checks("graph_dot_attention")
    graph = checked_graph(check, graph)
    keys = checked_heads(check, graph, "keys", keys, "sender")
    values = checked_heads(check, graph, "values", values, "sender")
    heads, depth = keys.shape[1:]
    check.shape("values", values, "(senders, heads, value_depth)", (graph.num_senders, heads, values.shape[2]))
    arrays = (
        _shaped(
            check,
            "queries",
            check.array("queries", queries),
            "(receivers, heads, depth)",
            graph.num_receivers,
            heads,
            depth,
        ),
        keys,
        values,
        _shaped(check, "edge_keys", edge_keys, "(edges, heads, depth)", graph.num_edges, heads, depth),
        _shaped(check, "edge_values", edge_values, "(edges, heads, value_depth)", graph.num_edges, *values.shape[1:]),
        _shaped(check, "bias", bias, "(edges, heads)", graph.num_edges, heads),
    )
    dtype = check.promoted("queries, keys, values and those of the edges", arrays)
    q, k, v, edge_k, edge_v, b = jax.tree.map(lambda x: x.astype(wide(dtype)), arrays)
    factor = jnp.asarray(max(depth, 1) ** -0.5 if scale is None else check.scalar("scale", scale), q.dtype)

    on_graph = functools.partial(send, check.op, implementation, graph)
    scores = sum(
        on_graph("dot", ON_EDGES, keys=own, queries=(q, "receiver"))[..., 0]
        for own in ((k, "sender"), (edge_k, "edge"))
        if own[0] is not None
    )
    weights = _weights(check, implementation, graph, factor * scores + (0 if b is None else b), dropout_rate, key)
    sums = (
        on_graph("mul", "sum", values=own, weights=(weights, "edge"))
        for own in ((v, "sender"), (edge_v, "edge"))
        if own[0] is not None
    )
    return functools.reduce(jnp.add, sums).astype(dtype)


@usual_promotion()
@jax.named_scope("jaxgrad.graph_attention_v2")
def graph_attention_v2(
    graph: Graph,
    sender_features: ArrayLike,
    receiver_features: ArrayLike,
    attention: ArrayLike,
    *,
    edges: ArrayLike | None = None,
    negative_slope: ArrayLike = 0.2,
    dropout_rate: ArrayLike = 0.0,
    key: jax.Array | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """The attention of GATv2 (Brody et al., 2022). It stores `z`, an array of edges × features::

        z = sender_features[sender] + receiver_features[receiver] + edges
        weights = dropout(edge_softmax(attention · leaky_relu(z)))
        out[receiver] = sum(weights * sender_features[sender])

    The features are `[nodes, heads, depth]`, `attention` is `[heads, depth]`, and `edges` `[edges, heads, depth]`. The
    other arguments are those of `graph_attention`.
    """
    check = Checks("graph_attention_v2")
    graph = checked_graph(check, graph)
    senders = checked_heads(check, graph, "sender_features", sender_features, "sender")
    receivers, own = check.array("receiver_features", receiver_features), senders.shape[1:]
    arrays = (
        senders,
        _shaped(check, "receiver_features", receivers, "(receivers, heads, depth)", graph.num_receivers, *own),
        _shaped(check, "attention", check.array("attention", attention), "(heads, depth)", *own),
        _shaped(check, "edges", edges, "(edges, heads, depth)", graph.num_edges, *own),
    )
    dtype = check.promoted("the features, attention and edges", arrays)
    x, y, a, e = jax.tree.map(lambda x: x.astype(wide(dtype)), arrays)
    slope = jax.lax.stop_gradient(jnp.asarray(check.scalar("negative_slope", negative_slope), x.dtype))

    on_graph = functools.partial(send, check.op, implementation, graph)
    z = on_graph("add", ON_EDGES, senders=(x, "sender"), receivers=(y, "receiver"))
    z = z if e is None else z + where_real(e, graph.senders, 0)
    weights = _weights(check, implementation, graph, (jax.nn.leaky_relu(z, slope) * a).sum(-1), dropout_rate, key)
    return on_graph("mul", "sum", values=(x, "sender"), weights=(weights, "edge")).astype(dtype)


def _shaped(check: Checks, name: str, value: Any, layout: str, *shape: int) -> Any:
    if (x := check.optional(name, value)) is not None:
        check.shape(name, x, layout, shape)
    return x


def _weights(
    check: Checks, implementation: Implementation, graph: Graph, scores: jax.Array, rate: Any, key: Any
) -> jax.Array:
    rate, key = active_rate(check, "dropout_rate", rate, key)
    weights = edge_softmax(graph, scores, implementation=implementation)
    return (weights if key is None else dropout(weights, rate, key, implementation=implementation))[..., None]
