"""The form between the passes: a graph of scalar operations on one unit."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgrad._arrays import wide

BOOL = jnp.dtype(bool)

# Each takes dozens of instructions.
LIBRARY_CALLS = {"rem": "fmod({0}, {1})", "pow": "pow({0}, {1})", "atan2": "atan2({0}, {1})"} | {
    name: name + "({0})"
    for name in "exp2 expm1 log cbrt sin cos tan asin acos atan sinh cosh asinh acosh atanh erf erfc".split()  # noqa: SIM905
}
# Operations that JAX can differentiate, by their names in `lax`, and their C++.
ARITHMETIC = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "divide({0}, {1})",
    "neg": "-{0}",
    "max": "larger({0}, {1})",
    "min": "smaller({0}, {1})",
    "clamp": "smaller(larger({0}, {1}), {2})",
    "select": "{0} ? {1} : {2}",
    "abs": "fabs({0})",
    "exp": "exponential({0})",
    "log1p": "log_of_one_plus({0})",
    "logistic": "logistic({0})",
    "sqrt": "sqrt({0})",
    "rsqrt": "inverse_root({0})",
    "tanh": "hyperbolic_tangent({0})",
} | LIBRARY_CALLS
# Operations that jump, and have no derivative. Rounding an operand can change which way they go.
DECISIONS = {
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "is_finite": "{0} - {0} == 0",
    "sign": "sign_of({0})",
    "floor": "floor({0})",
    "ceil": "ceil({0})",
    "round": "round({0})",
    "round_to_even": "rint({0})",
}
# Those, and the operations whose derivatives jump.
KINKS = (*DECISIONS, "max", "min", "clamp", "rem")
LOGIC = {"and": "{0} && {1}", "or": "{0} || {1}", "xor": "{0} != {1}", "not": "!{0}", "number": "Real({0})"}
# Besides those, and the leaves:
#   narrow, stored  the operand as a narrower type: the first may be kept wider, and the second is rounded
#   stop_gradient
#   rule, result    a call with a custom derivative, and one plane of its results
#   product         one column of a matrix product over the units, of all its operands
#   sum, spread     over the units: the sum, and the sum of squares about the mean
EXCHANGES = ("product", "sum", "spread")

_FOLDS: dict[str, Callable[..., Any]] = {
    "div": operator.truediv,
    "max": np.maximum,
    "min": np.minimum,
    "number": float,
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "gt", "ge")},
}


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    op: str
    operands: tuple["Node", ...]
    dtype: Any  # as the step has it; a kernel computes in at least float32
    detail: Any  # a literal's number, or which leaf, column or result it is
    index: int  # after its operands'

    def __repr__(self) -> str:
        words = [f"n{x.index}" for x in self.operands] + [repr(self.detail)] * (self.detail is not None)
        return f"n{self.index}: {self.dtype} = {self.op}({', '.join(words)})"

    def is_number(self, number: float) -> bool:
        return self.op == "literal" and self.detail == number


class Nodes:
    """Makes nodes, each once."""

    def __init__(self) -> None:
        self._made: dict[Any, Node] = {}

    def make(self, op: str, *operands: Node, dtype: Any = None, detail: Any = None) -> Node:
        """The type is that of the last operand by default."""
        dtype = operands[-1].dtype if dtype is None else jnp.dtype(dtype)
        if op in _FOLDS and all(x.op == "literal" for x in operands):
            with np.errstate(all="ignore"):
                return self.literal(_FOLDS[op](*(np.float64(x.detail) for x in operands)), dtype)
        if op == "select" and (operands[0].op == "literal" or operands[1] is operands[2]):
            return operands[1 if operands[0].op != "literal" or operands[0].detail else 2]
        if (
            op == "div" and operands[1].op == "literal" and 2.0**-100 < abs(operands[1].detail) < 2.0**100
        ):  # as XLA does
            return self.make("mul", operands[0], self.literal(1 / operands[1].detail, wide(dtype)), dtype=dtype)
        if op == "mul" and operands[1].is_number(1):
            return operands[0]
        if op == "mul" and operands[0].is_number(1):
            return operands[1]
        key = (op, operands, dtype, detail.hex() if isinstance(detail, float) else detail)
        return self._made.setdefault(key, Node(op, operands, dtype, detail, len(self._made)))

    def literal(self, number: Any, dtype: Any) -> Node:
        with np.errstate(all="ignore"):
            return self.make("literal", dtype=dtype, detail=float(np.asarray(number).astype(dtype).reshape(())))

    def total(self, terms: Sequence[Node]) -> Node:
        return (
            terms[0]
            if len(terms) == 1
            else self.make("add", self.total(terms[:-1]), terms[-1], dtype=wide(terms[-1].dtype))
        )

    def over_units(self, op: str, x: Node) -> Node:
        return self.make(op, x, dtype=wide(x.dtype))

    def substituted(self, roots: Sequence[Node], replace: Callable[[Node], Node | None]) -> list[Node]:
        """The roots, with each node that `replace` gives another for replaced."""
        new: dict[Node, Node] = {}
        for x in ancestors(roots, lambda x: replace(x) is not None):
            new[x] = replace(x) or self.remade(x, new)
        return [new[x] for x in roots]

    def remade(self, x: Node, new: Mapping[Node, Node]) -> Node:
        return self.make(x.op, *(new[y] for y in x.operands), dtype=x.dtype, detail=x.detail)


def ancestors(roots: Iterable[Node], is_given: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """The roots and all that they need, back to what is given, operands first."""
    found, stack = set(), list(roots)
    while stack:
        if (x := stack.pop()) not in found:
            found.add(x)
            stack += () if is_given(x) else x.operands
    return sorted(found, key=lambda x: x.index)


def reached(order: Iterable[Node], is_source: Callable[[Node], bool]) -> set[Node]:
    """Of nodes that are in order, the sources and all that depend on one."""
    found: set[Node] = set()
    for x in order:
        if is_source(x) or not found.isdisjoint(x.operands):
            found.add(x)
    return found
