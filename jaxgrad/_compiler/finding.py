"""Finds the scans in a traced function, wherever they are nested, and runs it with something else in their place."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from jaxgrad._compiler import jaxprs

# From a `scan` that holds no other, as it is and as a loop, and its operands, to its results.
RunScan = Callable[[JaxprEqn, jaxprs.Loop, list[Any]], Sequence[Any]]

# The parameters that hold each primitive's jaxprs.
_NESTS = {
    "jit": ("jaxpr",),
    "remat2": ("jaxpr",),
    "scan": ("jaxpr",),
    "cond": ("branches",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "shard_map": ("jaxpr",),
}


def scans_in(equations: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
    """All of them, also where they are not replaced, as in a function with a custom derivative."""
    for equation in equations:
        if equation.primitive.name == "scan":
            yield equation
        if not equation.primitive.name.startswith("jaxgrad"):
            for jaxpr in jaxprs_in_params(equation.params):
                yield from scans_in(jaxpr.eqns)


def holds_scan(equation: JaxprEqn) -> bool:
    return any(scan is not equation for scan in scans_in([equation]))


def run_with(run_scan: RunScan, jaxpr: Any, *arguments: Any) -> list[Any]:
    jaxpr = jaxprs.closed(jaxpr)
    arrays = dict(zip([*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars], [*jaxpr.consts, *arguments], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else arrays[atom]

    for equation in jaxpr.eqns:
        arrays.update(
            zip(equation.outvars, _run(run_scan, equation, jaxpr.eqns, [read(x) for x in equation.invars]), strict=True)
        )
    return [read(x) for x in jaxpr.jaxpr.outvars]


def _run(run_scan: RunScan, equation: JaxprEqn, neighbours: Sequence[JaxprEqn], operands: list[Any]) -> Sequence[Any]:
    name, options = equation.primitive.name, equation.params
    if name not in _NESTS or not holds_scan(equation):
        with equation.ctx.manager:
            return (
                run_scan(equation, jaxprs.Loop.of(equation, neighbours), operands)
                if name == "scan"
                else jaxprs.bind(equation, operands)
            )
    if name == "shard_map":
        return jaxprs.shard_map_like(equation, functools.partial(run_with, run_scan, options["jaxpr"]), operands)

    def retraced(jaxpr: Any) -> Any:
        with equation.ctx.manager:
            new = jax.make_jaxpr(functools.partial(run_with, run_scan, jaxpr))(*jaxprs.closed(jaxpr).in_avals)
        return jaxprs.like_original(new, jaxpr)

    return jaxprs.bind(equation, operands, **{key: jax.tree.map(retraced, options[key]) for key in _NESTS[name]})
