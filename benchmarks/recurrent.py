"""One layer, one direction, input as wide as the state; beside cuDNN or oneDNN, and a tuned `lax.scan`."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxgrad as jg
from benchmarks.harness import ON_GPU, Case, normal, torch_peer
from jaxgrad.reference.cells import Spiking, gru_cell, lstm_cell, spike

# (steps, batch, hidden)
GPU_WORKLOADS = {
    "tiny": (1024, 32, 128),
    "small": (512, 16, 256),
    "medium": (256, 64, 512),
    "long": (1024, 16, 768),
    "large": (256, 32, 1024),
    "ptb": (70, 64, 1350),
    "wide-batch": (128, 512, 256),
}
CPU_WORKLOADS = {"single": (256, 1, 256), "small": (128, 16, 256), "medium": (64, 64, 512)}
WORKLOADS = GPU_WORKLOADS if ON_GPU else CPU_WORKLOADS
DTYPES = ("bfloat16", "float32") if ON_GPU else ("float32",)


def weights(cell: str, features: int, hidden: int, dtype: str, seed: int = 0) -> jg.RNNWeights:
    width, scale = hidden * (4 if cell == "lstm" else 3), (3 * hidden) ** -0.5
    shapes = [(features, width), (hidden, width), (width,), (width,)]
    return jg.RNNWeights(*(normal(seed + i, shape, dtype, scale) for i, shape in enumerate(shapes, 1)))


def arguments(cell: str, steps: int, batch: int, hidden: int, dtype: str) -> tuple[Any, ...]:
    threshold = [jnp.full(hidden, 0.3, dtype)] if cell == "egru" else []
    return normal(0, (batch, steps, hidden), dtype), weights(cell, hidden, hidden, dtype), *threshold


def layer(cell: str, *arguments: Any, **options: Any) -> jax.Array:
    outputs, _ = getattr(jg, cell)(*arguments, **options)
    return outputs.y if cell == "egru" else outputs


def scan(cell: str, x: jax.Array, w: jg.RNNWeights, threshold: Any = None, unroll: int = 8) -> jax.Array:
    """As fast as plain JAX gets: time-major with no transposes, the projection hoisted, all in x's type."""
    batch, steps, _ = x.shape
    zeros = jnp.zeros((batch, len(w.recurrent_kernel)), x.dtype)

    def step(state: tuple[jax.Array, jax.Array], p: jax.Array) -> tuple[Any, jax.Array]:
        y, inner = state
        q = y @ w.recurrent_kernel + w.recurrent_bias
        if cell == "lstm":
            y, inner = lstm_cell(p, q, inner)
        elif cell == "gru":
            y = gru_cell(p, q, y)
        else:
            c = gru_cell(p, q, inner)
            events = spike(c - threshold, Spiking(0.7, 1.0, 0.9))
            y, inner = events * c, c - events * threshold
        return (y, inner), y

    return jax.lax.scan(step, (zeros, zeros), x.reshape(steps, batch, -1) @ w.kernel + w.bias, unroll=unroll)[1]


def case(cell: str, name: str, shape: tuple[int, int, int], dtype: str, **options: Any) -> Case:
    peers = {"scan": functools.partial(scan, cell)}
    if not ON_GPU:
        peers["rolled scan"] = functools.partial(scan, cell, unroll=1)
    return Case(
        f"{cell} {name}",
        dtype,
        functools.partial(arguments, cell, *shape),
        ours=functools.partial(layer, cell, **options),
        reference=functools.partial(layer, cell, implementation="reference", **options),
        peers=peers,
        foreign={} if cell == "egru" else {"cuDNN" if ON_GPU else "PyTorch": torch_peer("recurrent", cell, *shape)},
        # Rounding flips the events of units near their threshold, and each flip is a whole output.
        tolerance=0.25 if cell == "egru" else None,
    )


def cases(cells: tuple[str, ...] = ("lstm", "gru")) -> Iterator[Case]:
    for cell in cells:
        for dtype in DTYPES:
            for name, shape in WORKLOADS.items():
                yield case(cell, name, shape, dtype)
