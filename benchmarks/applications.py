"""Recurrent layers at the shapes of applications, through `stacked` and through the NNX layer."""

import functools
from collections.abc import Iterator
from typing import Any

import jax

import jaxgrad as jg
from benchmarks import recurrent
from benchmarks.harness import ON_GPU, Case, normal, torch_peer

# (cell, type, (steps, batch, input, hidden), layers, whether in both directions)
WORKLOADS = {
    "amplifier": ("lstm", "float32", (8192, 40, 1, 32), 1, False),
    "forecast": ("lstm", "float32", (192, 128, 12, 40), 3, False),
    "sensor": ("gru", "bfloat16", (2048, 32, 9, 64), 2, False),
    "enhancer": ("gru", "bfloat16", (1000, 16, 256, 256), 3, False),
    "word-model": ("lstm", "float32", (35, 20, 650, 650), 2, False),
    "speech": ("lstm", "bfloat16", (800, 32, 80, 320), 4, True),
    "separation": ("lstm", "bfloat16", (250, 1024, 64, 128), 1, True),
    "hydrology": ("lstm", "float32", (365, 256, 32, 256), 1, False),
    "rl-minibatch": ("gru", "float32", (128, 1024, 128, 128), 1, False),
    "rl-craftax": ("gru", "float32", (64, 128, 512, 512), 1, False),
}


def arguments(cell: str, shape: tuple[int, ...], count: int, two_way: bool, dtype: str) -> tuple[Any, ...]:
    steps, batch, features, hidden = shape

    def layer(i: int) -> Any:
        width = hidden * (1 + two_way) if i else features
        ahead, back = (recurrent.weights(cell, width, hidden, dtype, seed=10 * i + 5 * d) for d in range(2))
        return (ahead, back) if two_way else ahead

    return normal(0, (batch, steps, features), dtype), [layer(i) for i in range(count)]


def stacked(cell: str, x: jax.Array, layers: Any, **options: Any) -> jax.Array:
    return jg.stacked(getattr(jg, cell), x, layers, **options)[0]


def module(cell: str, x: jax.Array, layers: Any) -> jax.Array:
    import jaxgrad.nnx

    return getattr(jaxgrad.nnx, cell.upper()).from_weights(layers, param_dtype=x.dtype)(x)[0]


def scan(cell: str, x: jax.Array, layers: Any) -> jax.Array:
    return recurrent.scan(cell, x, *layers)


def cases() -> Iterator[Case]:
    for name, (cell, dtype, shape, count, two_way) in WORKLOADS.items():
        steps, batch, features, hidden = shape
        torch = torch_peer(
            "recurrent", cell, steps, batch, hidden, features=features, num_layers=count, bidirectional=two_way
        )
        for interface in (stacked, module):
            yield Case(
                f"{interface.__name__} {name}",
                dtype,
                functools.partial(arguments, cell, shape, count, two_way),
                functools.partial(interface, cell),
                functools.partial(stacked, cell, implementation="reference"),
                {"scan": functools.partial(scan, cell)} if count == 1 and not two_way else {},
                {"cuDNN" if ON_GPU else "PyTorch": torch},
            )
