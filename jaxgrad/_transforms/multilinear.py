"""A primitive for a function that brings its own tangent and transpose, and so has derivatives of every order."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxgrad._arrays import usual_promotion, wide

RESIDUALS = "jaxgrad_residuals"
"""The name that `jax.checkpoint` policies know every op's outputs and residuals by."""

_multilinear = Primitive("jaxgrad_multilinear")


@dataclasses.dataclass(frozen=True, eq=False)
class _Rules:
    """On one flat list of arrays. `None` is a tangent of zeros, and an array that is transposed."""

    run: Callable[[Sequence[Any]], jax.Array] = dataclasses.field(repr=False)
    jvp: Callable[[Sequence[Any], Sequence[Any]], jax.Array] = dataclasses.field(repr=False)
    transpose: Callable[[Sequence[Any], jax.Array], list[Any]] = dataclasses.field(repr=False)


def call_multilinear(
    run: Callable[..., jax.Array],
    jvp: Callable[..., jax.Array],
    transpose: Callable[..., Any],
    inputs: Any,
    constants: Any,
) -> jax.Array:
    """`run(inputs, constants)`, with the rules of a `Multilinear`. None of the three may close over an array."""
    leaves, tree = jax.tree.flatten((tuple(inputs), constants))
    types, count = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves], len(inputs)

    def flat_transpose(arrays: Sequence[Any], cotangent: jax.Array) -> list[Any]:
        known = [own if x is None else x for x, own in zip(arrays, types, strict=True)]
        return [*transpose(*jax.tree.unflatten(tree, known), cotangent), *[None] * (len(types) - count)]

    rules = _Rules(
        lambda arrays: run(*jax.tree.unflatten(tree, arrays)),
        lambda arrays, tangents: jvp(*jax.tree.unflatten(tree, arrays), tangents[:count]),
        flat_transpose,
    )
    return _bind(rules, leaves)


def _bind(rules: _Rules, arrays: Sequence[jax.Array]) -> jax.Array:
    return _multilinear.bind(*arrays, rules=rules, jaxpr=jax.make_jaxpr(rules.run)(list(arrays)))


def _evaluate(*arrays: jax.Array, rules: _Rules, jaxpr: Any) -> jax.Array:
    return jaxpr_as_fun(jaxpr)(*arrays)[0]


@usual_promotion()
def _jvp(arrays: Sequence[jax.Array], tangents: Sequence[Any], *, rules: _Rules, jaxpr: Any) -> tuple[Any, Any]:
    output = checkpoint_name(_multilinear.bind(*arrays, rules=rules, jaxpr=jaxpr), RESIDUALS)
    return output, rules.jvp(list(arrays), [None if isinstance(t, ad.Zero) else t for t in tangents])


@usual_promotion()
def _transpose(cotangent: Any, *arrays: Any, rules: _Rules, jaxpr: Any) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None] * len(arrays)
    return rules.transpose([None if ad.is_undefined_primal(x) else x for x in arrays], cotangent)


def _mapped(arrays: Sequence[jax.Array], axes: Sequence[int | None], *, rules: _Rules, jaxpr: Any) -> Any:
    axes = list(axes)

    def unmapped(gradient: Any, axis: int | None) -> Any:
        if gradient is None:
            return None
        if axis is None:
            return gradient.sum(0, dtype=wide(gradient.dtype)).astype(gradient.dtype)
        return jnp.moveaxis(gradient, 0, axis)

    mapped = _Rules(
        jax.vmap(rules.run, (axes,)),
        jax.vmap(rules.jvp, (axes, axes)),
        lambda *arguments: list(map(unmapped, jax.vmap(rules.transpose, (axes, 0))(*arguments), axes)),
    )
    return _bind(mapped, arrays), 0


_multilinear.def_impl(_evaluate)
_multilinear.def_abstract_eval(lambda *_, jaxpr, **__: jaxpr.out_avals[0])
mlir.register_lowering(_multilinear, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_jvps[_multilinear] = _jvp
ad.primitive_transposes[_multilinear] = _transpose
batching.primitive_batchers[_multilinear] = _mapped
