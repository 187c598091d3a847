"""The convolution layers for NNX."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
from flax import nnx

from jaxgrad._layers import conv as designs
from jaxgrad.nnx.base import Layer, Randomness
from jaxgrad.types import ConvState


class Convolution(Layer):
    _design_type: ClassVar[type[designs.LightweightConv]]

    def __init__(
        self,
        features: int,
        kernel_size: int,
        num_heads: int = 1,
        *,
        rngs: nnx.Rngs,
        deterministic: bool = False,
        decode: bool = False,
        **options: Any,
    ) -> None:
        self._set_up(self._design_type(features, kernel_size, num_heads, **options), rngs, deterministic)
        self.decode = decode
        self.history: Any = nnx.data(None)
        self.history_lengths: Any = nnx.data(None)

    def set_view(self, deterministic: bool | None = None, decode: bool | None = None) -> None:
        """For `nnx.view`.

        Args:
          deterministic: if True, turns off dropout.
          decode: if True, each call continues the sequences of the last.
        """
        super().set_view(deterministic)
        if decode is not None:
            self.decode = decode

    def init_cache(self, input_shape: Sequence[int], dtype: Any = None, *, like: Any = None) -> None:
        """Starts new sequences for `decode=True`, from the shape of an input, `(..., time, features)`.

        With an input as `like`, the cache is sharded as that is, and varies as it does inside `shard_map`.
        """
        self.history, self.history_lengths = map(nnx.Cache, self.design.zero_state(input_shape[:-2], dtype, like))

    def __call__(
        self,
        x: jax.Array,
        query: jax.Array | None = None,
        *,
        lengths: Any = None,
        resets: Any = None,
        decode: bool | None = None,
        deterministic: bool | None = None,
        rngs: Randomness = None,
    ) -> jax.Array:
        """`[..., time, features]` to the same. With `decode`, x continues the earlier calls' sequences."""
        key = self._key(deterministic, rngs)
        if not (self.decode if decode is None else decode):
            return self.design(self._params(), x, query, lengths, resets, key)
        if self.history is None:
            raise self.design.check.error("decoding", "a call to init_cache first", None)
        state = ConvState(self.history[...], self.history_lengths[...])
        y, state = self.design.decode(self._params(), x, query, lengths, resets, key, state)
        if state.history.shape != self.history.shape:
            raise self.design.check.error("x", f"the batch of init_cache, {self.history.shape[:-2]}", y.shape[:-2])
        self.history.set_value(state.history)
        self.history_lengths.set_value(state.history_lengths)
        return y


class DynamicConv(Convolution):
    """`jaxgrad.dynamic_conv`, with filters predicted from the input or from a separate query."""

    _design_type = designs.DynamicConv


class LightweightConv(Convolution):
    """`jaxgrad.lightweight_conv`, with learned filters."""

    _design_type = designs.LightweightConv
