"""Runs the layers of a one-way stack side by side.

A small layer leaves most of a GPU idle, and needs only the steps that the one below has finished. So time is cut into
chunks, and in wave w, layer l takes chunk w - l. The layers of a wave are one call under `vmap`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgrad._arrays import is_symbolic, pad_axis, round_up, usual_promotion, wide
from jaxgrad._ffi import devices
from jaxgrad._ffi.rnn import pad_weights
from jaxgrad._ffi.rnn_sweeps import HIDDEN_MULTIPLE, sweeps_microseconds
from jaxgrad._transforms.folding import call_foldable
from jaxgrad._transforms.implementation import Implementation
from jaxgrad.ops.dropout import dropout
from jaxgrad.ops.rnn_layer import run_layer
from jaxgrad.reference.cells import Cell
from jaxgrad.types import RNNWeights

_LEAST_STEPS = 32
_MOST_CHUNKS = 6  # more gain little, and each takes time to compile
_WAVE_MICROSECONDS = 35  # for XLA's small kernels around the sweeps
_LEAST_GAIN, _COST_OF_PADDING = 1.1, 1.05


class _Stack(NamedTuple):
    """All but the layers lead with the batch axes."""

    layers: Any
    x: Any
    states: Any
    controls: Any  # any of lengths, mask and resets, by name
    factors: Any  # of the dropout before each layer but the first, or none


def should_overlap(cell: Cell, x: Any, layers: Sequence[Any], states: Sequence[Any]) -> bool:
    """Whether the layers are alike but for the first one's input, and gain on this machine's GPU. Checks nothing."""
    if len(layers) < 2 or not devices.cuda_devices() or devices.obstacle("cuda"):
        return False
    if not all(isinstance(w, RNNWeights) and w.projection is None for w in layers):
        return False
    arrays = [x, *(matrix for w in layers for matrix in (w.kernel, w.recurrent_kernel))]
    if not all(getattr(a, "ndim", 0) >= 2 for a in arrays):
        return False
    arrays = jax.tree.leaves((x, layers, states))
    if not all(hasattr(a, "dtype") for a in arrays) or is_symbolic(arrays):
        return False
    if x.shape[-2] < _LEAST_STEPS or any(jax.typeof(a).sharding.mesh.explicit_axes for a in arrays):
        return False
    forms = [(w.kernel.dtype, jax.tree.map(lambda a: (a.shape, a.dtype), w._replace(kernel=None))) for w in layers]
    return all(form == forms[0] for form in forms) and choose_chunks(cell, x, layers) > 1


def choose_chunks(cell: Cell, x: Any, layers: Sequence[Any]) -> int:
    """By the planner's estimates. One chunk is no overlap."""
    (*batch, steps, features), hidden = x.shape, len(layers[0].recurrent_kernel)
    if features > 2 * hidden or x.size == 0:  # every layer gets the widest input
        return 1
    element_bytes = max(x.dtype.itemsize, layers[0].recurrent_kernel.dtype.itemsize)
    sweeps = functools.partial(sweeps_microseconds, cell, element_bytes, math.prod(batch), hidden)

    def time(chunks: int) -> float:
        total = sum(sweeps(len(wave), -(-steps // chunks)) + _WAVE_MICROSECONDS for wave in _waves(chunks, len(layers)))
        return total * (_COST_OF_PADDING if steps % chunks else 1)

    best = min(range(2, _MOST_CHUNKS + 1), key=time)
    return best if _LEAST_GAIN * time(best) < time(1) < math.inf else 1


@functools.partial(jax.jit, static_argnums=(0, 1))
@usual_promotion()
def run_overlapped(
    cell: Cell, implementation: Implementation, x: Any, layers: Any, states: Any, controls: Any, rate: Any, key: Any
) -> tuple[jax.Array, list[Any]]:
    """The last layer's output, and the final states."""
    # This also checks the arguments.
    y, finals = jax.eval_shape(
        functools.partial(_in_turn, cell, implementation), _Stack(layers, x, states, controls, [])
    )
    real = wide(y.dtype)

    def start(given: Any, final: Any) -> Any:
        parts = jax.tree.map(lambda _: 0, final) if given is None else given
        return jax.tree.map(lambda part, like: jnp.broadcast_to(part, like.shape).astype(real), parts, final)

    def factor(i: int) -> jax.Array:
        return dropout(jnp.ones(y.shape, real), rate, jax.random.fold_in(key, i), implementation=implementation)

    stack = _Stack(
        layers,
        x.astype(y.dtype),
        list(map(start, states, finals)),
        {name: jnp.broadcast_to(value, x.shape[: -2 if name == "lengths" else -1]) for name, value in controls.items()},
        [] if key is None else list(map(factor, range(1, len(layers)))),
    )
    # Under `vmap`, the chunks are chosen again, for the whole batch.
    is_data = _Stack(layers=False, x=True, states=True, controls=True, factors=True)
    output, ends = call_foldable(functools.partial(_in_waves, cell, implementation), (stack,), (is_data,))
    return output, jax.tree.map(lambda part, like: part.astype(like.dtype), ends, finals)


def _waves(chunks: int, count: int) -> list[range]:
    """The layers that have a chunk in each."""
    return [range(max(wave - chunks + 1, 0), min(wave + 1, count)) for wave in range(chunks + count - 1)]


def _one_layer(cell: Cell, implementation: Implementation, x: Any, weights: Any, state: Any, controls: Any) -> Any:
    (y,), (final,) = run_layer(cell, x, [weights], [state], implementation=implementation, **controls)
    return y, final


def _in_turn(cell: Cell, implementation: Implementation, stack: _Stack) -> tuple[jax.Array, list[Any]]:
    x, finals = stack.x, []
    for i, (weights, state) in enumerate(zip(stack.layers, stack.states, strict=True)):
        x = _dropped(x, stack.factors[i - 1]) if i and stack.factors else x
        x, final = _one_layer(cell, implementation, x, weights, state, stack.controls)
        finals.append(final)
    return x, finals


def _in_waves(cell: Cell, implementation: Implementation, stack: _Stack) -> tuple[jax.Array, list[Any]]:
    layers, x, states, controls, factors = stack
    if (chunks := choose_chunks(cell, x, layers)) == 1:
        return _in_turn(cell, implementation, stack)
    (steps, features), hidden, time = x.shape[-2:], len(layers[0].recurrent_kernel), x.ndim - 2
    length, padded = -(-steps // chunks), round_up(hidden, HIDDEN_MULTIPLE)
    width = max(features, padded)

    def cut(rows: jax.Array) -> list[jax.Array]:
        return jnp.split(pad_axis(rows, time, chunks * length), chunks, time)

    pieces = {name: cut(value) for name, value in controls.items() if name != "lengths"}
    if "lengths" in controls or steps % chunks:
        lengths = controls.get("lengths", jnp.full(x.shape[:-2], steps)).clip(0, steps)
        pieces["lengths"] = [lengths - chunk * length for chunk in range(chunks)]
    # Padded once for all waves, and wide, so that their gradients add up in float32.
    widened = jax.tree.map(lambda w: w.astype(wide(x.dtype)), layers)
    weights = _stacked([pad_weights(cell, layer, width, padded) for layer in widened])
    states = jax.tree.map(lambda part: pad_axis(part, -1, padded), states)
    factors = [cut(pad_axis(factor, -1, padded)) for factor in factors]
    inputs = [cut(x), *([] for _ in layers)]

    for wave, active in enumerate(_waves(chunks, len(layers))):
        ys, finals = jax.vmap(functools.partial(_one_layer, cell, implementation))(
            jnp.stack([pad_axis(inputs[i][wave - i], -1, width) for i in active]),
            jax.tree.map(lambda w, own=active: w[own.start : own.stop].astype(x.dtype), weights),
            _stacked([states[i] for i in active]),
            {name: jnp.stack([piece[wave - i] for i in active]) for name, piece in pieces.items()},
        )
        for place, (i, y) in enumerate(zip(active, jnp.unstack(ys), strict=True)):
            states[i] = jax.tree.map(lambda parts, place=place: parts[place], finals)
            inputs[i + 1].append(_dropped(y, factors[i][wave - i]) if i < len(factors) else y)
    y = jnp.concatenate(inputs[-1], time)
    return y[..., :steps, :hidden], jax.tree.map(lambda part: part[..., :hidden], states)


def _dropped(x: jax.Array, factor: jax.Array) -> jax.Array:
    return jnp.where(factor == 0, 0, x * factor).astype(x.dtype)


def _stacked(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)
