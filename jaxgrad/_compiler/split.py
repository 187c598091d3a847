"""Splits a step by what each value depends on. Only what leads from one state to the next must be in the kernel."""

import dataclasses
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

from jaxgrad._checks import FLOATS
from jaxgrad._compiler.choices import choose_by_truth
from jaxgrad._compiler.jaxprs import Loop
from jaxgrad._compiler.nodes import ARITHMETIC, BOOL, DECISIONS, LOGIC
from jaxgrad._compiler.products import tidy_products
from jaxgrad._compiler.program import RULES, Call, Program, Unfit, Value, calls_behind, downstream
from jaxgrad._compiler.rules import CUTS, RESHAPES, Rule, trace_rule
from jaxgrad._compiler.scalars import IDENTITIES, is_elementwise

# Primitives that `vmap` runs for all steps at once with the results and gradients that they have one by one.
_MAPPABLE = {*ARITHMETIC, *DECISIONS, *LOGIC, *IDENTITIES, *RESHAPES, *CUTS, *RULES} | set(
    """add_any argmax argmin bitcast_convert_type closed_call conv_general_dilated convert_element_type cumlogsumexp
    cummax cummin cumprod cumsum digamma dot_general dynamic_slice dynamic_update_slice erf_inv gather integer_pow
    iota jit lgamma nextafter one_minus_square pad random_bits random_fold_in random_seed random_split random_unwrap
    random_wrap reduce_and reduce_max reduce_min reduce_or reduce_precision reduce_prod reduce_sum reduce_window_max
    reduce_window_sum remat2 rev scatter scatter-add select_n shift_left shift_right_arithmetic shift_right_logical
    sort square stop_gradient threefry2x32 tile top_k""".split()  # noqa: SIM905
)
_ADVICE = {
    "scan": "Only the innermost scan can be fused",
    "while": "Write the inner loop out, for a fixed count",
    "cond": "Compute both sides, and choose with `jnp.where`",
    "gather": "Write the choice as a product with a constant matrix",
    "dynamic_slice": "Write the choice as a product with a constant matrix",
    "dynamic_update_slice": "Return what is collected as the step's output",
    "scatter": "Return what is collected as the step's output, or choose with `jnp.where`",
    "scatter-add": "Add an array that is zero elsewhere, or cut the gates apart first",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    constants: list[Value]
    carries: list[Value]
    xs: list[Value]
    nexts: list[Value]  # of the carries
    ys: list[Value]
    states: list[int]  # of the carries. The others are counters and keys, which no state feeds
    varying: set[Value]  # from step to step
    on_state: set[Value]
    rules: dict[Call, Rule] = dataclasses.field(default_factory=dict)

    @property
    def calls(self) -> list[Call]:
        return calls_behind([*self.nexts, *self.ys])

    @property
    def counters(self) -> list[int]:
        return [i for i in range(len(self.carries)) if i not in self.states]

    def moved_by(self, perturbed: Sequence[bool]) -> frozenset[Value]:
        """The values that need a gradient, if these of the loop's operands do."""
        inputs = [x for x, moves in zip([*self.constants, *self.carries, *self.xs], perturbed, strict=True) if moves]
        smooth = [
            call for call in self.calls if call.name != "stop_gradient" and any(y.dtype != BOOL for y in call.outputs)
        ]
        return frozenset(x for x in downstream(smooth, inputs) if x.dtype in FLOATS)

    def rule(self, call: Call) -> Rule:
        if call not in self.rules:
            self.rules[call] = trace_rule(call)
        return self.rules[call]


def split_step(loop: Loop) -> Split:
    program, inputs = Program(), [Value(aval) for aval in loop.body.in_avals]
    _check_effects(loop)
    constants, carries, xs = loop.split(inputs)
    results = program.inline(loop.body, inputs)
    _check_types([*inputs, *(y for call in calls_behind(results) for y in call.outputs)])
    results = tidy_products(program, choose_by_truth(program, results), carries, xs)
    nexts, calls = results[: loop.carries], calls_behind(results)

    states = [i for i, carry in enumerate(carries) if jnp.issubdtype(carry.dtype, jnp.floating)]
    if not states:
        raise Unfit("the carry holds no float state. Without one, `jax.vmap` over the steps does the same")
    while True:
        on_state = downstream(calls, [carries[i] for i in states])
        if not (more := [i for i, x in enumerate(nexts) if x in on_state and i not in states]):
            break
        states = sorted(states + more)
    for i in states:
        if carries[i].dtype not in (*FLOATS, BOOL):
            raise Unfit(f"a state of the carry has the type {carries[i].dtype}. Keep it as float32")
    varying = downstream(calls, [*carries, *xs])
    for call in calls:
        if call.name == "custom_vjp_call" and varying.isdisjoint(call.inputs):
            raise Unfit(f"{call} has a custom derivative, and is the same at every step. Call it before the scan")
    return Split(constants, carries, xs, nexts, results[loop.carries :], states, varying, on_state)


def _check_effects(loop: Loop) -> None:
    for equation in loop.body.eqns:
        names = {inner.primitive.name for inner in _with_inner([equation]) if inner.effects}
        if names := names - {"pvary", "jit", "remat2", *RULES}:
            call = Call(equation, (), equation)
            raise Unfit(f"{call} has an effect or is a collective (`{min(names)}`). Move it out of the step")


def _with_inner(equations: Iterable) -> Iterable:
    for equation in equations:
        yield equation
        for jaxpr in jaxprs_in_params(equation.params):
            yield from _with_inner(jaxpr.eqns)


def _check_types(values: Sequence[Value]) -> None:
    for x in values:
        where = f"{x.maker} makes" if x.maker else "the step takes"
        if not hasattr(x.aval, "dtype"):
            raise Unfit(f"{where} a {x.aval}, which is no array")
        if jnp.issubdtype(x.dtype, jnp.complexfloating):
            raise Unfit(f"{where} complex numbers. Carry the real and the imaginary part as two arrays")
        if not all(isinstance(size, int) and size > 0 for size in x.shape):
            raise Unfit(f"{where} an array of shape {x.shape}, which is empty or symbolic")


def kernel_calls(split: Split, *, greedy: bool) -> list[Call]:
    """Those that must be in the kernel. With `greedy`, also the arithmetic next to them, which saves XLA a pass."""
    nexts = [split.nexts[i] for i in split.states]
    chosen = set(calls_behind(nexts, lambda x: x not in split.on_state))
    for call in split.calls:
        if call in chosen and not (_is_local(split, call, strict=True) or call.name in ("dot_general", "reduce_sum")):
            integers = any(x.dtype.kind in "iu" for x in call.outputs if x.dtype in (jnp.int32, jnp.int64, jnp.uint32))
            advice = _ADVICE.get(call.name, "Keep to floats" if integers else "Use it on the outputs, or on the inputs")
            raise Unfit(f"{call} lies on the way from one state to the next, and has no fused form. {advice}")

    def is_inside(x: Value) -> bool:
        return x.maker in chosen or (x.maker is None and x in split.on_state)

    for call in split.calls if greedy else ():
        own = [x for x in call.inputs if x in split.varying]
        follows = own and all(is_inside(x) and x.shape == call.outputs[0].shape for x in own)
        if follows and call.name not in (*RESHAPES, *CUTS) and _is_local(split, call):
            chosen.add(call)

    # Each operand from outside, and whether it has the full shape of what uses it.
    pending = [(x, True) for x in nexts] + [
        pair for call in chosen if call.name != "dot_general" for pair in _operands(call)
    ]
    while pending:
        x, is_full = pending.pop()
        if x.maker is None or x.maker in chosen or x in split.on_state:
            continue
        call = x.maker
        sinks = greedy and is_full and x in split.varying and x.dtype in FLOATS and call.name != "custom_vjp_call"
        if _only_views(call) or _makes_literal(call) or (sinks and _takes_floats(call) and _is_local(split, call)):
            chosen.add(call)
            pending += [(y, is_full and keeps_size) for y, keeps_size in _operands(call)]
    return [call for call in split.calls if call in chosen]


def _operands(call: Call) -> list[tuple[Value, bool]]:
    return [(x, call.name in CUTS or x.size == call.outputs[0].size) for x in call.inputs]


def _takes_floats(call: Call) -> bool:
    return all(x.dtype in (*FLOATS, BOOL) for x in call.inputs)


def _only_views(call: Call) -> bool:
    """What lies behind it is no larger, and shows which axes the value is constant along."""
    is_cast = call.name in ("convert_element_type", *IDENTITIES) and is_elementwise(call)
    return (is_cast or call.name in ("broadcast_in_dim", "squeeze")) and _takes_floats(call)


def _makes_literal(call: Call) -> bool:
    calls = calls_behind(call.outputs)
    is_simple = all(is_elementwise(each) or each.name == "broadcast_in_dim" for each in calls)
    return is_simple and all(x.maker or x.is_literal for each in calls for x in each.inputs)


def _is_local(split: Split, call: Call, strict: bool = False) -> bool:
    """Whether it keeps to one unit, given that gates may be cut apart and joined."""
    if call.name not in RULES:
        return is_elementwise(call) or call.name in (*RESHAPES, *CUTS)
    try:
        split.rule(call)
    except Unfit:
        if strict:
            raise
        return False
    return True


def check_mappable(split: Split, calls: Iterable[Call]) -> None:
    """For what XLA runs on all steps at once."""
    for call in calls:
        if split.varying.isdisjoint(call.inputs):
            continue
        for equation in _with_inner([call.equation]):
            name = equation.primitive.name
            if name not in _MAPPABLE:
                raise Unfit(f"{call} cannot run for all steps at once. {_ADVICE.get(name, 'Move it out of the step')}")
            # `vmap` gives other bits for the keys of XLA's own generator.
            if name.startswith("random") and any(
                "rbg" in str(x.aval.dtype) for x in (*equation.invars, *equation.outvars)
            ):
                raise Unfit(f"{call} draws from an rbg key. Draw before the scan, or use JAX's default keys")
