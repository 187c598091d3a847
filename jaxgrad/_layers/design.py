"""The base of all layer designs, and dropout's."""

import abc
import dataclasses
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxgrad._arrays import usual_promotion, vary_together
from jaxgrad._checks import FLOATS, Checks
from jaxgrad._transforms.explicit_axes import explicit_spec
from jaxgrad._transforms.implementation import Implementation
from jaxgrad.ops.dropout import dropout

Initializer = Callable[..., Any]
Params = dict[str, Any]


def initializer(default: Initializer) -> Any:
    """A field that is of no account once the parameters exist, so that it cannot make two layers' types differ."""
    return dataclasses.field(default=default, compare=False, repr=False)


@dataclasses.dataclass(frozen=True)
class Scaled:
    """JAX's initializer of that name. Its own is a closure, which would keep a Linen module from being pickled."""

    name: str
    in_axis: int = -2
    out_axis: int | tuple[int, ...] = -1

    def __call__(self, key: jax.Array, shape: Sequence[int], dtype: Any) -> jax.Array:
        return getattr(jax.nn.initializers, self.name)(self.in_axis, self.out_axis)(key, shape, dtype)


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
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if isinstance(value, list):  # as a configuration file gives it
                object.__setattr__(self, name, value := tuple(value))
            if name.endswith(("rate", "decay")):
                self.check.fraction(name, value)
            elif field.type is float:
                self.check.scalar(name, value)
            elif field.type in (bool, bool | None) and value is not None:
                self.check.flag(name, value)
            elif name.endswith("dtype") and value is not None and jnp.dtype(value) not in FLOATS:
                raise self.check.error(name, "float32, bfloat16, float16 or float64", jnp.dtype(value), TypeError)
            is_size = name.endswith(("features", "size", "heads", "layers", "rank")) and value is not None
            sizes = value if isinstance(value, tuple) and "tuple" in str(field.type) else (value,)
            if is_size and not all(isinstance(size, numbers.Integral) and int(size) > 0 for size in sizes):
                raise self.check.error(name, "a positive integer", repr(value))

    def __getstate__(self) -> dict[str, Any]:
        """Without the initializers, which may be closures, and have done their work."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.compare}

    def has_option(self, name: str) -> bool:
        return name in self.__dataclass_fields__

    def with_option(self, name: str, value: Any) -> Self:
        """For a layer that already has its parameters."""
        changed = dataclasses.replace(self, **{name: value})
        shapes = (jax.tree.map(lambda p: p.shape, design.parameters()) for design in (self, changed))
        if name == "param_dtype" or name.endswith("_init") or next(shapes) != next(shapes):
            raise AttributeError(f"{self.check.op}: {name} made the parameters, so it cannot be set; build a new layer")
        return changed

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

    @usual_promotion()
    def cast(self, params: Any, **data: Any) -> tuple[Any, ...]:
        """The parameters, and then the data, in the type that the layer computes in."""
        trees = (params, *(self.check.optional(name, x) for name, x in data.items()))
        dtype = self.dtype or jnp.result_type(*jax.tree.leaves(trees))
        return jax.tree.map(lambda x: jnp.asarray(x, dtype), trees)

    def zeros(self, batch_shape: Sequence[int] | None, like: Any) -> Callable[..., jax.Array]:
        """A maker of a state's arrays from their own axes and type, sharded and varying as the input `like` is."""
        like = self.check.optional("like", like)
        own = () if like is None else like.shape[:-2]
        batch = own if batch_shape is None else tuple(batch_shape)
        spec = explicit_spec(like)[:-2] if like is not None and batch == own else ()
        sharding = jax.NamedSharding(jax.typeof(like).sharding.mesh, jax.P(*spec)) if any(spec) else None
        return lambda shape, dtype: vary_together(jnp.zeros((*batch, *shape), dtype, out_sharding=sharding), like=like)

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

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.dtype, self.param_dtype) != (None, Design.param_dtype):
            name = "param_dtype" if self.dtype is None else "dtype"
            raise self.check.error(
                name, "to be left out, since it keeps its input's type", getattr(self, name), TypeError
            )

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
