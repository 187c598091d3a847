"""Explicit mesh axes. An op runs with them made automatic, so that one partitioner serves both kinds."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxgrad._arrays import Tree, usual_promotion
from jaxgrad._transforms.implementation import resolve


def explicit_spec(x: jax.Array) -> tuple[Any, ...]:
    """The explicit mesh axes of each of x's axes."""
    spec = tuple(jax.typeof(x).sharding.spec)
    return spec + (None,) * (x.ndim - len(spec))


def with_automatic_axes(f: Callable[..., Any], output_specs: Callable[..., Any], *arguments: Any) -> Any:
    """Calls f. From the same arguments, `output_specs` says how the results are split, as a prefix of their tree."""
    mesh = _explicit_mesh(arguments)
    if mesh is None:
        return f(*arguments)
    specs = jax.tree.map(
        lambda spec: jax.NamedSharding(mesh, spec),
        output_specs(*arguments),
        is_leaf=lambda spec: isinstance(spec, PartitionSpec),
    )
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(f, axes=mesh.explicit_axes, out_sharding=specs)(*on_one_mesh(arguments))


def on_one_mesh(arrays: Tree) -> Tree:
    """Moves unplaced floats to the others' explicit mesh.

    JAX's own ways would move their gradients off it again, which a `vmap` over a sharded axis cannot follow.
    """
    mesh = _explicit_mesh(arrays)

    def place(x: jax.Array) -> jax.Array:
        if mesh is None or not jax.typeof(x).sharding.mesh.empty or not jnp.issubdtype(x.dtype, jnp.inexact):
            return x
        return x * jnp.ones(x.shape, x.dtype, out_sharding=jax.NamedSharding(mesh, PartitionSpec()))

    return jax.tree.map(place, arrays)


def _explicit_mesh(arrays: Any) -> Any:
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def jit_op(output_specs: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`jit` for `f(op, implementation, *arrays)` on any mesh. `output_specs` gets the op and the arrays."""

    def decorate(f: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(f)
        @usual_promotion()
        def run(op: Any, implementation: Any, *arrays: Any) -> Any:
            arrays = jax.tree.map(jnp.asarray, arrays)  # as `jit` does, unless it is disabled
            bound = functools.partial(f, op, resolve(implementation))
            return with_automatic_axes(bound, functools.partial(output_specs, op), *arrays)

        return jax.jit(run, static_argnums=(0, 1))

    return decorate
