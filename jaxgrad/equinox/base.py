"""How a layer design becomes an Equinox module."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax

from jaxgrad._layers import design as designs
from jaxgrad._layers.design import Design, Params


class Layer(eqx.Module):
    """Holds a design's parameters in `params`. `eqx.nn.inference_mode` sets its mode."""

    params: Params
    inference: bool
    design: Any = eqx.field(static=True)

    def __init__(self, design: Design, key: Any, inference: bool = False, params: Params | None = None) -> None:
        self.design, self.inference = design, inference
        self.params = design.initialise(key) if params is None else params

    def _key(self, inference: bool | None, key: jax.Array | None) -> jax.Array | None:
        if not self.design.is_stochastic:
            return None
        inference = self.inference if inference is None else inference
        if isinstance(inference, jax.core.Tracer):
            needed = "to be known while tracing: use eqx.filter_jit, or pass inference= in the call"
            raise self.design.check.error("inference", needed, "a traced value", TypeError)
        return self.design.training_key(not inference, key)


class Dropout(Layer):
    """`jaxgrad.dropout`, in the manner of `eqx.nn.Dropout`."""

    def __init__(
        self, rate: float = 0.5, inference: bool = False, *, broadcast_dims: Sequence[int] = (), **options: Any
    ) -> None:
        super().__init__(designs.Dropout(rate, tuple(broadcast_dims), **options), None, inference, {})

    def __call__(self, x: jax.Array, *, key: jax.Array | None = None, inference: bool | None = None) -> jax.Array:
        return self.design(x, self._key(inference, key))
