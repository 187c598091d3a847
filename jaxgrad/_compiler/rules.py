"""Calls with a custom derivative. A rule was traced for the call's own shapes, so it is kept as calls on arrays."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxgrad._compiler import jaxprs
from jaxgrad._compiler.program import Call, Program, Unfit, Value, calls_behind, downstream
from jaxgrad._compiler.scalars import IDENTITIES, is_elementwise

RESHAPES = ("reshape", "squeeze", "transpose", "broadcast_in_dim")
CUTS = ("slice", "split", "concatenate", "stack", "unstack")


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    call: Call
    inputs: list[Value]
    plain: list[Value]  # the results where nothing is differentiated
    forward: list[Value]  # and where something is
    cotangents: dict[int, Value]  # of the float results
    gradients: dict[int, Value]  # of the float inputs
    summed: set[Value]  # the values that follow a sum over what an input was broadcast along

    def __repr__(self) -> str:
        return str(self.call)

    @property
    def calls(self) -> list[Call]:
        return calls_behind([*self.plain, *self.forward, *self.gradients.values()])


def trace_rule(call: Call) -> Rule:
    if call.options.get("num_consts"):
        raise Unfit(f"{call} has a custom derivative and closes over an array. Pass the array as an argument")
    varied = [i for i, x in enumerate(call.inputs) if _is_float(x) and not x.is_literal]
    floats = [i for i, y in enumerate(call.outputs) if _is_float(y)]

    def both_ways(*arrays: jax.Array) -> Sequence[jax.Array]:
        arguments, cotangents = arrays[: len(call.inputs)], arrays[len(call.inputs) :]

        def run(given: dict[int, jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
            results = jaxprs.bind(call.equation, [given.get(i, x) for i, x in enumerate(arguments)])
            return [results[i] for i in floats], results

        _, pullback, results = jax.vjp(run, {i: arguments[i] for i in varied}, has_aux=True)
        return [*results, *pullback(list(cotangents))[0].values()]

    program, inputs = Program(keeps_rules=False), [Value(x.aval) for x in call.inputs]
    cotangents = {i: Value(call.outputs[i].aval) for i in floats}
    try:
        results = program.trace(both_ways, [*inputs, *cotangents.values()], call.origin)
    except Exception as error:  # the user's rule may raise anything, and `lax.scan` would call it only under `grad`
        raise Unfit(f"the custom derivative of {call} raises {type(error).__name__}") from error
    plain, count = list(program.call(call.equation, inputs, call.origin)), len(call.outputs)
    rule = Rule(
        call, inputs, plain, results[:count], cotangents, dict(zip(varied, results[count:], strict=True)), set()
    )
    _check_calls(rule)
    return rule


def _is_float(x: Value) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _check_calls(rule: Rule) -> None:
    """Each unit keeps its own term of a sum of cotangents, which is right as long as all that follows is linear."""
    on_cotangent = downstream(rule.calls, rule.cotangents.values())
    for call in rule.calls:
        is_summed = [x in rule.summed for x in call.inputs]
        if call.name == "reduce_sum" and call.inputs[0] in on_cotangent:
            fits = True
        elif any(is_summed):
            keeps_size = call.inputs[0].size == call.outputs[0].size
            fits = (
                (call.name in (*RESHAPES, *IDENTITIES, "convert_element_type", "neg") and keeps_size)
                or (call.name in ("add", "add_any", "sub") and all(is_summed))
                or (call.name == "mul" and not all(is_summed))
                or (call.name == "div" and not is_summed[1])
            )
        else:
            fits = is_elementwise(call) or call.name in (*RESHAPES, *CUTS)
        if not fits or any(x.known is not None and not x.is_literal for x in call.inputs):
            raise Unfit(
                f"{rule.call} has a custom derivative, and uses `{call.name}` on more than single units. "
                "Give the rule to just the elementwise part"
            )
        if call.name == "reduce_sum" or any(is_summed):
            rule.summed.update(call.outputs)
