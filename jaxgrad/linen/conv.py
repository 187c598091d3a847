"""The convolution layers for Linen."""

from typing import Any

import jax
from flax import linen

from jaxgrad._layers import conv as designs
from jaxgrad.linen.base import Layer
from jaxgrad.types import ConvState


class Convolution(Layer):
    @linen.compact
    def __call__(
        self,
        x: jax.Array,
        query: jax.Array | None = None,
        *,
        lengths: Any = None,
        resets: Any = None,
        deterministic: bool | None = None,
    ) -> jax.Array:
        """`[..., time, features]` to the same. With `decode`, x continues the sequences in the "cache" collection."""
        predicts = query is not None and self._design_type is designs.DynamicConv
        sizes = {"query_features": self._width("query", query)} if predicts else {}
        design = self._design(features=self._width("x", x), **sizes)
        arguments = self._params(design), x, query, lengths, resets, self._key(design, deterministic)
        if not self.decode:
            return design(*arguments)
        cache = [
            self.variable("cache", name, lambda i: design.zero_state(None, None, x)[i], i)
            for i, name in enumerate(ConvState._fields)
        ]
        y, state = design.decode(*arguments, ConvState(*(part.value for part in cache)))
        if not self.is_initializing():
            for part, value in zip(cache, state, strict=True):
                part.value = value
        return y


class DynamicConv(Convolution, design=designs.DynamicConv):
    """`jaxgrad.dynamic_conv`, with filters predicted from the input or from a separate query."""


class LightweightConv(Convolution, design=designs.LightweightConv):
    """`jaxgrad.lightweight_conv`, with learned filters."""
