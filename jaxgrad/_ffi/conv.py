"""The convolutions as kernels, under JAX's transformations."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxgrad._arrays import Arrays, roomy, spread
from jaxgrad._ffi.conv_call import Call, gpu_plan
from jaxgrad._ffi.devices import Built
from jaxgrad._ffi.dropout import NOISE, noise_operands
from jaxgrad._ffi.library import native
from jaxgrad._transforms.batching import Kernel
from jaxgrad._transforms.operation import Operation
from jaxgrad._transforms.platforms import Platform
from jaxgrad.reference import conv as reference
from jaxgrad.reference.conv import Constants, Inputs, Options
from jaxgrad.reference.dropout import strides_of

_ROWS = (None, "heads")
_MOST_TAPS = {"cpu": reference.FEW_TAPS, "cuda": 8}  # at which XLA can be faster
_LEAST_ELEMENTS = {"cpu": 2**17, "cuda": 2**22}  # with fewer, the call itself takes much of the time


@dataclasses.dataclass(frozen=True)
class Convolution(Built, Operation):
    options: Options
    drops: bool

    @property
    def name(self) -> str:
        return "dynamic_conv" if len(self.options.mask_shape) > 2 else "lightweight_conv"

    def prefers_reference(self, platform: Platform, inputs: Inputs, constants: Constants) -> bool:
        """With few taps, XLA is faster on large inputs that leave most lanes or steps idle. Its dropout is slow."""
        channels, (heads, taps) = inputs.x.shape[-1], self.options.mask_shape[-2:]
        if taps > _MOST_TAPS[platform] or self.drops or inputs.x.size < _LEAST_ELEMENTS[platform]:
            return False
        if platform == "cpu":
            depth, is_dynamic, has_fewer_taps = channels // heads, self._is_dynamic, taps < reference.FEW_TAPS
            only_streams = is_dynamic and depth == 1 and (has_fewer_taps or not self.options.softmax)
            return inputs.basis is None and (only_streams or channels <= (16 if is_dynamic else 4))
        if taps > reference.FEW_TAPS:
            return self._gpu_schedule(inputs) == native.ConvSchedule.direct
        return self.options.steps <= 16 or channels <= 32 or self._gpu_schedule(inputs) != native.ConvSchedule.sliding

    def reference(self, inputs: Inputs, constants: Constants) -> jax.Array:
        return reference.convolve(inputs, constants, self.options)

    def forward(
        self, platform: Platform, inputs: Inputs, constants: Constants, *, save: bool
    ) -> tuple[jax.Array, None]:
        y = self._call(platform, self._prepare(platform, constants, inputs), constants, None)["y"]
        return y.reshape(*y.shape[:-2], inputs.x.shape[-1]).astype(inputs.x.dtype), None

    def backward(
        self, platform: Platform, inputs: Inputs, constants: Constants, residuals: None, cotangents: jax.Array
    ) -> Inputs:
        prepared, pullback = jax.vjp(functools.partial(self._prepare, platform, constants), inputs)
        results = self._call(platform, prepared, constants, cotangents.astype(prepared.x.dtype))

        def gradient(name: str, like: jax.Array) -> jax.Array:
            """What is shared gets one for each sequence."""
            batch_axes = range(inputs.x.ndim - 2 if name in self._shared else 0)
            return results[f"d_{name}"].sum(batch_axes).reshape(like.shape).astype(like.dtype)

        given = {name: x for name, x in prepared._asdict().items() if x is not None}
        return pullback(prepared._replace(**{name: gradient(name, x) for name, x in given.items()}))[0]

    @property
    def _is_dynamic(self) -> bool:
        """Renormalising gives a lightweight filter too a form for each step."""
        return len(self.options.mask_shape) > 2 or self.options.renormalize

    @property
    def _shared(self) -> frozenset[str]:
        return NOISE | {"bias", "basis"} | (set() if self._is_dynamic else {"weights"})

    def _gpu_schedule(self, inputs: Inputs) -> Any:
        rank = 0 if inputs.basis is None else len(inputs.basis)
        return gpu_plan(inputs.x, *self.options.mask_shape[-2:], dynamic=self._is_dynamic, rank=rank).schedule

    def _prepare(self, platform: Platform, constants: Constants, inputs: Inputs) -> Inputs:
        """XLA does what the platform's kernels cannot."""
        (*batch, count, _), options = inputs.x.shape, self.options
        if platform == "cuda" and inputs.basis is not None:
            x, weights, bias, basis = inputs = jax.tree.map(lambda a: a.astype(roomy(a.dtype)), inputs)
            if not len(basis) or self._gpu_schedule(inputs) != native.ConvSchedule.sliding:
                inputs = Inputs(x, reference.from_basis(weights, basis, constants.bounds), bias, None)
        if inputs.basis is not None or not options.renormalize:
            return inputs
        shape = (*batch, options.steps, *options.mask_shape[-2:])
        weights = spread(inputs.weights, shape)
        if platform == "cuda" and constants.resets is not None:
            weights = jnp.where(
                reference.uncut_taps(constants.resets, count, shape[-1], options.padding), weights, -jnp.inf
            )
        return inputs._replace(weights=weights)

    def _call(self, platform: Platform, inputs: Inputs, constants: Constants, d_y: jax.Array | None) -> Arrays:
        (*batch, _, channels), shape = inputs.x.shape, self.options.mask_shape
        *batch_strides, step_stride, _, _ = strides_of((1,) * (len(batch) + 3 - len(shape)) + shape)

        def by_head(rows: jax.Array | None) -> jax.Array | None:
            return None if rows is None else rows.reshape(*rows.shape[:-1], shape[-2], channels // shape[-2])

        of_weights = _ROWS[not self._is_dynamic :]
        by_heads = dict.fromkeys(("x", "y", "d_x", "d_y"), _ROWS) | dict.fromkeys(("weights", "d_weights"), of_weights)
        kernel = Kernel(
            Call(platform, self.options, self._is_dynamic, step_stride),
            shared=self._shared,
            # With a basis, the weights' gradient is a sum over the heads.
            divisible=by_heads | dict.fromkeys(("bias", "d_bias"), ("heads",)) if inputs.basis is None else {},
            wants_origins=True,
            batch_rank=len(batch),
        )
        return kernel(
            **inputs._replace(x=by_head(inputs.x), bias=by_head(inputs.bias))._asdict(),  # type: ignore[arg-type]
            bounds=constants.bounds,
            resets=None if constants.resets is None else constants.resets.astype(jnp.uint8),
            d_y=by_head(d_y),
            **noise_operands(constants.noise, batch, batch_strides),
        )
