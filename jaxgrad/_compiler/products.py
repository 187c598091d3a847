"""Rewrites a step's matrix products so that each is large, and depends on the carry only where it must."""

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxgrad._compiler.program import Call, Program, Rewrite, Value, calls_behind, downstream, rewritten


def tidy_products(program: Program, results: list[Value], carries: list[Value], xs: list[Value]) -> list[Value]:
    results = rewritten(program, results, _splitter(program, downstream(calls_behind(results), carries)))
    calls = calls_behind(results)
    return rewritten(program, results, _merger(program, calls, downstream(calls, carries), downstream(calls, xs)))


def _product(call: Call, a: jax.Array, b: jax.Array) -> jax.Array:
    options = {name: call.options[name] for name in ("dimension_numbers", "precision", "preferred_element_type")}
    return jax.lax.dot_general(a, b, **options)


def _is_plain_product(call: Call) -> bool:
    return call.name == "dot_general" and call.options.get("out_sharding") is None


def _splitter(program: Program, on_carry: set[Value]) -> Rewrite:
    """`concatenate([x, h]) @ W` becomes `x @ W[:n] + h @ W[n:]`."""

    def rewrite(call: Call, inputs: Sequence[Value], renew: Callable[[Value], Value]) -> Sequence[Value] | None:
        if not _is_plain_product(call) or sum(x in on_carry for x in call.inputs) != 1:
            return None
        side = int(call.inputs[1] in on_carry)
        joined, contracted = call.inputs[side], call.options["dimension_numbers"][0]
        while joined.maker and joined.maker.name == "convert_element_type":
            joined = joined.maker.inputs[0]
        if not joined.maker or joined.maker.name != "concatenate" or joined.dtype.kind in "iub":
            return None
        axis, parts = joined.maker.options["dimension"], joined.maker.inputs
        if axis not in contracted[side]:
            return None
        weights_axis, dtype = contracted[1 - side][list(contracted[side]).index(axis)], call.inputs[side].dtype

        def split(weights: jax.Array, *pieces: jax.Array) -> jax.Array:
            blocks = jax.lax.split(weights, [x.shape[axis] for x in pieces], weights_axis)
            pairs = [(x.astype(dtype), block)[:: -1 if side else 1] for x, block in zip(pieces, blocks, strict=True)]
            products = [_product(call, *pair) for pair in pairs]
            return sum(products[1:], products[0])

        if all(x in on_carry and x.shape == parts[0].shape for x in parts):
            return None
        return program.trace(split, [inputs[1 - side], *map(renew, parts)], call.origin)

    return rewrite


def _merger(program: Program, calls: list[Call], on_carry: set[Value], on_xs: set[Value]) -> Rewrite:
    """A product of the input for each gate becomes one for all gates."""
    groups: dict[Any, list[Call]] = collections.defaultdict(list)
    for call in filter(_is_plain_product, calls):
        (x, weights), ((_, contracted), (_, batch)) = call.inputs, call.options["dimension_numbers"]
        is_projection = x in on_xs and x not in on_carry and weights not in on_xs and weights not in on_carry
        if is_projection and len(weights.shape) - 1 not in (-1, *contracted, *batch):
            groups[x, weights.aval, *call.options.items()].append(call)
    partners = {call: group for group in groups.values() if len(group) > 1 for call in group}

    def rewrite(call: Call, inputs: Sequence[Value], renew: Callable[[Value], Value]) -> Sequence[Value] | None:
        if call not in partners or any(call.outputs[0].aval.sharding.spec[-1:]):
            return None
        group = partners[call]

        def merged(x: jax.Array, *weights: jax.Array) -> Sequence[jax.Array]:
            return jnp.split(_product(call, x, jnp.concatenate(weights, -1)), len(weights), -1)

        operands = itertools.chain(inputs[:1], (renew(other.inputs[1]) for other in group))
        return [program.trace(merged, list(operands), call.origin)[group.index(call)]]

    return rewrite
