"""Differentiates a core, and chooses what its forward sweep saves."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from jaxgrad._compiler import scalars
from jaxgrad._compiler.core import Core
from jaxgrad._compiler.nodes import ARITHMETIC, EXCHANGES, Node, ancestors, reached
from jaxgrad._compiler.planes import Planes, expand_rule

_UNLIMITED = 1 << 30


@dataclasses.dataclass(frozen=True)
class Values:
    """A core's nodes with the rules written out, and with nothing left that only steers the derivative."""

    core: Core
    of: dict[Node, Node]
    rules: dict[Node, Planes]


def plain_values(core: Core, *, is_differentiated: bool) -> Values:
    values = Values(core, {}, {})
    for x in ancestors([*core.order, *(x for product in core.products for x in product.operands)]):
        if x.op == "rule":
            values.rules[x] = expand_rule(
                core.nodes, core.split, core.axes, x.detail, [values.of[y] for y in x.operands]
            )
        elif x.op == "result":
            rule = x.operands[0].detail
            values.of[x] = values.rules[x.operands[0]].results(rule.forward if is_differentiated else rule.plain)[
                x.detail
            ]
        else:
            values.of[x] = values.of[x.operands[0]] if x.op == "stop_gradient" else core.nodes.remade(x, values.of)
    return values


def pull_back(
    values: Values, seeds: Sequence[tuple[Node, Node]], is_wanted: Callable[[Node], bool]
) -> dict[Node, Node]:
    """The cotangent of each node that has one, from those of some results, as far as they reach wanted leaves.

    A value that units share gets a term of its cotangent in each unit, which its sum, or XLA, then adds up.
    """
    core, nodes = values.core, values.core.nodes
    active = reached(core.order, lambda x: not x.operands and is_wanted(x))
    terms, found = collections.defaultdict(list), {}
    for x, cotangent in seeds:
        terms[x].append(cotangent)
    results: dict[Node, dict[int, Node]] = collections.defaultdict(dict)  # of each rule
    second = core.products[1] if core.products[1:] else None

    def is_open(x: Node) -> bool:
        return x in active and jnp.issubdtype(x.dtype, jnp.floating)

    for x in reversed(core.order):
        gradients: Mapping[int, Node] = {}
        if terms[x] and is_open(x):
            found[x] = cotangent = nodes.total(terms[x])
            if x.op == "result":
                results[x.operands[0]][x.detail] = cotangent
            else:
                gradients = _gradients(values, x, cotangent, [i for i, y in enumerate(x.operands) if is_open(y)])
        if x.op == "rule" and results[x]:
            gradients = _rule_gradients(values, x, results[x])
        if second and x is second.results[0]:  # the last of its columns to be reached
            sent = [found.get(column, nodes.literal(0, core.real)) for column in second.results]
            gradients = {row: nodes.make("product", *sent, dtype=core.real, detail=row) for row in range(second.rows)}
        for i, gradient in gradients.items():
            if not gradient.is_number(0):
                terms[x.operands[i]].append(gradient)
    return found


def _gradients(values: Values, x: Node, cotangent: Node, wanted: Sequence[int]) -> dict[int, Node]:
    nodes, real = values.core.nodes, values.core.real
    operands = [values.of[y] for y in x.operands if y in values.of]
    if x.op in ARITHMETIC:
        return {i: scalars.pull_back(nodes, x, operands, i, cotangent) for i in wanted}
    if x.op in ("narrow", "stored"):
        return {0: cotangent}
    if x.op == "sum":
        return {0: nodes.over_units("sum", cotangent)}
    if x.op == "spread":
        mean = nodes.make("div", nodes.over_units("sum", *operands), nodes.literal(values.core.axes.frame.units, real))
        distance = nodes.make("sub", *operands, mean, dtype=real)
        return {0: nodes.make("mul", nodes.over_units("sum", cotangent), nodes.make("add", distance, distance))}
    return {}


def _rule_gradients(values: Values, x: Node, cotangents: Mapping[int, Node]) -> dict[int, Node]:
    core, rule = values.core, x.detail
    inner = expand_rule(core.nodes, core.split, core.axes, rule, [values.of[y] for y in x.operands])

    def places(arrays: Sequence) -> list[range]:
        ends = np.cumsum([0, *(np.prod(core.axes.planes(y), dtype=int) for y in arrays)])
        return list(map(range, ends[:-1], ends[1:]))

    for i, cotangent in rule.cotangents.items():
        inner[cotangent] = [
            cotangents.get(place, core.nodes.literal(0, core.real)) for place in places(rule.forward)[i]
        ]
    pairs = (
        zip(places(rule.inputs)[i], inner.results([gradient]), strict=True) for i, gradient in rule.gradients.items()
    )
    return {place: gradient for pair in pairs for place, gradient in pair}


def cheapest_cut(
    needed: Collection[Node], cost: Callable[[Node], int | None], is_lost: Callable[[Node], bool]
) -> list[Node]:
    """The nodes to keep, so that the needed ones can be computed again without any that is lost.

    It is a minimum cut, and of those the nearest to what is needed. `cost` is `None` for a node that cannot be kept.
    """
    order = ancestors(needed, is_lost)
    # Each node is two vertices, with its cost between them. Flow runs from what is needed back to what is lost.
    room: dict[int, dict[int, int]] = collections.defaultdict(lambda: collections.defaultdict(int))
    source, sink = -1, -2
    for x in order:
        room[2 * x.index][2 * x.index + 1] = cost(x) or _UNLIMITED
        for target in [sink] if is_lost(x) else [2 * y.index for y in x.operands]:
            room[2 * x.index + 1][target] = _UNLIMITED
    room[source].update({2 * x.index: _UNLIMITED for x in sorted(needed, key=lambda x: x.index)})

    while True:
        came_from, queue = {source: source}, [source]
        for vertex in queue:
            for target in [target for target, left in room[vertex].items() if left and target not in came_from]:
                came_from[target] = vertex
                queue.append(target)
        if sink not in came_from:
            return [x for x in order if 2 * x.index in came_from and 2 * x.index + 1 not in came_from]
        path = [(came_from[sink], sink)]
        while path[-1][0] != source:
            path.append((came_from[path[-1][0]], path[-1][0]))
        flow = min(room[a][b] for a, b in path)
        for a, b in path:
            room[a][b] -= flow
            room[b][a] += flow


def is_exchanged(x: Node) -> bool:
    return x.op in (*EXCHANGES, "arrival")
