"""Message passing as gathers and segment sums. `ends` is the senders or the receivers, with -1 for a masked edge."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxgrad._arrays import along_rows, wide
from jaxgrad.reference.dropout import Noise, dropout


def on_edges(x: jax.Array, ends: jax.Array) -> jax.Array:
    """Each edge's row of x, and ones for a masked edge: a message of those is finite, whatever the op."""
    return jnp.concatenate([x, jnp.ones_like(x, shape=(1, *x.shape[1:]))])[ends]


def where_real(e: jax.Array, ends: jax.Array, otherwise: Any) -> jax.Array:
    return jnp.where(along_rows(ends >= 0, e), e, otherwise)


def message(op: str, a: jax.Array, b: Any) -> jax.Array:
    if op == "dot":
        return (a * b).sum(-1, keepdims=True, dtype=a.dtype)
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
    degrees = along_rows(total(jnp.ones_like(receivers), receivers, nodes), messages)
    if reduce in ("max", "min"):
        sign = 1 if reduce == "max" else -1
        return jnp.where(degrees > 0, sign * greatest(sign * messages, receivers, nodes), 0)
    sums = total(messages, receivers, nodes)
    return sums if reduce == "sum" else sums / jnp.maximum(degrees, 1).astype(sums.dtype)


def edge_softmax(scores: jax.Array, receivers: jax.Array, nodes: int) -> jax.Array:
    scores = where_real(scores, receivers, -jnp.inf)
    highest = jnp.maximum(greatest(jax.lax.stop_gradient(scores), receivers, nodes), jnp.finfo(scores.dtype).min)
    weights = jnp.exp(scores - on_edges(highest, receivers))
    sums = total(weights, receivers, nodes)
    return where_real(weights / on_edges(jnp.where(sums == 0, 1, sums), receivers), receivers, 0)


def graph_attention(
    values: jax.Array,
    sender_scores: jax.Array,
    receiver_scores: jax.Array,
    senders: jax.Array,
    receivers: jax.Array,
    negative_slope: jax.Array,
    noise: Noise | None,
) -> jax.Array:
    dtype, nodes = wide(values.dtype), receiver_scores.shape[0]
    z = on_edges(sender_scores.astype(dtype), senders) + on_edges(receiver_scores.astype(dtype), receivers)
    scores = jnp.where((z >= 0) | (z == -jnp.inf), z, negative_slope * z)
    weights = dropout(edge_softmax(scores, receivers, nodes), noise)
    return total(weights[..., None] * on_edges(values.astype(dtype), senders), receivers, nodes).astype(values.dtype)
