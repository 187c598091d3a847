"""The loop over a stack's layers, which `stacked` and the layer classes share."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxgrad._checks import Checks
from jaxgrad._transforms.implementation import resolve
from jaxgrad.ops.dropout import active_rate, dropout
from jaxgrad.ops.rnn_layer import run_layer
from jaxgrad.ops.rnn_overlap import run_overlapped, should_overlap
from jaxgrad.reference.cells import Cell
from jaxgrad.types import RNNWeights


def run_stack(
    check: Checks,
    cell: Cell,
    x: Any,
    layers: Any,
    states: Any,
    rate: Any,
    key: Any,
    options: dict[str, Any],
    own_options: Callable[[int, Any], dict[str, Any]] | None = None,
) -> tuple[list[Any], Any]:
    """Returns each layer's outputs, or just the last's if they overlap, and the final states.

    `options` are those of `run_layer`, and `own_options` gives more from a layer's index and input.
    """
    if type(layers) not in (list, tuple) or not layers:
        raise check.error(
            "layers", "a non-empty list of RNNWeights or of pairs of them", type(layers).__name__, TypeError
        )
    is_list = type(states) in (list, tuple)
    if states is not None and (not is_list or len(states) != len(layers)):
        got = f"{len(states)} of them" if is_list else type(states).__name__
        raise check.error("states", f"a list with an entry for each of the {len(layers)} layers", got)
    rate, key = active_rate(check, "dropout_rate", rate, key, applies=len(layers) > 1)

    implementation, given = options.get("implementation"), states or [None] * len(layers)
    # A list or a tuple as the caller's is, so that the result can be a `scan` carry.
    as_given = type(layers if states is None else states)

    is_plain = not own_options and options.get("zoneout_mask") is None and options.get("reverse", False) is False
    if is_plain and resolve(implementation) in (None, "kernel") and should_overlap(cell, x, layers, given):
        check = Checks(cell.op)
        convert = {"lengths": check.lengths, "mask": check.optional, "resets": check.optional}
        controls = {name: f(name, options[name]) for name, f in convert.items() if options.get(name) is not None}
        y, finals = run_overlapped(cell, implementation, x, list(layers), list(given), controls, rate, key)
        return [(y,)], as_given(finals)

    outputs, finals = [], []
    for i, (layer, state) in enumerate(zip(layers, given, strict=True)):
        if i > 0 and key is not None:
            x = dropout(x, rate, jax.random.fold_in(key, i), implementation=implementation)
        own = options | (own_options(i, x) if own_options else {})
        if isinstance(layer, RNNWeights):
            output, (final,) = run_layer(cell, x, [layer], [state], **own)
        else:
            pair = (None, None) if state is None else _pair(check, f"states[{i}]", state)
            output, final = run_layer(cell, x, _pair(check, f"layers[{i}]", layer), pair, **own)
            final = type(layer if state is None else state)(final)
        x = output[0]
        outputs.append(output)
        finals.append(final)
    return outputs, as_given(finals)


def _pair(check: Checks, name: str, value: Any) -> Sequence[Any]:
    if type(value) not in (tuple, list) or len(value) != 2:
        raise check.error(name, "a (forward, backward) pair", type(value).__name__, TypeError)
    return value
