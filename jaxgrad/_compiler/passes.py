"""Cuts a routine into stages, one for each exchange that the schedule makes between its passes."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jaxgrad._compiler.core import Core
from jaxgrad._compiler.nodes import EXCHANGES, Node, ancestors, reached
from jaxgrad._compiler.routines import Routine


class Exchange(NamedTuple):
    """A product, by its index, or sums over the units. Then the first `spreads` of what is sent also give those."""

    product: int | None
    sent: dict[int, Node]  # by plane
    arrivals: dict[Node, int]
    spreads: int = 0


@dataclasses.dataclass(frozen=True)
class Stage:
    arrived: Exchange
    inline: list[Exchange]  # sums that the pass takes itself
    sends: Exchange
    given: dict[Node, int]  # by earlier stages, in these slots of the carry
    carry: dict[int, Node]
    writes: dict[tuple[int, int], Node]  # by stream and plane


@dataclasses.dataclass(frozen=True, eq=False)
class Passes:
    routine: Routine
    stages: list[Stage]
    carried: int
    sums: int
    sent: int

    @property
    def inline(self) -> list[Exchange]:
        return [exchange for stage in self.stages for exchange in stage.inline]

    @property
    def totals(self) -> int:
        return max((len(exchange.sent) + exchange.spreads for exchange in self.inline), default=0)


def cut_into_passes(core: Core, routine: Routine, *, sums_inline: bool) -> Passes:
    writes = {(i, plane): x for i, planes in enumerate(routine.writes.values()) for plane, x in enumerate(planes)}
    order = routine.order
    # A node's turn: whether it follows the second product, and then how many sums in a row.
    turns: dict[Node, tuple[int, int]] = {}
    for x in order:
        after, depth = max((turns[y] for y in x.operands), default=(0, 0))
        turns[x] = (1, 0) if x.op == "product" else (after, depth + (x.op in EXCHANGES))
    first_column = len(core.products[0].columns) if routine.backward and core.products else 0
    arrivals = {x: x.detail for x in order if x.op == "arrival"}
    exchanges = {(0, 0): Exchange(0 if core.products else None, dict(enumerate(routine.sent)), arrivals)}
    for turn in sorted({turns[x] for x in order if x.op in EXCHANGES}):
        exchanges[turn] = _exchange([x for x in order if x.op in EXCHANGES and turns[x] == turn], first_column)
    starts = [turn for turn in exchanges if turn[1] == 0 or not sums_inline]

    def stage_of(turn: tuple[int, int]) -> int:
        return sum(start <= turn for start in starts) - 1

    # What follows from an earlier exchange is carried to where it is needed. All else is computed there.
    exchanged = reached(order, lambda x: x.op in (*EXCHANGES, "arrival"))
    slots: dict[Node, int] = {}
    stages: list[Stage] = []
    for s in reversed(range(len(starts))):
        inline = [exchange for turn, exchange in exchanges.items() if stage_of(turn) == s and turn not in starts]
        sends, arrived = exchanges[starts[(s + 1) % len(starts)]], exchanges[starts[s]]
        carry = {slot: x for x, slot in slots.items() if stage_of(turns[x]) == s}
        carry |= dict(enumerate(routine.nexts)) if not stages else {}
        own = {place: x for place, x in writes.items() if stage_of(turns[x]) == s}
        roots = [*(x for exchange in (*inline, sends) for x in exchange.sent.values()), *carry.values(), *own.values()]
        earlier = {x for x in exchanged if stage_of(turns[x]) < s}
        used = [x for x in ancestors(roots, lambda x: x in earlier or x.op in EXCHANGES) if x in earlier]  # noqa: B023
        given = {x: slots.setdefault(x, len(routine.nexts) + len(slots)) for x in used}
        stages.insert(0, Stage(arrived, inline, sends, given, carry, own))

    between = [stage.arrived for stage in stages if stage.arrived.product is None]
    rows, columns = max((p.rows for p in core.products), default=1), sum(len(p.columns) for p in core.products) or 1
    sums, sent = (rows, columns) if routine.backward else (columns, rows)
    sums = max([sums, *(len(exchange.sent) + exchange.spreads for exchange in between)])
    sent = max([sent, *(len(exchange.sent) for exchange in between)])
    return Passes(routine, stages, len(routine.nexts) + len(slots), sums, sent)


def _exchange(results: Sequence[Node], first_column: int) -> Exchange:
    if results[0].op == "product":
        return Exchange(1, dict(enumerate(results[0].operands, first_column)), {x: x.detail for x in results})
    spreads = [x.operands[0] for x in results if x.op == "spread"]
    sent = list(dict.fromkeys([*spreads, *(x.operands[0] for x in results)]))
    arrivals = {x: sent.index(x.operands[0]) + len(sent) * (x.op == "spread") for x in results}
    return Exchange(None, dict(enumerate(sent)), arrivals, len(spreads))
