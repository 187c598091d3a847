"""Dynamic and lightweight convolution, as a sum of shifted slices."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxgrad._arrays import wide
from jaxgrad.reference.dropout import Noise, dropout


@dataclasses.dataclass(frozen=True)
class Geometry:
    steps: int  # of the output; the input has more if it starts with a history
    padding: int
    softmax: bool
    renormalize: bool
    mask_shape: tuple[int, ...]  # that of the weights as the caller gave them


def convolve(
    x: jax.Array, weights: jax.Array, bounds: jax.Array | None, noise: Noise | None, geometry: Geometry
) -> jax.Array:
    """`y[t, c] = Σ_k filter[t, head of c, k] · x[t + k − padding, c]`.

    Args:
        x: `[..., inputs, channels]`.
        weights: `[..., steps, heads, taps]` or `[heads, taps]`.
        bounds: `[..., 3]`: the first real input, the end of the real inputs, and the end of the real outputs.
        noise: of the dropout on the filters.
        geometry: the static options.
    """
    *batch, inputs, channels = x.shape
    (heads, taps), steps, padding = weights.shape[-2:], geometry.steps, geometry.padding
    limits = jnp.array([0, inputs, steps]) if bounds is None else bounds
    first, end, length = jnp.unstack(limits[..., None, None, None], axis=-4)

    def along_time(positions: jax.Array) -> jax.Array:
        return positions.reshape((1,) * (first.ndim - 3) + positions.shape)

    def is_real(rows: jax.Array) -> jax.Array:
        return (along_time(rows) >= first) & (along_time(rows) < end)

    time = jnp.arange(steps)[:, None, None]
    live = along_time(time) < length
    filters = weights.astype(wide(x.dtype))
    if weights.ndim > 2:
        filters = jnp.where(live, filters, 0)
    if geometry.softmax:
        if geometry.renormalize:
            filters = jnp.where(is_real(time + jnp.arange(taps)[None, None] - padding) | ~live, filters, -jnp.inf)
        filters = jax.nn.softmax(filters, axis=-1)
    filters = dropout(filters, noise, geometry.mask_shape)

    rows = x.astype(filters.dtype).reshape(*batch, inputs, heads, channels // heads)
    rows = jnp.where(is_real(jnp.arange(inputs)[:, None, None]), rows, 0)
    rows = jnp.pad(rows, [(0, 0)] * len(batch) + [(padding, steps + taps - 1 - padding - inputs), (0, 0), (0, 0)])
    filters = filters.reshape((1,) * (rows.ndim - filters.ndim) + filters.shape)
    y = sum(filters[..., k, None] * rows[..., k : k + steps, :, :] for k in range(taps))
    return jnp.where(live, y, 0).reshape(*batch, steps, channels).astype(x.dtype)
