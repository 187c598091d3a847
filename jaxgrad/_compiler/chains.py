"""Cuts a loop whose states feed each other one way, as the layers of a stack do, into loops that run in turn."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxgrad._compiler.jaxprs import Loop
from jaxgrad._compiler.program import Value, calls_behind, evaluate
from jaxgrad._compiler.split import Split

_MOST_LINKS = 16  # each may have kernels of its own to compile


@dataclasses.dataclass(frozen=True)
class Link:
    """One loop of a chain. It reads what earlier ones made at each step as `xs`."""

    body: Any
    constants: list[Value]
    carries: list[Value]
    xs: list[Value]
    ys: list[Value]

    def loop(self, whole: Loop) -> Loop:
        return dataclasses.replace(whole, body=self.body, constants=len(self.constants), carries=len(self.carries))


@dataclasses.dataclass(frozen=True, eq=False)
class Chain:
    split: Split
    links: list[Link]

    @property
    def passed_bytes(self) -> int:
        """At each step."""
        return sum(y.bytes for link in self.links[:-1] for y in link.ys)

    def run(self, run_link: Callable[..., Sequence[Any]], loop: Loop, *operands: Any) -> list[Any]:
        """What `loop.run` gives, from `run_link(its loop, *its operands)`."""
        split, (constants, initial, xs) = self.split, loop.split(operands)
        unstacked = dict(zip([*split.constants, *split.carries], [*constants, *initial], strict=True))
        stacked = dict(zip(split.xs, xs, strict=True))
        for link in self.links:
            own = [*(unstacked[x] for x in (*link.constants, *link.carries)), *(stacked[x] for x in link.xs)]
            results = run_link(link.loop(loop), *own)
            unstacked |= zip(link.carries, results, strict=False)
            stacked |= zip(link.ys, results[len(link.carries) :], strict=True)
        return [*(unstacked[x] for x in split.carries), *(stacked[y] for y in split.ys)]


def find_chain(split: Split) -> Chain | None:
    groups = _in_turn(split)
    if not 1 < len(groups) <= _MOST_LINKS:
        return None
    following = dict(zip(split.carries, split.nexts, strict=True))
    known, reads, makes = dict.fromkeys(split.xs), [], []
    for carries in groups:
        results = [following[x] for x in carries] + (split.ys if carries is groups[-1] else [])
        calls = calls_behind(results, known.__contains__)
        used = dict.fromkeys([*results, *(x for call in calls for x in call.inputs)])
        reads.append(([x for x in split.constants if x in used], [x for x in used if x in known]))
        # What no state feeds is cheaper made again, but a custom rule must get its whole cotangent at once.
        kept = [y for call in calls for y in call.outputs if y in split.on_state or call.name == "custom_vjp_call"]
        makes.append([*carries, *kept])
        known |= dict.fromkeys(makes[-1])

    def link(carries: list[Value], constants: list[Value], xs: list[Value], made: list[Value]) -> Link:
        ys = split.ys if carries is groups[-1] else [y for y in made if any(y in later for _, later in reads)]
        inputs, outputs = [*constants, *carries, *xs], [*(following[x] for x in carries), *ys]
        trace = jax.make_jaxpr(lambda *arrays: evaluate(outputs, dict(zip(inputs, arrays, strict=True))))
        return Link(trace(*(x.aval for x in inputs)), constants, carries, xs, ys)

    return Chain(split, [link(own, *read, made) for own, read, made in zip(groups, reads, makes, strict=True)])


def _in_turn(split: Split) -> list[list[Value]]:
    """The states that feed each other, after all that feed them. A counter joins the first group that needs it."""

    def read_by(x: Value) -> set[int]:
        used = {x, *(y for call in calls_behind([x]) for y in call.inputs)}
        return {i for i, carry in enumerate(split.carries) if carry in used}

    needs = [read_by(x) | {i} for i, x in enumerate(split.nexts)]
    for i in range(len(needs)):
        needs = [own | needs[i] if i in own else own for own in needs]

    groups: list[set[int]] = []
    for own in sorted((needs[i] for i in split.states), key=len):
        groups += [rest] if (rest := own.difference(*groups)) else []
    groups[-1] |= set(split.counters).difference(*groups)
    return [[split.carries[i] for i in sorted(group)] for group in groups]
