"""The core of a step: what the kernel computes, in the order in which it does so.

A schedule multiplies what one pass sent before the next begins. So whatever leads up to the first product moves to the
end of the step before, where it reads its inputs one step *ahead*, and XLA does it for step 0.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxgrad._checks import FLOATS
from jaxgrad._compiler.axes import Axes, finest, size_of
from jaxgrad._compiler.nodes import BOOL, Node, Nodes, ancestors, reached
from jaxgrad._compiler.planes import Planes
from jaxgrad._compiler.program import Call, Unfit, Value, calls_behind, downstream
from jaxgrad._compiler.split import Split, check_mappable, kernel_calls

# The leaf that is true at the last step.
LAST = "last"
_MOST_ARRAYS, _MOST_SLOTS = 10, 32  # that the kernel reads and writes at each step; of scalars that a unit carries
_REDUCED = (None, jax.lax.Precision.DEFAULT, jax.lax.Precision.HIGH)


@dataclasses.dataclass(frozen=True)
class Slot:
    """A scalar that a unit carries."""

    start: tuple[Value, int]  # the plane that it is at step 0
    next: Node


@dataclasses.dataclass(frozen=True)
class Product:
    rows: int
    # For each column, its blocks of the weights: the row, the call, and the plane of that call's weights.
    columns: list[list[tuple[int, Call, int]]]
    operands: list[Node]  # as they are in this step
    results: list[Node]


@dataclasses.dataclass(frozen=True, eq=False)
class Core:
    """Its leaves are `carry` (a slot), `arrival` (a column of the first product), and `constant`, `input` and `ahead`
    (a value's plane). The first slots are the first product's operands."""

    split: Split
    axes: Axes
    nodes: Nodes
    sources: list[Value]  # what XLA makes for it
    inside: set[Value]  # the states, and what only the kernel makes of them
    slots: list[Slot]
    finals: dict[Value, list[int]]  # each state's slots
    outputs: dict[Value, list[Node]]  # what XLA goes on from
    products: list[Product]
    product_type: Any
    is_precise: bool  # of float32 products
    real: Any  # the type that it computes in

    @functools.cached_property
    def order(self) -> list[Node]:
        return ancestors(
            [*(slot.next for slot in self.slots), *(x for planes in self.outputs.values() for x in planes)]
        )

    @functools.cached_property
    def has_exchange(self) -> bool:
        return bool(self.products) or any(x.op == "sum" for x in self.order)

    @property
    def padding(self) -> float:
        """How many times as many weights the kernel holds as the step has: each block is as wide as the wider width."""
        frame, columns = self.axes.frame, [column for product in self.products for column in product.columns]
        own = {self.axes.contractions[call].weights for column in columns for _, call, _ in column}
        blocks = max((product.rows for product in self.products), default=0) * len(columns) * size_of(frame.groups)
        return blocks * frame.units**2 / max(sum(x.size for x in own), 1)

    @functools.cached_property
    def projections(self) -> dict[Value, Call]:
        """The inputs that are `rows @ weights`, with just the batch on the left, and so can be made in place."""
        frame, found = self.axes.frame, {}
        for x in self.leaves("input", "ahead"):
            if not (isinstance(x, Value) and (call := x.maker) and call.name == "dot_general"):
                continue
            rows, weights = call.inputs
            own = len(rows.shape) - 1
            is_plain = [list(map(list, pair)) for pair in call.options["dimension_numbers"]] == [[[own], [0]], [[], []]]
            has_units = self.has_exchange and size_of(frame.width_of(self.axes.factors(x))) == frame.units
            if (
                is_plain
                and has_units
                and weights not in self.split.varying
                and set(finest(self.axes.of(x)[:own])) == set(frame.batch)
            ):
                found[x] = call
        return found

    @property
    def operands(self) -> list[Value]:
        """What is packed for the kernel."""
        return list(
            dict.fromkeys(
                y for x in self.sources for y in (self.projections[x].inputs if x in self.projections else [x])
            )
        )

    @property
    def precision(self) -> jax.lax.Precision:
        return jax.lax.Precision.HIGHEST if self.is_precise else jax.lax.Precision.DEFAULT

    def leaves(self, *ops: str) -> list[Any]:
        """The values that such leaves are planes of, and the names of those that the kernel's caller makes up."""
        return list(dict.fromkeys(x.detail[0] for x in self.order if x.op in ops))

    def __str__(self) -> str:
        return "\n".join(
            [*map(repr, self.order), *(f"carry {i} = n{slot.next.index}" for i, slot in enumerate(self.slots))]
        )


def find_core(split: Split) -> Core:
    """Raises `Unfit`."""
    least = _build(split, kernel_calls(split, greedy=False))
    try:
        most = _build(split, kernel_calls(split, greedy=True))
    except Unfit:
        return least
    # Cutting an input may cut the units into planes too, and leave fewer threads.
    return most if len(most.slots) <= len(least.slots) else least


def _inside(split: Split, calls: list[Call]) -> set[Value]:
    return {
        *(split.carries[i] for i in split.states),
        *(y for call in calls for y in call.outputs if y in split.on_state),
    }


def _sources(split: Split, calls: list[Call]) -> list[Value]:
    used = [*(x for call in calls for x in call.inputs), *(split.nexts[i] for i in split.states)]
    return [x for x in dict.fromkeys(used) if x.maker not in calls and x not in split.on_state and not x.is_literal]


def _build(split: Split, calls: list[Call]) -> Core:
    axes, nodes, states = Axes(split, calls), Nodes(), [split.carries[i] for i in split.states]

    def leaf(x: Value, plane: int) -> Node:
        if x.dtype not in (*FLOATS, BOOL):
            user = next(call for call in calls if x in call.inputs)
            raise Unfit(f"{user} mixes the state with values of type {x.dtype}. Convert those to floats first")
        op = "state" if x in states else "input" if x in split.varying else "constant"
        return nodes.make(op, dtype=x.dtype, detail=(x, plane))

    planes = Planes(nodes, split, axes, leaf)
    for call in calls:
        planes.run(call)

    inside = _inside(split, calls)
    after = calls_behind(split.ys, inside.__contains__)
    outputs = [x for x in dict.fromkeys([*split.ys, *(x for call in after for x in call.inputs)]) if x in inside]
    check_mappable(split, [*after, *calls_behind([*_sources(split, calls), *split.nexts], inside.__contains__)])
    arrays = [*states, *(x for call in calls for x in (*call.inputs, *call.outputs))]
    if any(
        not x.aval.manual_axis_type.varying <= state.aval.manual_axis_type.varying for x in arrays for state in states
    ):
        raise Unfit("the states vary over different axes of `shard_map`. Cast them alike, with `jax.lax.pcast`")
    real = jnp.dtype(jnp.float64 if any(x.dtype == jnp.float64 for x in arrays) else jnp.float32)

    def stored(x: Node, dtype: Any) -> Node:
        is_exact = dtype in (BOOL, real) or (x.op in ("state", "input") and x.dtype == dtype)
        return x if is_exact else nodes.make("stored", x, dtype=dtype)

    nexts = {
        old: stored(new, state.dtype)
        for i, state in zip(split.states, states, strict=True)
        for old, new in zip(planes[state].flat, planes[split.nexts[i]].flat, strict=True)
    }
    core = _retime(split, axes, nodes, planes, calls, nexts, outputs, real)
    streams = len(core.leaves("input")) + len(core.leaves("ahead")) + len(core.outputs)
    if streams > _MOST_ARRAYS or len(core.slots) > _MOST_SLOTS:
        raise Unfit(
            f"the step takes and gives {streams} arrays, and a unit has {len(core.slots)} states, "
            f"where {_MOST_ARRAYS} and {_MOST_SLOTS} can be fused"
        )
    return core


def _unwrapped(x: Node) -> Node:
    """The product narrows its operands in any case."""
    return _unwrapped(x.operands[0]) if x.op == "narrow" else x


def _products_in_turn(order: Sequence[Node]) -> list[list[Node]]:
    """The columns of the products that can run together."""
    turns: list[list[Node]] = []
    waiting = [x for x in order if x.op == "product"]
    while waiting:
        later = reached(order, lambda x: any(y in waiting for y in x.operands))  # noqa: B023
        if len(turns) == 2:
            raise Unfit(f"{waiting[0].detail.call} is a third product in a row, where two can be fused")
        turns.append([x for x in waiting if x not in later])
        waiting = [x for x in waiting if x in later]
    return turns


def _retime(
    split: Split,
    axes: Axes,
    nodes: Nodes,
    planes: Planes,
    calls: list[Call],
    nexts: dict[Node, Node],
    outputs: list[Value],
    real: Any,
) -> Core:
    turns = _products_in_turn(ancestors([*nexts.values(), *(x for y in outputs for x in planes[y].flat)]))
    operands = [list(dict.fromkeys(_unwrapped(x) for column in turn for x in column.operands)) for turn in turns]
    fed = operands[0] if turns else []

    # Where each carried node starts. An operand of the narrower width is masked, and XLA pads its start with zeros.
    starts = {x: x.detail for x in nexts}
    firsts = list(
        dict.fromkeys(axes.contractions[column.detail.call].operand for column in (turns[0] if turns else ()))
    )
    for y in firsts:
        for i, x in enumerate(planes[y].flat):
            starts.setdefault(_unwrapped(x), (y, i))
            starts.setdefault(planes.sent(y, x), (y, i))
    # What is early and also used later is computed twice, but a custom rule must get its whole cotangent at once.
    early = calls_behind(firsts, lambda x: x.maker not in calls)
    once = downstream(early, [y for call in early if call.name == "custom_vjp_call" for y in call.outputs])
    used = [*(x for call in calls if call not in early for x in call.inputs), *outputs, *split.nexts]
    kept = {x: (y, i) for y in used if y in once for i, x in enumerate(planes[y].flat)}
    starts = kept | starts
    carried = list(dict.fromkeys([*fed, *nexts, *kept]))

    new = {x: nodes.make("carry", dtype=x.dtype, detail=i) for i, x in enumerate(carried)}
    new |= {x: nodes.make("arrival", dtype=x.dtype, detail=i) for i, x in enumerate(turns[0] if turns else ())}
    now = [[new[x] for x in fed], *(nodes.substituted(each, new.get) for each in operands[1:])]
    for i, x in enumerate(turns[1] if turns[1:] else ()):
        new[x] = nodes.make("product", *now[1], dtype=x.dtype, detail=len(turns[0]) + i)
    following = dict(zip(nexts, nodes.substituted(list(nexts.values()), new.get), strict=True))

    def one_step_on(x: Node) -> Node | None:
        if x.op == "input":
            return nodes.make("ahead", dtype=x.dtype, detail=x.detail)
        if x.op not in ("state", "constant") or (y := following.get(x, x)).dtype == BOOL:
            return following.get(x)
        # No step follows the last, so nothing may come back from it, not even NaN.
        return nodes.make(
            "select", nodes.make("input", dtype=BOOL, detail=(LAST, 0)), nodes.make("stop_gradient", y), y
        )

    moved = [x for x in carried if x not in nexts]
    following |= zip(moved, nodes.substituted(moved, one_step_on), strict=True)
    products = [
        Product(
            len(rows),
            [
                [
                    (rows.index(_unwrapped(x)), c.detail.call, b)
                    for x, b in zip(c.operands, c.detail.blocks, strict=True)
                ]
                for c in turn
            ],
            own,
            [new[column] for column in turn],
        )
        for turn, rows, own in zip(turns, operands, now, strict=False)
    ]
    dots = [column.detail.call for turn in turns for column in turn]
    types = [x.dtype for call in dots for x in call.inputs if x.dtype != BOOL]
    if any(dtype not in FLOATS for dtype in (*types, *(call.outputs[0].dtype for call in dots))):
        raise Unfit(f"{dots[0]} multiplies values that are not floats. Convert them first")
    return Core(
        split,
        axes,
        nodes,
        _sources(split, calls),
        _inside(split, calls),
        [Slot(starts[x], following[x]) for x in carried],
        {split.carries[i]: [carried.index(x) for x in planes[split.carries[i]].flat] for i in split.states},
        {y: nodes.substituted(list(planes[y].flat), new.get) for y in outputs},
        products,
        real if real == jnp.float64 or len(set(types)) != 1 else types[0],
        any(_is_precise(call) for call in dots),
        real,
    )


def _is_precise(call: Call) -> bool:
    precision = call.options["precision"]
    return not all(each in _REDUCED for each in (precision if isinstance(precision, tuple) else [precision]))
