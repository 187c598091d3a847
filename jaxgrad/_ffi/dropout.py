"""Dropout as a kernel, and the operands through which other kernels make the same mask."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._arrays import Arrays
from jaxgrad._ffi.devices import Built
from jaxgrad._ffi.library import invoke_on
from jaxgrad._transforms.batching import Kernel
from jaxgrad._transforms.operation import Operation
from jaxgrad._transforms.platforms import Platform
from jaxgrad.reference import dropout as reference
from jaxgrad.reference.dropout import Noise

NOISE = frozenset({"seed", "scale"})


def noise_operands(noise: Noise | None, batch: Sequence[int] = (), strides: Sequence[int] = ()) -> Arrays:
    """For a `Kernel` call whose batch axes have these sizes, and these strides in the mask."""
    if noise is None:
        return {}
    return {**noise._asdict(), "start": jnp.stack(reference.positions(batch, strides), axis=-1)}


def local_noise(arrays: Arrays, **strides: int) -> dict[str, jax.Array | None]:
    """Inside `Kernel.run`: the handler's three operands, moved to this device's share of the named axes."""
    if "seed" not in arrays:
        return {"seed": None, "scale": None, "start": None}
    start = arrays["start"]
    for axis, stride in strides.items():
        if (origin := arrays.get(f"origin_{axis}")) is not None:
            start = jnp.stack(reference.advance((start[..., 0], start[..., 1]), origin, stride), axis=-1)
    return {"seed": arrays["seed"], "scale": arrays["scale"], "start": start}


def merge_axes(sizes: Sequence[int], *strides: Sequence[int]) -> np.ndarray:
    """`[1 + len(strides), axes]`: the fewest axes that walk through the same offsets, and at least one."""
    merged: list[list[int]] = []
    for size, *steps in zip(sizes, *strides, strict=True):
        if size == 1:
            continue
        if merged and merged[-1][1:] == [size * step for step in steps]:
            size *= merged.pop()[0]
        merged.append([size, *steps])
    return np.array(merged or [[1] + [0] * len(strides)], np.int64).T.copy()


@dataclasses.dataclass(frozen=True)
class Dropout(Built, Operation):
    mask_shape: tuple[int, ...]

    name = "dropout"
    backward_reads_inputs = False

    def reference(self, inputs: jax.Array, constants: Noise) -> jax.Array:
        return reference.dropout(inputs, constants, self.mask_shape)

    def forward(self, platform: Platform, inputs: jax.Array, constants: Noise, *, save: bool) -> tuple[jax.Array, None]:
        axes = tuple(f"axis{i}" for i in range(inputs.ndim))
        strides = reference.strides_of(self.mask_shape)

        def run(arrays: Arrays) -> Arrays:
            x = arrays["x"]
            sizes, steps = merge_axes(x.shape[2:], strides)
            flat = x.reshape(*x.shape[:2], math.prod(sizes))
            operands = {"x": flat, **local_noise(arrays, **dict(zip(axes, strides, strict=True)))}
            results = {"y": jax.ShapeDtypeStruct(flat.shape, x.dtype)}
            y = invoke_on(platform, "dropout", operands, results, sizes=sizes, strides=steps)["y"]
            return {"y": y.reshape(x.shape)}

        kernel = Kernel(run, shared=NOISE, divisible={"x": axes, "y": axes}, wants_origins=True)
        return kernel(x=inputs, **noise_operands(constants))["y"], None

    def backward(
        self, platform: Platform, inputs: Any, constants: Noise, residuals: None, cotangents: jax.Array
    ) -> jax.Array:
        return self.forward(platform, cotangents, constants, save=False)[0]
