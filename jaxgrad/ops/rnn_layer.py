"""What the recurrent ops share: checks, types and broadcasting, for one layer in one or both directions."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxgrad._arrays import wide
from jaxgrad._checks import Checks
from jaxgrad._ffi.rnn import Constants, Inputs, Recurrent, force_schedule
from jaxgrad._transforms.explicit_axes import explicit_spec, jit_op
from jaxgrad._transforms.implementation import Implementation
from jaxgrad._transforms.operation import apply
from jaxgrad.ops.rnn_projection import projected_lstm
from jaxgrad.reference.cells import Cell, Spiking, State
from jaxgrad.reference.rnn import Controls
from jaxgrad.types import RNNWeights


def run_layer(
    cell: Cell,
    x: Any,
    directions: Sequence[Any],
    states: Sequence[Any],
    *,
    lengths: Any = None,
    mask: Any = None,
    resets: Any = None,
    reverse: bool = False,
    zoneout_mask: Any = None,
    implementation: Implementation = None,
    thresholds: Sequence[Any] = (None, None),
    spiking: Spiking | None = None,
) -> tuple[State, tuple[Any, ...]]:
    """Returns the cell's outputs, with the directions concatenated, and each direction's final state."""
    check = Checks(cell.op)
    check.implementation(implementation)
    controls = Controls(
        check.lengths("lengths", lengths),
        check.optional("resets", resets),
        check.optional("zoneout_mask", zoneout_mask),
        check.optional("mask", mask),
    )
    return _run_layer(
        Recurrent(cell, check.flag("reverse", reverse), force_schedule.value),
        implementation,
        check.array("x", x),
        tuple(_weights_as_arrays(check, weights) for weights in directions),
        tuple(_state_as_arrays(check, cell, state) for state in states),
        tuple(thresholds[: len(directions)]),
        Constants(controls, spiking),
    )


def _weights_as_arrays(check: Checks, weights: Any) -> RNNWeights:
    if not isinstance(weights, RNNWeights):
        raise check.error("weights", "an RNNWeights", type(weights).__name__, TypeError)
    convert = (check.array, check.array, check.optional, check.optional, check.optional)
    return RNNWeights(*(f(f"weights.{name}", w) for f, name, w in zip(convert, weights._fields, weights, strict=True)))


def _state_as_arrays(check: Checks, cell: Cell, state: Any) -> State | None:
    if state is None:
        return None
    if cell.state_type is None:
        if isinstance(state, tuple):
            raise check.error("state", "one array", type(state).__name__, TypeError)
        return (check.array("state", state),)
    kind = cell.state_type
    if not isinstance(state, kind):
        needed = f"an {kind.__name__}({', '.join(kind._fields)}), since frameworks order these differently"
        raise check.error("state", needed, type(state).__name__, TypeError)
    return tuple(check.array(f"state.{name}", part) for name, part in state._asdict().items())


@jit_op(lambda op, x, *_: (PartitionSpec(*explicit_spec(x)[:-1]), PartitionSpec(*explicit_spec(x)[:-2])))
def _run_layer(
    op: Recurrent,
    implementation: Implementation,
    x: jax.Array,
    directions: tuple[RNNWeights, ...],
    given: tuple[State | None, ...],
    thresholds: tuple[jax.Array | None, ...],
    constants: Constants,
) -> tuple[State, tuple[Any, ...]]:
    check = Checks(op.name)
    check.rank("x", x, 2, "(..., time, input)")
    dtype = check.promoted("x and weights", x, directions)
    x, directions = jax.tree.map(lambda a: a.astype(dtype), (x, directions))
    widths = [_state_widths(check, op.cell, weights, x.shape[-1]) for weights in directions]
    states = tuple(_initial_state(check, op.cell, *pair, x) for pair in zip(given, widths, strict=True))
    for threshold, width in zip(thresholds, widths, strict=True):
        if threshold is not None:
            check.real("threshold", threshold)
            check.shape("threshold", threshold, "(hidden,)", width[:1])
    thresholds, spiking = jax.tree.map(lambda a: a.astype(wide(dtype)), (thresholds, constants.spiking))

    def run(op: Recurrent, chosen: slice) -> tuple[State, tuple[State, ...]]:
        inputs = Inputs(x, directions[chosen], states[chosen], thresholds[chosen])
        controls = _checked_controls(check, constants.controls, x, widths[chosen][0][0])
        if inputs.weights[0].projection is not None and implementation != "reference":
            return projected_lstm(op, implementation, inputs, controls)
        # Without hidden units there is nothing for a kernel to compute.
        return apply(op, implementation if widths[chosen][0][0] else "reference", inputs, Constants(controls, spiking))

    if len(directions) == 1 or (widths[0] == widths[1] and all(w.projection is None for w in directions)):
        outputs, finals = run(op, slice(None))
    else:
        ahead, back = run(op, slice(1)), run(dataclasses.replace(op, reverse=not op.reverse), slice(1, 2))
        outputs, finals = (jnp.concatenate(ahead[0] + back[0], axis=-1),), ahead[1] + back[1]
    return outputs, tuple(_as_given(op.cell, *pair) for pair in zip(finals, given, strict=True))


def _state_widths(check: Checks, cell: Cell, weights: RNNWeights, features: int) -> tuple[int, ...]:
    """Checks the weights, and returns the width of each part of the state."""
    gates, recurrent, projection = cell.gates, weights.recurrent_kernel, weights.projection
    columns = "hidden" if gates == 1 else f"{gates} * hidden"
    if projection is not None and not cell.can_project:
        raise check.error("weights.projection", "None (only the LSTM has one)", f"shape {projection.shape}")
    if projection is not None and projection.ndim != 2:
        raise check.error("weights.projection", "shape (hidden, projected)", projection.shape)
    if recurrent.ndim != 2:
        raise check.error("weights.recurrent_kernel", f"shape (hidden, {columns})", recurrent.shape)

    hidden, fed_back = (len(recurrent),) * 2 if projection is None else projection.shape
    rows = "hidden" if projection is None else "projected"
    source = "" if projection is None else f" to match weights.projection {projection.shape},"
    check.shape("weights.recurrent_kernel", recurrent, f"({rows}, {columns}){source}", (fed_back, gates * hidden))
    check.shape("weights.kernel", weights.kernel, f"(x's last axis, {columns})", (features, gates * hidden))
    for name in ("bias", "recurrent_bias"):
        if (bias := getattr(weights, name)) is not None:
            check.shape(f"weights.{name}", bias, f"({columns},)", (gates * hidden,))
    return (fed_back, *[hidden] * (len(cell.state_names) - 1))


def _initial_state(check: Checks, cell: Cell, given: State | None, widths: tuple[int, ...], x: jax.Array) -> State:
    if given is None:
        return tuple(jnp.zeros((*x.shape[:-2], width), wide(x.dtype)) for width in widths)
    names = cell.state_names
    for name, part in zip(names, given, strict=True):
        check.floating(name, part)
    return tuple(
        check.broadcast(name, part.astype(wide(x.dtype)), "(..., hidden)", (*x.shape[:-2], width), exact=1)
        for name, part, width in zip(names, given, widths, strict=True)
    )


def _as_given(cell: Cell, final: State, given: State | None) -> Any:
    return cell.as_state([part.astype(like.dtype) for part, like in zip(final, given or final, strict=True)])


def _checked_controls(check: Checks, controls: Controls, x: jax.Array, width: int) -> Controls:
    def flags(name: str, value: jax.Array | None) -> jax.Array | None:
        return (
            None if value is None else check.broadcast(name, value.astype(bool), "(..., time)", x.shape[:-1], exact=1)
        )

    lengths, resets, zoneout, mask = controls
    if lengths is not None:
        lengths = check.broadcast("lengths", lengths, "(...)", x.shape[:-2])
    if zoneout is not None:
        check.real("zoneout_mask", zoneout)
        zoneout = check.broadcast(
            "zoneout_mask", zoneout.astype(wide(x.dtype)), "(..., time, hidden)", (*x.shape[:-1], width)
        )
    return Controls(lengths, flags("resets", resets), zoneout, flags("mask", mask))
