"""Attention over edges whose score is a sum over features: that of graph transformers, and GATv2's."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxgrad._arrays import is_symbolic, wide
from jaxgrad._checks import Checks
from jaxgrad._ffi.graph_pairs import MOST_DEPTH, Constants, PairAttention, depth_of
from jaxgrad._transforms.explicit_axes import explicit_spec, jit_op
from jaxgrad._transforms.implementation import Implementation
from jaxgrad._transforms.operation import apply
from jaxgrad.graph import Graph, checked_graph
from jaxgrad.ops.dropout import active_rate
from jaxgrad.ops.graph import checked_heads
from jaxgrad.reference.dropout import make_noise
from jaxgrad.reference.graph import Pairs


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
    queries, edges = check.array("queries", queries), graph.num_edges
    inputs = Pairs(
        keys,
        values,
        _shaped(check, "queries", queries, "(receivers, heads, depth)", graph.num_receivers, heads, depth),
        _shaped(check, "edge_keys", edge_keys, "(edges, heads, depth)", edges, heads, depth),
        _shaped(check, "edge_values", edge_values, "(edges, heads, value_depth)", edges, *values.shape[1:]),
        _shaped(check, "bias", bias, "(edges, heads)", edges, heads),
        max(depth, 1) ** -0.5 if scale is None else check.scalar("scale", scale),
    )
    check.implementation(implementation)
    rate, key = active_rate(check, "dropout_rate", dropout_rate, key)
    return _attend(PairAttention(check.op), implementation, inputs, graph, None, rate, key)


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
    """The attention of GATv2 (Brody et al., 2022)::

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
    inputs = Pairs(
        keys=senders,
        values=None,
        queries=_shaped(check, "receiver_features", receivers, "(receivers, heads, depth)", graph.num_receivers, *own),
        edge_keys=_shaped(check, "edges", edges, "(edges, heads, depth)", graph.num_edges, *own),
        edge_values=None,
        bias=None,
        multipliers=_shaped(check, "attention", check.array("attention", attention), "(heads, depth)", *own),
    )
    check.implementation(implementation)
    slope = check.scalar("negative_slope", negative_slope)
    rate, key = active_rate(check, "dropout_rate", dropout_rate, key)
    return _attend(PairAttention(check.op), implementation, inputs, graph, slope, rate, key)


def _shaped(check: Checks, name: str, value: Any, layout: str, *shape: int) -> Any:
    if (x := check.optional(name, value)) is not None:
        check.shape(name, x, layout, shape)
    return x


def _output_spec(_: PairAttention, inputs: Pairs, *__: Any) -> PartitionSpec:
    return PartitionSpec(None, *explicit_spec(inputs.keys if inputs.values is None else inputs.values)[1:])


@jit_op(_output_spec)
def _attend(
    op: PairAttention, implementation: Implementation, inputs: Pairs, graph: Graph, slope: Any, rate: Any, key: Any
) -> jax.Array:
    # A scale never widens the output, but GATv2's attention is a weight.
    dtype = Checks(op.name).promoted("the arrays", inputs[:-1] if slope is None else inputs)
    multipliers = jnp.broadcast_to(inputs.multipliers.astype(wide(dtype)), (1, *inputs.keys.shape[1:]))
    inputs = jax.tree.map(lambda x: x.astype(dtype), inputs)._replace(multipliers=multipliers)
    slope = None if slope is None else jax.lax.stop_gradient(jnp.asarray(slope, wide(dtype)))
    constants = Constants(graph, slope, None if key is None else make_noise(key, rate, dtype))
    if any(0 in x.shape[1:] for x in jax.tree.leaves(inputs)):  # nothing for a kernel to compute
        implementation = "reference"
    if implementation == "reference" or is_symbolic(inputs) or depth_of(inputs) <= MOST_DEPTH:
        return apply(op, implementation, inputs, constants)
    # No warp holds such a head, so the gathers and sums take it.
    with jax.named_scope(f"jaxgrad.{op.name}"):
        return op.for_higher_orders(implementation, inputs, constants)
