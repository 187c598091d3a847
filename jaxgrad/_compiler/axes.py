"""Gives the axes of the kernel's arrays their roles.

Each axis is a product of *factors*, which calls identify with each other and cut finer. A factor that is sliced or
joined, such as the gates, is a *plane*: each of its positions is a scalar of its own. Those that products and sums run
over are the *units*, those that weights differ along are *groups*, and the others are the *batch*. An array without
some of these is constant along them.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxgrad._compiler.program import RULES, Call, Unfit, Value
from jaxgrad._compiler.split import Split

MOST_PLANES = 16
_SHORT_SUM = 8  # a sum over so few is quicker as arithmetic on planes


class Factor:
    def __init__(self, size: int, cut_by: Call | None = None) -> None:
        self.size, self.cut_by = size, cut_by
        self.parts: list[Factor] = []  # what it turned out to be, major first

    @property
    def is_plane(self) -> bool:
        return self.cut_by is not None


def finest(factors: Iterable[Factor]) -> list[Factor]:
    return [leaf for f in factors if f.size > 1 for leaf in (finest(f.parts) if f.parts else [f])]


def size_of(factors: Iterable[Factor]) -> int:
    return math.prod(f.size for f in factors)


def _identify(first: Sequence[Factor], second: Sequence[Factor], call: Call | None) -> None:
    while (first := finest(first)) and (second := finest(second)):
        a, b = sorted((first[0], second[0]), key=lambda f: f.size)
        if b.size % a.size:
            raise Unfit(f"{call or 'the carry'} regroups units across the axes of the state. Keep to one layout")
        if a.size < b.size:
            b.parts = [Factor(a.size, b.cut_by), Factor(b.size // a.size, b.cut_by)]
            continue
        if a is not b:
            a.cut_by, b.parts = a.cut_by or b.cut_by, [a]
        first, second = first[1:], second[1:]


def _make_planes(factors: Iterable[Factor], call: Call) -> None:
    for f in finest(factors):
        f.cut_by = f.cut_by or call


class Contraction(NamedTuple):
    """A `dot_general`'s axes, as factors. The weights are the operand that does not depend on the state, if one."""

    operand: Value
    weights: Value
    shared: list[Factor]
    summed: list[Factor]
    own: list[Factor]  # the operand's other axes
    new: list[Factor]  # the weights'


@dataclasses.dataclass(frozen=True, eq=False)
class Frame:
    batch: list[Factor]
    groups: list[Factor]
    widths: list[list[Factor]]  # the sets of units, the widest first

    @property
    def units(self) -> int:
        return size_of(self.widths[0])

    @property
    def narrow_units(self) -> int:
        return size_of(self.widths[-1])

    def width_of(self, factors: Iterable[Factor]) -> list[Factor]:
        present = set(factors)
        return next((width for width in self.widths if present & set(width)), [])


