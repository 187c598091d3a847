"""Reads and writes other frameworks' trained recurrent weights. Nothing here imports those frameworks."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._checks import Checks
from jaxgrad.types import Layer, RNNWeights

__all__ = ["egru_from_evnn", "rnn_from_equinox", "rnn_from_flax", "rnn_from_keras", "rnn_from_torch", "rnn_to_torch"]

_TORCH_FIELDS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")  # in RNNWeights' order
_TORCH_KEY = re.compile(rf"({'|'.join(_TORCH_FIELDS)})_l(0|[1-9]\d*)(_reverse)?")
# Paddle's state_dict lists each parameter a second time, under the cell that uses it.
_PADDLE_ALIAS = re.compile(r"(\d+)\.cell(_fw|_bw)?\.(\w+)")
_FUNCTIONS = {
    "tanh": (jnp.tanh, jax.nn.tanh, jax.lax.tanh),
    "relu": (jax.nn.relu,),
    "sigmoid": (jax.nn.sigmoid, jax.lax.logistic),
}


def rnn_from_torch(state_dict: Mapping[str, Any], prefix: str = "") -> list[Layer]:
    """The `layers` for `stacked`, from the `state_dict()` of PyTorch's or Paddle's LSTM, GRU or RNN, or of a cell.

    With a `prefix`, such as `"decoder.rnn"`, it reads that module from a larger model's.
    """
    source = _Source("rnn_from_torch", state_dict)
    prefix += "." * any(key.startswith(f"{prefix}.") for key in state_dict)
    own = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
    if prefix and not own:
        raise ValueError(f"{source.reader}: no key starts with {prefix!r}; found {sorted(state_dict)}")
    source.entries = {key: value for key, value in own.items() if _aliased(key) not in own}
    if modules := sorted({key.rpartition(".")[0] for key in source.entries if ".weight_hh" in key}):
        raise ValueError(f"{source.reader}: pass the prefix of one recurrent module: {[prefix + m for m in modules]}")
    is_cell = any(key in _TORCH_FIELDS for key in source.entries)
    matches = [match for key in source.entries if (match := _TORCH_KEY.fullmatch(key + "_l0" * is_cell))]
    source.expect_only(match[1] if is_cell else match[0] for match in matches)
    fields = {"weight_ih", "weight_hh"} | {match[1] for match in matches}
    if fields & {"bias_ih", "bias_hh"}:
        fields |= {"bias_ih", "bias_hh"}

    def direction(suffix: str) -> RNNWeights:
        arrays: Any = [source[field + suffix].T if field in fields else None for field in _TORCH_FIELDS]
        return source.checked(RNNWeights(*arrays), [field + suffix for field in _TORCH_FIELDS])

    depth = 1 + max((int(match[2]) for match in matches), default=0)
    if any(match[3] for match in matches):
        return [(direction(f"_l{i}"), direction(f"_l{i}_reverse")) for i in range(depth)]
    return [direction("" if is_cell else f"_l{i}") for i in range(depth)]


def rnn_to_torch(layers: RNNWeights | Sequence[Layer]) -> dict[str, np.ndarray]:
    """The state dict of PyTorch's LSTM, GRU or RNN, as NumPy arrays. bfloat16 becomes float32, which it can read."""
    check = Checks("rnn_to_torch")
    layers = [layers] if isinstance(layers, RNNWeights) else layers
    pairs: Any = [[x] if isinstance(x, RNNWeights) else x for x in layers] if isinstance(layers, Sequence) else []
    if not pairs or not all(isinstance(p, Sequence) and all(isinstance(w, RNNWeights) for w in p) for p in pairs):
        needed = "RNNWeights or pairs of them, as a layer's to_weights() gives"
        raise check.error("layers", needed, type(layers).__name__, TypeError)
    kinds = {(len(pair), w.recurrent_kernel.shape) for pair in pairs for w in pair}
    if len(kinds) > 1 or len(pairs[0]) not in (1, 2):
        raise check.error("layers", "one width and one or two directions throughout, as in PyTorch", sorted(kinds))
    has_bias = any(w.bias is not None or w.recurrent_bias is not None for pair in pairs for w in pair)

    def entries(weights: RNNWeights, suffix: str) -> dict[str, np.ndarray]:
        zeros = np.zeros(weights.kernel.shape[1], weights.kernel.dtype) if has_bias else None
        arrays = (zeros if w is None and "bias" in name else w for name, w in weights._asdict().items())
        return {
            field + suffix: np.array(w.T, np.float32 if w.dtype == jnp.bfloat16 else w.dtype, order="C")
            for field, w in zip(_TORCH_FIELDS, arrays, strict=True)
            if w is not None
        }

    return {
        key: array
        for i, pair in enumerate(pairs)
        for weights, direction in zip(pair, ("", "_reverse"), strict=False)
        for key, array in entries(weights, f"_l{i}{direction}").items()
    }


