"""Dynamic and lightweight convolution, as a sum of shifted slices."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgrad._arrays import live_steps, wide
from jaxgrad.reference.dropout import Noise, dropout

FEW_TAPS = 4


@dataclasses.dataclass(frozen=True)
class Options:
    steps: int  # of the output; the input has more if it starts with a history
    padding: int
    softmax: bool
    renormalize: bool
    activation: str | None
    residual: bool
    mask_shape: tuple[int, ...]  # that of the filters, before they are broadcast


class Inputs(NamedTuple):
    x: jax.Array  # [..., inputs, channels]
    weights: jax.Array  # [..., steps, heads, taps] or [heads, taps]; with a basis [..., steps, rank]
    bias: jax.Array | None  # [channels]
    basis: jax.Array | None  # [rank, heads, taps]


class Constants(NamedTuple):
    bounds: jax.Array | None  # [..., 3]: the first real input, the end of those, and the end of the real outputs
    resets: jax.Array | None  # [..., steps]
    noise: Noise | None  # of the dropout on the filters


def convolve(inputs: Inputs, constants: Constants, options: Options) -> jax.Array:
    """`y[t, c] = activation(bias[c] + Σ_k filter[t, head of c, k] · x[t + k − padding, c]) + residual · x[t, c]`."""
    x, weights, bias, basis = jax.tree.map(lambda a: a.astype(wide(a.dtype)), inputs)
    filters = weights if basis is None else from_basis(weights, basis, constants.bounds)
    (*batch, count, channels), (heads, taps) = x.shape, filters.shape[-2:]
    steps, padding = options.steps, options.padding

    limits = jnp.array([0, count, steps]) if constants.bounds is None else constants.bounds
    first, end, length = jnp.unstack(limits[..., None, None, None], axis=-4)
    time, index = jnp.arange(steps)[:, None, None], jnp.arange(count)[:, None, None]
    live = time < length
    uncut: Any = True if constants.resets is None else uncut_taps(constants.resets, count, taps, padding)

    rows = x.reshape(*batch, count, heads, channels // heads)
    if constants.bounds is not None:
        rows = jnp.where((index >= first) & (index < end), rows, 0)
        filters = jnp.where(live, filters, 0) if filters.ndim > 2 else filters
    rows = jnp.pad(rows, [(0, 0)] * len(batch) + [(padding, steps + taps - 1 - padding - count), (0, 0), (0, 0)])

    if options.renormalize:
        source = time + jnp.arange(taps) - padding
        filters = jnp.where(((source >= first) & (source < end) & uncut) | ~live, filters, -jnp.inf)
    if options.softmax:
        filters = _softmax(filters)
    filters = dropout(filters, constants.noise, options.mask_shape)

    def seen(tap: int) -> jax.Array:
        shifted = rows[..., tap : tap + steps, :, :]
        return shifted if constants.resets is None else jnp.where(uncut[..., tap, None], shifted, 0)

    sums: Any = sum(weight * seen(k) for k, weight in enumerate(jnp.split(filters, taps, -1)))
    return finish(sums.reshape(*batch, steps, channels), x, bias, constants.bounds, options).astype(inputs.x.dtype)


def _softmax(filters: jax.Array) -> jax.Array:
    """A few taps go one by one, which XLA fuses with what follows. A reduction would take kernels of its own."""
    if filters.shape[-1] > FEW_TAPS:
        return jax.nn.softmax(filters)
    return jnp.concatenate(_softmax_of_taps(jnp.split(filters, filters.shape[-1], -1)), -1)


@jax.custom_jvp
def _softmax_of_taps(taps: list[jax.Array]) -> list[jax.Array]:
    """Its rule needs only the results. JAX's own would keep the powers and their sum too, in kernels of their own."""
    highest = functools.reduce(jnp.maximum, taps)
    powers = [jnp.exp(tap - highest) for tap in taps]
    inverse = 1 / sum(powers[1:], powers[0])
    return [power * inverse for power in powers]


@_softmax_of_taps.defjvp
def _(primals: Any, tangents: Any) -> tuple[list[jax.Array], list[jax.Array]]:
    shares = _softmax_of_taps(*primals)
    pairs = list(zip(shares, tangents[0], strict=True))
    mean = functools.reduce(jnp.add, [share * tangent for share, tangent in pairs])
    return shares, [share * (tangent - mean) for share, tangent in pairs]


def from_basis(weights: jax.Array, basis: jax.Array, bounds: jax.Array | None) -> jax.Array:
    return jnp.tensordot(_without_dead(weights, bounds), basis, 1)


def uncut_taps(resets: jax.Array, inputs: int, taps: int, padding: int) -> jax.Array:
    """`[..., steps, 1, taps]`: whether each tap lands on the packed sequence of its own step."""
    steps, own = resets.shape[-1], padding + inputs - resets.shape[-1]
    before_row = jnp.pad(resets, [(0, 0)] * (resets.ndim - 1) + [(own, taps - 1 - own)])
    cuts = jnp.stack([before_row[..., k : k + steps] for k in range(taps)], axis=-1).cumsum(-1)
    return (cuts == cuts[..., own, None])[..., None, :]


def finish(sums: jax.Array, x: jax.Array, bias: jax.Array | None, bounds: jax.Array | None, options: Options) -> Any:
    """What follows the sum over the taps."""
    y = _without_dead(sums if bias is None else sums + bias, bounds)
    if options.activation == "silu":
        y = jax.nn.silu(y)
    return y + _without_dead(x[..., x.shape[-2] - options.steps :, :], bounds) if options.residual else y


def _without_dead(rows: jax.Array, bounds: jax.Array | None) -> jax.Array:
    return rows if bounds is None else jnp.where(live_steps(bounds[..., 2], rows.shape[-2])[..., None], rows, 0)
