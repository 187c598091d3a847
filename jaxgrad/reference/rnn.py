"""The loop that runs a recurrent cell over time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgrad._arrays import live_steps, vary_together, wide
from jaxgrad.reference.cells import Cell, State, StepInputs, Zoneout
from jaxgrad.types import RNNWeights

Step = Callable[[jax.Array, State, Zoneout], tuple[State, State]]


class Controls(NamedTuple):
    lengths: jax.Array | None  # [...]
    resets: jax.Array | None  # [..., T]
    zoneout_mask: jax.Array | None  # [..., T, H]
    mask: jax.Array | None = None  # [..., T]

    def live(self, steps: int) -> jax.Array | None:
        """`[..., T]`, unless all steps are."""
        return self.mask if self.lengths is None else self._within_length(self.mask, steps)

    def cuts(self) -> jax.Array | None:
        """The resets that count: one on a masked step does, and one past the length does not."""
        return None if self.resets is None else self._within_length(self.resets, self.resets.shape[-1])

    def without_dead(self, x: jax.Array) -> jax.Array:
        """`[..., T, C]` with zeros at the dead steps."""
        return x if (live := self.live(x.shape[-2])) is None else jnp.where(live[..., None], x, 0)

    def _within_length(self, flags: Any, steps: int) -> jax.Array:
        return flags if self.lengths is None else live_steps(self.lengths, steps) & (True if flags is None else flags)


def recur(
    cell: Cell,
    x: jax.Array,
    weights: RNNWeights,
    state: State,
    controls: Controls,
    *,
    reverse: bool,
    threshold: Any = None,
    spiking: Any = None,
) -> tuple[State, State]:
    """One direction of a layer. Returns its outputs and its final state."""
    # Widened outside the loop, so that their gradients add up over time in float32.
    weights = jax.tree.map(lambda w: w.astype(wide(x.dtype)), weights)

    def dense(v: jax.Array, matrix: jax.Array, bias: jax.Array | None = None) -> jax.Array:
        product = jnp.matmul(v.astype(x.dtype), matrix.astype(x.dtype), preferred_element_type=matrix.dtype)
        return product if bias is None else product + jnp.broadcast_to(bias, product.shape)

    def project(h: jax.Array) -> jax.Array:
        return h if weights.projection is None else dense(h, weights.projection)

    def step(p: jax.Array, state: State, zoneout: Zoneout) -> tuple[State, State]:
        q = dense(state[0], weights.recurrent_kernel, weights.recurrent_bias)
        return cell.step(StepInputs(p, q, state, zoneout, project, threshold, spiking))

    projected = dense(controls.without_dead(x), weights.kernel, weights.bias)
    outputs, state = over_time(step, projected, state, controls, reverse=reverse)
    return tuple(y.astype(x.dtype) for y in outputs), state


def over_time(step: Step, x: jax.Array, state: State, controls: Controls, *, reverse: bool) -> tuple[State, State]:
    """Runs `outputs, state = step(x[..., t, :], state, zoneout)` with dead steps, resets and zoneout."""
    live, cuts = (None if a is None else a[..., None] for a in (controls.live(x.shape[-2]), controls.cuts()))
    uncut = None if cuts is None else ~cuts

    # Always a choice and never a product with 0, which would let NaN through.
    def keep(where: jax.Array | None, values: State) -> State:
        return values if where is None else tuple(jnp.where(where, v, 0) for v in values)

    def body(state: State, inputs: tuple[Any, ...]) -> tuple[State, State]:
        x, live, uncut, mask = inputs

        def zoneout(old: jax.Array, new: jax.Array) -> jax.Array:
            return new if mask is None else old + keep(live, (mask,))[0] * (new - old)

        # A cut lies before its step in time, and so comes after it in reverse.
        state = state if reverse else keep(uncut, state)
        outputs, new = step(x, keep(live, state), zoneout)
        state = new if live is None else tuple(jnp.where(live, a, b) for a, b in zip(new, state, strict=True))
        return keep(uncut, state) if reverse else state, keep(live, outputs)

    inputs = jax.tree.map(lambda a: jnp.moveaxis(a, -2, 0), (x, live, uncut, controls.zoneout_mask))
    # Without a loop, XLA sees when a backward pass repeats the forward one, and drops the unused products.
    is_short = x.shape[-2] in (2, 3, 4)
    state, outputs = jax.lax.scan(body, vary_together(state, like=inputs), inputs, reverse=reverse, unroll=is_short)
    return tuple(jnp.moveaxis(y, 0, -2) for y in outputs), state
