"""Inference of an EGRU at batch 1 against the share of its units that fire, beside this library's GRU."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxgrad as jg
from benchmarks.harness import Case, normal
from benchmarks.recurrent import layer, weights

STEPS, INPUTS, HIDDEN = 256, 128, 1024
SHARES = (0.01, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9)


def arguments(dtype: str) -> tuple[Any, ...]:
    return normal(0, (1, STEPS, INPUTS), dtype, 3.0), weights("gru", INPUTS, HIDDEN, dtype)


def egru(level: jax.Array, x: jax.Array, w: jg.RNNWeights, **options: Any) -> jax.Array:
    return layer("egru", x, w, jnp.full(HIDDEN, level), **options)


@jax.jit
def activity(level: jax.Array) -> jax.Array:
    return (egru(level, *arguments("float32")) != 0).mean()


def threshold_for(share: float) -> jax.Array:
    """By bisection. A negative threshold makes most units fire."""
    low, high = -1.0, 1.0
    for _ in range(12):
        level = (low + high) / 2
        low, high = (level, high) if activity(level) > share else (low, level)
    return jnp.asarray(level)


def cases() -> Iterator[Case]:
    for level in map(threshold_for, SHARES):
        yield Case(
            f"egru inference {activity(level):.1%}",
            "float32",
            arguments,
            egru,
            functools.partial(egru, implementation="reference"),
            {"GRU": lambda level, *arguments: layer("gru", *arguments)},
            constants=(level,),
            backward=False,
            tolerance=0.25,
        )
