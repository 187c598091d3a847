"""The convolution layers for Equinox."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax

from jaxgrad._layers import conv as designs
from jaxgrad.equinox.base import Layer
from jaxgrad.types import ConvState


class Convolution(Layer):
    _design_type: ClassVar[type[designs.LightweightConv]]

    def __init__(
        self,
        features: int,
        kernel_size: int,
        num_heads: int = 1,
        *,
        key: jax.Array,
        inference: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(self._design_type(features, kernel_size, num_heads, **options), key, inference)

    def __call__(
        self,
        x: jax.Array,
        query: jax.Array | None = None,
        *,
        lengths: Any = None,
        resets: Any = None,
        key: jax.Array | None = None,
        inference: bool | None = None,
    ) -> jax.Array:
        """`[..., time, features]` to the same."""
        return self.design(self.params, x, query, lengths, resets, self._key(inference, key))

    def init_state(self, batch_shape: Sequence[int] | None = None, dtype: Any = None, *, like: Any = None) -> ConvState:
        """The state of new sequences, for `decode`. `like` is as for the recurrent layers."""
        return self.design.zero_state(batch_shape, dtype, like)

    def decode(
        self,
        x: jax.Array,
        state: ConvState,
        query: jax.Array | None = None,
        *,
        lengths: Any = None,
        resets: Any = None,
        key: jax.Array | None = None,
    ) -> tuple[jax.Array, ConvState]:
        """Continues the sequences with a chunk of any length."""
        return self.design.decode(self.params, x, query, lengths, resets, self._key(None, key), state)


class DynamicConv(Convolution):
    """`jaxgrad.dynamic_conv`, with filters predicted from the input or from a separate query."""

    _design_type = designs.DynamicConv


class LightweightConv(Convolution):
    """`jaxgrad.lightweight_conv`, with learned filters."""

    _design_type = designs.LightweightConv
