"""Stand-ins for the segment functions of `jax.ops` and jraph, with their results and repeatable bits."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxgrad._arrays import along_rows, as_size
from jaxgrad._checks import Checks
from jaxgrad._transforms.implementation import Implementation
from jaxgrad.graph import Graph
from jaxgrad.ops.graph import edge_softmax, send


def segment_sum(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """The sum of the rows of `data` that have each id. Ids out of range are dropped. The hints change nothing."""
    return _reduce("sum", data, segment_ids, num_segments, implementation)


def segment_mean(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """As `segment_sum`. An empty segment gets 0."""
    return _reduce("mean", data, segment_ids, num_segments, implementation)


def segment_max(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """As `segment_sum`. An empty segment gets −∞, or the lowest integer."""
    return _reduce("max", data, segment_ids, num_segments, implementation)


def segment_min(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """As `segment_sum`. An empty segment gets ∞, or the highest integer."""
    return _reduce("min", data, segment_ids, num_segments, implementation)


def segment_softmax(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """The softmax among the rows that have each id. A row whose id is out of range gets 0."""
    check = Checks("segment_softmax")
    graph, rows = _as_edges(check, data, segment_ids, num_segments)
    check.floating("data", rows)
    return edge_softmax(graph, rows, implementation=implementation).reshape(check.array("data", data).shape)


def _as_edges(check: Checks, data: ArrayLike, segment_ids: ArrayLike, num_segments: int) -> tuple[Graph, jax.Array]:
    rows, ids = check.array("data", data), check.lengths("segment_ids", segment_ids, least=-1)
    if rows.shape[: ids.ndim] != ids.shape:
        raise check.error("segment_ids", f"the leading shape of data, {rows.shape}", ids.shape)
    try:
        count = as_size(num_segments)
    except TypeError:
        raise check.error("num_segments", "an integer, known while tracing", num_segments, TypeError) from None
    if count < 0:
        raise check.error("num_segments", "a count", count)
    graph = Graph.from_edges(jnp.zeros(ids.size, jnp.int32), ids.ravel(), (1, count), mode="drop")
    return graph, rows.reshape(ids.size, *rows.shape[ids.ndim :])


def _reduce(
    reduce: str, data: ArrayLike, segment_ids: ArrayLike, num_segments: int, implementation: Implementation
) -> jax.Array:
    check = Checks(f"segment_{reduce}")
    graph, rows = _as_edges(check, data, segment_ids, num_segments)
    y = send(check.op, implementation, graph, "copy", reduce, data=(rows, "edge"))
    if reduce in ("sum", "mean"):
        return y
    is_integer = jnp.issubdtype(y.dtype, jnp.integer)
    lowest, highest = (jnp.iinfo(y.dtype).min, jnp.iinfo(y.dtype).max) if is_integer else (-jnp.inf, jnp.inf)
    return jnp.where(along_rows(graph.in_degrees > 0, y), y, y.dtype.type(lowest if reduce == "max" else highest))
