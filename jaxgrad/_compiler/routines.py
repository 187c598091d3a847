"""A core's two ways through time, each as a routine: what it reads, carries, sends and writes at a step."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgrad._arrays import roomy
from jaxgrad._checks import FLOATS
from jaxgrad._compiler.core import Core
from jaxgrad._compiler.derivative import cheapest_cut, is_exchanged, plain_values, pull_back
from jaxgrad._compiler.nodes import BOOL, DECISIONS, KINKS, Node, ancestors, reached
from jaxgrad._compiler.program import Value, calls_behind, downstream
from jaxgrad._compiler.rules import CUTS, RESHAPES

_MOST_FLAGS = 7
_LINEAR = (*CUTS, *RESHAPES, "add", "sub", "neg", "reduce_sum", "convert_element_type")
_BFLOAT16 = jnp.dtype(jnp.bfloat16)


class Stream(NamedTuple):
    """An array with some planes for each step and sequence. Its key is a kind, and a value or a number."""

    key: tuple[str, Any]
    dtype: Any
    planes: int


@dataclasses.dataclass(frozen=True, eq=False)
class Routine:
    """Its leaves are `carry`, `arrival`, `parameter`, `flag`, and `read` (a stream's key and plane)."""

    backward: bool
    reads: list[Stream]
    writes: dict[Stream, list[Node]]
    nexts: list[Node]
    sent: list[Node]  # into the product between two steps

    @functools.cached_property
    def order(self) -> list[Node]:
        return ancestors([*self.nexts, *self.sent, *(x for planes in self.writes.values() for x in planes)])


class Operands:
    """Where the kernel finds each leaf of a core."""

    def __init__(self, core: Core) -> None:
        self.core, frame = core, core.axes.frame
        constants = [x for x in core.order if x.op == "constant"]
        self.parameters = [x for x in constants if core.has_exchange and not self._has(x.detail[0], frame.batch)]
        self.held = [x for x in constants if x not in self.parameters]  # carried, after the slots
        inputs = [x for x in core.order if x.op in ("input", "ahead")]
        units = [f for width in frame.widths for f in width]
        self.flags = [x for x in inputs if x.dtype == BOOL and not self._has(x.detail[0], units)]
        self.flags = sorted(self.flags, key=lambda x: isinstance(x.detail[0], Value))[:_MOST_FLAGS]
        keys = dict.fromkeys((x.op, x.detail[0]) for x in inputs if x not in self.flags)
        self.inputs = [self.stream(*key) for key in keys]

    def _has(self, x: Any, factors: Sequence[Any]) -> bool:
        return isinstance(x, Value) and not set(factors).isdisjoint(self.core.axes.factors(x))

    def stream(self, kind: str, x: Value) -> Stream:
        frame, planes = self.core.axes.frame, int(np.prod(self.core.axes.planes(x)))
        is_spread = x.size < planes * frame.units * np.prod([f.size for f in (*frame.batch, *frame.groups)])
        return Stream((kind, x), self.storage(roomy(x.dtype) if is_spread else x.dtype), planes)

    def storage(self, dtype: Any) -> Any:
        if self.core.real == jnp.float64 or dtype not in (*FLOATS, BOOL):
            return self.core.real
        return _BFLOAT16 if dtype == BOOL else dtype

    def placed(self, x: Node) -> Node | None:
        make = functools.partial(self.core.nodes.make, dtype=x.dtype)
        for op, own, first in (
            ("parameter", self.parameters, 0),
            ("flag", self.flags, 0),
            ("carry", self.held, len(self.core.slots)),
        ):
            if x in own:
                return make(op, detail=first + own.index(x))
        return make("read", detail=((x.op, x.detail[0]), x.detail[1])) if x.op in ("input", "ahead") else None


def inference_routine(operands: Operands) -> Routine:
    return _forward(operands, plain_values(operands.core, is_differentiated=False).of, {})


def _outputs(operands: Operands, of: dict[Node, Node]) -> dict[Stream, list[Node]]:
    return {operands.stream("output", y): [of[x] for x in planes] for y, planes in operands.core.outputs.items()}


def _forward(operands: Operands, of: dict[Node, Node], residuals: dict[Stream, list[Node]]) -> Routine:
    core = operands.core
    place = functools.partial(core.nodes.substituted, replace=operands.placed)
    nexts = place([*(of[slot.next] for slot in core.slots), *operands.held])
    writes = {stream: place(planes) for stream, planes in (_outputs(operands, of) | residuals).items()}
    return Routine(False, operands.inputs, writes, nexts, nexts[: core.products[0].rows] if core.products else [])


class Training:
    """The forward routine that saves, and the backward one, for gradients of the given values from outside."""

    def __init__(self, operands: Operands, wanted: frozenset[Value]) -> None:
        core = self._core = operands.core
        self._operands, self._wanted, self._values = operands, wanted, plain_values(core, is_differentiated=True)
        self.learned = [x for x in (*operands.parameters, *operands.held) if self._is_wanted(x)]
        of = self._values.of
        multiplied = {
            Stream(("operand", i), core.product_type, product.rows): [of[x] for x in product.operands]
            for i, product in enumerate(core.products)
            if any(
                core.axes.contractions[call].weights in wanted for column in product.columns for _, call, _ in column
            )
        }
        self.trained = [stream.key[1] for stream in multiplied]  # the products whose weights get a gradient
        self._kept, saved = self._choose_saved(_outputs(operands, of) | multiplied)
        self._streams = [*operands.inputs, *_outputs(operands, of), *multiplied, *saved]
        self.forward = _forward(operands, of, multiplied | saved)
        # The backward pass also differentiates what XLA makes of the outputs.
        split = core.split
        used = {
            x
            for call in calls_behind(split.ys, core.outputs.__contains__)
            if call.name not in _LINEAR
            for x in call.inputs
        }
        feeding = [y for y in core.outputs if used & downstream(calls_behind(split.ys, core.outputs.__contains__), [y])]
        self.usual_backward = self.backward(frozenset(core.outputs))[0]  # with a cotangent for every output
        read = [s for s in self.usual_backward.reads if s.key[0] != "d_output"]
        self.residuals = list(dict.fromkeys([*multiplied, *read, *(operands.stream("output", y) for y in feeding)]))

    def _is_wanted(self, x: Node) -> bool:
        return x.op in ("carry", "arrival") or (x.op != "literal" and x.dtype in FLOATS and x.detail[0] in self._wanted)

    def _gradients(self, given: frozenset[Value]) -> dict[Node, Node]:
        core = self._core
        make = functools.partial(core.nodes.make, dtype=core.real)
        seeds = [(slot.next, make("d_carry", detail=i)) for i, slot in enumerate(core.slots)]
        seeds += [
            (core.slots[i].next, make("d_operand", detail=i))
            for i in range(core.products[0].rows if core.products else 0)
        ]
        for y, planes in core.outputs.items():
            seeds += [(x, make("read", detail=(("d_output", y), i))) for i, x in enumerate(planes) if y in given]
        return pull_back(self._values, seeds, self._is_wanted)

    def _choose_saved(self, written: dict[Stream, list[Node]]) -> tuple[dict[Node, Any], dict[Stream, list[Node]]]:
        """The place of each forward value that the backward step reads, and the streams that must be added for them."""
        core, operands = self._core, self._operands
        gradients = self._gradients(frozenset(core.outputs)).values()
        order, forward = ancestors(gradients), set(ancestors(self._values.of.values()))
        late = reached(
            order, lambda x: x.op in ("d_carry", "d_operand", "read") or (is_exchanged(x) and x not in forward)
        )
        needed = {y for x in late for y in x.operands if y not in late} | (set(gradients) - late)
        # From rounded values, a decision could go the other way than it did.
        decisions = [x for x in ancestors(needed) if x.op in KINKS]
        decisive = set(ancestors(y for x in decisions for y in x.operands))

        def storage(x: Node) -> Any:
            is_exact = (
                x.dtype == BOOL
                or x.op in ("stored", "number", "input", "ahead")
                or (x.op == "carry" and self._is_stored(x))
            )
            return operands.storage(x.dtype if is_exact or x not in decisive else core.real)

        places = {
            x: ((x.op, x.detail[0]), x.detail[1])
            for x in forward
            if x.op in ("input", "ahead") and x not in operands.flags
        }
        for stream, planes in written.items():
            places |= {
                x: (stream.key, i)
                for i, x in enumerate(planes)
                if stream.dtype in (storage(x), core.real) and x not in places
            }

        def is_lost(x: Node) -> bool:
            return x.op == "carry" or is_exchanged(x) or (x.op in ("input", "ahead") and x not in operands.flags)

        def cost(x: Node) -> int | None:
            """In bytes that a unit moves at a step."""
            return storage(x).itemsize * (1 if x in places else 2) if x in forward or x.op in DECISIONS else None

        cut = cheapest_cut(needed, cost, is_lost)
        saved = {}
        for dtype in dict.fromkeys(storage(x) for x in cut if x not in places):
            planes = [x for x in cut if x not in places and storage(x) == dtype]
            saved[Stream(("saved", dtype.name), dtype, len(planes))] = planes
        places |= {x: (stream.key, i) for stream, planes in saved.items() for i, x in enumerate(planes)}
        return {x: places[x] for x in cut}, saved

    def _is_stored(self, x: Node) -> bool:
        return self._core.slots[x.detail].next.op == "stored"

    @functools.cache  # noqa: B019
    def backward(self, given: frozenset[Value]) -> tuple[Routine, dict[Any, Any]]:
        """For cotangents of these outputs. Also gives the key of the stream that holds each trained product's."""
        core, operands, found = self._core, self._operands, self._gradients(given)
        nodes, zero = core.nodes, core.nodes.literal(0, core.real)
        leaves = {(x.op, x.detail): found.get(x, zero) for x in core.order if not x.operands}

        def place(x: Node) -> Node | None:
            if x in self._kept:
                return nodes.make("read", dtype=x.dtype, detail=self._kept[x])
            if x.op in ("d_carry", "d_operand"):
                return nodes.make("carry" if x.op == "d_carry" else "arrival", dtype=core.real, detail=x.detail)
            return operands.placed(x)

        def placed(roots: Sequence[Node]) -> list[Node]:
            return nodes.substituted(roots, place)

        first_sum = len(core.slots) + len(operands.held)
        nexts = [leaves.get(("carry", i), zero) for i in range(len(core.slots))] + operands.held
        nexts += [
            nodes.make("add", nodes.make("d_carry", dtype=core.real, detail=first_sum + i), found.get(x, zero))
            for i, x in enumerate(self.learned)
        ]
        writes = {
            stream._replace(key=(f"d_{kind}", x)): placed(
                [leaves.get((kind, (x, i)), zero) for i in range(stream.planes)]
            )
            for stream in operands.inputs
            for kind, x in [stream.key]
            if x in self._wanted
        }
        columns = [placed([found.get(x, zero) for x in product.results]) for product in core.products]
        keys: dict[Any, Any] = {}
        for i in self.trained:
            same = (s for s, planes in writes.items() if planes == columns[i] and s.dtype == core.product_type)
            stream = next(same, Stream(("d_product", i), core.product_type, len(columns[i])))
            writes[stream], keys[i] = columns[i], stream.key
        nexts = placed(nexts)
        roots = [*nexts, *(x for planes in (*writes.values(), *columns) for x in planes)]
        read = {x.detail[0] for x in ancestors(roots) if x.op == "read"}
        reads = [s for s in (*self._streams, *(operands.stream("d_output", y) for y in core.outputs)) if s.key in read]
        return Routine(True, reads, writes, nexts, columns[0] if columns else []), keys
