"""One device's share of a convolution. `src/conv/arguments.h` has the layouts."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._arrays import Arrays, roomy, wide
from jaxgrad._ffi.dropout import local_noise
from jaxgrad._ffi.library import Shapes, invoke_on, native
from jaxgrad._transforms.platforms import Platform
from jaxgrad.reference import conv as reference


def gpu_plan(x: Any, heads: int, taps: int, *, dynamic: bool, rank: int = 0, extras: bool = False) -> Any:
    """The backward pass's, whose schedule the forward pass shares. `x` is `[..., inputs, channels]`."""
    *items, inputs, channels = x.shape
    sizes = math.prod(items), inputs, heads, channels // heads, taps, rank, x.dtype.itemsize
    return native.conv_plan(native.ConvProblem(*sizes, dynamic, True, extras))


@dataclasses.dataclass(frozen=True)
class Call:
    """For `Kernel.run`: the backward pass if there is a `d_y`. Channels come as `[heads, depth]`."""

    platform: Platform
    options: reference.Options
    dynamic: bool
    mask_stride: int

    def __call__(self, arrays: Arrays) -> Arrays:
        heads, depth = arrays["x"].shape[-2:]
        flat = {name: jax.lax.collapse(x, -2) if name in ("x", "bias", "d_y") else x for name, x in arrays.items()}
        is_bare = self._finishes(flat) and self._is_direct(self._plan(flat, heads))
        results = self._finished_by_xla(flat, heads) if is_bare else self._invoke(flat, heads)
        return {
            name: x.reshape(*x.shape[:-1], heads, depth) if name in ("y", "d_x", "d_bias") else x
            for name, x in results.items()
        }

    def _finishes(self, arrays: Arrays) -> bool:
        return "bias" in arrays or self.options.activation is not None or self.options.residual

    def _has_extras(self, arrays: Arrays) -> bool:
        return self._finishes(arrays) or "resets" in arrays

    def _has_rank_parts(self, arrays: Arrays) -> bool:
        return "basis" in arrays and self.platform == "cuda"

    def _plan(self, arrays: Arrays, heads: int) -> Any:
        x, rank = arrays["x"], arrays["basis"].shape[1] if "basis" in arrays else 0
        if self.platform != "cuda":
            return native.ConvPlan(x.shape[-2])
        taps, extras = self.options.mask_shape[-1], self._has_extras(arrays)
        return gpu_plan(x, heads, taps, dynamic=self.dynamic, rank=rank, extras=extras)

    def _is_direct(self, plan: Any) -> bool:
        return self.platform == "cuda" and plan.schedule == native.ConvSchedule.direct

    def _finished_by_xla(self, arrays: Arrays, heads: int) -> Arrays:
        """For sizes whose schedules give just the sum over the taps. XLA drops that where no gradient needs it."""
        dtype, bare = arrays["x"].dtype, dataclasses.replace(self.options, activation=None, residual=False)
        operands = {name: x for name, x in arrays.items() if name not in ("bias", "d_y")}
        operands |= {name: arrays[name].astype(roomy(dtype)) for name in ("x", "weights")}
        call = dataclasses.replace(self, options=bare)._invoke

        def finish(sums: jax.Array, x: jax.Array, bias: jax.Array | None) -> jax.Array:
            sums, x = sums.astype(wide(dtype)), x.astype(wide(dtype))
            bias = None if bias is None else bias[..., None, :]
            return reference.finish(sums, x, bias, arrays.get("bounds"), self.options).astype(dtype)

        x, bias = operands["x"], arrays.get("bias")
        if bias is not None:
            bias = jnp.broadcast_to(bias[:, None].astype(wide(dtype)), (*x.shape[:2], x.shape[-1]))
        y, pullback = jax.vjp(finish, call(operands, heads)["y"], x, bias)
        if "d_y" not in arrays:
            return {"y": y}
        d_sums, d_x, d_bias = pullback(arrays["d_y"])
        results = call(operands | {"d_y": d_sums}, heads)
        results["d_x"] = (results["d_x"] + d_x).astype(dtype)
        results["d_weights"] = results["d_weights"].astype(dtype if self.dynamic else wide(dtype))
        return results if bias is None else results | {"d_bias": d_bias}

    def _invoke(self, arrays: Arrays, heads: int) -> Arrays:
        options, backward = self.options, "d_y" in arrays
        taps = options.mask_shape[-1]
        operands = {name: arrays.get(name) for name in ("x", "basis", "weights", "bias", "bounds", "resets")}
        operands |= local_noise(arrays, heads=taps) | ({"d_y": arrays["d_y"]} if backward else {})
        sizes = {"steps": options.steps, "heads": heads, "taps": taps, "padding": options.padding}
        results, scratch = self._buffers(arrays, heads)
        outputs = invoke_on(
            self.platform,
            "conv",
            operands,
            {**results, **scratch},
            dynamic=self.dynamic,
            softmax=options.softmax,
            renormalize=options.renormalize,
            silu=options.activation == "silu",
            residual=options.residual,
            backward=backward,
            extras=self._has_extras(arrays),
            mask_stride=np.int64(self.mask_stride),
            **{name: np.int64(size) for name, size in sizes.items()},
        )
        # The axes along which `_buffers` has partial sums.
        parts = {"d_bias": (2,), "d_basis": (2, -2)}
        if not self.dynamic:
            parts["d_weights"] = 2, -2
        elif self._has_rank_parts(arrays):
            parts["d_weights"] = (2,)
        found = {name: outputs[name] for name in results if name in outputs}
        return {name: x.sum(parts[name]) if name in parts else x for name, x in found.items()}

    def _buffers(self, arrays: Arrays, heads: int) -> tuple[Shapes, Shapes]:
        """The results, and the scratch."""
        x, weights, backward = arrays["x"], arrays["weights"], "d_y" in arrays
        (*items, _, channels), taps = x.shape, self.options.mask_shape[-1]
        plan = self._plan(arrays, heads)

        def own(*shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, x.dtype)

        def widened(*shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, wide(x.dtype))

        results: Shapes = {"y": own(*items, self.options.steps, channels)}
        if backward:
            filters = heads, plan.head_parts, taps
            d_weights = own(*weights.shape) if self.dynamic else widened(*items, plan.chunks, *filters)
            if self._has_rank_parts(arrays):
                d_weights = widened(*items, plan.rank_parts, *weights.shape[2:])
            results = {
                "d_x": own(*x.shape),
                "d_weights": d_weights,
                "d_bias": widened(*items, plan.bias_chunks, channels) if "bias" in arrays else None,
                "d_basis": widened(*items, plan.chunks, weights.shape[-1], *filters) if "basis" in arrays else None,
            }
        if not self._is_direct(plan):
            return results, {}
        d_filters = widened(*weights.shape) if self.dynamic else widened(*items, plan.chunks, taps, channels)
        return results, {
            "filters": widened(*weights.shape) if self.dynamic else widened(items[0], taps, channels),
            "d_filters": d_filters if backward else None,
        }