def rnn_from_keras(weights: Sequence[Any], *, reset_after: bool | None = None) -> Layer:
    """From `get_weights()` of Keras's `LSTM`, `GRU` or `SimpleRNN`, or a pair from `Bidirectional` of one.

    The weights of a GRU without biases do not show its `reset_after`, so pass that.
    """
    check = Checks("rnn_from_keras")
    if not isinstance(weights, Sequence) or len(weights) not in (2, 3, 4, 6):
        got = f"{len(weights)} arrays" if isinstance(weights, Sequence) else type(weights).__name__
        raise check.error("weights", "get_weights() of one recurrent layer: 2 or 3 arrays for each direction", got)
    if len(weights) > 3:
        ahead, back = weights[: len(weights) // 2], weights[len(weights) // 2 :]
        return _keras_direction(check, ahead, reset_after), _keras_direction(check, back, reset_after)
    return _keras_direction(check, weights, reset_after)


def _keras_direction(check: Checks, arrays: Sequence[Any], reset_after: bool | None) -> RNNWeights:
    keys = ("kernel", "recurrent_kernel", "bias", "bias")
    source = _Source(check.op, dict(zip(keys, arrays, strict=False)))
    weights = source.checked(RNNWeights(source["kernel"], source["recurrent_kernel"]), keys)
    hidden, width = weights.recurrent_kernel.shape
    bias = source["bias"] if len(arrays) == 3 else None
    if width != 3 * hidden:
        return source.checked(weights._replace(bias=bias), keys)
    if reset_after is False or (bias is not None and bias.ndim == 1):
        raise ValueError(f"{check.op}: `gru` has no reset_after=False; run the Keras model under jaxgrad.fuse_scans")
    if bias is None and reset_after is None:
        raise check.error("reset_after", "the layer's own value, which a GRU's weights show only by a bias", None)
    if bias is not None:
        source.expect_shape("bias", bias, (2, width))
        weights = weights._replace(bias=bias[0], recurrent_bias=bias[1])
    return jax.tree.map(_reset_gate_first, weights)


def _reset_gate_first(w: jax.Array) -> jax.Array:
    z, r, n = jnp.split(w, 3, axis=-1)
    return jnp.concatenate([r, z, n], axis=-1)


def egru_from_evnn(
    state_dict: Mapping[str, Any], *, dampening: float = 0.7, support: float = 1.0, grad_clip: float | None = None
) -> tuple[RNNWeights, jax.Array]:
    """The `(weights, threshold)` for `egru`, from the `state_dict()` of EvNN's EGRU.

    The result cannot carry the checkpoint's settings, so repeat those that are not the defaults. Pass `dampening` and
    `support` to the op or the layer too. Nothing here clips gradients as `grad_clip` did.
    """
    source = _Source("egru_from_evnn", state_dict)
    settings = {
        "dampening_factor": ("dampening", dampening),
        "pseudo_derivative_support": ("support", support),
        "_max_norm": ("grad_clip", -1 if grad_clip is None else grad_clip),
    }
    keys = RNNWeights._fields[:4]
    source.expect_only([*keys, "thr", *settings])
    for key, (option, value) in settings.items():
        if key in state_dict:
            with jax.ensure_compile_time_eval():
                stored = source[key]
                # EvNN makes these in float32, and the checkpoint may have been cast since.
                rounding = max(float(jnp.finfo(stored.dtype).eps), 1e-6)
                if abs(stored.item() - value) > rounding * abs(value):
                    source.refuse(f"{key} = {stored.item():.7g}", f"{option}={stored.item():.7g}")
    weights = source.checked(RNNWeights(*[source[key] for key in keys]), keys, gates=(3,))
    source.expect_shape("thr", source["thr"], weights.recurrent_kernel.shape[:1])

    # EvNN clamps its threshold before each use, so a saved one can lie just outside.
    return jax.tree.map(_reset_gate_first, weights), source["thr"].clip(0, 1)


def rnn_from_flax(cell: Any, *, activation: Literal["tanh", "relu"] = "tanh") -> RNNWeights:
    """The weights of an NNX `LSTMCell`, `OptimizedLSTMCell`, `GRUCell` or `SimpleCell`, or of a Linen one's params.

    The result cannot carry a `SimpleCell`'s relu, so repeat it as `activation`, here and to the op or the layer.
    """
    name = "rnn_from_flax"
    Checks(name).choice("activation", activation, ("tanh", "relu"))
    if isinstance(cell, Mapping):
        dense = cell.get("params", cell)
        entries = {f"{k}.{field}": w for k, v in dense.items() if isinstance(v, Mapping) for field, w in v.items()}
        entries |= {k: v for k, v in dense.items() if not isinstance(v, Mapping)}
    else:
        _expect_plain_flax_cell(name, cell, activation)
        parts = ((k, v, field) for k, v in getattr(cell, "__dict__", {}).items() for field in ("kernel", "bias"))
        entries = {f"{k}.{field}": w[...] for k, v, field in parts if (w := getattr(v, field, None)) is not None}
    source = _Source(name, {key.replace("if_.", "if."): value for key, value in entries.items()})

    layouts = [
        (["dense_i"], ["dense_h"]),
        (["ii", "if", "ig", "io"], ["hi", "hf", "hg", "ho"]),
        (["ir", "iz", "in"], ["hr", "hz", "hn"]),
        (["i"], ["h"]),
    ]
    inputs, recurrent = max(layouts, key=lambda pair: sum(f"{k}.kernel" in source.entries for k in pair[0] + pair[1]))
    source.expect_only(f"{k}.{field}" for k in inputs + recurrent for field in ("kernel", "bias"))

    def joined(keys: list[str], field: str) -> Any:
        if field == "bias" and not any(f"{k}.bias" in source.entries for k in keys):
            return None
        # A gate that Flax gives no bias has a zero one here.
        absent = jnp.zeros_like(source[f"{keys[0]}.kernel"][0])
        parts = [source[f"{k}.{field}"] if field == "kernel" or f"{k}.bias" in source.entries else absent for k in keys]
        return jnp.concatenate(parts, axis=-1)

    order = [(keys, field) for field in ("kernel", "bias") for keys in (inputs, recurrent)]
    weights = source.checked(RNNWeights(*[joined(*pair) for pair in order]), [f"{k[0]}.{f}" for k, f in order])
    if activation != "tanh" and weights.recurrent_kernel.shape[0] != weights.recurrent_kernel.shape[1]:
        raise ValueError(f"{name}: only a SimpleCell can have activation={activation!r}")
    return weights


def _expect_plain_flax_cell(reader: str, cell: Any, activation: str) -> None:
    for module in (cell, *(part for part in getattr(cell, "__dict__", {}).values() if hasattr(part, "kernel"))):
        _expect_stock_call(reader, module, "flax.nnx.nn.recurrent", "flax.nnx.nn.linear", "flax.linen.recurrent")
    if getattr(cell, "residual", False):
        raise ValueError(f"{reader}: a SimpleCell with residual=True is not a plain RNN")
    is_gated = hasattr(cell, "gate_fn")
    for attribute, wanted in (("gate_fn", "sigmoid"), ("activation_fn", "tanh" if is_gated else activation)):
        function = getattr(cell, attribute, _FUNCTIONS[wanted][0])
        known = next((name for name, forms in _FUNCTIONS.items() if function in forms), None)
        if known in ("tanh", "relu") and known != wanted and not is_gated:
            _Source(reader, {}).refuse(f"{attribute} = {known}", f"activation={known!r}")
        if known != wanted:
            raise ValueError(f"{reader}: no op here has the cell's {attribute}, {known or function}")


def _expect_stock_call(reader: str, module: Any, *homes: str) -> None:
    owner = next((kind for kind in type(module).__mro__ if "__call__" in vars(kind)), None)
    if owner is not None and not owner.__module__.startswith(homes):
        raise ValueError(f"{reader}: {owner.__name__} has a __call__ of its own, which the weights cannot carry")


def rnn_from_equinox(cell: Any) -> RNNWeights:
    """The weights of an Equinox `LSTMCell` or `GRUCell`."""
    keys = ("weight_ih", "weight_hh", "bias", "bias_n")
    _expect_stock_call("rnn_from_equinox", cell, "equinox.nn.")
    entries = cell if isinstance(cell, Mapping) else {key: getattr(cell, key, None) for key in keys}
    source = _Source("rnn_from_equinox", {key: value for key, value in entries.items() if value is not None})
    source.expect_only(keys)
    kernel, recurrent = source["weight_ih"].T, source["weight_hh"].T
    weights = source.checked(RNNWeights(kernel, recurrent, source["bias"] if "bias" in source.entries else None), keys)
    hidden, width = recurrent.shape
    if "bias_n" not in source.entries and (weights.bias is None or width != 3 * hidden):
        return weights
    source.expect_shape("bias_n", source["bias_n"], (width - 2 * hidden,))
    return weights._replace(recurrent_bias=jnp.pad(source["bias_n"], (2 * hidden, 0)))


def _aliased(key: str) -> str | None:
    match = _PADDLE_ALIAS.fullmatch(key)
    return match and f"{match[3]}_l{match[1]}{'_reverse' if match[2] == '_bw' else ''}"


def _to_jax(value: Any) -> jax.Array:
    if hasattr(value, "unbox") or hasattr(value, "get_metadata"):  # Flax's boxes, around one array
        (value,) = jax.tree.leaves(value)
    if not hasattr(value, "detach"):
        return jnp.array(value)
    tensor = value.detach().cpu()
    if "bfloat16" in str(tensor.dtype):  # which NumPy cannot receive
        return jnp.array(np.asarray(tensor.float()), jnp.bfloat16)
    return jnp.array(np.asarray(tensor))


class _Source:
    """Named weights, with errors that name the key."""

    def __init__(self, reader: str, entries: Mapping[str, Any]) -> None:
        if not isinstance(entries, Mapping):
            raise Checks(reader).error("state_dict", "a mapping, from state_dict()", type(entries).__name__, TypeError)
        self.reader, self.entries = reader, entries

    def __getitem__(self, key: str) -> jax.Array:
        if key not in self.entries:
            raise ValueError(f"{self.reader}: key {key!r} is missing; found {sorted(self.entries)}")
        return _to_jax(self.entries[key])

    def refuse(self, found: str, repetition: str) -> None:
        raise ValueError(f"{self.reader}: the source has {found}, which weights cannot carry; pass {repetition}")

    def expect_only(self, known: Iterable[str]) -> None:
        if unknown := sorted(set(self.entries) - set(known)):
            raise ValueError(f"{self.reader}: unknown keys {unknown}; pass just one recurrent module's")

    def expect_shape(self, key: str, array: jax.Array, shape: tuple[int, ...]) -> None:
        if array.shape != shape:
            raise ValueError(f"{self.reader}: {key!r} needs shape {shape} once converted, got {array.shape}")

    def checked(self, weights: RNNWeights, keys: Any, gates: tuple[int, ...] = (1, 3, 4)) -> RNNWeights:
        recurrent, projection = weights.recurrent_kernel, weights.projection
        hidden = len(recurrent if projection is None else projection) if recurrent.ndim == 2 else 0
        if not hidden or recurrent.shape[1] not in [count * hidden for count in gates]:
            raise ValueError(
                f"{self.reader}: {keys[1]!r} has shape {recurrent.shape} once converted, which fits no cell"
            )
        width = recurrent.shape[1]
        shapes = [(*weights.kernel.shape[:1], width), recurrent.shape, (width,), (width,), (hidden, len(recurrent))]
        for key, array, shape in zip(keys, weights, shapes, strict=False):
            if array is not None:
                self.expect_shape(key, array, shape)
        return weights
