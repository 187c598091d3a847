"""The convolutions as kernels. `src/conv/arguments.h` has the layouts."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._arrays import Arrays, wide
from jaxgrad._ffi.devices import Built
from jaxgrad._ffi.dropout import NOISE, local_noise, noise_operands
from jaxgrad._ffi.library import invoke_on, native
from jaxgrad._transforms.batching import Kernel
from jaxgrad._transforms.operation import Operation
from jaxgrad._transforms.platforms import Platform
from jaxgrad.reference.conv import Geometry, convolve
from jaxgrad.reference.dropout import Noise, strides_of

# As in `src/conv`; the handler checks the buffers that follow from them.
_CHUNK, _MOST_HELD_TAPS, _LONG_FILTER_WARPS = 128, 256, 1024
_ROWS = (None, "heads")


class Constants(NamedTuple):
    bounds: jax.Array | None
    noise: Noise | None


@dataclasses.dataclass(frozen=True)
class Convolution(Built, Operation):
    """Its inputs are `(x, weights)`."""

    geometry: Geometry

    @property
    def name(self) -> str:
        return "dynamic_conv" if len(self.geometry.mask_shape) > 2 else "lightweight_conv"

    @property
    def _dynamic(self) -> bool:
        """Renormalising gives a lightweight filter too a form for each step."""
        return len(self.geometry.mask_shape) > 2 or self.geometry.renormalize

    def reference(self, inputs: Any, constants: Constants) -> jax.Array:
        return convolve(inputs[0], inputs[1], constants.bounds, constants.noise, self.geometry)

    def forward(self, platform: Platform, inputs: Any, constants: Constants, *, save: bool) -> tuple[jax.Array, None]:
        y = self._call(platform, inputs, constants, None)["y"]
        return y.reshape(*y.shape[:-2], inputs[0].shape[-1]), None

    def backward(
        self, platform: Platform, inputs: Any, constants: Constants, residuals: None, cotangents: jax.Array
    ) -> Any:
        x, weights = inputs
        results = self._call(platform, inputs, constants, cotangents)
        d_weights = results["d_weights"]
        if weights.ndim == 2:
            d_weights = d_weights.sum(range(d_weights.ndim - 2), dtype=wide(x.dtype)).astype(x.dtype)
        return results["d_x"].reshape(x.shape), d_weights

    def _mask_strides(self, rank: int) -> tuple[int, ...]:
        """Along the axes of dynamic weights of this rank."""
        shape = self.geometry.mask_shape
        return strides_of((1,) * (rank - len(shape)) + shape)

    def _call(self, platform: Platform, inputs: Any, constants: Constants, d_y: jax.Array | None) -> Arrays:
        x, weights = inputs
        batch, (heads, taps) = x.shape[:-2], weights.shape[-2:]
        *batch_strides, step_stride, _, _ = self._mask_strides(x.ndim + 1)

        def by_head(rows: jax.Array) -> jax.Array:
            return rows.reshape(*rows.shape[:-1], heads, x.shape[-1] // heads)

        kernel = Kernel(
            functools.partial(self._run, platform, step_stride),
            shared=NOISE if self._dynamic else NOISE | {"weights"},
            divisible=dict.fromkeys(("x", "y", "d_x", "d_y", "d_weights"), _ROWS)
            | {"weights": _ROWS[not self._dynamic :]},
            wants_origins=True,
            batch_rank=len(batch),
        )
        return kernel(
            x=by_head(x),
            weights=jnp.broadcast_to(weights, (*batch, self.geometry.steps, heads, taps)) if self._dynamic else weights,
            bounds=constants.bounds,
            d_y=None if d_y is None else by_head(d_y),
            **noise_operands(constants.noise, batch, batch_strides),
        )

    def _run(self, platform: Platform, mask_stride: int, arrays: Arrays) -> Arrays:
        x, weights, backward = arrays["x"], arrays["weights"], "d_y" in arrays
        *items, inputs, heads, depth = x.shape
        steps, taps, channels = self.geometry.steps, weights.shape[-1], heads * depth
        chunks = -(-max(inputs, steps) // _CHUNK)

        def own(*shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, x.dtype)

        def widened(*shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, wide(x.dtype))

        operands = {"x": x.reshape(*items, inputs, channels), "weights": weights, "bounds": arrays.get("bounds")}
        operands |= local_noise(arrays, heads=taps)
        if backward:
            operands["d_y"] = arrays["d_y"].reshape(*items, steps, channels)
        d_filters = widened(*weights.shape) if self._dynamic else widened(*items, chunks, taps, channels)
        scratch = {
            "filters": widened(*weights.shape) if self._dynamic else widened(items[0], taps, channels),
            "d_filters": d_filters if backward else None,
            "rows": widened(_LONG_FILTER_WARPS, 2, taps) if taps > _MOST_HELD_TAPS else None,
        }
        sizes = {
            "steps": steps,
            "heads": heads,
            "taps": taps,
            "padding": self.geometry.padding,
            "mask_stride": mask_stride,
        }

        schedule = native.ConvSchedule.direct
        if platform == "cuda":
            schedule = native.conv_schedule(self._dynamic, x.dtype.itemsize, heads, depth, taps)
        fused, parts = schedule.name != "direct", chunks * native.conv_gradient_parts(schedule, depth)
        results = {"y": own(*items, steps, channels)}
        if backward:
            d_weights = own(*weights.shape) if self._dynamic else widened(*items, parts, heads, taps)
            results = {"d_x": own(*items, inputs, channels), "d_weights": d_weights}
        outputs = invoke_on(
            platform,
            "conv",
            operands,
            results if fused else {**results, **scratch},
            dynamic=self._dynamic,
            softmax=self.geometry.softmax,
            renormalize=self.geometry.renormalize,
            backward=backward,
            fused=fused,
            **{name: np.int64(size) for name, size in sizes.items()},
        )
        if not backward:
            return {"y": outputs["y"].reshape(*items, steps, heads, depth)}
        gradient = outputs["d_weights"] if self._dynamic else outputs["d_weights"].sum(-3, keepdims=True)
        return {"d_x": outputs["d_x"].reshape(x.shape), "d_weights": gradient}
