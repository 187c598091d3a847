"""JAX's elementwise primitives as nodes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxgrad._checks import FLOATS
from jaxgrad._compiler.nodes import ARITHMETIC, BOOL, DECISIONS, LOGIC, Node, Nodes, ancestors
from jaxgrad._compiler.program import Call, Program, Unfit, Value, calls_behind

# These change a type or a name, or sum what the packing of the operands sums in any case.
IDENTITIES = ("copy", "copy_p", "name", "pvary", "psum_invariant", "sharding_constraint", "reshard")
_OTHERS = ("add_any", "convert_element_type", "integer_pow", "one_minus_square", "select_n", "square", "stop_gradient")
_NAMES = {*ARITHMETIC, *DECISIONS, *LOGIC, *IDENTITIES, *_OTHERS}
_ON_BOOLS = ("and", "or", "xor", "not", "eq", "ne", "select_n", "convert_element_type", "stop_gradient", *IDENTITIES)
_ON_INTEGERS = ("select_n", "convert_element_type", "stop_gradient", "eq", "ne", "lt", "le", "gt", "ge", *IDENTITIES)
# How large the result of arithmetic on integers can be, given how large its operands can.
_GROWTH: dict[str, Callable[..., Any]] = {"add": sum, "sub": sum, "mul": math.prod}
_GROWTH |= dict.fromkeys(("neg", "abs", "max", "min", "select", "number", "narrow", "stop_gradient"), max)
EXACT_INTEGERS = 2**24  # in float32


def is_elementwise(call: Call) -> bool:
    """Integers come only from truths and literals, as in `1 - spike`, so that floats can hold them."""
    if call.name not in _NAMES or call.options.get("accuracy"):
        return False
    types = [x.dtype for x in (*call.inputs, *call.outputs)]
    if not all(dtype in FLOATS or dtype in (BOOL, jnp.int32, jnp.int64) for dtype in types):
        return False
    if call.name == "select_n":
        return types[0] == BOOL
    if call.name == "convert_element_type":
        return not (types[0] in FLOATS and types[1].kind == "i")
    if types[0] in FLOATS:
        return _has_plain_rule(call.name, len(call.inputs)) if call.name in ARITHMETIC else call.name not in LOGIC
    return call.name in (_ON_BOOLS if types[0] == BOOL else (*_ON_INTEGERS, *_GROWTH))


def _has_plain_rule(op: str, count: int) -> bool:
    """Another version of jax may differentiate an operation by means that the kernel lacks."""
    return all(call.name in _NAMES for i in range(count) for call in calls_behind([_pullback(op, count, i)[1]]))


def apply(nodes: Nodes, call: Call, *operands: Node, floats: Any = None) -> Node:
    """`floats` overrides the call's own type, if that is a float."""
    name, dtype, x = call.name, call.outputs[0].dtype, operands[0]
    dtype = floats if floats is not None and dtype in FLOATS else dtype
    make = functools.partial(nodes.make, dtype=dtype)
    if name in IDENTITIES:
        return x
    if name == "convert_element_type":
        return convert(nodes, x, dtype)
    if name == "select_n":
        return make("select", x, operands[-1], operands[1])
    if name in ("square", "integer_pow"):
        return _power(nodes, x, call.options.get("y", 2), dtype)
    if name == "one_minus_square":
        one = nodes.literal(1, dtype)
        return make("mul", make("add", one, x), make("sub", one, x))
    if name == "round" and call.options["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return make("round_to_even", x)
    if dtype.kind == "i":
        return _integer_arithmetic(nodes, call, operands)
    return make("add" if name == "add_any" else name, *operands)


def _integer_arithmetic(nodes: Nodes, call: Call, operands: Sequence[Node]) -> Node:
    largest: dict[Node, float] = {}
    for x in ancestors(operands, lambda x: x.dtype == BOOL):
        if x.op == "literal" or x.dtype == BOOL:
            largest[x] = 1 if x.dtype == BOOL else abs(x.detail)
        else:
            largest[x] = _GROWTH[x.op](largest[y] for y in x.operands) if x.op in _GROWTH else math.inf
    if not _GROWTH[call.name](largest[x] for x in operands) <= EXACT_INTEGERS:
        raise Unfit(f"{call} can make an integer too large for the kernel's floats. Keep to floats")
    result = nodes.make(call.name, *operands)
    return nodes.make("add", result, nodes.literal(0, result.dtype))  # since no integer is −0


def convert(nodes: Nodes, x: Node, dtype: Any) -> Node:
    if x.op == "literal":
        return nodes.literal(x.detail, dtype)
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return nodes.make("ne", x, nodes.literal(0, x.dtype), dtype=BOOL)
    if x.dtype == BOOL:
        return nodes.make("number", x, dtype=dtype)
    is_wider = x.dtype in FLOATS and x.dtype.itemsize < dtype.itemsize
    return x if is_wider else nodes.make("narrow", x, dtype=dtype)


def _power(nodes: Nodes, x: Node, exponent: int, dtype: Any) -> Node:
    if exponent <= 0:
        one = nodes.literal(1, dtype)
        return nodes.make("div", one, _power(nodes, x, -exponent, dtype), dtype=dtype) if exponent else one
    if exponent == 1:
        return x
    half = _power(nodes, x, exponent // 2, dtype)
    even = nodes.make("mul", half, half, dtype=dtype)
    return nodes.make("mul", even, x, dtype=dtype) if exponent % 2 else even


def pull_back(nodes: Nodes, x: Node, operands: Sequence[Node], wanted: int, cotangent: Node) -> Node:
    """The gradient of one operand, by JAX's own rule, so that ties and kinks go as they do there."""
    inputs, result = _pullback(x.op, len(operands), wanted)
    known = dict(zip(inputs, (*operands, cotangent), strict=True))

    def read(y: Value) -> Node:
        return known[y] if y in known else nodes.literal(y.known, y.dtype)

    for call in calls_behind([result]):
        known[call.outputs[0]] = apply(nodes, call, *map(read, call.inputs), floats=x.dtype)
    return read(result)


@functools.cache
def _pullback(op: str, count: int, wanted: int) -> tuple[list[Value], Value]:
    def gradient(*scalars: jax.Array) -> jax.Array:
        *operands, cotangent = scalars
        if op in ("erf", "erfc"):  # from jax 0.12, their rule takes floats apart
            return cotangent * (2 if op == "erf" else -2) / math.sqrt(math.pi) * jnp.exp(-(operands[0] ** 2))
        _, pullback = jax.vjp(
            lambda x: getattr(jax.lax, op)(*operands[:wanted], x, *operands[wanted + 1 :]), operands[wanted]
        )
        return pullback(cotangent)[0]

    # In float64, for the sake of a rule's constants. The result is cached, so no caller's mesh may shape it.
    types = [BOOL if op == "select" and i == 0 else jnp.float64 for i in range(count + 1)]
    with jax.enable_x64(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jaxpr = jax.make_jaxpr(gradient)(*(jax.ShapeDtypeStruct((), dtype) for dtype in types))
    inputs = [Value(aval) for aval in jaxpr.in_avals]
    return inputs, Program(keeps_rules=False).inline(jaxpr, inputs)[0]
