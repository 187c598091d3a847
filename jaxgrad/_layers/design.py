"""The base of all layer designs, and dropout's."""

import abc
import dataclasses
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxgrad._ffi.operation import Implementation
from jaxgrad.ops.checks import Checks
from jaxgrad.ops.dropout import dropout

Initializer = Callable[..., Any]
Params = dict[str, Any]


def initializer(default: Initializer) -> Any:
    """A field that is of no account once the parameters exist, so that it cannot make two layers' types differ."""
    return dataclasses.field(default=default, compare=False, repr=False)


@dataclasses.dataclass(frozen=True)
class Parameter:
    init: Initializer
    shape: tuple[int, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Design(abc.ABC):
    """A layer's options. The names and shapes that `parameters` gives are what checkpoints store."""

    dtype: Any = None
    param_dtype: Any = jnp.float32
    implementation: Implementation = None

    def __post_init__(self) -> None:
        self.check.implementation(self.implementation)
        for name, value in vars(self).items():
            if name.endswith("rate"):
                self.check.fraction(name, value)
            is_size = name.endswith(("features", "size", "heads", "layers")) and value is not None
            sizes = value if isinstance(value, tuple) else (value,)
            if is_size and not all(isinstance(size, numbers.Integral) and int(size) > 0 for size in sizes):
                raise self.check.error(name, "a positive integer", repr(value))

    @property
    def check(self) -> Checks:
        return Checks(type(self).__name__)

    @property
    def is_stochastic(self) -> bool:
        """Whether training needs a key."""
        return any(value > 0 for name, value in vars(self).items() if name.endswith("rate"))

    @abc.abstractmethod
    def parameters(self) -> Params:
        """A tree of `Parameter`."""

    def initialise(self, key: jax.Array, wrap: Callable[[Any], Any] = lambda x: x) -> Params:
        """Each initializer is called once, and `wrap` gets its result untouched, with any sharding annotation."""
        leaves, tree = jax.tree.flatten(self.parameters())
        keys = jax.random.split(key, len(leaves))
        values = (wrap(p.init(k, p.shape, self.param_dtype)) for p, k in zip(leaves, keys, strict=True))
        return jax.tree.unflatten(tree, values)

    def cast(self, *trees: Any) -> tuple[Any, ...]:
        """Data and parameters in the type that the layer computes in."""
        dtype = self.dtype or jnp.result_type(*jax.tree.leaves(trees))
        return jax.tree.map(lambda x: jnp.asarray(x, dtype), trees)

    def training_key(self, training: bool, key: jax.Array | None) -> jax.Array | None:
        """The key if anything random is to happen, else `None`."""
        if not (training and self.is_stochastic):
            return None
        if key is None:
            raise self.check.error("a key", "to be given in training, since the layer is stochastic", None)
        return key


@dataclasses.dataclass(frozen=True)
class Dropout(Design):
    rate: float
    broadcast_dims: Sequence[int] = ()

    def parameters(self) -> Params:
        return {}

    def __call__(self, x: jax.Array, key: jax.Array | None) -> jax.Array:
        return dropout(
            x,
            self.rate,
            key,
            deterministic=key is None,
            broadcast_dims=self.broadcast_dims,
            implementation=self.implementation,
        )
