"""Message passing. Per-edge arrays are in the caller's edge order, and the same inputs always give the same bits."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxgrad._arrays import along_rows, usual_promotion, wide
from jaxgrad._checks import Checks
from jaxgrad._ffi.graph import Attention, AttentionConstants, EdgeSoftmax, Extreme
from jaxgrad._ffi.graph_kernel import OPS, REDUCERS
from jaxgrad._ffi.graph_messages import Messages, Routes
from jaxgrad._transforms.explicit_axes import explicit_spec, jit_op
from jaxgrad._transforms.implementation import Implementation, resolve
from jaxgrad._transforms.operation import Computation, apply
from jaxgrad.graph import Graph, checked_graph
from jaxgrad.ops.dropout import active_rate
from jaxgrad.reference.dropout import make_noise

Op = Literal["add", "sub", "mul", "div"]
Reduce = Literal["sum", "mean", "max", "min"]

ON_EDGES = object()  # in place of a reducer


def send_u(graph: Graph, x: ArrayLike, *, implementation: Implementation = None) -> jax.Array:
    """`x[sender]` for each edge, and 0 for a masked one."""
    return send("send_u", implementation, graph, "copy", ON_EDGES, x=(x, "sender"))


def send_v(graph: Graph, y: ArrayLike, *, implementation: Implementation = None) -> jax.Array:
    """`y[receiver]` for each edge, and 0 for a masked one."""
    return send("send_v", implementation, graph, "copy", ON_EDGES, y=(y, "receiver"))


def send_uv(
    graph: Graph, x: ArrayLike, y: ArrayLike, op: Op | Literal["dot"] = "add", *, implementation: Implementation = None
) -> jax.Array:
    """`x[sender] ∘ y[receiver]` for each edge, and 0 for a masked one.

    Args:
        graph: the edges.
        x: `[senders, ...]`, of floats or integers. Integers divide towards zero.
        y: `[receivers, ...]`. Both have one rank and their features broadcast, or one has a scalar for each node.
        op: `"dot"` sums the product over the last axis, and keeps that with size 1.
        implementation: `"kernel"`, `"reference"` (plain JAX), or `None` for the best on the platform.
    """
    Checks("send_uv").choice("op", op, (*OPS[1:], "dot"))
    return send("send_uv", implementation, graph, op, ON_EDGES, x=(x, "sender"), y=(y, "receiver"))


def send_u_recv(
    graph: Graph, x: ArrayLike, reduce: Reduce = "sum", *, implementation: Implementation = None
) -> jax.Array:
    """`x[sender]`, reduced by receiver. A node with no incoming edge gets 0, and tied extremes share the cotangent."""
    return send("send_u_recv", implementation, graph, "copy", reduce, x=(x, "sender"))


def send_ue_recv(
    graph: Graph,
    x: ArrayLike,
    e: ArrayLike,
    op: Op = "mul",
    reduce: Reduce = "sum",
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """`x[sender] ∘ e`, reduced by receiver. `e` is `[edges, ...]`, and broadcasts with `x` as in `send_uv`."""
    Checks("send_ue_recv").choice("op", op, OPS[1:])
    return send("send_ue_recv", implementation, graph, op, reduce, x=(x, "sender"), e=(e, "edge"))


def send_e_recv(
    graph: Graph, e: ArrayLike, reduce: Reduce = "sum", *, implementation: Implementation = None
) -> jax.Array:
    """`e`, of `[edges, ...]`, reduced by receiver."""
    return send("send_e_recv", implementation, graph, "copy", reduce, e=(e, "edge"))


def edge_softmax(graph: Graph, scores: ArrayLike, *, implementation: Implementation = None) -> jax.Array:
    """The softmax of `scores`, `[edges, ...]`, among the edges of each receiver. A score of −∞ gets weight 0."""
    check = Checks("edge_softmax")
    check.implementation(implementation)
    graph = checked_graph(check, graph)
    scores = checked_rows(check, graph, "scores", scores, "edge")
    check.floating("scores", scores)
    return _apply(EdgeSoftmax(), implementation, scores, graph)


def graph_attention(
    graph: Graph,
    values: ArrayLike,
    sender_scores: ArrayLike,
    receiver_scores: ArrayLike,
    *,
    negative_slope: ArrayLike = 0.2,
    dropout_rate: ArrayLike = 0.0,
    key: jax.Array | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """The attention of GAT (Veličković et al., 2018), fused so that nothing is ever stored for each edge::

        weights = dropout(edge_softmax(leaky_relu(sender_scores[sender] + receiver_scores[receiver])))
        out[receiver] = sum(weights * values[sender])

    Args:
        graph: the edges. No self loops are added.
        values: `[senders, heads, depth]`.
        sender_scores: `[senders, heads]`.
        receiver_scores: `[receivers, heads]`.
        negative_slope: of the leaky relu. It gets no gradient.
        dropout_rate: of the weights, with the mask that `dropout` gives an array of `[edges, heads]`.
        key: needed if that dropout is active.
        implementation: `"kernel"`, `"reference"` (plain JAX), or `None` for the best on the platform.
    """
    check = Checks("graph_attention")
    check.implementation(implementation)
    graph = checked_graph(check, graph)
    values = checked_heads(check, graph, "values", values, "sender")
    scores = check.array("sender_scores", sender_scores), check.array("receiver_scores", receiver_scores)
    check.shape("sender_scores", scores[0], "(senders, heads)", values.shape[:2])
    check.shape("receiver_scores", scores[1], "(receivers, heads)", (graph.num_receivers, values.shape[1]))
    slope = check.scalar("negative_slope", negative_slope)
    return _attend(
        implementation, graph, (values, *scores), slope, *active_rate(check, "dropout_rate", dropout_rate, key)
    )


@functools.partial(jax.jit, static_argnums=0)
@usual_promotion()
def _attend(
    implementation: Implementation, graph: Graph, inputs: Any, slope: jax.Array, rate: Any, key: Any
) -> jax.Array:
    dtype = Checks("graph_attention").promoted("values and scores", inputs)
    constants = AttentionConstants(
        graph, jnp.asarray(slope, wide(dtype)), None if key is None else make_noise(key, rate, dtype)
    )
    return _apply(Attention(), implementation, tuple(x.astype(dtype) for x in inputs), constants)


def _output_spec(op: Computation, inputs: Any, _: Any) -> PartitionSpec:
    """Rows come out whole, and features as the first operand that splits them has them."""
    if isinstance(op, EdgeSoftmax):
        return PartitionSpec(*explicit_spec(inputs))
    features = next((spec for x in inputs if any(spec := explicit_spec(x)[1:])), ())
    if isinstance(op, Messages):
        features = tuple(None if size == 1 else axes for axes, size in zip(features, op.features, strict=False))
    return PartitionSpec(None, *features)


@jit_op(_output_spec)
def _apply(op: Computation, implementation: Implementation, inputs: Any, constants: Any) -> jax.Array:
    # Without features there is nothing for a kernel to compute.
    has_features = all(0 not in x.shape[1:] for x in jax.tree.leaves(inputs))
    return apply(op, implementation if has_features else "reference", inputs, constants)


def checked_rows(check: Checks, graph: Graph, name: str, value: Any, role: str) -> jax.Array:
    x = check.array(name, value)
    rows = {"sender": graph.num_senders, "receiver": graph.num_receivers, "edge": graph.num_edges}[role]
    if x.shape[:1] != (rows,):
        raise check.error(name, f"shape ({role}s, ...) = ({rows}, ...)", x.shape)
    return x


def checked_heads(check: Checks, graph: Graph, name: str, value: Any, role: str) -> jax.Array:
    x = checked_rows(check, graph, name, value, role)
    if x.ndim != 3:
        raise check.error(name, f"shape ({role}s, heads, depth)", x.shape)
    return x


def send(name: str, implementation: Implementation, graph: Graph, op: str, reduce: Any, **given: Any) -> jax.Array:
    """`given` has each argument, with its role."""
    check, stays_on_edges = Checks(name), reduce is ON_EDGES
    check.implementation(implementation)
    graph = checked_graph(check, graph)
    if not stays_on_edges:
        check.choice("reduce", reduce, REDUCERS)
    inputs = [checked_rows(check, graph, argument, *operand) for argument, operand in given.items()]
    names, roles, dtype = " and ".join(given), tuple(role for _, role in given.values()), jnp.result_type(*inputs)
    if reduce != "mean" and not (jnp.issubdtype(dtype, jnp.integer) or jnp.issubdtype(dtype, jnp.floating)):
        raise check.error(names, "a float or an integer type", dtype, TypeError)
    if not jnp.issubdtype(dtype, jnp.integer) or reduce == "mean":
        check.promoted(names, inputs)
    elif dtype not in (jnp.int32, jnp.int64):
        # In any order, integers give the same bits.
        if resolve(implementation) == "kernel":
            raise check.error(
                f"with implementation='kernel', {names}", "a float type, int32 or int64", dtype, TypeError
            )
        implementation = "reference"

    a, b = inputs[0], inputs[-1]
    broadcasts = a.ndim == b.ndim and all(
        1 in sizes or sizes[0] == sizes[1] for sizes in zip(a.shape[1:], b.shape[1:], strict=True)
    )
    if not broadcasts and 1 not in (a.ndim, b.ndim):
        raise check.error(
            names, "one rank and features that broadcast, or rank 1 for one of them", f"{a.shape} and {b.shape}"
        )
    widest = max(inputs, key=jnp.ndim)
    if op == "dot" and widest.ndim == 1:
        raise check.error(names, "a feature axis for 'dot' to sum over", f"{a.shape} and {b.shape}")
    aligned = tuple((along_rows(x, widest) if x.ndim == 1 else x).astype(dtype) for x in inputs)
    features = jnp.broadcast_shapes(*(x.shape[1:] for x in aligned))
    if op == "dot":
        op, features = "mul", (*features[:-1], 1)
    messages = Messages(
        name, roles, op, "edge" if stays_on_edges else "receiver", features, "sum" if stays_on_edges else reduce
    )
    if reduce in ("max", "min") and jnp.issubdtype(dtype, jnp.floating):
        return _apply(Extreme(messages), implementation, aligned, graph)
    return _apply(messages, implementation, aligned, Routes(graph))
