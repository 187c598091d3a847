"""Between a step's arrays and the kernel's, which are `[groups..., batch..., (time,) planes, hidden]`."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxgrad._arrays import ALIGNED_DEPTH, pad_axis, round_up, spread
from jaxgrad._compiler.axes import Factor, finest, size_of
from jaxgrad._compiler.core import Core
from jaxgrad._compiler.program import Call, Value

Named = tuple[Hashable, Factor]  # a factor, and the side of a matrix that it is on


def _flat(axes: Sequence[Sequence[Named]]) -> list[Named]:
    return [name for axis in axes for name in axis]


def _arranged(x: jax.Array, have: Sequence[Named], want: Sequence[Sequence[Named]]) -> jax.Array:
    """With an axis for each list of `want`. It broadcasts along what x lacks, and takes index 0 of what is unwanted."""
    wanted = _flat(want)
    x = x.reshape([f.size for _, f in have])[tuple(slice(None) if name in wanted else 0 for name in have)]
    kept = [name for name in have if name in wanted]
    x = x.transpose([kept.index(name) for name in wanted if name in kept])
    x = spread(x.reshape([name[1].size if name in kept else 1 for name in wanted]), tuple(f.size for _, f in wanted))
    return x.reshape([size_of(f for _, f in axis) for axis in want])


def _named(factors: Sequence[Factor], side: Hashable = None) -> list[Named]:
    return [(side, f) for f in factors]


@dataclasses.dataclass(frozen=True)
class Packing:
    core: Core
    steps: int
    hidden: int  # the units, with any padding

    def _layouts(self, value: Value, timed: bool, shared: bool) -> tuple[list[list[Named]], list[list[Named]]]:
        """The factors of each axis, as the step has them and as the kernel does."""
        axes, frame = self.core.axes, self.core.axes.frame
        time, factors = [_named([Factor(self.steps)], "time")] * timed, axes.factors(value)
        outer = [_named([f]) for f in (*frame.groups, *([] if shared else frame.batch))]
        inner = _named([f for f in factors if f.is_plane]), _named(frame.width_of(factors) or frame.widths[0])
        return [*time, *(_named(finest([axis])) for axis in axes.of(value))], [*outer, *time, *inner]

    def pack(self, value: Value, x: jax.Array, dtype: Any, *, timed: bool = False, shared: bool = False) -> jax.Array:
        own, kernels = self._layouts(value, timed, shared)
        return pad_axis(_arranged(jnp.asarray(x).astype(dtype), _flat(own), kernels), -1, self.hidden)

    def project(self, value: Value, rows: jax.Array, weights: jax.Array, time_major: bool) -> jax.Array:
        """What `pack` makes of `rows @ weights`. Padding and arranging the operands spares a pass over the result."""
        axes, frame, options = self.core.axes, self.core.axes.frame, self.core.projections[value].options
        time, depth = _named([Factor(self.steps)], "time"), _named([Factor(len(weights))], "depth")
        batch, groups, own = [_named([f]) for f in frame.batch], [_named([f]) for f in frame.groups], rows.ndim - 2
        outer = [time, *batch] if time_major else [*batch, time]
        rows = _arranged(rows, [*time, *_named(finest(axes.of(value)[:own])), *depth], [*outer, depth])
        columns = finest(axes.of(value)[own:])
        inner = _named([f for f in columns if f.is_plane]), _named(frame.width_of(columns))
        weights = pad_axis(_arranged(weights, [*depth, *_named(columns)], [depth, *groups, *inner]), -1, self.hidden)

        aligned = round_up(len(weights), ALIGNED_DEPTH)
        product = jax.lax.dot_general(
            pad_axis(rows, -1, aligned),
            jax.lax.collapse(pad_axis(weights, 0, aligned), 1),
            (([len(outer)], [0]), ([], [])),
            options["precision"],
            options["preferred_element_type"],
        )
        order = [*outer, *groups]
        product = product.reshape(*rows.shape[:-1], *weights.shape[1:])
        return product.transpose(*map(order.index, (*groups, *batch, time)), len(order), len(order) + 1)

    def unpack(self, value: Value, x: jax.Array, *, timed: bool = False) -> jax.Array:
        own, kernels = self._layouts(value, timed, False)
        x = x[..., : size_of(f for _, f in kernels[-1])]
        return _arranged(x, _flat(kernels), own).astype(value.dtype)

    def flag(self, value: Value, x: jax.Array) -> jax.Array:
        """`[groups..., batch..., time, planes]`, of a value that has no units."""
        own, kernels = self._layouts(value, True, False)
        return _arranged(x, _flat(own), kernels[:-1])

    def weights(self, arrays: dict[Value, jax.Array]) -> jax.Array:
        """`[groups..., rows · hidden, columns · hidden]`, with the products side by side."""
        core = self.core
        calls = dict.fromkeys(call for product in core.products for column in product.columns for _, call, _ in column)
        blocks = {call: self._blocks(call, arrays[core.axes.contractions[call].weights]) for call in calls}
        zeros = jnp.zeros_like(next(iter(blocks.values()))[0])

        def block(column: list[tuple[int, Call, int]], row: int) -> jax.Array:
            own = [blocks[call][plane] for at, call, plane in column if at == row]
            return sum(own[1:], own[0]) if own else zeros

        columns, rows = [c for product in core.products for c in product.columns], max(p.rows for p in core.products)
        return jnp.concatenate([jnp.concatenate([block(c, row) for c in columns], -1) for row in range(rows)], -2)

    def _blocks(self, call: Call, x: jax.Array) -> Sequence[jax.Array]:
        axes, frame = self.core.axes, self.core.axes.frame
        contraction = axes.contractions[call]
        side = call.inputs.index(contraction.weights)
        contracted, batch = (pair[side] for pair in call.options["dimension_numbers"])
        roles = ["rows" if i in contracted else None if i in batch else "columns" for i in range(x.ndim)]
        have = [
            name
            for role, axis in zip(roles, axes.of(contraction.weights), strict=True)
            for name in _named(finest([axis]), role)
        ]
        want = [[name for name in have if name[1].is_plane], *(_named([f]) for f in frame.groups)]
        want += [
            _named(frame.width_of(finest(own)), role)
            for role, own in (("rows", contraction.summed), ("columns", contraction.new))
        ]
        x = _arranged(jnp.asarray(x).astype(self.core.product_type), have, want)
        return jnp.unstack(pad_axis(pad_axis(x, -1, self.hidden), -2, self.hidden))

    def explicit_spec(self, *, timed: bool) -> jax.sharding.PartitionSpec:
        """How a kernel's array is split over explicit mesh axes: as the states are."""
        axes, frame = self.core.axes, self.core.axes.frame
        entries = {
            factors[0]: entry
            for state in self.core.finals
            for axis, entry in zip(axes.of(state), state.aval.sharding.spec, strict=False)
            if entry and (factors := finest([axis]))
        }
        units = None if self.core.has_exchange or not frame.widths[0] else entries.get(frame.widths[0][0])
        return jax.P(*map(entries.get, (*frame.groups, *frame.batch)), *[None] * (1 + timed), units)
