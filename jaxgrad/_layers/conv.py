"""The convolution layers."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxgrad._arrays import live_steps, spread, usual_promotion, without_padding
from jaxgrad._layers.design import Design, Initializer, Parameter, Params, Scaled, initializer
from jaxgrad._transforms.explicit_axes import explicit_spec, with_automatic_axes
from jaxgrad.ops.conv import ACTIVATIONS, Activation, Padding, dynamic_conv, left_padding, lightweight_conv
from jaxgrad.types import ConvState


@dataclasses.dataclass(frozen=True)
class LightweightConv(Design):
    features: int
    kernel_size: int
    num_heads: int = 1
    _: dataclasses.KW_ONLY
    padding: Padding = "causal"
    softmax: bool = True
    renormalize: bool = False
    dropout_rate: float = 0.0
    use_bias: bool = False
    activation: Activation = None
    residual: bool = False
    # A depthwise filter's fan is its taps.
    kernel_init: Initializer = initializer(Scaled("lecun_normal", in_axis=-1, out_axis=0))
    bias_init: Initializer = initializer(jax.nn.initializers.zeros)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check.choice("activation", self.activation, ACTIVATIONS)
        left_padding(self.check, self.padding, self.kernel_size)
        if self.features % self.num_heads:
            raise self.check.error("num_heads", f"to divide the {self.features} features", self.num_heads)

    def parameters(self) -> Params:
        bias = {"bias": Parameter(self.bias_init, (self.features,))} if self.use_bias else {}
        return {"kernel": Parameter(self.kernel_init, self._kernel_shape), **bias}

    @property
    def _kernel_shape(self) -> tuple[int, int]:
        return self.num_heads, self.kernel_size

    def _convolve(self, params: Params, x: jax.Array, query: Any, **options: Any) -> jax.Array:
        if query is not None:
            raise self.check.error("query", "None, since its filters are fixed", f"shape {query.shape}")
        return lightweight_conv(x, params["kernel"], **options)

    def _checked_input(self, x: Any) -> jax.Array:
        x = self.check.array("x", x)
        self.check.rank("x", x, 2, "(..., time, features)")
        self.check.shape("x", x, "(..., time, features)", (*x.shape[:-1], self.features))
        return x

    @usual_promotion()
    def __call__(
        self,
        params: Params,
        x: Any,
        query: Any,
        lengths: Any,
        resets: Any,
        key: jax.Array | None,
        state: ConvState | None = None,
    ) -> jax.Array:
        params, x, query = self.cast(params, x=self._checked_input(x), query=query)
        return self._convolve(
            params,
            x,
            query,
            bias=params.get("bias"),
            activation=self.activation,
            residual=self.residual,
            padding=self.padding,
            softmax=self.softmax,
            renormalize=self.renormalize,
            lengths=self.check.lengths("lengths", lengths),
            resets=resets,
            dropout_rate=0.0 if key is None else self.dropout_rate,
            key=key,
            implementation=self.implementation,
            **({} if state is None else state._asdict()),
        )

    def zero_state(self, batch_shape: Sequence[int] | None, dtype: Any, like: Any) -> ConvState:
        if left_padding(self.check, self.padding, self.kernel_size) != self.kernel_size - 1:
            raise self.check.error("decoding", "causal padding", repr(self.padding))
        zeros = self.zeros(batch_shape, like)
        history = zeros((self.kernel_size - 1, self.features), dtype or self.dtype or self.param_dtype)
        return ConvState(history, zeros((), jnp.int32))

    def decode(
        self, params: Params, x: Any, query: Any, lengths: Any, resets: Any, key: jax.Array | None, state: Any
    ) -> tuple[jax.Array, ConvState]:
        x, lengths = self._checked_input(x), self.check.lengths("lengths", lengths)
        if not isinstance(state, ConvState):
            raise self.check.error(
                "state", "a ConvState, from init_state or the last call", type(state).__name__, TypeError
            )
        past = (*x.shape[:-2], self.kernel_size - 1, self.features)
        history = self.check.broadcast("the decoding cache", state.history, "(x's batch, taps - 1, features)", past, 2)
        y = self(params, x, query, lengths, resets, key, state)
        return y, _next_state(state._replace(history=history), x, lengths, self.check.optional("resets", resets))


@jax.jit
@usual_promotion()
def _next_state(state: ConvState, x: jax.Array, lengths: jax.Array | None, resets: jax.Array | None) -> ConvState:
    """Keeps each sequence's last real inputs, and counts those since its last cut."""

    def advance(
        state: ConvState, x: jax.Array, lengths: jax.Array | None, resets: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        (*batch, steps, _), past = x.shape, state.history.shape[-2]
        rows = jnp.concatenate([state.history, x.astype(state.history.dtype)], axis=-2)
        taken = jnp.broadcast_to(steps if lengths is None else lengths.clip(0, steps), batch)
        history = jnp.take_along_axis(rows, (taken[..., None] + jnp.arange(past))[..., None], axis=-2)
        real = jnp.minimum(state.history_lengths + taken, past)
        if resets is not None:
            since = jnp.where(
                resets.astype(bool) & live_steps(taken, steps), taken[..., None] - jnp.arange(steps), past
            )
            real = jnp.minimum(real, since.min(-1, initial=past))
        return history, real.astype(jnp.int32)

    *batch, _, features = explicit_spec(x)
    specs = jax.P(*batch, None, features), jax.P(*batch)
    return ConvState(*with_automatic_axes(advance, lambda *_: specs, state, x, lengths, resets))


@dataclasses.dataclass(frozen=True)
class DynamicConv(LightweightConv):
    _: dataclasses.KW_ONLY
    query_features: int | None = None
    use_predictor_bias: bool = False
    basis_rank: int | None = None
    kernel_init: Initializer = initializer(Scaled("glorot_uniform"))
    basis_init: Initializer = initializer(Scaled("lecun_normal", in_axis=0, out_axis=(1, 2)))

    def parameters(self) -> Params:
        params = super().parameters()
        if self.use_predictor_bias:
            params["predictor_bias"] = Parameter(self.bias_init, self._kernel_shape[1:])
        if self.basis_rank:
            params["basis"] = Parameter(self.basis_init, (self.basis_rank, self.num_heads, self.kernel_size))
        return params

    @property
    def _kernel_shape(self) -> tuple[int, int]:
        return self.query_features or self.features, self.basis_rank or self.num_heads * self.kernel_size

    def _convolve(self, params: Params, x: jax.Array, query: Any, **options: Any) -> jax.Array:
        query = x if query is None else query
        self.check.shape("query", query, "(..., time, query_features)", (*x.shape[:-1], self._kernel_shape[0]))
        weights = without_padding(query, options["lengths"]) @ params["kernel"]
        if self.use_predictor_bias:
            weights += spread(params["predictor_bias"], weights.shape)
        if not self.basis_rank:
            weights = weights.reshape(*x.shape[:-1], self.num_heads, self.kernel_size)
        return dynamic_conv(x, weights, basis=params.get("basis"), **options)
