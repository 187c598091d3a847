"""How a layer design becomes a Linen module."""

import dataclasses
from typing import Any, ClassVar

import jax
from flax import linen

from jaxgrad._checks import Checks
from jaxgrad._layers import design as designs
from jaxgrad._layers.design import Design, Parameter, Params

# The sizes that a module reads off its inputs.
_INFERRED = ("in_features", "features", "query_features", "edge_features")


class _Tree(linen.Module):
    shapes: Any
    param_dtype: Any

    @linen.compact
    def __call__(self) -> Any:
        return _declare(self, self.shapes, self.param_dtype)


def _declare(module: linen.Module, shapes: Any, dtype: Any) -> Any:
    """The values of a tree of `Parameter`. A list's entries are stored under their indices, as strings."""
    if isinstance(shapes, list | tuple):
        return list(_declare(module, {str(i): part for i, part in enumerate(shapes)}, dtype).values())
    return {
        name: module.param(name, part.init, part.shape, dtype)
        if isinstance(part, Parameter)
        else _Tree(part, dtype, name=name)()
        for name, part in shapes.items()
    }


class Layer(linen.Module):
    """`class Name(Layer, design=...)` has the design's options as its fields, and `deterministic` if it can drop."""

    _design_type: ClassVar[Any]

    def __init_subclass__(cls, design: type[Design] | None = None) -> None:
        if design is not None:
            cls._design_type = design
            fields = sorted(
                (f for f in dataclasses.fields(design) if f.name not in _INFERRED), key=lambda f: f.kw_only is True
            )
            defaults = {field.name: field.default for field in fields}
            defaults |= {"deterministic": None} if any(name.endswith("rate") for name in defaults) else {}
            defaults |= {"decode": False} if "kernel_size" in defaults else {}
            cls.__annotations__ = dict.fromkeys(defaults, Any)
            for name, default in defaults.items():
                if default is not dataclasses.MISSING:
                    setattr(cls, name, default)
        super().__init_subclass__()

    @linen.nowrap
    def _design(self, **inferred: Any) -> Any:
        names = (field.name for field in dataclasses.fields(self._design_type) if field.name not in _INFERRED)
        return self._design_type(**{name: getattr(self, name) for name in names}, **inferred)

    @linen.nowrap
    def _width(self, name: str, x: Any) -> int:
        check = Checks(type(self).__name__)
        x = check.array(name, x)
        check.rank(name, x, 2, "(..., features), of rank 2 or more")
        return x.shape[-1]

    @linen.nowrap
    def _params(self, design: Design) -> Params:
        return _declare(self, design.parameters(), design.param_dtype)

    @linen.nowrap
    def _key(self, design: Design, deterministic: bool | None) -> jax.Array | None:
        if not design.is_stochastic or linen.merge_param("deterministic", self.deterministic, deterministic):
            return None
        return self.make_rng("dropout")


class Dropout(Layer, design=designs.Dropout):
    """`jaxgrad.dropout`, in the manner of `linen.Dropout`."""

    @linen.compact
    def __call__(self, x: jax.Array, deterministic: bool | None = None) -> jax.Array:
        design = self._design()
        return design(x, self._key(design, deterministic))
