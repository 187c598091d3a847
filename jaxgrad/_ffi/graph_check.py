"""Finds an edge whose index is out of range, and makes an error of it, also under `jit`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._arrays import vary_together
from jaxgrad._ffi import devices, library
from jaxgrad._transforms.platforms import Platform, by_platform

_NO_EDGE = np.uint32(2**32 - 1)


def is_out_of_range(low: jax.Array, high: jax.Array | None, count: int) -> jax.Array:
    """As unsigned, a negative index is past every count."""
    return (low.astype(jnp.uint32) >= jnp.asarray(count).astype(jnp.uint32)) | (False if high is None else high != 0)


@functools.partial(jax.jit, static_argnums=(2, 3))
def find_bad_index(words: Any, mask: jax.Array | None, counts: tuple[int, int], signed: tuple[bool, ...]) -> jax.Array:
    """The `Report` of `src/graph/binding.cc`, from the (low, high) words of the senders and of the receivers."""
    report = jnp.zeros(6, jnp.uint32)
    for side in (1, 0) if words[0][0].size != 0 else ():
        low, high = words[side]
        high = jnp.where(low < 0, np.uint32(2**32 - 1), np.uint32(0)) if high is None else high
        low = low.astype(jnp.uint32)
        bad = is_out_of_range(low, high, counts[side]) & (True if mask is None else mask)
        places = jnp.where(bad, jnp.arange(bad.size, dtype=jnp.uint32), _NO_EDGE)
        edge, low, high = jax.lax.reduce((places, low, high), (_NO_EDGE,) * 3, _earlier, (0,))
        fields = (side + 1, edge, counts[side], signed[side] & (high >> 31 == 1), low, high)
        report = jnp.where(edge != _NO_EDGE, jnp.stack([jnp.asarray(x).astype(jnp.uint32) for x in fields]), report)
    return report


def _earlier(first: Any, second: Any) -> Any:
    return tuple(jnp.where(first[0] < second[0], *pair) for pair in zip(first, second, strict=True))


def describe_report(report: np.ndarray) -> str | None:
    culprit, edge, nodes, is_negative, low, high = map(int, report)
    value = (high << 32 | low) - (is_negative << 64)
    return (
        f"{('senders', 'receivers')[culprit - 1]}[{edge}] needs an index in [0, {nodes}), got {value}"
        if culprit
        else None
    )


def raise_at_run_time(report: jax.Array) -> jax.Array:
    """Zero, or an error when the program runs. All devices raise it: one that did not would wait for the others."""

    def run(platform: Platform, report: jax.Array) -> jax.Array:
        zero = jax.ShapeDtypeStruct((), jnp.int32)
        if platform == "other" or devices.obstacle(platform):
            return vary_together(jax.pure_callback(_raise_on_host, zero, report), like=report)
        return library.invoke("graph_check", {"report": report}, {"zero": zero})["zero"]

    return by_platform(run, _among_shards(_among_examples(report)))


def _first_bad(reports: jax.Array) -> jax.Array:
    is_bad = reports[:, :1] != 0
    return jnp.where(is_bad & (jnp.cumsum(is_bad, 0) == 1), reports, 0).sum(0, dtype=reports.dtype)


@jax.custom_batching.custom_vmap
def _among_examples(report: jax.Array) -> jax.Array:
    return report


@_among_examples.def_vmap
def _(size: int, is_mapped: Any, reports: jax.Array) -> tuple[jax.Array, bool]:
    return _among_examples(_first_bad(reports)), False


def _among_shards(report: jax.Array) -> jax.Array:
    axes = jax.sharding.get_abstract_mesh().manual_axes
    # Unless `check_vma` is off, the report's type tells which shards can differ.
    if axes and jax.typeof(jax.lax.axis_index(axes)).manual_axis_type.varying:
        axes = tuple(axis for axis in axes if axis in jax.typeof(report).manual_axis_type.varying)
    return _first_bad(jax.lax.all_gather(report, axes)) if axes else report


def _raise_on_host(report: np.ndarray) -> np.ndarray:
    if problem := describe_report(np.asarray(report)):
        raise ValueError(f"Graph.from_edges: {problem}")
    return np.zeros((), np.int32)
