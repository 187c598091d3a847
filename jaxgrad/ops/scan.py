"""Any recurrent step, written in plain JAX, as a kernel."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxgrad._arrays import usual_promotion
from jaxgrad._checks import Checks
from jaxgrad._compiler import jaxprs
from jaxgrad._compiler.chains import Chain
from jaxgrad._compiler.chunks import by_chunks, hoisted_bytes
from jaxgrad._compiler.finding import holds_scan, run_with, scans_in
from jaxgrad._compiler.fitting import fit
from jaxgrad._compiler.jaxprs import Loop
from jaxgrad._ffi import devices
from jaxgrad._ffi.rnn import force_schedule
from jaxgrad._ffi.scan import FEWEST_STEPS, FusedScan
from jaxgrad._transforms.folding import call_refolding
from jaxgrad._transforms.implementation import Implementation, resolve
from jaxgrad._transforms.operation import apply

Carry = TypeVar("Carry")

_explaining = jax.make_user_context(False)


def scan(
    f: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    implementation: Implementation = None,
) -> tuple[Carry, Any]:
    """`jax.lax.scan`, with the step compiled into a kernel, forward and backward. The same inputs give the same bits.

    The carry is rounded to its type at each step; within a step, values may be kept wider. `unroll` reaches only
    `lax.scan`, where that is what runs.

    Args:
        implementation: `None` takes a kernel on CUDA if the step fits, and otherwise `lax.scan`; `explain_scans` tells
            which. `"kernel"` raises if the step does not fit, and on the CPU needs a C++ compiler. `"reference"` is
            `lax.scan`.
    """
    return _with_fused_scans(Checks("scan"), implementation, lambda: jax.lax.scan(f, init, xs, length, reverse, unroll))


def fuse_scans(fn: Callable[..., Any], *, implementation: Implementation = None) -> Callable[..., Any]:
    """`fn`, with every `lax.scan` that it traces run as `scan`. Put it inside `grad`.

    `fn` must be pure, as for `jit`. Arguments that are not arrays are left alone. With `"kernel"`, every scan that
    holds no other must fit.
    """
    check = Checks("fuse_scans")
    check.implementation(implementation)
    if not callable(fn):
        raise check.error("fn", "a function", type(fn).__name__, TypeError)

    @functools.wraps(fn, updated=())
    def fused(*arguments: Any, **keywords: Any) -> Any:
        return _with_fused_scans(check, implementation, lambda: fn(*arguments, **keywords))

    return fused


@dataclasses.dataclass(frozen=True)
class Explanation:
    fused: bool
    """Whether the step fits, whatever the machine."""
    reason: str | None
    """Why it does not."""
    source: str
    """The scan's `file:line`."""

    def __str__(self) -> str:
        return f"{self.source}: " + ("fused" if self.fused else f"not fused, because {self.reason}.")


class Report(list[Explanation]):
    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "no scans"


def explain_scans(fn: Callable[..., Any], *arguments: Any, **keywords: Any) -> Report:
    """For each scan that `fn` traces, whether it can be fused, and if not what to change. It runs nothing.

    An argument may be a `jax.ShapeDtypeStruct`.
    """
    # `fn` too is rebuilt inside the trace, in case it is a module that changes its own state.
    leaves, tree = jax.tree.flatten((fn, arguments, keywords))
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array | jax.ShapeDtypeStruct)}

    def call(arrays: dict[int, jax.Array]) -> None:
        fn, arguments, keywords = jax.tree.unflatten(tree, [arrays.get(i, x) for i, x in enumerate(leaves)])
        fn(*arguments, **keywords)

    reasons: dict[JaxprEqn, str | None] = {}

    def examine(equation: JaxprEqn, loop: Loop, operands: list[Any]) -> Sequence[Any]:
        found = fit(loop)
        reasons[equation] = found if isinstance(found, str) else None
        return jaxprs.bind(equation, operands)

    with _explaining(True), jax.disable_jit(False):
        jaxpr = jax.make_jaxpr(call)(arrays)
        jax.make_jaxpr(functools.partial(run_with, examine, jaxpr))(*jaxpr.in_avals)

    def explain(equation: JaxprEqn) -> Explanation:
        outer = "its step holds another scan. Only the innermost scan can be fused"
        hidden = "it is inside a function with a custom derivative. Call `jg.scan` there"
        reason = outer if holds_scan(equation) else reasons.get(equation, hidden)
        return Explanation(reason is None, reason, jaxprs.user_line(equation))

    return Report(map(explain, scans_in(jaxpr.eqns)))


def _with_fused_scans(check: Checks, implementation: Implementation, run: Callable[[], Any]) -> Any:
    check.implementation(implementation)
    implementation = resolve(implementation)
    config: Any = jax.config
    is_plain = implementation is None and (config.jax_disable_jit or not devices.cuda_devices())
    if is_plain or implementation == "reference" or _explaining.value:
        return run()

    leaves: list[Any] = []
    tree = None

    def traced() -> list[Any]:
        nonlocal tree
        found, tree = jax.tree.flatten(run())
        leaves.extend(None if isinstance(x, jax.Array) else x for x in found)
        return [x for x in found if isinstance(x, jax.Array)]

    def run_scan(equation: JaxprEqn, loop: Loop, operands: list[Any]) -> Sequence[Any]:
        if implementation is None and isinstance(loop.length, int) and loop.length < FEWEST_STEPS:
            return jaxprs.bind(equation, operands)
        if not isinstance(found := fit(loop), str):
            return _fused(force_schedule.value, implementation, loop, *operands)
        if implementation == "kernel":
            raise ValueError(f"{check.op}: the scan at {jaxprs.user_line(equation)} cannot be fused, because {found}.")
        return jaxprs.bind(equation, operands)

    with jax.disable_jit(False):
        results = iter(run_with(run_scan, jax.make_jaxpr(traced)()))
    return jax.tree.unflatten(tree, [jnp.asarray(next(results)) if x is None else x for x in leaves])


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
@usual_promotion()
def _fused(schedule: str, implementation: Implementation, loop: Loop, *operands: jax.Array) -> Sequence[jax.Array]:
    found, run_fused = fit(loop), functools.partial(_fused, schedule, implementation)
    assert not isinstance(found, str)
    if loop.length == 0:
        return loop.run(*operands)
    if isinstance(found, Chain):
        return by_chunks(functools.partial(found.run, run_fused), loop, found.split, found.passed_bytes, *operands)

    def run(loop: Loop, *operands: jax.Array) -> Sequence[jax.Array]:
        inputs = [x if jnp.issubdtype(x.dtype, jnp.floating) else None for x in operands]
        others = [x if y is None else None for x, y in zip(operands, inputs, strict=True)]
        return apply(FusedScan(loop, found, schedule), implementation, inputs, others)

    def refold(axes: Sequence[int | None], *operands: jax.Array) -> Sequence[jax.Array] | None:
        """`vmap` of the plain loop is a loop with a wider step, which is compiled in its turn."""
        jaxpr = jax.make_jaxpr(jax.vmap(loop.run, tuple(axes)))(*operands)
        (wider,) = (Loop.of(equation, jaxpr.eqns) for equation in jaxpr.eqns if equation.primitive.name == "scan")
        if isinstance(fit(wider), str):
            return None
        return run_with(lambda _, __, operands: run_fused(wider, *operands), jaxpr, *operands)

    return call_refolding(functools.partial(by_chunks, run, loop, found.split, hoisted_bytes(found)), refold, operands)
