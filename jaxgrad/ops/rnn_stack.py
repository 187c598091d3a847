"""The loop over a stack's layers, which `stacked` and the layer classes share."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxgrad._checks import Checks
from jaxgrad._transforms.implementation import Implementation
from jaxgrad.ops.dropout import active_rate, dropout
from jaxgrad.types import RNNWeights

# From (index, x, weights of each direction, state of each direction) to what `run_layer` gives.
RunLayer = Callable[[int, Any, Sequence[Any], Sequence[Any]], Any]


def run_stack(
    check: Checks, run: RunLayer, x: Any, layers: Any, states: Any, rate: Any, key: Any, implementation: Implementation
) -> tuple[list[Any], Any]:
    """Returns each layer's outputs, and the final states."""
    if type(layers) not in (list, tuple) or not layers:
        raise check.error(
            "layers", "a non-empty list of RNNWeights or of pairs of them", type(layers).__name__, TypeError
        )
    is_list = type(states) in (list, tuple)
    if states is not None and (not is_list or len(states) != len(layers)):
        got = f"{len(states)} of them" if is_list else type(states).__name__
        raise check.error("states", f"a list with an entry for each of the {len(layers)} layers", got)
    rate, key = active_rate(check, "dropout_rate", rate, key, applies=len(layers) > 1)

    outputs, finals = [], []
    for i, (layer, state) in enumerate(zip(layers, states or [None] * len(layers), strict=True)):
        if i > 0 and key is not None:
            x = dropout(x, rate, jax.random.fold_in(key, i), implementation=implementation)
        if isinstance(layer, RNNWeights):
            output, (final,) = run(i, x, [layer], [state])
        else:
            given = (None, None) if state is None else _pair(check, f"states[{i}]", state)
            output, final = run(i, x, _pair(check, f"layers[{i}]", layer), given)
            final = type(layer if state is None else state)(final)
        x = output[0]
        outputs.append(output)
        finals.append(final)
    # A list or a tuple as the caller's is, so that the result can be a `scan` carry.
    return outputs, type(layers if states is None else states)(finals)


def _pair(check: Checks, name: str, value: Any) -> Sequence[Any]:
    if type(value) not in (tuple, list) or len(value) != 2:
        raise check.error(name, "a (forward, backward) pair", type(value).__name__, TypeError)
    return value
