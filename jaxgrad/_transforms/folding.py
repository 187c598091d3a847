"""Lets `vmap` add to an op's own batch before the op is differentiated.

A `custom_vjp` under `vmap` makes a gradient of the shared weights for each example, and only then adds them up. For a
recurrent layer that can cost more than the layer. `custom_vmap` cannot help, since it cannot be differentiated in
reverse, so this is a primitive: `vmap` folds into it, and differentiation dissolves it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

_foldable = Primitive("jaxgrad_foldable")
_foldable.multiple_results = True


def call_foldable(f: Callable[..., Any], arguments: Any, is_data: Any) -> Any:
    """`f(*arguments)`, for an f that takes any leading axes on its data, and gives them to all its results.

    `is_data` is a prefix of the arguments' tree.
    """
    leaves, tree = jax.tree.flatten(arguments)
    results_tree = None

    def flat(*leaves: jax.Array) -> list[jax.Array]:
        nonlocal results_tree
        results, results_tree = jax.tree.flatten(f(*jax.tree.unflatten(tree, leaves)))
        return results

    is_mappable = jax.tree.leaves(jax.tree.broadcast(is_data, arguments))

    def refold(axes: Sequence[int | None], *arrays: jax.Array) -> Sequence[jax.Array] | None:
        if any(axis is not None and not data for axis, data in zip(axes, is_mappable, strict=True)):
            return None
        size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)

        def lead(x: jax.Array, axis: int | None) -> jax.Array:
            return jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)

        led = [lead(x, axis) if data else x for x, axis, data in zip(arrays, axes, is_mappable, strict=True)]
        return call_refolding(flat, refold, led)

    results = call_refolding(flat, refold, leaves)
    return jax.tree.unflatten(results_tree, results)


def call_refolding(
    f: Callable[..., Any], refold: Callable[..., Any], arrays: Sequence[jax.Array]
) -> Sequence[jax.Array]:
    """`f(*arrays)`. Under `vmap`, `refold(axes, *arrays)` gives results that lead with the mapped axis, or `None`."""
    return _foldable.bind(*arrays, jaxpr=jax.make_jaxpr(f)(*arrays), refold=refold)


def _run(*arrays: jax.Array, jaxpr: Any, **_: Any) -> Any:
    return jaxpr_as_fun(jaxpr)(*arrays)


def _mapped(arrays: Sequence[jax.Array], axes: Sequence[Any], *, jaxpr: Any, refold: Any) -> Any:
    results = refold(axes, *arrays)
    if results is None:
        results = jax.vmap(jaxpr_as_fun(jaxpr), tuple(axes))(*arrays)
    return results, [0] * len(results)


def _differentiated(arrays: Sequence[jax.Array], tangents: Sequence[Any], *, jaxpr: Any, **_: Any) -> Any:
    varied = {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}

    def run(values: dict[int, jax.Array]) -> Any:
        return _run(*(values.get(i, x) for i, x in enumerate(arrays)), jaxpr=jaxpr)

    return jax.jvp(run, ({i: arrays[i] for i in varied},), (varied,))


_foldable.def_impl(_run)
_foldable.def_abstract_eval(lambda *_, jaxpr, **__: jaxpr.out_avals)
mlir.register_lowering(_foldable, mlir.lower_fun(_run, multiple_results=True))
batching.primitive_batchers[_foldable] = _mapped
ad.primitive_jvps[_foldable] = _differentiated