class Axes:
    def __init__(self, split: Split, calls: Sequence[Call]) -> None:
        self._split, self._calls = split, calls
        self._axes: dict[Value, list[Factor]] = {}
        self.contractions: dict[Call, Contraction] = {}
        for call in calls:
            self._constrain(call)
        self._states = [split.carries[i] for i in split.states]
        for i in split.states:
            self._align(split.carries[i], split.nexts[i], split.nexts[i].maker)
        if not self._has_full_state(frame := self._find_frame()):
            for state in self._states:  # states that never meet can run side by side
                self._align(state, next(other for other in self._states if other.shape == state.shape), None)
            if not self._has_full_state(frame := self._find_frame()):
                shapes = " and ".join(sorted({str(state.shape) for state in self._states}))
                raise Unfit(f"the states of shapes {shapes} have no layout in common. Give each a scan of its own")
        self.frame = frame

    def of(self, x: Value) -> list[Factor]:
        return self._axes.setdefault(x, [Factor(size) for size in x.shape])

    def factors(self, x: Value) -> list[Factor]:
        return finest(self.of(x))

    def planes(self, x: Value) -> tuple[int, ...]:
        """How many lie along each axis."""
        return tuple(size_of(f for f in finest([axis]) if f.is_plane) for axis in self.of(x))

    def is_product(self, call: Call) -> bool:
        """Other contractions are arithmetic, and at most a sum."""
        return call in self.contractions and all(
            _sites(f) for f in (self.contractions[call].summed, self.contractions[call].new)
        )

    def _align(self, x: Value, y: Value, call: Call | None) -> None:
        for a, b in zip(self.of(x), self.of(y), strict=False):
            if a.size == b.size:
                _identify([a], [b], call)

    def _constrain(self, call: Call) -> None:
        name, options, x, y = call.name, call.options, call.inputs[0], call.outputs[0]
        if name in RULES:
            rule = self._split.rule(call)
            pairs = [
                *zip(call.inputs, rule.inputs, strict=True),
                *((call.inputs[i], g) for i, g in rule.gradients.items()),
            ]
            pairs += [*zip(call.outputs * 2, rule.plain + rule.forward, strict=True)]
            for outer, inner in pairs + [(call.outputs[i], g) for i, g in rule.cotangents.items()]:
                self._align(outer, inner, call)
            for inner_call in rule.calls:
                self._constrain(inner_call)
        elif name in ("reshape", "squeeze", "transpose"):
            order = options.get("permutation") or (options["dimensions"] if name == "reshape" else None)
            _identify([self.of(x)[i] for i in order or range(len(x.shape))], self.of(y), call)
        elif name == "broadcast_in_dim":
            for a, i in zip(self.of(x), options["broadcast_dimensions"], strict=True):
                _identify([a], [self.of(y)[i]] * (a.size > 1), call)
        elif name == "reduce_sum":
            _identify([a for i, a in enumerate(self.of(x)) if i not in options["axes"]], self.of(y), call)
        elif name in ("stack", "unstack"):
            (whole, pieces), axis = (y, call.inputs) if name == "stack" else (x, call.outputs), options["axis"]
            _make_planes([self.of(whole)[axis]], call)
            for piece in pieces:
                _identify(self.of(whole)[:axis] + self.of(whole)[axis + 1 :], self.of(piece), call)
        elif name in ("split", "concatenate"):
            self._cut(call, *((x, call.outputs) if name == "split" else (y, call.inputs)), [0] * len(x.shape))
        elif name == "slice":
            self._cut(call, x, [y], options["start_indices"], options["strides"])
        elif name == "dot_general":
            self._contract(call)
        else:
            for operand in call.inputs:
                self._align(operand, y, call)

    def _cut(
        self,
        call: Call,
        whole: Value,
        pieces: Sequence[Value],
        starts: Sequence[int],
        strides: Sequence[int] | None = None,
    ) -> None:
        for i, axis in enumerate(self.of(whole)):
            parts, stride = [self.of(piece)[i] for piece in pieces], strides[i] if strides else 1
            if stride > 1 and axis.size == stride * parts[0].size:  # interleaved gates
                _identify([axis], [parts[0], Factor(stride, call)], call)
                continue
            inner = Factor(1 if stride > 1 else math.gcd(starts[i], axis.size, *(part.size for part in parts)))
            for factor in (axis, *parts):
                _identify([factor], [Factor(factor.size // inner.size, call), inner], call)

    def _contract(self, call: Call) -> None:
        sides = call.inputs
        contracted, batch = call.options["dimension_numbers"]
        summed, shared = (
            [[self.of(x)[i] for i in own] for x, own in zip(sides, axes, strict=True)] for axes in (contracted, batch)
        )
        free = [
            [a for i, a in enumerate(self.of(x)) if i not in (*contracted[s], *batch[s])] for s, x in enumerate(sides)
        ]
        for left, right in (summed, shared):
            _identify(left, right, call)
        _identify(shared[0] + free[0] + free[1], self.of(call.outputs[0]), call)
        own = int(sides[0] not in self._split.on_state)
        self.contractions[call] = Contraction(
            sides[own], sides[1 - own], shared[0], summed[0], free[own], free[1 - own]
        )

    def _arrays(self) -> list[tuple[Value, Call | None]]:
        """All but the products' weights, with a call to blame."""
        weights = {(call, self.contractions[call].weights) for call in self.contractions if self.is_product(call)}
        used = [(x, call) for call in self._calls for x in (*call.inputs, *call.outputs) if (call, x) not in weights]
        return [*used, *((x, None) for x in self._states)]

    def _find_frame(self) -> Frame:
        while (found := self._find_widths()) is None:
            pass
        for x in self._axes:
            planes = [f for f in self.factors(x) if f.is_plane]
            if size_of(planes) > MOST_PLANES and any(x is y for y, _ in self._arrays()):
                raise Unfit(
                    f"{max(planes, key=lambda f: f.size).cut_by} moves or adds values across single units or "
                    "sequences. Cut the state only into a few equal gates, and sum only over its units"
                )
        states = sorted(self._states, key=lambda x: -size_of(_sites(self.of(x))))
        order = list(dict.fromkeys(f for x in (*states, *(x for x, _ in self._arrays())) for f in _sites(self.of(x))))
        widths = sorted(([f for f in order if f in width] for width in found), key=lambda width: -size_of(width))
        widths = widths or [next((sites for axis in self.of(states[0])[::-1] if (sites := _sites([axis]))), [])]
        shared = {f for call, each in self.contractions.items() if self.is_product(call) for f in _sites(each.shared)}
        rest = [f for f in order if not any(f in width for width in widths)]
        return Frame([f for f in rest if f not in shared], [f for f in rest if f in shared], widths)

    def _find_widths(self) -> list[set[Factor]] | None:
        """The sets of units, or `None` after a change to the factors, such as making planes of some."""
        arrays = [(_sites(self.of(x)), call) for x, call in self._arrays()]
        for factors, call in arrays:
            if call and (twice := [f for f in factors if factors.count(f) > 1]):
                _make_planes(twice, call)
                return None
        products = [call for call in self.contractions if self.is_product(call)]
        wanted = [
            (call, axes) for call in products for axes in (self.contractions[call].summed, self.contractions[call].new)
        ]
        wanted += [(call, self.summed(call)) for call in self._calls if call not in products]
        widths: list[set[Factor]] = []
        in_order: list[list[Factor]] = []
        for call, axes in wanted:
            if not (units := set(_sites(axes))) or units in widths:
                continue
            clash = next((width ^ units for width in widths if width & units), None)
            is_beside = any(units & set(factors) and width & set(factors) for factors, _ in arrays for width in widths)
            if clash or is_beside or (call not in products and size_of(units) <= _SHORT_SUM):
                _make_planes(clash or units, call)
                return None
            widths.append(units)
            in_order.append(_sites(axes))
            if len(widths) > 2:
                # Units that never meet can share their threads.
                twins = [(a, b) for a, b in itertools.combinations(in_order, 2) if size_of(a) == size_of(b)]
                if not twins:
                    raise Unfit(f"{call} brings a third width of units into the step, where two can be fused")
                _identify(*twins[0], call)
                return None
        return widths

    def summed(self, call: Call) -> list[Factor]:
        if call.name == "reduce_sum":
            return [self.of(call.inputs[0])[i] for i in call.options["axes"]]
        return self.contractions[call].summed if call in self.contractions else []

    def _has_full_state(self, frame: Frame) -> bool:
        wanted = {*frame.batch, *frame.groups}
        has_units = len(frame.widths) > 1 or any(
            self.summed(call) and _sites(self.summed(call)) for call in self._calls
        )
        wanted |= set() if has_units else set(frame.widths[0])
        return any(wanted <= set(self.factors(state)) for state in self._states)


def _sites(factors: Iterable[Factor]) -> list[Factor]:
    return [f for f in finest(factors) if not f.is_plane]
