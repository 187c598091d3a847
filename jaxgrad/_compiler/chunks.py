"""Runs a loop by chunks of time, where holding something for all steps would take far more memory than the loop did."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxgrad._compiler.core import Core
from jaxgrad._compiler.jaxprs import Loop
from jaxgrad._compiler.program import Value
from jaxgrad._compiler.split import Split

# What is held for all steps may not be larger than both of these: so many bytes, and so many times `xs` and `ys`.
_CHUNK_BYTES, _GROWTH = 64 << 20, 8


def hoisted_bytes(core: Core) -> int:
    """One step of the largest array that is made around the kernel."""
    split, frame = core.split, core.axes.frame
    made = [y for call in split.calls for y in call.outputs if y in split.varying and y not in core.inside]
    plane = frame.units * math.prod(f.size for f in (*frame.batch, *frame.groups))
    streamed = [x for x in (*core.leaves("input"), *core.outputs) if isinstance(x, Value)]
    return max(
        [0, *(x.bytes for x in made), *(plane * math.prod(core.axes.planes(x)) * x.dtype.itemsize for x in streamed)]
    )


def by_chunks(
    run: Callable[..., Sequence[Any]], loop: Loop, split: Split, bytes_a_step: int, *operands: jax.Array
) -> Sequence[jax.Array]:
    """What `run(loop, *operands)` gives, where that holds so many bytes for each step."""
    allowed = max(_CHUNK_BYTES, _GROWTH * loop.length * sum(x.bytes for x in (*split.xs, *split.ys)))
    if loop.length * bytes_a_step <= allowed:
        return run(loop, *operands)
    constants, carry, xs = loop.split(operands)

    def chunk(steps: int, carry: list[jax.Array], xs: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        results = list(run(dataclasses.replace(loop, length=steps), *constants, *carry, *xs))
        return results[: loop.carries], results[loop.carries :]

    steps = max(1, allowed // bytes_a_step)
    chunks, odd = divmod(loop.length, steps)
    # The odd steps come last, which in reverse is at the start.
    even, rest = (
        (slice(odd, None), slice(odd)) if loop.reverse else (slice(chunks * steps), slice(chunks * steps, None))
    )
    cut = [x[even].reshape(chunks, steps, *x.shape[1:]) for x in xs]
    carry, ys = jax.lax.scan(functools.partial(chunk, steps), carry, cut, chunks, loop.reverse)
    ys = [jax.lax.collapse(y, 0, 2) for y in ys]
    if odd:
        carry, last = chunk(odd, carry, [x[rest] for x in xs])
        ys = [jnp.concatenate(pair[:: -1 if loop.reverse else 1]) for pair in zip(ys, last, strict=True)]
    return [*carry, *ys]
