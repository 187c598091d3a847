"""Writes the C++ of a step, as `src/rnn/traced.h` describes it. Only numbers come from the user's program."""

import collections
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jaxgrad._compiler.core import Core
from jaxgrad._compiler.nodes import ARITHMETIC, BOOL, DECISIONS, EXCHANGES, KINKS, LOGIC, Node, ancestors, reached
from jaxgrad._compiler.passes import Passes, Stage
from jaxgrad._compiler.routines import Routine

TYPES = {"bfloat16": "BFloat16", "float16": "Half", "float32": "float", "float64": "double"}
_FORMS = ARITHMETIC | DECISIONS | LOGIC | {"narrow": "{0}", "stop_gradient": "{0}"}

_STEP = """
namespace jaxgrad::rnn {{

template <class Lanes>
struct {name} {{
  using V = typename Lanes::V;
  using Real = {real};
  using Sizes = SweepSizes<{backward}, {sums}, {sent}, {carried}, {stages}, {totals}>;
  static constexpr int kParameters = {parameters}, kFed = {fed}, kRead = {read};
  static constexpr bool kReadsFlags = {flags}, kIsPadded = {padded};

  struct Held {{
{held}
  }};
  V v[{values}];
  Pack<bool, Lanes::kCount> b[{bools}];

  template <class F>
  static JAXGRAD_INLINE constexpr void each_read_stream(F f) {{
{read_streams}
  }}
  template <class F>
  static JAXGRAD_INLINE constexpr void each_written_stream(F f) {{
{written_streams}
  }}
  template <class F>
  static JAXGRAD_INLINE void each_read(Held& held, F f) {{
{each_read}
  }}
  JAXGRAD_INLINE void prepare(int stage, const V* read, uint32_t flags, const V* parameters, const V* carry) {{
{prepare}
  }}
  template <class AddUp>
  JAXGRAD_INLINE void step(int stage, const V* sums, V* sent, AddUp add_up) {{
{step}
  }}
  JAXGRAD_INLINE void settle(int stage, V* carry) {{
{settle}
  }}
  template <class F>
  JAXGRAD_INLINE void each_written(int stage, F f) const {{
{each_written}
  }}
}};

}}  // namespace jaxgrad::rnn
"""


def step_name(routine: Routine) -> str:
    """As a profile shows it."""
    return "BackwardSweepStep" if routine.backward else "ForwardSweepStep"


def emit_step(core: Core, passes: Passes, hidden: int, parameters: int, stored_as: Callable[[Any], Any]) -> str:
    """`stored_as` gives the type that the handler has a stream of some type in."""
    routine = passes.routine
    fused = _fused_products(routine)

    def plane(streams: Sequence[Any], stream: int, index: int) -> str:
        element = TYPES[stored_as(streams[stream].dtype).name]
        return f"Plane<{element}, {stream}, {streams[stream].planes}, {index}, {hidden}>{{}}"

    def each_stream(streams: Sequence[Any]) -> str:
        return _indented((f"f({plane(streams, i, 0)});" for i in range(len(streams))), 4)

    keys = [stream.key for stream in routine.reads]
    reads: dict[tuple[int, int], int] = {}
    writers = [
        _StageWriter(stage, fused, lambda x: reads.setdefault((keys.index(x.detail[0]), x.detail[1]), len(reads)))
        for stage in passes.stages
    ]
    written = [[f"f({plane(list(routine.writes), *place)}, {v});" for place, v in w.written.items()] for w in writers]
    held = (
        f"typename Lanes::template Held<{TYPES[stored_as(routine.reads[s].dtype).name]}> p{i};"
        for (s, _), i in reads.items()
    )
    return _STEP.format(
        name=step_name(routine),
        real=TYPES[core.real.name],
        backward=int(routine.backward),
        sums=passes.sums,
        sent=passes.sent,
        carried=passes.carried,
        stages=len(passes.stages),
        totals=passes.totals,
        parameters=parameters,
        fed=core.products[0].rows if core.products else 0,
        read=len(reads),
        flags=int(any(w.reads_flags for w in writers)),
        padded=int(hidden > core.axes.frame.units),
        held=_indented(held, 4),
        values=max(w.counts["v"] for w in writers) + 1,
        bools=max(w.counts["b"] for w in writers) + 1,
        read_streams=each_stream(routine.reads),
        written_streams=each_stream(list(routine.writes)),
        each_read=_indented((f"f({plane(routine.reads, *place)}, held.p{i}, {i});" for place, i in reads.items()), 4),
        prepare=_by_stage(w.prepare for w in writers),
        step=_by_stage(w.step for w in writers),
        settle=_by_stage(w.settle for w in writers),
        each_written=_by_stage(written),
    )


def _fused_products(routine: Routine) -> set[Node]:
    """The products that join their one sum in an `fma`.

    None leads to a decision, which the backward step may work out again, and must find as the forward step did.
    """
    order = routine.order
    decisive = set(ancestors(y for x in order if x.op in KINKS for y in x.operands))
    uses = collections.Counter(y for x in order for y in x.operands)
    sums = (x for x in order if x.op in ("add", "sub") and x not in decisive)
    products = ([y for y in x.operands if y.op == "mul" and uses[y] == 1][-1:] for x in sums)
    return {y for chosen in products for y in chosen}


