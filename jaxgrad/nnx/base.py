"""How a layer design becomes an NNX module."""

from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx

from jaxgrad._checks import is_key
from jaxgrad._layers import design as designs
from jaxgrad._layers.design import Design, Params

Randomness = nnx.Rngs | nnx.RngStream | jax.Array | None


class Layer(nnx.Module):
    """Holds a design's parameters as attributes. `train()`, `eval()` and `nnx.view` set its mode.

    Its options are attributes too. Those that did not make the parameters can be set.
    """

    def __getattr__(self, name: str) -> Any:
        if "design" in vars(self) and self.design.has_option(name):
            return getattr(self.design, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if "design" in vars(self) and self.design.has_option(name):
            name, value = "design", self.design.with_option(name, value)
        super().__setattr__(name, value)

    def _set_up(self, design: Design, rngs: Any, deterministic: bool, params: Params | None = None) -> None:
        needs_rngs = params is None and bool(design.parameters())
        if not isinstance(rngs, nnx.Rngs if needs_rngs else nnx.Rngs | nnx.RngStream | None):
            got = "a PRNG key; pass nnx.Rngs(key)" if is_key(rngs) else type(rngs).__name__
            raise design.check.error("rngs", "an nnx.Rngs", got, TypeError)
        self.design: Any = design
        self.deterministic = deterministic
        if params is not None:
            params = jax.tree.map(nnx.Param, params)
        elif needs_rngs:
            params = design.initialise(rngs.params(), nnx.Param)
        for name, value in (params or {}).items():
            setattr(self, name, _as_nodes(value))
        stream = rngs["dropout"] if isinstance(rngs, nnx.Rngs) and design.is_stochastic else rngs
        self.rngs = nnx.data(stream.fork() if isinstance(stream, nnx.RngStream) and design.is_stochastic else None)

    def set_view(self, deterministic: bool | None = None) -> None:
        """For `nnx.view`.

        Args:
          deterministic: if True, turns off dropout, and gives zoneout its expected value.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _params(self) -> Params:
        def read(shapes: Any, nodes: Any) -> Any:
            if isinstance(shapes, dict):
                return {name: read(part, getattr(nodes, name)) for name, part in shapes.items()}
            return list(map(read, shapes, nodes)) if isinstance(shapes, list) else nodes[...]

        return read(self.design.parameters(), self)

    def _key(self, deterministic: bool | None, rngs: Randomness) -> jax.Array | None:
        training = self.design.is_stochastic and not (self.deterministic if deterministic is None else deterministic)
        source: Any = self.rngs if rngs is None else rngs
        if training and isinstance(source, nnx.Rngs | nnx.RngStream):
            source = source.dropout() if isinstance(source, nnx.Rngs) else source()
        return self.design.training_key(training, source)


def _as_nodes(tree: Any) -> Any:
    if isinstance(tree, dict):
        return nnx.Dict({name: _as_nodes(part) for name, part in tree.items()})
    return nnx.List(list(map(_as_nodes, tree))) if isinstance(tree, list) else tree


class Dropout(Layer):
    """`jaxgrad.dropout`, in the manner of `nnx.Dropout`."""

    def __init__(
        self,
        rate: float,
        *,
        broadcast_dims: Sequence[int] = (),
        deterministic: bool = False,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        **options: Any,
    ) -> None:
        self._set_up(designs.Dropout(rate, tuple(broadcast_dims), **options), rngs, deterministic)

    def __call__(self, x: jax.Array, *, deterministic: bool | None = None, rngs: Randomness = None) -> jax.Array:
        return self.design(x, self._key(deterministic, rngs))
