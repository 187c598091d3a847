"""Small helpers on arrays and their types, in plain JAX."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

Tree = TypeVar("Tree")
Arrays = dict[str, jax.Array]

ALIGNED_DEPTH = 8  # XLA's fastest products need rows of a multiple of 16 bytes


def wide(dtype: Any) -> Any:
    """The type of sums and carried state: at least float32."""
    return jnp.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)


def roomy(dtype: Any) -> Any:
    """The type of a value that is yet to be summed or scaled. float16 lacks the range; bfloat16 has float32's."""
    return jnp.dtype(jnp.float32 if dtype == jnp.float16 else dtype)


def spread(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """`broadcast_to`, with a gradient that is summed in at least float32."""
    if x.shape == shape or not jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.broadcast_to(x, shape)
    return jnp.broadcast_to(x.astype(wide(x.dtype)), shape).astype(x.dtype)


def is_symbolic(tree: Any) -> bool:
    return any(jax.export.is_symbolic_dim(size) for x in jax.tree.leaves(tree) for size in jnp.shape(x))


def as_size(value: Any) -> Any:
    """An integer that is known while tracing, or a symbolic one. Raises `TypeError`."""
    return value if jax.export.is_symbolic_dim(value) else operator.index(value)


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """A caller's strict rules of promotion are for the caller's own code."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def vary_together(tree: Tree, like: Any = ()) -> Tree:
    """Inside `shard_map`, marks every array as varying over each mesh axis that any of them, or of `like`, does."""

    def varying(x: jax.Array) -> frozenset[Any]:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset().union(*map(varying, jax.tree.leaves((tree, like))))

    def cast(x: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - varying(x), key=str))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree)


def live_steps(lengths: jax.Array, steps: int) -> jax.Array:
    """`[..., steps]`: whether each step comes before its sequence's end."""
    return jnp.arange(steps, dtype=lengths.dtype) < lengths[..., None]


def without_padding(x: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """`[..., T, C]` with zeros from each sequence's end on."""
    return x if lengths is None else jnp.where(live_steps(lengths, x.shape[-2])[..., None], x, 0)


def pad_axis(x: jax.Array, axis: int, size: int) -> jax.Array:
    """Pads the end of one axis, up to `size`."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, size - x.shape[axis])
    return x if size == x.shape[axis] else jnp.pad(x, widths)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def along_rows(values: jax.Array, like: jax.Array) -> jax.Array:
    """One value for each row, shaped to broadcast against `like`."""
    return values.reshape(values.shape[0], *[1] * (like.ndim - 1))
