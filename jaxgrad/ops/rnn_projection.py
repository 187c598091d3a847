"""The projected LSTM, in terms of the plain one's kernels."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgrad._ffi.rnn import Constants, Inputs, Recurrent, clearing
from jaxgrad._transforms.implementation import Implementation
from jaxgrad._transforms.operation import apply
from jaxgrad.ops.scan import fuse_scans
from jaxgrad.reference.cells import State, Zoneout
from jaxgrad.reference.rnn import Controls, over_time


def projected_lstm(op: Recurrent, implementation: Implementation, inputs: Inputs, controls: Controls) -> Any:
    """With `m` the cell's own output, `h = m @ projection`. The kernels run on `m`, and take `h` as more input."""
    x, (weights,), (state,), _ = inputs
    projection, dtype = weights.projection, x.dtype
    assert projection is not None
    hidden, projected = projection.shape
    # Folding does hidden / projected times the reference's arithmetic, and zoneout rules it out.
    if implementation is None and (controls.zoneout_mask is not None or hidden > 4 * projected):
        return fuse_scans(apply)(op, "reference", inputs, Constants(controls, None))

    def run(x: jax.Array, h: jax.Array, c: jax.Array, recurrent: jax.Array, controls: Controls) -> Any:
        kernel = jnp.concatenate([weights.kernel, weights.recurrent_kernel])
        plain = weights._replace(kernel=kernel, recurrent_kernel=recurrent, projection=None)
        wider = Inputs(jnp.concatenate([x, h.astype(dtype)], axis=-1), (plain,), ((jnp.zeros_like(c), c),), (None,))
        (m,), ((last, c),) = apply(op, implementation, wider, Constants(controls, None))
        return m, jnp.matmul(last.astype(dtype), projection, preferred_element_type=c.dtype), c

    if controls.zoneout_mask is not None:

        def step(x: jax.Array, state: State, zoneout: Zoneout) -> tuple[State, State]:
            unused = jnp.zeros((hidden, 4 * hidden), dtype)
            _, h, c = run(x[..., None, :], state[0][..., None, :], state[1], unused, Controls(None, None, None))
            h = zoneout(state[0], h)
            return (h.astype(dtype),), (h, c)

        controls = jax.lax.stop_gradient(controls)
        outputs, final = over_time(step, controls.without_dead(x), state, controls, reverse=op.reverse)
        return outputs, (final,)

    # The projection folds into the recurrent kernel, and the initial h enters as input to the first step alone.
    live = controls.live(x.shape[-2])
    live = jnp.ones(x.shape[:-1], bool) if live is None else live
    is_first = live & (jax.lax.cumsum(live.astype(jnp.int32), live.ndim - 1, op.reverse) == 1)
    is_untouched = ~live.any(-1)
    if controls.resets is not None:
        clears, clears_final = clearing(controls, op.reverse)
        is_first, is_untouched = is_first & ~clears, is_untouched & ~clears_final
    h = jnp.where(is_first[..., None], state[0][..., None, :], 0)
    m, h, c = run(x, h, state[1], projection @ weights.recurrent_kernel, controls)
    return (controls.without_dead(m @ projection),), ((jnp.where(is_untouched[..., None], state[0], h), c),)
