"""Rewrites a choice by index, as `vmap` makes of `cond` and `switch`, into choices by truth."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxgrad._compiler import jaxprs
from jaxgrad._compiler.nodes import BOOL
from jaxgrad._compiler.program import Call, Program, Value, rewritten


def choose_by_truth(program: Program, results: list[Value]) -> list[Value]:
    def rewrite(call: Call, inputs: Sequence[Value], _: Any) -> Sequence[Value] | None:
        if call.name != "select_n" or inputs[0].dtype == BOOL:
            return None
        # Compared before it is broadcast, an index of each sequence becomes a flag.
        spreading = maker if (maker := inputs[0].maker) and maker.name == "broadcast_in_dim" else None

        def choose(index: jax.Array, chosen: jax.Array, *others: jax.Array) -> jax.Array:
            for i, other in enumerate(others):
                is_later = jaxprs.bind(spreading.equation, [index > i])[0] if spreading else index > i
                chosen = jax.lax.select(is_later, other, chosen)
            return chosen

        return program.trace(choose, [spreading.inputs[0] if spreading else inputs[0], *inputs[1:]], call.origin)

    return rewritten(program, results, rewrite)
