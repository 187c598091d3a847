"""The recurrent ops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
from jax.typing import ArrayLike

from jaxgrad._checks import Checks
from jaxgrad._transforms.implementation import Implementation
from jaxgrad.ops.rnn_layer import run_layer
from jaxgrad.ops.rnn_stack import run_stack
from jaxgrad.reference.cells import EGRU, ELMAN, GRU, LSTM, Cell, Spiking
from jaxgrad.types import EGRUOutput, EGRUState, Layer, LSTMState, RNNWeights


def lstm(
    x: ArrayLike,
    weights: RNNWeights,
    state: LSTMState | None = None,
    *,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reverse: bool = False,
    zoneout_mask: ArrayLike | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, LSTMState]:
    """A long short-term memory layer. The same inputs give the same bits, backward too.

    With gates `i, f, g, o = split(x @ kernel + bias + h @ recurrent_kernel + recurrent_bias)`::

        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)            # then h @ projection, if there is one

    Args:
        x: `[..., time, input]`, with any number of leading axes.
        weights: the matrices and biases.
        state: `[..., hidden]` arrays, broadcast over the leading axes. `None` is zeros of at least float32.
        lengths: `[...]`. Steps from the length on are never read; they carry the state and put out 0.
        mask: `[..., time]`. A step where it is false or 0 is dead as those are, wherever it lies.
        resets: `[..., time]`, nonzero at the first step of an episode. No state crosses the cut before that step.
        reverse: run from the last live step to the first. The output stays in the input's order.
        zoneout_mask: broadcast to the output's shape. The new `h` becomes `old + mask * (new - old)`.
        implementation: `"kernel"`, `"reference"` (plain JAX), or `None` for the best on the platform.

    Returns:
        `h` after each step, `[..., time, hidden]`, and the final state in the type it was given.
    """
    options: Any = {"lengths": lengths, "mask": mask, "resets": resets, "zoneout_mask": zoneout_mask}
    (y,), (final,) = run_layer(LSTM, x, [weights], [state], reverse=reverse, implementation=implementation, **options)
    return y, final


def gru(
    x: ArrayLike,
    weights: RNNWeights,
    state: ArrayLike | None = None,
    *,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reverse: bool = False,
    zoneout_mask: ArrayLike | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """A gated recurrent unit layer. The arguments are those of `lstm`, with the array `h` as the state.

    With `p = x @ kernel + bias` and `q = h @ recurrent_kernel + recurrent_bias`, each split into `r, z, n`::

        r, z = sigmoid(p_r + q_r), sigmoid(p_z + q_z)
        h = z * h + (1 - z) * tanh(p_n + r * q_n)
    """
    options: Any = {"lengths": lengths, "mask": mask, "resets": resets, "zoneout_mask": zoneout_mask}
    (y,), (final,) = run_layer(GRU, x, [weights], [state], reverse=reverse, implementation=implementation, **options)
    return y, final


def rnn(
    x: ArrayLike,
    weights: RNNWeights,
    state: ArrayLike | None = None,
    *,
    activation: Literal["tanh", "relu"] = "tanh",
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reverse: bool = False,
    zoneout_mask: ArrayLike | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """An Elman layer: `h = activation(x @ kernel + bias + h @ recurrent_kernel + recurrent_bias)`.

    The other arguments are those of `lstm`, with the array `h` as the state.
    """
    cell = elman_cell(Checks("rnn"), activation)
    options: Any = {"lengths": lengths, "mask": mask, "resets": resets, "zoneout_mask": zoneout_mask}
    (y,), (h,) = run_layer(cell, x, [weights], [state], reverse=reverse, implementation=implementation, **options)
    return y, h


def egru(
    x: ArrayLike,
    weights: RNNWeights,
    threshold: ArrayLike,
    state: EGRUState | None = None,
    *,
    dampening: ArrayLike = 0.7,
    support: ArrayLike = 1.0,
    trace_decay: ArrayLike = 0.9,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reverse: bool = False,
    zoneout_mask: ArrayLike | None = None,
    implementation: Implementation = None,
) -> tuple[EGRUOutput, EGRUState]:
    """An event-based GRU layer (Subramoney et al., 2023), whose units speak only when they cross a threshold.

    With `c` the result of `gru`'s step from `h`, but with `q` computed from `y`, and after any zoneout::

        events = c > threshold
        y, h = events * c, c - events * threshold
        trace = trace_decay * trace + (1 - trace_decay) * y

    The derivative of `events` is taken to be `dampening * max(0, 1 - support * |c - threshold|)`.
    `threshold` is `[hidden]`, used as given. The three scalars may be traced, and get no gradient.
    The other arguments are those of `lstm`.
    """
    check = Checks("egru")
    spiking = Spiking(
        check.scalar("dampening", dampening),
        check.scalar("support", support),
        check.fraction("trace_decay", trace_decay),
    )
    outputs, (final,) = run_layer(
        EGRU,
        x,
        [weights],
        [state],
        lengths=lengths,
        mask=mask,
        resets=resets,
        reverse=reverse,
        zoneout_mask=zoneout_mask,
        implementation=implementation,
        thresholds=[check.array("threshold", threshold)],
        spiking=spiking,
    )
    return EGRUOutput(*outputs), final


def stacked(
    cell: Callable[..., Any],
    x: ArrayLike,
    layers: Sequence[Layer],
    states: Sequence[Any] | None = None,
    *,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    dropout_rate: ArrayLike = 0.0,
    key: jax.Array | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, Any]:
    """Several recurrent layers, each in one direction or both.

    Args:
        cell: `lstm`, `gru`, `rnn`, or a `functools.partial` of one that sets its options.
        x: `[..., time, input]`.
        layers: each an `RNNWeights`, or a (forward, backward) pair of them. A pair runs in one launch, and its outputs
            are concatenated.
        states: mirrors `layers`. Any part may be `None`.
        lengths: as for `lstm`.
        mask: as for `lstm`.
        resets: as for `lstm`.
        dropout_rate: of the `dropout` before each layer `i > 0`, whose key is `fold_in(key, i)`.
        key: needed if that dropout is active.
        implementation: as for `lstm`; overrides the partial's.

    Returns:
        The last layer's output, and the final states, which mirror `states`, or `layers` without it.
    """
    check = Checks("stacked")
    kind, options = _unwrap(check, cell)
    given = {"lengths": lengths, "mask": mask, "resets": resets, "implementation": implementation}
    options |= {option: value for option, value in given.items() if value is not None}
    outputs, finals = run_stack(check, kind, x, layers, states, dropout_rate, key, options)
    return outputs[-1][0], finals


def elman_cell(check: Checks, activation: Any) -> Cell:
    check.choice("activation", activation, tuple(ELMAN))
    return ELMAN[activation]


def _unwrap(check: Checks, cell: Any) -> tuple[Cell, dict[str, Any]]:
    """The op's cell, and the options that a partial sets."""
    options: dict[str, Any] = {}
    while isinstance(cell, functools.partial) and not cell.args:
        cell, options = cell.func, cell.keywords | options
    if cell not in (lstm, gru, rnn):
        raise check.error("cell", "lstm, gru, rnn or a functools.partial of one with keywords only", cell, TypeError)
    kind = elman_cell(check, options.pop("activation", "tanh")) if cell is rnn else LSTM if cell is lstm else GRU
    for option in options:
        check.choice(
            "cell's option", option, ("lengths", "mask", "resets", "reverse", "zoneout_mask", "implementation")
        )
    return kind, options
