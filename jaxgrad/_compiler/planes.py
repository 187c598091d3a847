"""Runs the kernel's calls on arrays of nodes, with an entry for each plane."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxgrad._compiler import scalars
from jaxgrad._compiler.axes import Axes, Factor, finest, size_of
from jaxgrad._compiler.nodes import BOOL, Node, Nodes, ancestors
from jaxgrad._compiler.program import RULES, Call, Unfit, Value, calls_behind
from jaxgrad._compiler.rules import Rule
from jaxgrad._compiler.split import Split

# The leaf that is true at the units of the narrower width.
WITHIN = "within"


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """One plane of a product's result, and the plane of the weights that each of its operands meets."""

    call: Call
    blocks: tuple[int, ...]


def _each(f: Callable[..., Node], *arrays: Any) -> np.ndarray:
    arrays = np.broadcast_arrays(*arrays)
    return _array([f(*nodes) for nodes in zip(*(x.flat for x in arrays), strict=True)], arrays[0].shape)


def _array(nodes: Sequence[Any], shape: tuple[int, ...]) -> np.ndarray:
    return np.array(nodes, object).reshape(shape)


class Planes:
    """The nodes of each value. `leaf` makes those of a value that the calls do not make, given one plane's index."""

    def __init__(
        self, nodes: Nodes, split: Split, axes: Axes, leaf: Callable[[Value, int], Node] | None = None
    ) -> None:
        self._nodes, self._split, self._axes, self._leaf = nodes, split, axes, leaf
        self._planes: dict[Value, np.ndarray] = {}

    def __getitem__(self, x: Value) -> np.ndarray:
        if x not in self._planes:
            if x.is_literal and (
                x.dtype.kind not in "iu" or abs(int(np.asarray(x.known).item())) <= scalars.EXACT_INTEGERS
            ):
                self[x] = [self._nodes.literal(x.known, x.dtype)]
            elif self._leaf is None:
                raise Unfit("a custom derivative closes over an array. Pass the array as an argument")
            else:
                self[x] = [self._leaf(x, i) for i in range(np.prod(self._axes.planes(x), dtype=int))]
        return self._planes[x]

    def __setitem__(self, x: Value, nodes: Any) -> None:
        self._planes[x] = _array(nodes, self._axes.planes(x))

    def results(self, wanted: Sequence[Value]) -> list[Node]:
        """For a rule's calls, once its inputs are set."""
        for call in calls_behind(wanted, self._planes.__contains__):
            self.run(call)
        return [node for x in wanted for node in self[x].flat]

    def run(self, call: Call) -> None:
        name, options, x, y = call.name, call.options, call.inputs[0], call.outputs[0]
        if name in RULES:
            results: Any = self._call_rule(self._split.rule(call))
        elif name in ("reshape", "squeeze", "transpose"):
            order = options.get("permutation") or (options["dimensions"] if name == "reshape" else None)
            results = [self[x].transpose(order) if order else self[x]]
        elif name == "broadcast_in_dim":
            places = dict(zip(options["broadcast_dimensions"], self[x].shape, strict=True))
            aligned = self._beside(x, y).reshape([places.get(i, 1) for i in range(len(y.shape))])
            results = [np.broadcast_to(aligned, self._axes.planes(y))]
        elif name in ("stack", "concatenate"):
            results = [
                getattr(np, name)([self[piece] for piece in call.inputs], options.get("axis", options.get("dimension")))
            ]
        elif name in ("unstack", "split"):
            counts = [self._axes.planes(piece)[options["axis"]] if name == "split" else 1 for piece in call.outputs]
            results = np.split(self[x], np.cumsum(counts)[:-1], options["axis"])
        elif name == "slice":
            results = [self._slice(call)]
        elif name == "reduce_sum":
            kept = [i for i in range(len(x.shape)) if i not in options["axes"]]
            results = [self._add_up(call, self[x].transpose(*kept, *options["axes"]))]
        elif name == "dot_general":
            results = [self._contract(call)]
        else:
            operands = [self._beside(operand, y) for operand in call.inputs]
            results = [
                np.broadcast_to(
                    _each(functools.partial(scalars.apply, self._nodes, call), *operands), self._axes.planes(y)
                )
            ]
        for output, result in zip(call.outputs, results, strict=True):
            self[output] = result

    def _slice(self, call: Call) -> np.ndarray:
        (x,), (y,), starts = call.inputs, call.outputs, call.options["start_indices"]
        cuts: list[Any] = []
        for i, stride in enumerate(call.options["strides"] or [1] * len(starts)):
            first = starts[i] if stride > 1 else starts[i] * self[x].shape[i] // x.shape[i]
            cuts.append(slice(first, first + stride * self._axes.planes(y)[i], stride))
        return self[x][(*cuts, ...)]

    def _is_narrow(self, factors: Sequence[Factor]) -> bool:
        return 1 < size_of(self._axes.frame.width_of(finest(factors))) < self._axes.frame.units

    def _within(self, x: Node) -> Node:
        """The narrower width is padded to the wider. This keeps its padding out of sums, and of their gradients."""
        if x.dtype == BOOL:
            return x
        within = self._nodes.make("constant", dtype=BOOL, detail=(WITHIN, 0))
        return self._nodes.make("select", within, x, self._nodes.literal(0, x.dtype), dtype=x.dtype)

    def sent(self, operand: Value, x: Node) -> Node:
        """A node of a product's operand, as the product gets it."""
        x = self._nodes.make("number", x, dtype=np.dtype(np.float32)) if x.dtype == BOOL else x
        return self._within(x) if self._is_narrow(self._axes.of(operand)) else x

    def _beside(self, x: Value, y: Value) -> np.ndarray:
        """x's nodes, to be broadcast to y."""
        if self._is_narrow(self._axes.of(y)) and not self._is_narrow(self._axes.of(x)):
            return _each(lambda node: node if node.op == "literal" else self._within(node), self[x])
        return self[x]

    def _call_rule(self, rule: Rule) -> list[list[Node]]:
        call, sites = rule.call, self._sites
        full = max((sites(y) for y in call.outputs), key=len)
        is_everywhere = full >= {
            *self._axes.frame.batch,
            *self._axes.frame.groups,
            *(self._axes.frame.width_of(full) or self._axes.frame.widths[0]),
        }
        if call.name == "custom_vjp_call" and not is_everywhere:
            raise Unfit(
                f"{call} has a custom derivative, on a value that several units share. Broadcast the value first"
            )
        widest = max(call.outputs, key=lambda y: y.size)
        operands = [node for x in call.inputs for node in self._beside(x, widest).flat]
        inner = expand_rule(self._nodes, self._split, self._axes, rule, operands)
        for i, cotangent in rule.cotangents.items():
            inner[cotangent] = _each(
                lambda dtype: self._nodes.make("cotangent", dtype=dtype),
                np.full(self._axes.planes(cotangent), call.outputs[i].dtype, object),
            )
        inner.results([*rule.plain, *rule.forward])
        for i, gradient in rule.gradients.items():
            is_zero = all(node.is_number(0) for node in inner.results([gradient]))
            if any(sites(y) != full for y in call.outputs) or not (
                is_zero or sites(call.inputs[i]) == full or gradient in rule.summed
            ):
                raise Unfit(
                    f"the custom derivative of {call} does not treat each unit alone. Broadcast its arguments first"
                )
        node, counter = self._nodes.make("rule", *operands, detail=rule), itertools.count()
        return [
            [
                self._nodes.make("result", node, dtype=y.dtype, detail=next(counter))
                for _ in np.ndindex(self._axes.planes(y))
            ]
            for y in call.outputs
        ]

    def _sites(self, x: Value) -> set[Factor]:
        return {f for f in self._axes.factors(x) if not f.is_plane}

    def _contract(self, call: Call) -> np.ndarray:
        contracted, batch = call.options["dimension_numbers"]

        def by_role(side: int, planes: np.ndarray) -> np.ndarray:
            """`[shared, its own, summed]`, with room for the other side's own."""
            roles = (
                batch[side],
                [i for i in range(planes.ndim) if i not in (*batch[side], *contracted[side])],
                contracted[side],
            )
            shape = [np.prod([planes.shape[i] for i in role], dtype=int) for role in roles]
            return np.expand_dims(planes.transpose([i for role in roles for i in role]).reshape(shape), 2 - side)

        contraction, nodes, y = self._axes.contractions[call], self._nodes, call.outputs[0]
        if not self._axes.is_product(call):
            widest = max((*call.inputs, y), key=lambda x: self._is_narrow(self._axes.of(x)))
            sides = (by_role(side, self._beside(x, widest)) for side, x in enumerate(call.inputs))
            return self._add_up(call, _each(functools.partial(nodes.make, "mul", dtype=y.dtype), *sides))
        if contraction.weights in self._split.varying:
            raise Unfit(
                f"{call} multiplies the state by a matrix that changes from step to step. Only fixed weights are fused"
            )
        side, shape = call.inputs.index(contraction.operand), self._axes.planes(contraction.weights)
        operand = self[contraction.operand]
        operands, blocks = np.broadcast_arrays(
            by_role(side, _each(functools.partial(self.sent, contraction.operand), operand)),
            by_role(1 - side, np.arange(np.prod(shape, dtype=int)).reshape(shape)),
        )
        rows = zip(operands.reshape(-1, operands.shape[-1]), blocks.reshape(-1, operands.shape[-1]), strict=True)
        columns = [
            nodes.make("product", *row, dtype=y.dtype, detail=Column(call, tuple(map(int, own)))) for row, own in rows
        ]
        return _array([self._within(x) for x in columns] if self._is_narrow(contraction.new) else columns, (-1,))

    def _add_up(self, call: Call, terms: np.ndarray) -> np.ndarray:
        """Over the planes that follow those of the result, and then over any units."""
        rows, summed = (
            terms.reshape(np.prod(self._axes.planes(call.outputs[0]), dtype=int), -1),
            self._axes.summed(call),
        )
        # In a rule, each unit keeps its own term.
        if self._leaf is None or all(f.is_plane for f in finest(summed)):
            return _array([self._nodes.total(row) for row in rows], (-1,))
        if self._is_narrow(summed):
            return _array([self._nodes.over_units("sum", self._within(self._nodes.total(row))) for row in rows], (-1,))
        return _array(
            [self._squares_at_once(row) or self._nodes.over_units("sum", self._nodes.total(row)) for row in rows], (-1,)
        )

    def _squares_at_once(self, terms: Sequence[Node]) -> Node | None:
        """Σ(x − m)², where m follows from a sum, as sums that need not wait for that one.

        It is the squares about each unit's own mean, those of these means about theirs, and that one's about m.
        """
        if not all(x.op == "mul" and x.operands[0] is x.operands[1] and x.operands[0].op == "sub" for x in terms):
            return None
        values, (centre, *others) = zip(*(x.operands[0].operands for x in terms), strict=True)
        leaves = {x.op for x in ancestors([centre], lambda x: x.op == "sum") if x.op == "sum" or not x.operands}
        if set(others) - {centre} or leaves - {"literal"} != {"sum"}:
            return None
        wide = np.promote_types(terms[0].dtype, np.float32)
        make, count = functools.partial(self._nodes.make, dtype=wide), len(values) * self._axes.frame.units

        def times(x: Node, number: float) -> Node:
            return make("mul", x, self._nodes.literal(number, wide))

        def squared(x: Node, y: Node) -> Node:
            return make("mul", make("sub", x, y), make("sub", x, y))

        own = self._nodes.total(values)
        mean, parts = (
            times(self._nodes.over_units("sum", own), 1 / count),
            [times(self._nodes.over_units("spread", own), 1 / len(values))],
        )
        if mean is not centre:
            parts.append(times(squared(mean, centre), count))
        if len(values) > 1:
            parts.append(
                self._nodes.over_units(
                    "sum", self._nodes.total([squared(x, times(own, 1 / len(values))) for x in values])
                )
            )
        return self._nodes.total(parts)


def expand_rule(nodes: Nodes, split: Split, axes: Axes, rule: Rule, operands: Sequence[Node]) -> Planes:
    """The rule's values, for these nodes of all its inputs' planes."""
    inner, remaining = Planes(nodes, split, axes), iter(operands)
    for x in rule.inputs:
        inner[x] = [next(remaining) for _ in np.ndindex(axes.planes(x))]
    return inner
