"""Errors against float64 over 4,096 steps, beside those of `lax.scan` in the same type."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import recurrent
from benchmarks.harness import distance, normal

STEPS, BATCH, HIDDEN = 4096, 16, 256


def plain(cell: str, x: jax.Array, weights: Any) -> jax.Array:
    time_major = x.swapaxes(0, 1).reshape(x.shape)  # `scan` reads its input's memory in that order
    return recurrent.scan(cell, time_major, weights, unroll=1).swapaxes(0, 1)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def run(f: Callable[..., jax.Array], cell: str, dtype: str, computed_in: str) -> Any:
    inputs = recurrent.arguments(cell, STEPS, BATCH, HIDDEN, dtype), normal(9, (BATCH, STEPS, HIDDEN), dtype)
    arguments, d_y = jax.tree.map(lambda x: jnp.asarray(x, computed_in), jax.lax.optimization_barrier(inputs))
    y, pullback = jax.vjp(functools.partial(f, cell), *arguments)
    return y, pullback(d_y)


def main() -> None:
    print(f"{jax.devices()[0].device_kind}: the relative error of the output, and the largest of any gradient")
    jax.config.update("jax_enable_x64", True)
    for cell in ("lstm", "gru"):
        for dtype in ("bfloat16", "float32"):
            exact = run(plain, cell, dtype, "float64")
            for name, f in (("jaxgrad", recurrent.layer), ("scan", plain)):
                errors = map(distance, run(f, cell, dtype, dtype), exact)
                print(f"{cell:5}{dtype:9}{name:8}", *(f"{error:.2e}" for error in errors))


if __name__ == "__main__":
    main()
