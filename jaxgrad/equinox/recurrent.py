"""The recurrent layers for Equinox. They take one sequence or any batch, and `vmap` costs nothing."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax

from jaxgrad._layers import recurrent as designs
from jaxgrad._layers.design import Params
from jaxgrad.equinox.base import Layer
from jaxgrad.types import EGRUOutput


class Recurrent(Layer):
    _design_type: ClassVar[type[designs.Recurrent]]

    def __init__(
        self,
        in_features: int,
        hidden_features: int | tuple[int, ...],
        *,
        key: Any,
        inference: bool = False,
        params: Params | None = None,
        **options: Any,
    ) -> None:
        super().__init__(self._design_type(in_features, hidden_features, **options), key, inference, params)

    @classmethod
    def from_weights(cls, *weights: Any, inference: bool = False, **options: Any) -> Self:
        """The layer with weights from `jaxgrad.convert`. An EGRU takes `weights, threshold`."""
        design, params = cls._design_type.from_weights(*weights, **options)
        return cls(**vars(design), key=None, inference=inference, params=params)

    def to_weights(self) -> list[Any]:
        """The `layers` that `jaxgrad.stacked` and `jaxgrad.convert.rnn_to_torch` take."""
        return self.design.to_weights(self.params)

    def init_state(self, batch_shape: Sequence[int] | None = None, *, like: Any = None) -> list[Any]:
        """Zeros, for where `None` will not do, such as the carry of a `scan`.

        With an input as `like`, they have its batch by default, and vary as it does inside `shard_map`.
        """
        return self.design.zero_state(batch_shape, like)

    def __call__(
        self,
        x: jax.Array,
        state: Any = None,
        *,
        lengths: Any = None,
        mask: Any = None,
        resets: Any = None,
        key: jax.Array | None = None,
        inference: bool | None = None,
    ) -> tuple[jax.Array, Any]:
        """From `[..., time, in_features]` to the output and the final states, as `jaxgrad.stacked` does."""
        outputs, state = self.design(
            self.params, x, state, self._key(inference, key), lengths=lengths, mask=mask, resets=resets
        )
        return outputs[-1][0], state


class LSTM(Recurrent):
    """A stack of `jaxgrad.lstm` layers."""

    _design_type = designs.LSTM


class GRU(Recurrent):
    """A stack of `jaxgrad.gru` layers."""

    _design_type = designs.GRU


class RNN(Recurrent):
    """A stack of `jaxgrad.rnn` layers."""

    _design_type = designs.RNN


class EGRU(Recurrent):
    """A stack of `jaxgrad.egru` layers. Calling it gives `y`."""

    _design_type = designs.EGRU

    def all_outputs(
        self,
        x: jax.Array,
        state: Any = None,
        *,
        key: jax.Array | None = None,
        inference: bool | None = None,
        **controls: Any,
    ) -> tuple[list[EGRUOutput], Any]:
        """As a call, but with all four outputs of every layer, for activity penalties and classifiers."""
        return self.design.all_outputs(self.params, x, state, self._key(inference, key), **controls)

    @property
    def thresholds(self) -> list[jax.Array]:
        """Each layer's, in [0, 1]."""
        return self.design.thresholds(self.params)
