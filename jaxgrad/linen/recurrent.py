"""The recurrent layers for Linen."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
from flax import linen

from jaxgrad._layers import recurrent as designs
from jaxgrad.linen.base import Layer
from jaxgrad.types import EGRUOutput


class Recurrent(Layer):
    @classmethod
    def from_weights(cls, *weights: Any, deterministic: bool | None = None, **options: Any) -> tuple[Self, Any]:
        """The module and its variables, from `jaxgrad.convert`. An EGRU takes `weights, threshold`."""
        design, params = cls._design_type.from_weights(*weights, **options)
        own: Any = {
            field.name: getattr(design, field.name)
            for field in dataclasses.fields(design)
            if field.name != "in_features"
        }
        layers = {str(i): layer for i, layer in enumerate(params["layers"])}
        return cls(**own | {"deterministic": deterministic}), {"params": {"layers": layers}}

    @linen.nowrap
    def to_weights(self, variables: Any) -> list[Any]:
        """The `layers` that `jaxgrad.stacked` and `jaxgrad.convert.rnn_to_torch` take, from its variables or params."""
        layers = linen.unbox(variables.get("params", variables))["layers"]
        return self._design(in_features=1).to_weights({"layers": [layers[str(i)] for i in range(len(layers))]})

    @linen.nowrap
    def init_state(self, batch_shape: Sequence[int] | None = None, *, like: Any = None) -> list[Any]:
        """Zeros, for where `None` will not do, such as the carry of a `scan`."""
        return self._design(in_features=1).zero_state(batch_shape, like)

    def __call__(
        self,
        x: jax.Array,
        state: Any = None,
        *,
        lengths: Any = None,
        mask: Any = None,
        resets: Any = None,
        deterministic: bool | None = None,
    ) -> tuple[jax.Array, Any]:
        """From `[..., time, features]` to the output and the final states, as `jaxgrad.stacked` does."""
        outputs, state = self._run(x, state, deterministic, lengths=lengths, mask=mask, resets=resets)
        return outputs[-1][0], state

    @linen.compact
    def _run(self, x: jax.Array, state: Any, deterministic: bool | None, **controls: Any) -> tuple[list[Any], Any]:
        design = self._design(in_features=self._width("x", x))
        return design(self._params(design), x, state, self._key(design, deterministic), **controls)


class LSTM(Recurrent, design=designs.LSTM):
    """A stack of `jaxgrad.lstm` layers."""


class GRU(Recurrent, design=designs.GRU):
    """A stack of `jaxgrad.gru` layers."""


class RNN(Recurrent, design=designs.RNN):
    """A stack of `jaxgrad.rnn` layers."""


class EGRU(Recurrent, design=designs.EGRU):
    """A stack of `jaxgrad.egru` layers. Calling it gives `y`."""

    def all_outputs(
        self, x: jax.Array, state: Any = None, *, deterministic: bool | None = None, **controls: Any
    ) -> tuple[list[EGRUOutput], Any]:
        """As a call, but with all four outputs of every layer, for activity penalties and classifiers."""
        outputs, state = self._run(x, state, deterministic, **controls)
        return [EGRUOutput(*layer) for layer in outputs], state
