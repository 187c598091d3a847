"""The parts of a step that XLA runs for all steps at once, before and after the kernel."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxgrad._compiler.core import Core
from jaxgrad._compiler.jaxprs import Loop
from jaxgrad._compiler.program import Value, calls_behind, evaluate

Arrays = dict[Value, Any]
# From the sources (stacked over time where they vary) and the starts, to the final states and the stacked outputs.
RunCore = Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]


def run_around(core: Core, loop: Loop, operands: Sequence[Any], run_core: RunCore) -> list[Any]:
    """What `loop.run` gives."""
    split, (constants, initial, xs) = core.split, loop.split(operands)
    fixed, carries = dict(zip(split.constants, constants, strict=True)), dict(zip(split.carries, initial, strict=True))
    stacked = dict(zip(split.xs, xs, strict=True))
    finals, counts = _run_counters(core, loop, fixed, carries, stacked)

    # In one go, so that a custom rule is called once, and gets its whole cotangent.
    after = calls_behind(split.ys, lambda x: x in core.outputs or x not in split.on_state)
    needed = [*core.sources, *core.operands, *split.ys, *(x for call in after for x in call.inputs)]
    needed = [x for x in dict.fromkeys(needed) if x not in split.on_state]
    fixed |= _evaluated([x for x in needed if x not in split.varying], fixed)
    stacked = _for_all_steps([x for x in needed if x in split.varying], fixed, stacked | counts, loop.length)

    first = {x: array[-loop.reverse] for x, array in stacked.items()}
    starts = _evaluated([slot.start[0] for slot in core.slots], fixed | first | carries)
    states, outputs = run_core({x: (fixed | stacked)[x] for x in core.operands}, starts)
    ys = _for_all_steps(split.ys, fixed, stacked | outputs, loop.length)
    results = [*((finals | states)[x] for x in split.carries), *(ys[y] for y in split.ys)]
    return list(map(_typed_as, loop.body.out_avals, results))


def _evaluated(results: Sequence[Value], given: Mapping[Value, Any]) -> Arrays:
    return dict(zip(results, evaluate(results, given), strict=True))


def _for_all_steps(results: Sequence[Value], fixed: Arrays, stacked: Arrays, steps: int) -> Arrays:
    def one_step(arrays: list[Any]) -> list[Any]:
        return [jnp.asarray(y) for y in evaluate(results, fixed | dict(zip(stacked, arrays, strict=True)))]

    return dict(zip(results, jax.vmap(one_step, axis_size=steps)(list(stacked.values())), strict=True))


def _typed_as(aval: Any, x: jax.Array) -> jax.Array:
    """A type is weak just where `lax.scan`'s is."""
    if aval.weak_type == jax.typeof(x).weak_type:
        return x
    return jax.lax.convert_element_type_p.bind(x, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None)


def _run_counters(core: Core, loop: Loop, fixed: Arrays, carries: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
    """The carries that no state feeds: their last values, and those that each step starts from."""
    split, finals, counts, chained = core.split, {}, {}, {}
    for carry, following in ((split.carries[i], split.nexts[i]) for i in split.counters):
        call = following.maker
        others = [x for x in call.inputs if x is not carry] if call and call.name == "add" else []
        if len(others) == 1 and others[0] not in split.varying:
            (stride,), taken = evaluate(others, fixed), jnp.arange(loop.length + 1).astype(carry.dtype)
            values = carries[carry] + stride * taken.reshape(-1, *[1] * len(carry.shape))
            finals[carry], counts[carry] = values[-1], values[:-1][:: -1 if loop.reverse else 1]
        else:
            chained[carry] = following
    if not chained:
        return finals, counts
    stacked = xs | counts

    def step(own: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
        return evaluate(list(chained.values()), fixed | dict(zip([*chained, *stacked], own + x, strict=True))), own

    initial = [carries[carry] for carry in chained]
    last, each = jax.lax.scan(step, initial, list(stacked.values()), loop.length, loop.reverse, unroll=8)
    return finals | dict(zip(chained, last, strict=True)), counts | dict(zip(chained, each, strict=True))
