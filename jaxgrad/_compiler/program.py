"""A step as a flat list of calls on arrays."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jax.extend.source_info_util import user_context

from jaxgrad._compiler import jaxprs

RULES = ("custom_jvp_call", "custom_vjp_call")
_INLINED = {"jit": "jaxpr", "closed_call": "call_jaxpr", "remat2": "jaxpr"}


@dataclasses.dataclass(eq=False)
class Value:
    aval: Any
    known: Any = None  # the array, for a literal or a constant of the jaxpr
    maker: "Call | None" = None

    def __repr__(self) -> str:
        return f"{self.maker.name if self.maker else 'given'} {self.aval.str_short(True)}"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def dtype(self) -> Any:
        return self.aval.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_literal(self) -> bool:
        return self.known is not None and self.size == 1 and not isinstance(self.known, jax.core.Tracer)


@dataclasses.dataclass(eq=False)
class Call:
    equation: JaxprEqn
    inputs: tuple[Value, ...]
    origin: JaxprEqn  # that has the user's line
    outputs: tuple[Value, ...] = ()

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def options(self) -> dict[str, Any]:
        return self.equation.params

    def __str__(self) -> str:
        name = self.options["call_jaxpr"].jaxpr.debug_info.func_name if self.name in RULES else self.name
        return f"`{name}` at {jaxprs.user_line(self.origin)}"


class Unfit(Exception):
    """Why a step cannot be compiled, in words for its author."""


class Program:
    """Inlines jaxprs, and keeps one of any calls that are alike. A value leads back to its calls through `maker`."""

    def __init__(self, keeps_rules: bool = True) -> None:
        self._inlined = _INLINED if keeps_rules else _INLINED | dict.fromkeys(RULES, "call_jaxpr")
        self._made: dict[Any, Call] = {}

    def inline(self, jaxpr: Any, arguments: Sequence[Value], origin: JaxprEqn | None = None) -> list[Value]:
        jaxpr = jaxprs.closed(jaxpr)
        values = {var: Value(var.aval, x) for var, x in zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True)}
        values |= zip(jaxpr.jaxpr.invars, arguments, strict=True)

        def read(atom: Any) -> Value:
            return Value(atom.aval, atom.val) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            outputs = self.call(equation, [read(atom) for atom in equation.invars], origin)
            values |= zip(equation.outvars, outputs, strict=True)
        return [read(atom) for atom in jaxpr.jaxpr.outvars]

    def trace(self, f: Callable[..., Any], arguments: Sequence[Value], origin: JaxprEqn) -> list[Value]:
        return self.inline(jax.make_jaxpr(f)(*(x.aval for x in arguments)), arguments, origin)

    def call(self, equation: JaxprEqn, inputs: Sequence[Value], origin: JaxprEqn | None) -> Sequence[Value]:
        name = equation.primitive.name
        if name in self._inlined:
            inner = jaxprs.closed(equation.params[self._inlined[name]])
            return self.inline(inner, inputs, origin or (equation if jaxprs.is_jaxs_own(inner) else None))
        if name == "reduce_sum" and not equation.params["axes"]:  # which JAX's derivatives make under a mesh
            return inputs
        call = Call(equation, tuple(inputs), origin or equation)
        call.outputs = tuple(Value(var.aval, maker=call) for var in equation.outvars)
        if name in RULES:  # each call applies its rule to a cotangent of its own
            return call.outputs
        operands = (((x.aval, np.asarray(x.known).tobytes()) if _is_number(x) else x) for x in inputs)
        return self._made.setdefault((name, *operands, *equation.params.items()), call).outputs


def _is_number(x: Value) -> bool:
    return x.is_literal and not jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended)


def calls_behind(results: Iterable[Value], given: Callable[[Value], bool] = lambda _: False) -> list[Call]:
    """Those that the results need, back to what is given, in an order that they can run in."""
    order: dict[Call, None] = {}
    stack = [(x, False) for x in reversed(list(results))]
    while stack:
        x, is_ready = stack.pop()
        if x.maker is None or x.maker in order or given(x):
            continue
        if is_ready:
            order[x.maker] = None
        else:
            stack += [(x, True), *((y, False) for y in reversed(x.maker.inputs))]
    return list(order)


def downstream(calls: Iterable[Call], sources: Iterable[Value]) -> set[Value]:
    """The sources, and every value that depends on one."""
    reached = set(sources)
    for call in calls:
        if not reached.isdisjoint(call.inputs):
            reached.update(call.outputs)
    return reached


# From a call, its new inputs, and what gives any value's new form, to its new outputs, or `None` to keep it.
Rewrite = Callable[[Call, Sequence[Value], Callable[[Value], Value]], Sequence[Value] | None]


def rewritten(program: Program, results: list[Value], rewrite: Rewrite) -> list[Value]:
    new: dict[Value, Value] = {}

    def renew(x: Value) -> Value:
        for call in calls_behind([x], new.__contains__):
            inputs = [new.get(y, y) for y in call.inputs]
            outputs = rewrite(call, inputs, renew)
            if outputs is None:
                outputs = (
                    call.outputs if inputs == list(call.inputs) else program.call(call.equation, inputs, call.origin)
                )
            new.update(zip(call.outputs, outputs, strict=True))
        return new.get(x, x)

    return [renew(x) for x in results]


def evaluate(results: Sequence[Value], given: Mapping[Value, Any]) -> list[Any]:
    arrays = dict(given)

    def read(x: Value) -> Any:
        return arrays.get(x, x.known)

    for call in calls_behind(results, given.__contains__):
        with user_context(call.origin.source_info.traceback):
            outputs = jaxprs.bind(call.equation, [read(x) for x in call.inputs])
        arrays |= {y: array for y, array in zip(call.outputs, outputs, strict=True) if y not in given}
    return [read(x) for x in results]
