"""Dynamic and lightweight convolutions (Wu et al., "Pay Less Attention", ICLR 2019)."""

import numbers
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxgrad._arrays import roomy
from jaxgrad._checks import Checks
from jaxgrad._ffi.conv import Convolution
from jaxgrad._transforms.explicit_axes import explicit_spec, jit_op
from jaxgrad._transforms.implementation import Implementation
from jaxgrad._transforms.operation import apply
from jaxgrad.ops.dropout import active_rate
from jaxgrad.reference.conv import Constants, Inputs, Options
from jaxgrad.reference.dropout import make_noise

Padding = int | Literal["causal", "same"]
Activation = Literal["silu"] | None
ACTIVATIONS = (None, "silu")


def dynamic_conv(
    x: ArrayLike,
    weights: ArrayLike,
    *,
    basis: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    activation: Activation = None,
    residual: bool = False,
    padding: Padding = "causal",
    softmax: bool = True,
    renormalize: bool = False,
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    history: ArrayLike | None = None,
    history_lengths: ArrayLike | None = None,
    dropout_rate: ArrayLike = 0.0,
    key: jax.Array | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """A depthwise convolution with a filter of its own for each step and head. The same inputs give the same bits.

    With `w = dropout(softmax(weights))`, and `x` zero outside the sequence::

        z[t, c] = bias[c] + sum(w[t, c // (channels // heads), k] * x[t + k - padding, c] for k in range(taps))
        y[t, c] = activation(z[t, c]) + residual * x[t, c]

    Args:
        x: `[..., time, channels]`.
        weights: `[..., time, heads, taps]`. The heads divide the channels.
        basis: `[rank, heads, taps]`. `weights` is then `[..., time, rank]`, and `weights @ basis` takes its place.
        bias: `[channels]`.
        activation: `None` or `"silu"`.
        residual: whether to add `x`, after the activation.
        padding: the zeros on the left, from 0 to `taps - 1`. `"causal"` is `taps - 1`; `"same"` is `(taps - 1) // 2`.
        softmax: normalise each filter over its taps.
        renormalize: the softmax covers only the taps that land on real steps of their own sequence.
        lengths: `[...]`. Steps from the length on are never read, and put out 0.
        resets: `[..., time]`, true at the first step of each packed sequence. No tap crosses such a cut.
        history: `[..., taps - 1, channels]`, the inputs before step 0, for causal streaming. It gets a gradient.
        history_lengths: `[...]`, how many of the history's last steps are real. `renormalize` needs it.
        dropout_rate: of the filters' taps, with the mask that `dropout` gives an array of the filters' shape.
        key: needed if that dropout is active.
        implementation: `"kernel"`, `"reference"` (plain JAX), or `None` for the best on the platform.
    """
    arrays = _Arrays(x, weights, basis, bias, lengths, resets, history, history_lengths)
    options = (activation, residual, padding, softmax, renormalize, dropout_rate, key, implementation)
    return _convolution(Checks("dynamic_conv"), arrays, *options)


def lightweight_conv(
    x: ArrayLike,
    weights: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    activation: Activation = None,
    residual: bool = False,
    padding: Padding = "causal",
    softmax: bool = True,
    renormalize: bool = False,
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    history: ArrayLike | None = None,
    history_lengths: ArrayLike | None = None,
    dropout_rate: ArrayLike = 0.0,
    key: jax.Array | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`dynamic_conv` with one filter for each head, `weights` of `[heads, taps]`, used at every step."""
    arrays = _Arrays(x, weights, None, bias, lengths, resets, history, history_lengths)
    options = (activation, residual, padding, softmax, renormalize, dropout_rate, key, implementation)
    return _convolution(Checks("lightweight_conv"), arrays, *options)


def left_padding(check: Checks, padding: Any, taps: int) -> int:
    if isinstance(padding, str) and padding in ("causal", "same"):
        return taps - 1 if padding == "causal" else (taps - 1) // 2
    if not isinstance(padding, numbers.Integral) or isinstance(padding, bool) or not 0 <= int(padding) < taps:
        raise check.error("padding", f"'causal', 'same' or an integer from 0 to {taps - 1}", repr(padding))
    return int(padding)


class _Arrays(NamedTuple):
    x: Any
    weights: Any
    basis: Any
    bias: Any
    lengths: Any
    resets: Any
    history: Any
    history_lengths: Any


def _convolution(
    check: Checks,
    arrays: _Arrays,
    activation: Activation,
    residual: bool,
    padding: Any,
    softmax: bool,
    renormalize: bool,
    dropout_rate: Any,
    key: Any,
    implementation: Implementation,
) -> jax.Array:
    check.implementation(implementation)
    check.choice("activation", activation, ACTIVATIONS)
    convert = {"x": check.array, "weights": check.array, "lengths": check.lengths, "history_lengths": check.lengths}
    arrays = _Arrays(*(convert.get(name, check.optional)(name, value) for name, value in arrays._asdict().items()))
    check.rank("x", arrays.x, 2, "(..., time, channels)")
    shape, has_history = _filters_shape(check, arrays), arrays.history is not None

    left = left_padding(check, padding, shape[-1])
    if has_history and left != shape[-1] - 1:
        raise check.error("history", "causal padding", repr(padding))
    if not has_history and arrays.history_lengths is not None:
        raise check.error("history_lengths", "a history", None)
    if check.flag("renormalize", renormalize) and has_history and arrays.history_lengths is None:
        raise check.error("history_lengths", "a value, for renormalize to know which of the history is real", None)

    softmax, residual, left = (
        check.flag("softmax", softmax),
        check.flag("residual", residual),
        0 if has_history else left,
    )
    options = Options(arrays.x.shape[-2], left, softmax, softmax and renormalize, activation, residual, shape)
    rate, key = active_rate(check, "dropout_rate", dropout_rate, key)
    return _run(Convolution(options, drops=key is not None), implementation, *arrays, rate, key)


def _filters_shape(check: Checks, arrays: _Arrays) -> tuple[int, ...]:
    weights, basis, channels = arrays.weights, arrays.basis, arrays.x.shape[-1]
    dynamic = check.op == "dynamic_conv"
    if basis is None and (weights.ndim < 3 if dynamic else weights.ndim != 2):
        raise check.error("weights", f"shape ({'..., time, ' * dynamic}heads, taps)", weights.shape)
    if basis is not None and basis.ndim != 3:
        raise check.error("basis", "shape (rank, heads, taps)", basis.shape)
    if basis is not None and (weights.ndim < 2 or weights.shape[-1] != basis.shape[0]):
        raise check.error("weights", f"shape (..., time, rank), with the basis's rank {basis.shape[0]}", weights.shape)
    name, source = ("weights", weights) if basis is None else ("basis", basis)
    heads, taps = source.shape[-2:]
    if heads == 0 or channels % heads or taps == 0:
        raise check.error(name, f"at least one tap, and heads that divide x's {channels} channels", source.shape)
    return weights.shape if basis is None else (*weights.shape[:-1], heads, taps)


@jit_op(lambda op, x, *_: PartitionSpec(*explicit_spec(x)))
def _run(op: Convolution, implementation: Implementation, *arguments: Any) -> jax.Array:
    x, weights, basis, bias, lengths, resets, history, history_lengths, rate, key = arguments
    check, (*batch, steps, channels), (*filtered, heads, taps) = Checks(op.name), x.shape, op.options.mask_shape
    given = check.promoted("x and weights", x, weights, basis, bias)
    # Filters that are shared but differ from step to step get a gradient for each, which must last until their sum.
    is_shared = filtered != [*batch, steps] and (filtered or op.options.renormalize)
    dtype = roomy(given) if is_shared else given
    x, weights, basis, bias = jax.tree.map(lambda a: a.astype(dtype), (x, weights, basis, bias))
    if basis is not None and basis.shape[0] == 0:
        weights, basis = jnp.tensordot(weights, basis, 1), None
    if filtered:
        layout, own = ("heads, taps", (heads, taps)) if basis is None else ("rank", basis.shape[:1])
        weights = check.broadcast("weights", weights, f"(..., time, {layout})", (*batch, steps, *own), 1 + len(own))
    if bias is not None:
        check.shape("bias", bias, "(channels,)", (channels,))
    if resets is not None:
        resets = check.broadcast("resets", resets.astype(bool), "(..., time)", (*batch, steps), exact=1)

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
    constants = Constants(bounds, resets, None if key is None else make_noise(key, rate, dtype))
    # Without channels there is nothing for a kernel to compute.
    return apply(op, implementation if channels else "reference", Inputs(x, weights, bias, basis), constants).astype(
        given
    )