def _indented(lines: Iterable[str], spaces: int) -> str:
    return "\n".join(" " * spaces + line for line in lines)


def _by_stage(bodies: Iterable[list[str]]) -> str:
    *earlier, last = bodies
    heads = [f"{'} else ' * (i > 0)}if (stage == {i}) {{" for i in range(len(earlier))] + [
        "} else {" if earlier else "{"
    ]
    lines = [
        line for head, body in zip(heads, [*earlier, last], strict=True) for line in (head, *(f"  {x}" for x in body))
    ]
    return _indented([*lines, "}"], 4)


def _for_lanes(lines: Sequence[str]) -> list[str]:
    return (
        ["JAXGRAD_UNROLL", "for (int l = 0; l < Lanes::kCount; ++l) {", *(f"  {x}" for x in lines), "}"]
        if lines
        else []
    )


class _StageWriter:
    def __init__(self, stage: Stage, fused: set[Node], read_index: Callable[[Node], int]) -> None:
        self._stage, self._read_index = stage, read_index
        self._fused = fused - stage.given.keys()
        self._names: dict[Node, str] = {}
        self.counts, self.reads_flags = {"v": 0, "b": 0}, False

        urgent = [x for exchange in (*stage.inline, stage.sends) for x in exchange.sent.values()]
        order = ancestors([*urgent, *stage.carry.values(), *stage.writes.values()], self._is_leaf)
        waiting = (
            reached(order, lambda x: x not in stage.given and x.op in (*EXCHANGES, "arrival")) - stage.given.keys()
        )
        # The leaves, since the next fetch overwrites them.
        early = {*ancestors(urgent, self._is_leaf), *filter(self._is_leaf, order)} - waiting
        self.prepare = _for_lanes(self._compute(x for x in order if x in early))

        lines = [self._assign(x, f"sums[{i}][l]") for x, i in stage.arrived.arrivals.items()]
        self.step = []
        for i, exchange in enumerate(stage.inline):
            count = len(exchange.sent)
            self.step += [
                f"V totals{i}[{count + exchange.spreads}];",
                *_for_lanes(lines + self._set(f"totals{i}", exchange.sent)),
            ]
            self.step.append(f"add_up.template operator()<{count}, {exchange.spreads}>(totals{i});")
            lines = [self._assign(x, f"totals{i}[{place}][l]") for x, place in exchange.arrivals.items()]
        self.step += _for_lanes(lines + self._set("sent", stage.sends.sent))

        self.written = {place: f"v[{self.counts['v'] + i}]" for i, place in enumerate(stage.writes)}
        first = self.counts["v"]
        self.counts["v"] += len(stage.writes)
        self.settle = _for_lanes(
            self._set("v", dict(enumerate(stage.writes.values(), first))) + self._set("carry", stage.carry)
        )

    def _is_leaf(self, x: Node) -> bool:
        return not x.operands or x in self._stage.given or x.op in EXCHANGES

    def _set(self, array: str, nodes: dict[int, Node]) -> list[str]:
        lines = self._compute(ancestors(nodes.values(), self._names.__contains__))
        return lines + [f"{array}[{i}][l] = {self._name(x)};" for i, x in nodes.items()]

    def _compute(self, order: Iterable[Node]) -> list[str]:
        return [self._assign(x, self._formula(x)) for x in order if x not in self._names and x.op != "literal"]

    def _assign(self, x: Node, formula: str) -> str:
        array = "b" if x.dtype == BOOL else "v"
        self._names[x] = f"{array}[{self.counts[array]}][l]"
        self.counts[array] += 1
        return f"{self._names[x]} = {formula};"

    def _name(self, x: Node) -> str:
        if x.op != "literal":
            return self._names[x]
        if x.dtype == BOOL:
            return "true" if x.detail else "false"
        if math.isfinite(x.detail):
            return f"Real({x.detail.hex()})"
        return f"Real({'0 * ' if math.isnan(x.detail) else '-' * (x.detail < 0)}infinity())"

    def _formula(self, x: Node) -> str:
        if x in self._stage.given:
            return f"carry[{self._stage.given[x]}][l]"
        if x.op == "flag":
            self.reads_flags = True
            return f"flags >> {x.detail} & 1"
        if x.op == "read":
            return f"read[{self._read_index(x)}][l]"
        if x.op in ("carry", "parameter"):
            return f"{'carry' if x.op == 'carry' else 'parameters'}[{x.detail}][l]"
        operands = [self._name(y) for y in x.operands]
        if product := next((y for y in x.operands if y in self._fused), None):  # the compiler drops it, if unused
            (a, b), is_first = map(self._name, product.operands), product is x.operands[0]
            signs = ("", "") if x.op == "add" else ("", "-") if is_first else ("-", "")
            return f"fma({signs[0]}{a}, {b}, {signs[1]}{operands[is_first]})"
        if x.op == "stored":
            return f"round_to<{TYPES[x.dtype.name]}>(Real({operands[0]}))"
        if x.op == "tanh" and x.dtype.itemsize == 2:
            return f"narrow_tanh({operands[0]})"
        return _FORMS[x.op].format(*operands)
