"""Argument checks shared by the ops. Each error names the op, the argument, what it needed and what it got."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._arrays import spread

FLOATS = tuple(map(jnp.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)))
_INT32_MAX = 2**31 - 1
_RAW_KEYS = ((2,), (4,))


@dataclasses.dataclass(frozen=True)
class Checks:
    op: str

    def error(self, name: str, needed: str, got: Any, kind: type[Exception] = ValueError) -> Exception:
        return kind(f"{self.op}: {name} needs {needed}, got {got}")

    def array(self, name: str, value: Any) -> Any:
        """The value as something that `jit` takes."""
        if isinstance(value, jax.Array):
            return value
        if hasattr(value, "todense") or getattr(value, "is_sparse", False):
            raise self.error(name, "a dense array", f"a sparse {type(value).__name__}", TypeError)
        try:
            return jnp.asarray(value)
        except (TypeError, ValueError):
            raise self.error(name, "an array", type(value).__name__, TypeError) from None

    def optional(self, name: str, value: Any) -> Any:
        return None if value is None else self.array(name, value)

    def lengths(self, name: str, value: Any, least: int = 0) -> Any:
        """Integers of any size, as int32 without wrapping around."""
        if value is None:
            return None
        value = value if isinstance(value, jax.Array) or _holds_jax_arrays(value) else np.asarray(value)
        value = jnp.asarray(value) if isinstance(value, list | tuple) else value
        if not jnp.issubdtype(value.dtype, jnp.integer) and value.size:
            raise self.error(name, "an integer type", value.dtype, TypeError)
        if value.dtype == jnp.int32 or value.dtype.itemsize < 4:
            return value.astype(np.int32)
        return value.clip(0 if value.dtype.kind == "u" else least, _INT32_MAX).astype(np.int32)

    def choice(self, name: str, value: Any, options: Sequence[Any]) -> None:
        if not isinstance(value, str | None) or value not in options:
            raise self.error(name, "one of " + ", ".join(map(repr, options)), repr(value))

    def implementation(self, value: Any) -> None:
        self.choice("implementation", value, (None, "kernel", "reference"))

    def flag(self, name: str, value: Any) -> bool:
        if not isinstance(value, bool | np.bool_ | int):
            raise self.error(name, "a Python bool, known while tracing", type(value).__name__, TypeError)
        return bool(value)

    def scalar(self, name: str, value: Any) -> Any:
        value = value if isinstance(value, numbers.Real) else self.array(name, value)
        if is_key(value):
            raise self.error(name, "a number (the key comes after it)", "a PRNG key", TypeError)
        if np.shape(value) != ():
            raise self.error(name, "a scalar", f"shape {value.shape}")
        return value

    def fraction(self, name: str, value: Any) -> Any:
        """A scalar in [0, 1]: a Python float if it is known, else the traced value."""
        value = self.scalar(name, value)
        if isinstance(value, jax.core.Tracer):
            return value
        if not 0 <= float(value) <= 1:
            raise self.error(name, "a value in [0, 1]", value)
        return float(value)

    def rank(self, name: str, x: jax.Array, least: int, layout: str) -> None:
        if x.ndim < least:
            raise self.error(name, f"shape {layout}", x.shape)

    def shape(self, name: str, x: jax.Array, layout: str, shape: tuple[int, ...]) -> None:
        if x.shape != shape:
            raise self.error(name, f"shape {layout} = {shape}", x.shape)

    def broadcast(self, name: str, x: jax.Array, layout: str, shape: tuple[int, ...], exact: int = 0) -> jax.Array:
        """Broadcasts x to `shape`. Its last `exact` axes must be there in full."""
        fits = exact <= x.ndim <= len(shape) and all(
            size == wanted or (size == 1 and i >= exact)
            for i, (size, wanted) in enumerate(zip(reversed(x.shape), reversed(shape), strict=False))
        )
        if not fits:
            raise self.error(name, f"shape {layout} = {shape}, or one that broadcasts to it", x.shape)
        return spread(x, shape)

    def floating(self, name: str, x: jax.Array) -> None:
        if x.dtype not in FLOATS:
            raise self.error(name, "float32, bfloat16, float16 or float64", x.dtype, TypeError)

    def boolean(self, name: str, x: jax.Array) -> None:
        if x.dtype != jnp.bool_:
            raise self.error(name, "type bool", x.dtype, TypeError)

    def real(self, name: str, x: jax.Array) -> None:
        if jnp.issubdtype(x.dtype, jnp.complexfloating):
            raise self.error(name, "a real type", x.dtype, TypeError)

    def promoted(self, names: str, *arrays: Any) -> Any:
        """The float type that data and weights promote to."""
        dtype = jnp.result_type(*jax.tree.leaves(arrays))
        if dtype not in FLOATS:
            raise self.error(
                f"the common type of {names}", "to be float32, bfloat16, float16 or float64", dtype, TypeError
            )
        return dtype


def is_key(value: Any) -> bool:
    """Typed or raw."""
    if not hasattr(value, "dtype"):
        return False
    return jnp.issubdtype(value.dtype, jax.dtypes.prng_key) or (value.dtype == jnp.uint32 and value.shape in _RAW_KEYS)


def _holds_jax_arrays(value: Any) -> bool:
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
