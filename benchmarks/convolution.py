"""Causal convolutions with a softmax, and dropout; beside the best forms known for XLA."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgrad as jg
from benchmarks.harness import ON_GPU, Case, random_arrays, torch_peer
from benchmarks.recurrent import DTYPES

# (batch, steps, channels, heads, taps)
GPU_WORKLOADS = {
    "k3": (64, 512, 1024, 16, 3),
    "k7": (64, 512, 1024, 16, 7),
    "k31": (64, 512, 1024, 16, 31),
    "k31-long": (4, 8192, 1024, 16, 31),
}
CPU_WORKLOADS = {"k7": (8, 512, 512, 8, 7), "k31": (8, 512, 512, 8, 31)}
WORKLOADS = GPU_WORKLOADS if ON_GPU else CPU_WORKLOADS
DEPTHWISE = (16, 4096, 1024, 1024, 4)

# (batch, steps, channels, heads) that suit the kernels badly.
AWKWARD = {
    **{f"heads-of-{depth}": (64, 512, 1000 // depth * depth, 1000 // depth) for depth in (3, 5, 27, 50, 100, 150, 301)},
    "24-channels": (256, 4096, 24, 1),
    "4-steps": (8192, 4, 400, 8),
}


def shifted_slices(x: jax.Array, weights: jax.Array) -> jax.Array:
    (batch, steps, _), (heads, taps) = x.shape, weights.shape[-2:]
    filters = jax.nn.softmax(weights)
    rows = jnp.pad(x, ((0, 0), (taps - 1, 0), (0, 0))).reshape(batch, steps + taps - 1, heads, -1)
    return sum(filters[..., k, None] * rows[:, k : k + steps] for k in range(taps)).reshape(x.shape)


def banded_product(x: jax.Array, weights: jax.Array) -> jax.Array:
    """Padding each filter and reading the rows one shorter skews them into a band."""
    batch, steps, heads, taps = weights.shape
    padded = jnp.pad(jax.nn.softmax(weights).swapaxes(1, 2), ((0, 0), (0, 0), (0, 0), (0, steps)))
    band = padded.reshape(batch, heads, -1)[..., :-steps].reshape(batch, heads, steps, -1)[..., taps - 1 :]
    return jnp.einsum("bhts,bshd->bthd", band, x.reshape(batch, steps, heads, -1)).reshape(x.shape)


def case(kind: str, name: str, shape: tuple[int, ...], dtype: str) -> Case:
    batch, steps, channels, heads, taps = shape
    x, weights = (batch, steps, channels), (batch, steps, heads, taps) if kind == "dynamic" else (heads, taps)
    op = getattr(jg, f"{kind}_conv")
    reference = functools.partial(op, implementation="reference")
    peers: dict[str, Any] = {"slices": shifted_slices, "reference": reference}
    if kind == "dynamic" and taps > 16 and steps <= 512:
        peers["band"] = banded_product
    floor = (5 * math.prod(x) + 3 * math.prod(weights)) * jnp.dtype(dtype).itemsize
    return Case(f"{kind} {name}", dtype, random_arrays(x, weights), op, reference, peers, floor_bytes=floor)


def cases() -> Iterator[Case]:
    for kind in ("dynamic", "lightweight"):
        for dtype in DTYPES:
            for name, shape in WORKLOADS.items():
                yield case(kind, name, shape, dtype)
        if ON_GPU:
            yield case(kind, "depthwise k4", DEPTHWISE, "bfloat16")


def short_cases() -> Iterator[Case]:
    """As language models use them. The peer is the reference; the published kernels are timed apart."""
    batch, steps, channels, _, taps = DEPTHWISE if ON_GPU else (4, 512, 512, 512, 4)
    rows, rank = (batch, steps), 16
    mamba = {"weights": (channels, taps), "bias": (channels,)}
    forms: dict[str, tuple[Any, dict[str, tuple[int, ...]], dict[str, Any]]] = {
        "silu": (jg.lightweight_conv, mamba, {"activation": "silu"}),
        "packed": (jg.lightweight_conv, mamba, {"activation": "silu", "resets": np.arange(steps) % 500 == 0}),
        "heads-of-1": (jg.dynamic_conv, {"weights": (*rows, channels, taps)}, {}),
        "heads-of-16": (jg.dynamic_conv, {"weights": (*rows, channels // 16, taps)}, {}),
        "basis": (jg.dynamic_conv, {"weights": (*rows, rank), "basis": (rank, channels, taps)}, {}),
    }

    def run(op: Any, names: list[str], x: jax.Array, *arrays: jax.Array, **options: Any) -> jax.Array:
        return op(x, **dict(zip(names, arrays, strict=True)), softmax=False, **options)

    for name, (op, shapes, options) in forms.items():
        ours, dtype = functools.partial(run, op, list(shapes), **options), DTYPES[0]
        reference = functools.partial(ours, implementation="reference")
        arguments = random_arrays((*rows, channels), *shapes.values())
        floor = (5 * math.prod(rows) * channels + 3 * sum(map(math.prod, shapes.values()))) * jnp.dtype(dtype).itemsize
        yield Case(f"short {name}", dtype, arguments, ours, reference, {"XLA": reference}, floor_bytes=floor)


def awkward_cases() -> Iterator[Case]:
    """At the few taps where XLA is at its best."""
    for kind, dtype, (name, shape), taps in itertools.product(
        ("dynamic", "lightweight"), DTYPES, AWKWARD.items(), (2, 4)
    ):
        yield dataclasses.replace(case(kind, f"{name}-k{taps}", (*shape, taps), dtype), peer_dtypes=(dtype,))


def dropout_cases() -> Iterator[Case]:
    shape, rate = (65_536 if ON_GPU else 4096, 4096), 0.1

    def ours(key: jax.Array, x: jax.Array, **options: Any) -> jax.Array:
        return jg.dropout(x, rate, key, **options)

    def xla(key: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)

    for dtype in DTYPES:
        floor = 4 * math.prod(shape) * jnp.dtype(dtype).itemsize
        reference = functools.partial(ours, implementation="reference")
        yield Case(
            "dropout 0.1",
            dtype,
            random_arrays(shape),
            ours,
            reference,
            {"XLA": xla},
            foreign={"PyTorch": torch_peer("dropout", shape, rate)},
            constants=(jax.random.key(0),),
            floor_bytes=floor,
        )
