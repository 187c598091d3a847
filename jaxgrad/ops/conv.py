"""Dynamic and lightweight convolutions (Wu et al., "Pay Less Attention", ICLR 2019)."""

import numbers
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxgrad._arrays import roomy
from jaxgrad._checks import Checks
from jaxgrad._ffi.conv import Constants, Convolution
from jaxgrad._transforms.explicit_axes import explicit_spec, jit_op
from jaxgrad._transforms.implementation import Implementation
from jaxgrad._transforms.operation import apply
from jaxgrad.ops.dropout import active_rate
from jaxgrad.reference.conv import Geometry
from jaxgrad.reference.dropout import make_noise

Padding = int | Literal["causal", "same"]


def dynamic_conv(
    x: ArrayLike,
    weights: ArrayLike,
    *,
    padding: Padding = "causal",
    softmax: bool = True,
    renormalize: bool = False,
    lengths: ArrayLike | None = None,
    history: ArrayLike | None = None,
    history_lengths: ArrayLike | None = None,
    dropout_rate: ArrayLike = 0.0,
    key: jax.Array | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """A depthwise convolution with a filter of its own for each step and head. The same inputs give the same bits.

    With `w = dropout(softmax(weights))`, and `x` zero outside the sequence::

        y[t, c] = sum(w[t, c // (channels // heads), k] * x[t + k - padding, c] for k in range(taps))

    Args:
        x: `[..., time, channels]`.
        weights: `[..., time, heads, taps]`. The heads divide the channels.
        padding: the zeros on the left, from 0 to `taps - 1`. `"causal"` is `taps - 1`; `"same"` is `(taps - 1) // 2`.
        softmax: normalise each filter over its taps.
        renormalize: the softmax covers only the taps that land on real steps.
        lengths: `[...]`. Steps from the length on are never read, and put out 0.
        history: `[..., taps - 1, channels]`, the inputs before step 0, for causal streaming. It gets a gradient.
        history_lengths: `[...]`, how many of the history's last steps are real. `renormalize` needs it.
        dropout_rate: of the filters' taps, with the mask that `dropout` gives an array of the weights' shape.
        key: needed if that dropout is active.
        implementation: `"kernel"`, `"reference"` (plain JAX), or `None` for the best on the platform.
    """
    options = (padding, softmax, renormalize, lengths, history, history_lengths, dropout_rate, key, implementation)
    return _convolution(Checks("dynamic_conv"), x, weights, *options)


def lightweight_conv(
    x: ArrayLike,
    weights: ArrayLike,
    *,
    padding: Padding = "causal",
    softmax: bool = True,
    renormalize: bool = False,
    lengths: ArrayLike | None = None,
    history: ArrayLike | None = None,
    history_lengths: ArrayLike | None = None,
    dropout_rate: ArrayLike = 0.0,
    key: jax.Array | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`dynamic_conv` with one filter for each head, `weights` of `[heads, taps]`, used at every step."""
    options = (padding, softmax, renormalize, lengths, history, history_lengths, dropout_rate, key, implementation)
    return _convolution(Checks("lightweight_conv"), x, weights, *options)


def left_padding(check: Checks, padding: Any, taps: int) -> int:
    if isinstance(padding, str) and padding in ("causal", "same"):
        return taps - 1 if padding == "causal" else (taps - 1) // 2
    if not isinstance(padding, numbers.Integral) or isinstance(padding, bool) or not 0 <= int(padding) < taps:
        raise check.error("padding", f"'causal', 'same' or an integer from 0 to {taps - 1}", repr(padding))
    return int(padding)


def _convolution(
    check: Checks,
    x: Any,
    weights: Any,
    padding: Any,
    softmax: bool,
    renormalize: bool,
    lengths: Any,
    history: Any,
    history_lengths: Any,
    dropout_rate: Any,
    key: Any,
    implementation: Implementation,
) -> jax.Array:
    check.implementation(implementation)
    x, weights, history = check.array("x", x), check.array("weights", weights), check.optional("history", history)
    check.rank("x", x, 2, "(..., time, channels)")
    dynamic = check.op == "dynamic_conv"
    if weights.ndim < 3 if dynamic else weights.ndim != 2:
        raise check.error("weights", f"shape ({'..., time, ' * dynamic}heads, taps)", weights.shape)
    heads, taps = weights.shape[-2:]
    if heads == 0 or x.shape[-1] % heads or taps == 0:
        raise check.error(
            "weights", f"at least one tap, and heads that divide x's {x.shape[-1]} channels", weights.shape
        )

    left = left_padding(check, padding, taps)
    if history is not None and left != taps - 1:
        raise check.error("history", "causal padding", repr(padding))
    if history is None and history_lengths is not None:
        raise check.error("history_lengths", "a history", None)
    if check.flag("renormalize", renormalize) and history is not None and history_lengths is None:
        raise check.error("history_lengths", "a value, for renormalize to know which of the history is real", None)

    softmax = check.flag("softmax", softmax)
    op = Convolution(
        Geometry(x.shape[-2], left if history is None else 0, softmax, softmax and renormalize, weights.shape)
    )
    limits = check.lengths("lengths", lengths), check.lengths("history_lengths", history_lengths)
    return _run(
        op, implementation, x, weights, history, *limits, *active_rate(check, "dropout_rate", dropout_rate, key)
    )


@jit_op(lambda op, x, *_: PartitionSpec(*explicit_spec(x)))
def _run(
    op: Convolution,
    implementation: Implementation,
    x: jax.Array,
    weights: jax.Array,
    history: jax.Array | None,
    lengths: jax.Array | None,
    history_lengths: jax.Array | None,
    rate: jax.Array | None,
    key: jax.Array | None,
) -> jax.Array:
    check = Checks(op.name)
    dtype = check.promoted("x and weights", x, weights)
    # Filters that are shared but differ from step to step get a gradient for each, which must last until their sum.
    is_shared = weights.shape[:-2] != x.shape[:-1] and (weights.ndim > 2 or op.geometry.renormalize)
    given, dtype = dtype, roomy(dtype) if is_shared else dtype
    x, weights = x.astype(dtype), weights.astype(dtype)
    (*batch, steps, channels), (heads, taps) = x.shape, weights.shape[-2:]
    if weights.ndim > 2:
        weights = check.broadcast("weights", weights, "(..., time, heads, taps)", (*batch, steps, heads, taps), exact=3)

    past = 0 if history is None else taps - 1
    if history is not None:
        check.real("history", history)
        history = check.broadcast("history", history, "(..., taps - 1, channels)", (*batch, past, channels), exact=2)
        x = jnp.concatenate([history.astype(given).astype(dtype), x], axis=-2)

    def count(name: str, value: jax.Array | None, most: int) -> jax.Array:
        return check.broadcast(name, jnp.int32(most) if value is None else value.clip(0, most), "(...)", tuple(batch))

    bounds = None
    if lengths is not None or history_lengths is not None:
        end = count("lengths", lengths, steps)
        bounds = jnp.stack([past - count("history_lengths", history_lengths, past), past + end, end], axis=-1)
    noise = None if key is None else make_noise(key, rate, dtype)
    # Without channels there is nothing for a kernel to compute.
    return apply(op, implementation if channels else "reference", (x, weights), Constants(bounds, noise)).astype(given)
