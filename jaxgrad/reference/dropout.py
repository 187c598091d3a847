"""Dropout and its generator, Philox4x32-7, with the same bits as `src/common/random.h`.

A 64-bit integer is a pair of uint32, `(low, high)`, since JAX may have no wider type.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._arrays import vary_together, wide

Pair = tuple[jax.Array, jax.Array]


class Noise(NamedTuple):
    """All that a mask is made from."""

    seed: jax.Array  # uint32[3]: two words of key, and the threshold that 31 random bits must reach
    scale: jax.Array


def make_noise(key: jax.Array, rate: Any, dtype: Any) -> Noise:
    words = jax.random.key_data(key).ravel()
    if len(words) != 2:
        blocks = jnp.pad(words, (0, -len(words) % 4)).reshape(-1, 4)
        words = jnp.zeros_like(words, shape=2)
        for block in blocks:
            words = jnp.stack(philox(words, tuple(block))[:2])
    # The threshold comes from float32 whatever the data's type, so that all types share a mask.
    rate = jnp.clip(rate, 0, 1)
    threshold = jnp.round(rate.astype(jnp.float32) * 2.0**31).astype(jnp.uint32)
    kept = (1 - rate.astype(jnp.promote_types(rate.dtype, wide(dtype)))).astype(wide(dtype))
    return Noise(jnp.append(words, threshold), jnp.where(kept > 0, 1 / kept, 0))


def multiply(a: jax.Array, b: int) -> Pair:
    """The full product of two uint32, from 16-bit halves."""
    a_low, a_high, b_low, b_high = a & 0xFFFF, a >> 16, np.uint32(b & 0xFFFF), np.uint32(b >> 16)
    middle = a_high * b_low + (a_low * b_low >> 16)
    carry = a_low * b_high + (middle & 0xFFFF)
    return a * np.uint32(b), a_high * b_high + (middle >> 16) + (carry >> 16)


def philox(key: jax.Array, counter: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    def one_round(i: jax.Array, words: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        a, b, c, d = words
        (low_a, high_a), (low_c, high_c) = multiply(a, 0xD2511F53), multiply(c, 0xCD9E8D57)
        bumps = i.astype(jnp.uint32) * np.array([0x9E3779B9, 0xBB67AE85], np.uint32)
        return high_c ^ b ^ (key[0] + bumps[0]), low_c, high_a ^ d ^ (key[1] + bumps[1]), low_a

    return jax.lax.fori_loop(0, 7, one_round, vary_together(counter, like=key))


def advance(position: Pair, index: jax.Array, stride: int) -> Pair:
    """`position + index * stride`."""
    index = index.astype(jnp.uint32)
    low, high = multiply(index, stride & 0xFFFFFFFF)
    low = low + position[0]
    return low, position[1] + high + index * np.uint32(stride >> 32) + (low < position[0])


def strides_of(shape: Sequence[int]) -> tuple[int, ...]:
    """Row-major strides, with 0 for axes of size 1 so that they broadcast."""
    return tuple(math.prod(shape[i + 1 :]) if size != 1 else 0 for i, size in enumerate(shape))


def positions(shape: Sequence[int], strides: Sequence[int]) -> Pair:
    position = (jnp.zeros(shape, jnp.uint32),) * 2
    for axis, stride in enumerate(strides):
        position = advance(position, jax.lax.broadcasted_iota(jnp.uint32, shape, axis), stride)
    return position


def keep_mask(seed: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Element n, in row-major order, takes word `n % 4` of block `n // 4`."""
    size = math.prod(shape)
    low, high = positions(((size + 3) // 4,), (1,))
    bits = jnp.stack(philox(seed[:2], (low, high, jnp.zeros_like(low), jnp.zeros_like(low))), axis=-1)
    return (bits >> 1 >= seed[2]).ravel()[:size].reshape(shape)


def dropout(x: jax.Array, noise: Noise | None, mask_shape: Sequence[int] | None = None) -> jax.Array:
    if noise is None:
        return x
    keep = keep_mask(noise.seed, x.shape if mask_shape is None else mask_shape)
    return jnp.where(keep, x.astype(noise.scale.dtype) * noise.scale, 0).astype(x.dtype)
