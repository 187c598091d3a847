"""The recurrent layers."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp

from jaxgrad._arrays import usual_promotion, wide
from jaxgrad._layers.design import Design, Initializer, Parameter, Params, Scaled, initializer
from jaxgrad.ops.dropout import dropout
from jaxgrad.ops.rnn import elman_cell
from jaxgrad.ops.rnn_stack import run_stack
from jaxgrad.reference import cells
from jaxgrad.types import EGRUOutput, RNNWeights

_DIRECTIONS = ("forward", "backward")


def _near_three_tenths(key: jax.Array, shape: Sequence[int], dtype: Any) -> jax.Array:
    return jax.random.uniform(key, shape, minval=0.2, maxval=0.4).astype(dtype)


def _orthogonal(key: jax.Array, shape: Sequence[int], dtype: Any) -> jax.Array:
    """Each gate's square block on its own, and in float32, since QR has no 16-bit form."""
    rows, columns = shape
    blocks = columns // rows if columns % rows == 0 else 1
    init = jax.nn.initializers.orthogonal()
    return jnp.concatenate(
        [init(k, (rows, columns // blocks), jnp.float32) for k in jax.random.split(key, blocks)], 1
    ).astype(dtype)


def reflect_into_unit_interval(x: jax.Array) -> jax.Array:
    """The identity on [0, 1], and mirrored at both ends, so that its slope is never 0."""
    offset = x - 2 * jnp.round(x / 2)
    return jnp.where((offset < 0) & (offset > -1), -offset, jnp.where(offset < 0, offset + 2, offset))


@dataclasses.dataclass(frozen=True)
class Recurrent(Design):
    in_features: int
    hidden_features: int | tuple[int, ...]
    _: dataclasses.KW_ONLY
    num_layers: int = 1
    bidirectional: bool = False
    use_bias: bool = True
    dropout_rate: float = 0.0
    zoneout_rate: float = 0.0
    recurrent_dropout_rate: float = 0.0
    kernel_init: Initializer = initializer(Scaled("lecun_normal"))
    recurrent_kernel_init: Initializer = initializer(_orthogonal)
    bias_init: Initializer = initializer(jax.nn.initializers.zeros)

    @property
    @abc.abstractmethod
    def cell(self) -> cells.Cell: ...

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.hidden_features, tuple) and len(self.hidden_features) != self.num_layers:
            needed = f"one width, or one for each of num_layers={self.num_layers}"
            raise self.check.error("hidden_features", needed, self.hidden_features)

    def hidden(self, layer: int) -> int:
        return self.hidden_features[layer] if isinstance(self.hidden_features, tuple) else self.hidden_features

    def output_width(self, layer: int) -> int:
        """Of one direction."""
        return self.hidden(layer)

    @property
    def directions(self) -> tuple[str, ...]:
        return _DIRECTIONS[: 1 + self.bidirectional]

    @property
    def is_stochastic(self) -> bool:
        return (
            (self.dropout_rate > 0 and self.num_layers > 1) or self.zoneout_rate > 0 or self.recurrent_dropout_rate > 0
        )

    def parameters(self) -> Params:
        inputs = [self.in_features] + [self.output_width(i) * len(self.directions) for i in range(self.num_layers - 1)]
        return {"layers": [{name: self._direction(*each) for name in self.directions} for each in enumerate(inputs)]}

    def _direction(self, layer: int, inputs: int) -> Params:
        width = self.cell.gates * self.hidden(layer)
        biases = dict.fromkeys(("bias", "recurrent_bias") * self.use_bias, Parameter(self.bias_init, (width,)))
        return {
            "kernel": Parameter(self.kernel_init, (inputs, width)),
            "recurrent_kernel": Parameter(self.recurrent_kernel_init, (self.output_width(layer), width)),
            **biases,
        }

    @classmethod
    def from_weights(cls, layers: Any, threshold: Any = None, **options: Any) -> tuple[Self, Params]:
        """The design that fits the result of `jaxgrad.convert`, and that result as its parameters."""
        pairs = [
            [layer] if isinstance(layer, RNNWeights) else layer
            for layer in ([layers] if isinstance(layers, RNNWeights) else layers)
        ]
        every = [weights for pair in pairs for weights in pair]
        if not every or not all(isinstance(weights, RNNWeights) for weights in every):
            raise TypeError(f"{cls.__name__}.from_weights: needs an RNNWeights, or a list of them or of pairs of them")
        first = every[0]
        sizes: dict[str, Any] = {"num_layers": len(pairs), "bidirectional": len(pairs[0]) == 2}
        sizes["use_bias"] = any(w.bias is not None or w.recurrent_bias is not None for w in every)
        if first.projection is not None:
            sizes["projected_features"] = first.projection.shape[1]
        widths = tuple(len(w.recurrent_kernel if w.projection is None else w.projection) for w, *_ in pairs)
        hidden = widths if len(set(widths)) > 1 else widths[0]
        if any(w.dtype == jnp.float64 for w in map(jnp.asarray, jax.tree.leaves((every, threshold)))):
            options = {"param_dtype": jnp.float64} | options
        design = cls(len(first.kernel), hidden, **sizes, **options)

        def fill(weights: RNNWeights) -> Params:
            zeros = jnp.zeros(weights.kernel.shape[1]) if design.use_bias else None
            given = {name: w for name, w in (weights._asdict() | {"threshold": threshold}).items() if w is not None}
            return {name: w for name, w in ({"bias": zeros, "recurrent_bias": zeros} | given).items() if w is not None}

        params = {"layers": [dict(zip(_DIRECTIONS, map(fill, pair), strict=False)) for pair in pairs]}
        wanted, got = (
            {jax.tree_util.keystr(path): x.shape for path, x in jax.tree.leaves_with_path(tree)}
            for tree in (design.parameters(), params)
        )
        for path in sorted(wanted.keys() | got.keys()):
            if wanted.get(path) != got.get(path):
                raise ValueError(
                    f"{cls.__name__}.from_weights: {path} needs shape {wanted.get(path)}, got {got.get(path)}"
                )
        return design, jax.tree.map(lambda w: jnp.asarray(w, design.param_dtype), params)

    def zero_state(self, batch_shape: Sequence[int] | None, like: Any) -> list[Any]:
        zeros = self.zeros(batch_shape, like)

        def one(layer: int) -> Any:
            widths = [self.output_width(layer)] + [self.hidden(layer)] * (len(self.cell.state_names) - 1)
            return self.cell.as_state([zeros((width,), wide(self.dtype or self.param_dtype)) for width in widths])

        return [(one(i), one(i)) if self.bidirectional else one(i) for i in range(self.num_layers)]

    def to_weights(self, params: Params) -> list[Any]:
        def layer(own: Params) -> Any:
            ahead, *back = (RNNWeights(*map(own[name].get, RNNWeights._fields)) for name in self.directions)
            return (ahead, *back) if back else ahead

        return list(map(layer, params["layers"]))

    @usual_promotion()
    def __call__(
        self, params: Params, x: Any, state: Any, key: jax.Array | None, **controls: Any
    ) -> tuple[list[Any], Any]:
        """As `run_stack`."""
        given = [[layer[name] for name in self.directions] for layer in params["layers"]]
        layers, x = self.cast(self.to_weights(params), x=x)
        keys = [None] * 3 if key is None else jax.random.split(key, 3)
        if key is not None and self.recurrent_dropout_rate > 0:
            layers = [
                tuple(self._drop_connections(w, keys[1], 2 * i + d) for d, w in enumerate(layer))
                if self.bidirectional
                else self._drop_connections(layer, keys[1], 2 * i)
                for i, layer in enumerate(layers)
            ]

        def own_options(i: int, x: jax.Array) -> dict[str, Any]:
            return self._own_options(given[i]) | {"zoneout_mask": self._zoneout_mask(x, keys[2], i)}

        rate, options = 0.0 if key is None else self.dropout_rate, controls | {"implementation": self.implementation}
        differ = self.zoneout_rate != 0 or self.cell is cells.EGRU
        return run_stack(
            self.check, self.cell, x, layers, state, rate, keys[0], options, own_options if differ else None
        )

    def _own_options(self, directions: list[Params]) -> dict[str, Any]:
        return {}

    def _drop_connections(self, weights: RNNWeights, key: Any, index: int) -> RNNWeights:
        key = jax.random.fold_in(key, index)
        dropped = dropout(
            weights.recurrent_kernel, self.recurrent_dropout_rate, key, implementation=self.implementation
        )
        return weights._replace(recurrent_kernel=dropped)

    def _zoneout_mask(self, x: jax.Array, key: Any, index: int) -> Any:
        if self.zoneout_rate == 0:
            return None
        if key is None:
            return 1 - self.zoneout_rate
        return jax.random.bernoulli(
            jax.random.fold_in(key, index), 1 - self.zoneout_rate, (*x.shape[:-1], self.output_width(index))
        )


@dataclasses.dataclass(frozen=True)
class LSTM(Recurrent):
    _: dataclasses.KW_ONLY
    projected_features: int | None = None
    projection_init: Initializer = initializer(Scaled("lecun_normal"))

    cell = cells.LSTM

    def output_width(self, layer: int) -> int:
        return self.projected_features or self.hidden(layer)

    def _direction(self, layer: int, inputs: int) -> Params:
        projection = Parameter(self.projection_init, (self.hidden(layer), self.output_width(layer)))
        return super()._direction(layer, inputs) | ({"projection": projection} if self.projected_features else {})


@dataclasses.dataclass(frozen=True)
class GRU(Recurrent):
    cell = cells.GRU


@dataclasses.dataclass(frozen=True)
class RNN(Recurrent):
    _: dataclasses.KW_ONLY
    activation: Literal["tanh", "relu"] = "tanh"

    @property
    def cell(self) -> cells.Cell:
        return elman_cell(self.check, self.activation)


@dataclasses.dataclass(frozen=True)
class EGRU(Recurrent):
    _: dataclasses.KW_ONLY
    dampening: float = 0.7
    support: float = 1.0
    trace_decay: float = 0.9
    threshold_init: Initializer = initializer(_near_three_tenths)

    cell = cells.EGRU

    def _direction(self, layer: int, inputs: int) -> Params:
        return super()._direction(layer, inputs) | {"threshold": Parameter(self.threshold_init, (self.hidden(layer),))}

    def _own_options(self, directions: list[Params]) -> dict[str, Any]:
        scalars: Any = (self.dampening, self.support, self.trace_decay)
        return {
            "thresholds": [reflect_into_unit_interval(own["threshold"]) for own in directions],
            "spiking": cells.Spiking(*scalars),
        }

    def all_outputs(
        self, params: Params, x: Any, state: Any, key: jax.Array | None, **controls: Any
    ) -> tuple[list[EGRUOutput], Any]:
        outputs, state = self(params, x, state, key, **controls)
        return [EGRUOutput(*layer) for layer in outputs], state

    def thresholds(self, params: Params) -> list[jax.Array]:
        return [
            jnp.concatenate(self._own_options([layer[name] for name in self.directions])["thresholds"])
            for layer in params["layers"]
        ]
