"""What the compiler needs to know of JAX's own forms. All that differs between versions of jax is here."""

import dataclasses
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun

_OWN_FOLDERS = tuple(f"{folder}/" for folder in (Path(jax.__file__).parent, Path(__file__).parents[1]))
_FRAMEWORKS = ("/flax/", "/equinox/", "/haiku/", "/keras/", "/contextlib.py")


@dataclasses.dataclass(frozen=True)
class Loop:
    """A `scan`, on flat lists of arrays. It takes constants, carries and `xs`, and gives carries and `ys`."""

    body: Any
    constants: int
    carries: int
    length: int
    reverse: bool
    unroll: int
    time_major: bool = True  # whether `xs` and `ys` are likely to lie in memory as they are given

    @staticmethod
    def of(equation: JaxprEqn, neighbours: Sequence[JaxprEqn] = ()) -> "Loop":
        """The parameters that count the operands differ between versions, but their ranks tell them apart in all."""
        body, options = equation.params["jaxpr"], {key: equation.params[key] for key in ("length", "reverse", "unroll")}

        def unstacked(outside: Sequence[Any], inside: Sequence[Any]) -> int:
            return sum(
                getattr(x.aval, "ndim", 0) == getattr(y, "ndim", 0) for x, y in zip(outside, inside, strict=True)
            )

        carries = unstacked(equation.outvars, body.out_avals)
        ends = [x for x in (*equation.invars, *equation.outvars) if getattr(x.aval, "ndim", 0) > 2]
        moves = (
            each for each in neighbours if each.primitive.name == "transpose" and each.params["permutation"][0] != 0
        )
        is_moved = any(x is y for each in moves for x in (*each.invars, *each.outvars) for y in ends)
        constants = unstacked(equation.invars, body.in_avals) - carries
        return Loop(body, constants, carries, **options, time_major=not is_moved)

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        ends = self.constants + self.carries
        return list(operands[: self.constants]), list(operands[self.constants : ends]), list(operands[ends:])

    def run(self, *operands: Any) -> list[Any]:
        constants, initial, xs = self.split(operands)

        def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
            results = jaxpr_as_fun(self.body)(*constants, *carry, *x)
            return results[: self.carries], results[self.carries :]

        final, ys = jax.lax.scan(step, initial, xs, self.length, self.reverse, self.unroll)
        return [*final, *ys]


def closed(jaxpr: Any) -> Any:
    """In jax 0.10, some primitives hold a jaxpr that has no list of constants."""
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def like_original(jaxpr: Any, original: Any) -> Any:
    return jaxpr if isinstance(original, ClosedJaxpr) else jaxpr.jaxpr


def bind(equation: JaxprEqn, arguments: Sequence[Any], **changes: Any) -> list[Any]:
    primitive, scope = equation.primitive, str(equation.source_info.name_stack)
    parameters = primitive.get_bind_params(equation.params | changes)
    with equation.ctx.manager, jax.named_scope(scope) if scope else equation.ctx.manager:
        results = primitive.bind(*arguments, **parameters)
    return list(results) if primitive.multiple_results else [results]


def shard_map_like(equation: JaxprEqn, f: Callable[..., list[Any]], operands: Sequence[Any]) -> Sequence[Any]:
    options = {name: equation.params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
    with equation.ctx.manager:
        mapped = jax.shard_map(lambda *x: tuple(f(*x)), axis_names=equation.params["newly_manual_axes"], **options)
        return jax.jit(mapped)(*operands)


def is_jaxs_own(jaxpr: Any) -> bool:
    """Its trace is cached, so its lines may be those of another caller."""
    return _OWN_FOLDERS[0] in (jaxpr.jaxpr.debug_info.func_src_info or "")


def user_line(equation: JaxprEqn) -> str:
    """`file:line` of the innermost caller that is not jax, this package or, if there is another, a framework."""
    recorded: Any = equation.source_info.traceback
    lines = [(frame.file_name, frame.line_num) for frame in (recorded.frames if recorded else ())]
    # JAX records no caller from outside the trace, and `jaxgrad.scan` is one.
    lines += [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
    lines = [line for line in lines if not line[0].startswith(_OWN_FOLDERS)]
    own = [line for line in lines if not any(name in line[0] for name in _FRAMEWORKS)]
    return "{}:{}".format(*(own + lines)[0])
