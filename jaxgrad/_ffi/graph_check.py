"""Finds an edge whose index is out of range, and makes an error of it, also under `jit`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._arrays import vary_together
from jaxgrad._ffi import library
from jaxgrad._ffi.batching import Kernel
from jaxgrad._ffi.library import Arrays


@functools.partial(jax.jit, static_argnums=(2, 3))
def find_bad_index(words: Any, mask: jax.Array | None, counts: tuple[int, int], signed: tuple[bool, ...]) -> jax.Array:
    """The `Report` of `src/graph/binding.cc`, from the (low, high) words of the senders and of the receivers."""
    report = jnp.zeros(6, jnp.uint32)
    for side in (1, 0) if len(words[0][0]) else ():
        low, high = words[side]
        high = jnp.where(low < 0, np.uint32(2**32 - 1), np.uint32(0)) if high is None else high
        low = low.astype(jnp.uint32)
        bad = ((high != 0) | (low >= counts[side])) & (True if mask is None else mask)
        edge = jnp.argmax(bad)
        first = jnp.arange(len(bad)) == edge
        low, high = (jnp.where(first, word, 0).sum(dtype=jnp.uint32) for word in (low, high))
        fields = (side + 1, edge, counts[side], signed[side] & (high >> 31 == 1), low, high)
        report = jnp.where(bad.any(), jnp.stack([jnp.asarray(field).astype(jnp.uint32) for field in fields]), report)
    return report


def describe_report(report: np.ndarray) -> str | None:
    culprit, edge, nodes, is_negative, low, high = map(int, report)
    value = (high << 32 | low) - (is_negative << 64)
    return (
        f"{('senders', 'receivers')[culprit - 1]}[{edge}] needs an index in [0, {nodes}), got {value}"
        if culprit
        else None
    )


def raise_at_run_time(report: jax.Array) -> jax.Array:
    """Zero, or an error when the program runs."""

    def run(arrays: Arrays) -> Arrays:
        zero = jax.ShapeDtypeStruct(arrays["report"].shape[:1], jnp.int32)
        platforms = ("cpu", "cuda") if library.HAS_CUDA else ("cpu",)
        handler = dict.fromkeys(platforms, lambda: library.invoke("graph_check", arrays, {"zero": zero})["zero"])
        on_host = functools.partial(jax.pure_callback, _raise_on_host, zero, arrays["report"])
        return {"zero": jax.lax.platform_dependent(default=lambda: vary_together(on_host(), like=arrays), **handler)}

    return Kernel(run, shared=frozenset({"report", "zero"}))(report=report)["zero"]


def _raise_on_host(reports: np.ndarray) -> np.ndarray:
    for report in np.asarray(reports):
        if problem := describe_report(report):
            raise ValueError(f"Graph.from_edges: {problem}")
    return np.zeros(len(reports), np.int32)
