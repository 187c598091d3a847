"""Dot-product and GATv2 attention as kernels. `src/graph/pair_attention.h` has the layouts and the gradients."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._arrays import Arrays, pad_axis, roomy, wide
from jaxgrad._ffi.devices import Built
from jaxgrad._ffi.dropout import NOISE, local_noise, noise_operands
from jaxgrad._ffi.graph_kernel import HEAD_STATS, TOPOLOGY, GraphCall, hubs, topology
from jaxgrad._ffi.graph_messages import KernelEdges
from jaxgrad._ffi.library import invoke_on, native
from jaxgrad._transforms.batching import Kernel
from jaxgrad._transforms.implementation import Implementation
from jaxgrad._transforms.operation import Operation
from jaxgrad._transforms.platforms import Platform
from jaxgrad.graph import Graph
from jaxgrad.reference.dropout import Noise
from jaxgrad.reference.graph import Edges, Pairs, pair_attention, where_real, with_roles

_LEAST_DEPTH, MOST_DEPTH = native.pair_depths
_PASSES = ("forward", "receiver", "sender")
_ON_EDGES = ("edge_keys", "edge_values")
_ROWS = ("keys", "values", "queries", "d_out", *_ON_EDGES, "bias", "multipliers", "receiver_stats")
_RESULTS = ("out", "extra", "head_stats", "d_values", *(f"d_{name}" for name in _ON_EDGES), "d_scores", "d_products")
_STATE_SIZE = 2  # for each feature


class Constants(NamedTuple):
    graph: Graph
    slope: jax.Array | None  # GATv2's
    noise: Noise | None


@dataclasses.dataclass(frozen=True)
class PairAttention(Built, Operation):
    label: str
    wanted: tuple[str, ...] = Pairs._fields  # the inputs that need gradients

    @property
    def name(self) -> str:
        return self.label

    def differentiated(self, perturbed: Pairs) -> Self:
        return dataclasses.replace(self, wanted=tuple(name for name, moves in perturbed._asdict().items() if moves))

    def reference(self, inputs: Pairs, constants: Constants) -> jax.Array:
        return pair_attention(Edges(constants.graph), inputs, *constants[1:])

    def for_higher_orders(self, implementation: Implementation, inputs: Pairs, constants: Constants) -> jax.Array:
        return pair_attention(KernelEdges(constants.graph, self.name, implementation), inputs, *constants[1:])

    def forward(self, platform: Platform, inputs: Pairs, constants: Constants, *, save: bool) -> tuple[jax.Array, Any]:
        results = _call(platform, "forward", ("head_stats",) * save, _padded(inputs), constants)
        messages = inputs.keys if inputs.values is None else inputs.values
        results["out"] = results["out"][..., : messages.shape[-1]]
        return results["out"].astype(messages.dtype), results if save else None

    def backward(
        self, platform: Platform, inputs: Pairs, constants: Constants, residuals: Any, cotangents: jax.Array
    ) -> Pairs:
        highest, inverse, *_ = jnp.unstack(residuals["head_stats"], axis=-1)
        # XLA sums faster in a kernel of its own.
        delta = jax.lax.optimization_barrier((cotangents * residuals["out"]).sum(-1))
        rows = _padded(inputs)
        rows["d_out"] = pad_axis(cotangents, -1, rows["keys"].shape[-1])
        rows["receiver_stats"] = pad_axis(jnp.stack([highest, inverse, delta], axis=-1), -1, HEAD_STATS)

        on_edges = [name for name in _ON_EDGES if name in rows and name in self.wanted]
        needs_scores = not {"bias", "multipliers"}.isdisjoint(self.wanted)
        of_products = ("d_values", "d_products", *["d_scores"] * needs_scores) * ("values" in rows)
        by_sender = _call(platform, "sender", (*of_products, *(f"d_{name}" for name in on_edges)), rows, constants)
        found = {"keys": by_sender["out"], "values": by_sender.get("d_values")}
        found |= {name: where_real(by_sender[f"d_{name}"], constants.graph.senders, 0) for name in on_edges}
        if of_products:
            found |= _from_products(platform, constants.graph, inputs, by_sender)
        else:
            by_receiver = _call(platform, "receiver", ("extra",) * ("multipliers" in self.wanted), rows, constants)
            found["queries"] = by_receiver["out"]
            if "extra" in by_receiver:
                found["multipliers"] = by_receiver["extra"].sum(0, keepdims=True)

        def gradient(name: str, x: jax.Array | None) -> Any:
            if x is None:
                return None
            padded = found.get(name) if name in self.wanted else None
            return jnp.zeros_like(x) if padded is None else padded[..., : x.shape[-1]].astype(x.dtype)

        return Pairs(*map(gradient, inputs._fields, inputs))


def _from_products(platform: Platform, graph: Graph, inputs: Pairs, by_sender: Arrays) -> Arrays:
    """The gradients that follow from those of the dot products, and of the scores."""
    dtype = roomy(inputs.keys.dtype)
    keys = [(x.astype(dtype), role) for x, role in with_roles(inputs.keys, inputs.edge_keys)]
    call = GraphCall("message", "receiver", "mul", widen=len(keys) > 1)

    def sum_of_keys(weights: jax.Array) -> Any:
        on_edges = weights[..., None].astype(dtype), "edge"
        return functools.reduce(jnp.add, [call(platform, graph, {"a": each, "b": on_edges})["out"] for each in keys])

    found = {"queries": sum_of_keys(by_sender["d_products"])}
    if (d_scores := by_sender.get("d_scores")) is not None:
        found["multipliers"] = (sum_of_keys(d_scores).astype(d_scores.dtype) * inputs.queries).sum(0, keepdims=True)
        found["bias"] = where_real(d_scores, graph.senders, 0)
    return found


def depth_of(inputs: Pairs) -> int:
    return max(x.shape[-1] for x in (inputs.keys, inputs.values) if x is not None)


def _padded(inputs: Pairs) -> Arrays:
    """Features of zeros add nothing to a score."""
    depth = max(1 << (depth_of(inputs) - 1).bit_length(), _LEAST_DEPTH)
    return {
        name: x if name == "bias" else pad_axis(x, -1, depth) for name, x in inputs._asdict().items() if x is not None
    }


def _call(platform: Platform, which: str, optional: tuple[str, ...], rows: Arrays, constants: Constants) -> Arrays:
    """One pass, which gives "out" and the optional results that are named."""
    kernel = Kernel(
        functools.partial(_run, platform, which, optional, rows["keys"].shape[1]),
        shared=frozenset({*TOPOLOGY, *NOISE, "slope"}),
        divisible=dict.fromkeys((*_ROWS, *_RESULTS), (None, "heads")),
        wants_origins=True,
    )
    graph, slope, noise = constants
    return kernel(**topology(graph, which), **rows, slope=slope, **noise_operands(noise))


def _run(platform: Platform, which: str, optional: tuple[str, ...], all_heads: int, arrays: Arrays) -> Arrays:
    own = arrays["keys" if which == "sender" else "queries"]
    (*items, nodes, heads, depth), edges = own.shape, arrays["senders"].shape[1]

    def like(x: jax.Array, dtype: Any = own.dtype) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, dtype)

    # The output that is saved gives δ, and so is kept wide.
    shapes = {
        "out": like(own, wide(own.dtype) if "head_stats" in optional else own.dtype),
        "extra": like(own, wide(own.dtype)),
        "head_stats": jax.ShapeDtypeStruct((*items, nodes, heads, HEAD_STATS), wide(own.dtype)),
        **dict.fromkeys(("d_scores", "d_products"), jax.ShapeDtypeStruct((*items, edges, heads), wide(own.dtype))),
    } | {f"d_{name}": like(arrays[name]) for name in ("values", *_ON_EDGES) if name in arrays}
    shapes = {name: shapes[name] for name in ("out", *optional)}

    def flat(shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:3], math.prod(shape[3:]))

    operands = {name: arrays.get(name) for name in (*TOPOLOGY, *_ROWS, "slope")} | local_noise(arrays, heads=1)
    operands |= {name: arrays[name].reshape(flat(arrays[name].shape)) for name in _ROWS if name in arrays}
    results: dict[str, Any] = dict.fromkeys(_RESULTS)
    results |= {name: jax.ShapeDtypeStruct(flat(x.shape), x.dtype) for name, x in shapes.items()}
    features, state_bytes = math.prod(items) * heads * depth, _STATE_SIZE * wide(own.dtype).itemsize
    chunk_bits, scratch = hubs(edges, nodes, features, state_bytes)
    if platform == "cuda":
        results["scratch"] = scratch
    numbers = {"pass": _PASSES.index(which), "heads": heads, "mask_stride": all_heads, "chunk_bits": chunk_bits}
    attributes: dict[str, Any] = {name: np.int64(number) for name, number in numbers.items()}
    outputs = invoke_on(platform, "graph_pairs", operands, results, **attributes)
    return {name: outputs[name].reshape(x.shape) for name, x in shapes.items()}
