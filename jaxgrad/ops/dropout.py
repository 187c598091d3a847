"""Dropout with no stored mask."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxgrad._checks import Checks, is_key
from jaxgrad._ffi.dropout import Dropout
from jaxgrad._transforms.explicit_axes import explicit_spec, jit_op
from jaxgrad._transforms.implementation import Implementation
from jaxgrad._transforms.operation import apply
from jaxgrad.reference.dropout import make_noise


def dropout(
    x: ArrayLike,
    rate: ArrayLike,
    key: jax.Array | None = None,
    *,
    deterministic: bool = False,
    broadcast_dims: Sequence[int] = (),
    implementation: Implementation = None,
) -> jax.Array:
    """Sets each element to 0 with probability `rate`, and scales the others by `1 / (1 - rate)`.

    The mask depends only on the key, the rate and an element's position in the whole array, whatever the platform,
    implementation, type or sharding. The backward pass makes it again. Inside `shard_map` the whole array is the
    shard, so fold the axis index into the key.

    Args:
        x: any float array.
        rate: in [0, 1]; it may be traced, and gets no gradient. At 1 the result is all zeros.
        key: any JAX key, typed or raw. Needed unless the rate is 0 or `deterministic` is set.
        deterministic: return `x` as it is.
        broadcast_dims: axes along which one mask is shared.
        implementation: `"kernel"`, `"reference"` (plain JAX), or `None` for the best on the platform.
    """
    check = Checks("dropout")
    check.implementation(implementation)
    x = check.array("x", x)
    check.floating("x", x)
    try:
        shared = [operator.index(axis) for axis in broadcast_dims]
    except TypeError:
        raise check.error("broadcast_dims", "a sequence of integers", repr(broadcast_dims), TypeError) from None
    if not all(-x.ndim <= axis < x.ndim for axis in shared):
        raise check.error("broadcast_dims", f"axes of x, whose shape is {x.shape}", broadcast_dims)
    rate, key = active_rate(check, "rate", rate, key, applies=not check.flag("deterministic", deterministic))
    if key is None:
        return x
    mask_shape = tuple(1 if i in shared or i - x.ndim in shared else size for i, size in enumerate(x.shape))
    return _dropout(Dropout(mask_shape), implementation, x, rate, key)


@jit_op(lambda op, x, *_: PartitionSpec(*explicit_spec(x)))
def _dropout(op: Dropout, implementation: Implementation, x: jax.Array, rate: jax.Array, key: jax.Array) -> jax.Array:
    return apply(op, implementation, x, make_noise(key, rate, x.dtype))


def active_rate(check: Checks, name: str, rate: Any, key: Any, *, applies: bool = True) -> tuple[Any, jax.Array | None]:
    """Checks a dropout's rate and key. Returns the rate and a typed key, or `(None, None)` if nothing is dropped."""
    rate = check.fraction(name, rate)
    if not applies or (isinstance(rate, float) and rate == 0):
        return None, None
    if key is None:
        raise check.error("key", f"a PRNG key, since {name} is not known to be 0", None)
    key = check.array("key", key)
    if not is_key(key):
        raise check.error("key", "one PRNG key", f"{key.dtype} of shape {key.shape}", TypeError)
    if key.dtype == jnp.uint32:
        key = jax.random.wrap_key_data(key, impl=_raw_key_kind(len(key)))
    check.shape("key", key, "of one key", ())
    return rate, key


def _raw_key_kind(words: int) -> str | None:
    """The default kind if it has this many words, so that `fold_in` does what it would to the raw key."""
    default = jax.eval_shape(jax.random.PRNGKey, 0).shape == (words,)
    return None if default else "threefry2x32" if words == 2 else "rbg"
