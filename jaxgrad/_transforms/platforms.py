"""Chooses by platform when a program is lowered, and traces only the choice.

`lax.platform_dependent` traces every branch: it would query a GPU for arrays on the CPU, and unroll a reference that
never runs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import batching, mlir

from jaxgrad._arrays import is_symbolic

# "shapes" is traced for the types of the results alone. "other" also stands for symbolic shapes, which no kernel takes.
Platform = Literal["cpu", "cuda", "other", "shapes"]

_by_platform = Primitive("jaxgrad_by_platform")
_by_platform.multiple_results = True


def by_platform(f: Callable[..., Any], *arguments: Any) -> Any:
    """`f(platform, *arguments)`, for an f that closes over no array, and is not differentiated.

    Where f gives `None` in place of results that it has for "shapes", they are zeros.
    """
    leaves, tree = jax.tree.flatten(arguments)
    x64 = jax.enable_x64.value

    def call(platform: Platform, *leaves: jax.Array) -> Any:
        with jax.enable_x64(x64):
            return f(platform, *jax.tree.unflatten(tree, leaves))

    jaxpr, shapes = jax.make_jaxpr(functools.partial(call, "shapes"), return_shape=True)(*leaves)

    def fill(result: Any, shapes: Any) -> Any:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes) if result is None else result

    def flat(platform: Platform, *leaves: jax.Array) -> list[jax.Array]:
        with jax.enable_x64(x64):
            return jax.tree.leaves(jax.tree.map(fill, call(platform, *leaves), shapes, is_leaf=lambda x: x is None))

    return jax.tree.unflatten(jax.tree.structure(shapes), _by_platform.bind(*leaves, f=_Choice(flat), jaxpr=jaxpr))


class _Choice:
    """Prints without an address, so that a program's text repeats."""

    def __init__(self, f: Callable[..., Any]) -> None:
        self.on = f

    def __repr__(self) -> str:
        return "<traced when lowered>"


def _run(*arrays: jax.Array, **parameters: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_by_platform.bind, **parameters))(*arrays)


def _lower(platform: Platform, context: Any, *values: Any, f: _Choice, jaxpr: Any) -> Any:
    return mlir.lower_fun(functools.partial(f.on, platform), multiple_results=True)(context, *values)


def _mapped(arrays: Sequence[jax.Array], axes: Sequence[Any], *, f: _Choice, jaxpr: Any) -> Any:
    def mapped(platform: Platform, *arrays: jax.Array) -> Any:
        return jax.vmap(functools.partial(f.on, platform), tuple(axes))(*arrays)

    if is_symbolic(arrays):
        results = mapped("other", *arrays)
    else:
        shapes = jax.make_jaxpr(jax.vmap(jaxpr_as_fun(jaxpr), tuple(axes)))(*arrays)
        results = _by_platform.bind(*arrays, f=_Choice(mapped), jaxpr=shapes)
    return results, [0] * len(results)


_by_platform.def_impl(_run)
# JAX also reads the jaxpr to learn that a partitioner inside will need the devices.
_by_platform.def_abstract_eval(lambda *_, jaxpr, **__: jaxpr.out_avals)
mlir.register_lowering(_by_platform, functools.partial(_lower, "other"))
mlir.register_lowering(_by_platform, functools.partial(_lower, "cpu"), platform="cpu")
mlir.register_lowering(_by_platform, functools.partial(_lower, "cuda"), platform="cuda")
batching.primitive_batchers[_by_platform] = _mapped
