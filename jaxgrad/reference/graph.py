"""Message passing as gathers and segment sums. `ends` is the senders or the receivers, with -1 for a masked edge."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgrad._arrays import along_rows, wide
from jaxgrad.graph import Graph
from jaxgrad.reference.dropout import Noise, dropout


def on_edges(x: jax.Array, ends: jax.Array) -> jax.Array:
    """Each edge's row of x, and ones for a masked edge: a message of those is finite, whatever the op."""
    return jnp.concatenate([x, jnp.ones_like(x, shape=(1, *x.shape[1:]))])[ends]


def where_real(e: jax.Array, ends: jax.Array, otherwise: Any) -> jax.Array:
    return jnp.where(along_rows(ends >= 0, e), e, otherwise)


def message(op: str, a: jax.Array, b: Any) -> jax.Array:
    if op == "div":
        return jax.lax.div(*jnp.broadcast_arrays(a, b))
    return a if op == "copy" else a + b if op == "add" else a - b if op == "sub" else a * b


def total(messages: jax.Array, receivers: jax.Array, nodes: int) -> jax.Array:
    return jax.ops.segment_sum(messages, jnp.where(receivers < 0, nodes, receivers), nodes + 1)[:nodes]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def greatest(messages: jax.Array, receivers: jax.Array, nodes: int) -> jax.Array:
    """−∞ for a node without edges. Ties share the derivative evenly."""
    return jax.ops.segment_max(messages, jnp.where(receivers < 0, nodes, receivers), nodes + 1)[:nodes]


@greatest.defjvp
def _(nodes: int, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    messages, receivers = primals
    best = greatest(messages, receivers, nodes)
    chosen = messages == on_edges(best, receivers)
    ties = total(chosen.astype(best.dtype), receivers, nodes)
    return best, total(jnp.where(chosen, tangents[0], 0), receivers, nodes) / jnp.maximum(ties, 1)


def reduce_by_receiver(reduce: str, messages: jax.Array, receivers: jax.Array, nodes: int) -> jax.Array:
    if reduce == "sum":
        return total(messages, receivers, nodes)
    degrees = along_rows(total(jnp.ones_like(receivers), receivers, nodes), messages)
    if reduce == "mean":
        return total(messages, receivers, nodes) / jnp.maximum(degrees, 1).astype(messages.dtype)

    def flipped(x: jax.Array) -> jax.Array:
        """The lowest integer has no negative."""
        return x if reduce == "max" else ~x if jnp.issubdtype(x.dtype, jnp.integer) else -x

    return jnp.where(degrees > 0, flipped(greatest(flipped(messages), receivers, nodes)), 0)


@dataclasses.dataclass(frozen=True)
class Edges:
    """The steps across edges that the softmax and attention are made of."""

    graph: Graph

    def gather(self, x: jax.Array, role: str) -> jax.Array:
        """Each edge's row of its "sender", its "receiver" or the "edge" itself, and ones for a masked edge."""
        return where_real(x, self.graph.senders, 1) if role == "edge" else on_edges(x, self.ends(role)[0])

    def ends(self, role: str) -> tuple[jax.Array, int]:
        graph = self.graph
        return (graph.senders, graph.num_senders) if role == "sender" else (graph.receivers, graph.num_receivers)

    def reduce(self, reduce: str, e: jax.Array) -> jax.Array:
        return reduce_by_receiver(reduce, e, *self.ends("receiver"))

    def weighted_sum(self, values: jax.Array, weights: jax.Array, role: str = "sender") -> jax.Array:
        return self.reduce("sum", weights * self.gather(values, role))

    def dot(self, queries: jax.Array, keys: jax.Array, role: str) -> jax.Array:
        """Of each edge's receiver's queries and its keys, over the last axis."""
        return (self.gather(queries, "receiver") * self.gather(keys, role)).sum(-1)


def edge_softmax(edges: Edges, scores: jax.Array) -> jax.Array:
    dtype, ends = scores.dtype, edges.graph.receivers
    scores = where_real(scores.astype(wide(dtype)), ends, -jnp.inf)
    highest = jnp.maximum(edges.reduce("max", jax.lax.stop_gradient(scores)), jnp.finfo(scores.dtype).min)
    weights = jnp.exp(scores - edges.gather(highest, "receiver"))
    sums = edges.reduce("sum", weights)
    return where_real(weights / edges.gather(jnp.where(sums == 0, 1, sums), "receiver"), ends, 0).astype(dtype)


def graph_attention(
    edges: Edges,
    values: jax.Array,
    sender_scores: jax.Array,
    receiver_scores: jax.Array,
    negative_slope: jax.Array,
    noise: Noise | None,
) -> jax.Array:
    dtype = wide(values.dtype)
    z = edges.gather(sender_scores.astype(dtype), "sender") + edges.gather(receiver_scores.astype(dtype), "receiver")
    scores = jnp.where((z >= 0) | (z == -jnp.inf), z, negative_slope * z)
    weights = dropout(edge_softmax(edges, scores), noise)
    return edges.weighted_sum(values.astype(dtype), weights[..., None]).astype(values.dtype)


class Pairs(NamedTuple):
    """The inputs of attention whose score is a sum over features. Each is `[rows, heads, depth]`, or `None`."""

    keys: jax.Array
    values: jax.Array | None  # none in GATv2, whose keys are its values too
    queries: jax.Array
    edge_keys: jax.Array | None
    edge_values: jax.Array | None
    bias: jax.Array | None  # [edges, heads]
    multipliers: jax.Array  # one row, of at least float32: the scale, or GATv2's attention


def with_roles(of_senders: jax.Array, of_edges: jax.Array | None) -> list[tuple[jax.Array, str]]:
    """The terms of a key or a value, each with whose rows it has."""
    return [(of_senders, "sender")] + ([] if of_edges is None else [(of_edges, "edge")])


def pair_attention(edges: Edges, inputs: Pairs, negative_slope: jax.Array | None, noise: Noise | None) -> jax.Array:
    """GATv2's with a slope, and otherwise that of dot products."""
    keys, values, queries, edge_keys, edge_values, bias, multipliers = jax.tree.map(
        lambda x: x.astype(wide(x.dtype)), inputs
    )

    scores: Any
    if negative_slope is None:
        scores = sum(edges.dot(queries * multipliers, *each) for each in with_roles(keys, edge_keys))
    else:
        z = sum(edges.gather(*each) for each in [(queries, "receiver"), *with_roles(keys, edge_keys)])
        scores, values = (jax.nn.leaky_relu(z, negative_slope) * multipliers).sum(-1), keys
    weights = dropout(edge_softmax(edges, scores if bias is None else scores + bias), noise)[..., None]
    out: Any = sum(edges.weighted_sum(rows, weights, role) for rows, role in with_roles(values, edge_values))
    return out.astype(inputs.keys.dtype)
