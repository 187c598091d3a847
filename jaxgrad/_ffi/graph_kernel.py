"""Calls the graph kernel: a term on each edge, put out as it is or reduced into nodes. See `src/graph/arguments.h`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._arrays import Arrays, wide
from jaxgrad._ffi.dropout import NOISE, local_noise, merge_axes
from jaxgrad._ffi.library import invoke_on
from jaxgrad._transforms.batching import Kernel
from jaxgrad._transforms.platforms import Platform
from jaxgrad.graph import Graph
from jaxgrad.reference.dropout import strides_of

OPS = ("copy", "add", "sub", "mul", "div")
KINDS = ("message", "left_gradient", "right_gradient", "softmax", "softmax_gradient", "attention", "attention_gradient")
REDUCERS = ("sum", "mean", "max", "min")

_OPERANDS = ("a", "b", "g", "p", "q")
TOPOLOGY = ("senders", "receivers", "offsets", "neighbours", "ids")
HEAD_STATS = 4
# The most values that a reducer's state has for one feature.
_STATE_SIZES = {"max": 2, "min": 2, "softmax": 2, "attention": 5, "attention_gradient": 3}

Operand = tuple[jax.Array, str]  # the rows, and whose they are


@dataclasses.dataclass(frozen=True)
class GraphCall:
    """
    Attributes:
        to: whose rows the results have.
        summed: the feature axes that a result on the edges is summed over, and keeps with size 1.
        widen: give `out` in at least float32.
        save: also give `extra`, and for attention `head_stats`.
        mask_stride: between edges, in attention's dropout mask.
    """

    kind: str
    to: str
    op: str = "copy"
    reduce: str = "sum"
    summed: tuple[int, ...] = ()
    negate: bool = False
    widen: bool = False
    save: bool = False
    mask_stride: int = 0

    def __call__(
        self, platform: Platform, graph: Graph, operands: Mapping[str, Operand], **constants: jax.Array
    ) -> Arrays:
        """The operands have one rank, and their feature axes broadcast."""
        rows = {name: x for name, (x, _) in operands.items()}
        order = ("receiver", "sender", "edge") if self.to == "sender" else ("sender", "receiver", "edge")
        roles = tuple(order.index(operands[name][1]) if name in operands else 0 for name in _OPERANDS)
        # Devices may split an axis that nothing is broadcast along or summed over.
        axes = zip(*(x.shape[1:] for x in rows.values()), strict=True)
        names = [f"feature{i}" if min(sizes) > 1 and i not in self.summed else None for i, sizes in enumerate(axes)]
        divisible = (None, *names[: 1 if self._attends else None])
        nodes = graph.num_senders, graph.num_receivers
        kernel = Kernel(
            lambda arrays: self._run(platform, arrays, roles, *nodes),
            shared=frozenset({*TOPOLOGY, *NOISE, "slope"}),
            divisible=dict.fromkeys((*_OPERANDS, "out", "extra", "head_stats"), divisible),
            wants_origins=True,
        )
        return kernel(**topology(graph, self.to), **rows, **constants)

    @property
    def _attends(self) -> bool:
        return self.kind.startswith("attention")

    def _layout(self, shapes: Mapping[str, tuple[int, ...]], features: tuple[int, ...]) -> dict[str, Any]:
        """The feature axes, merged where possible and with the summed ones last, and each operand's strides."""
        strides = [strides_of(shapes.get(name, (1,) * len(features))) for name in _OPERANDS]
        if self._attends:
            strides[3] = (strides[3][0], 0)  # p's last axis is not a feature
            return {"sizes": features, "strides": np.ravel(strides), "summed_axes": 0, "innermost": 1}

        def merged(axes: list[int]) -> np.ndarray:
            return merge_axes([features[i] for i in axes], *([each[i] for i in axes] for each in strides))

        real = [i for i, size in enumerate(features) if size > 1]
        kept, summed = [i for i in real if i not in self.summed], [i for i in real if i in self.summed]
        table = np.concatenate([merged(axes) for axes in (kept, summed) if axes] or [merged([])], axis=1)
        summed_axes = merged(summed).shape[1] if summed else 0
        innermost = table.shape[1] - 1 - (summed_axes if kept and real[-1] == kept[-1] else 0)
        return {"sizes": table[0], "strides": table[1:].ravel(), "summed_axes": summed_axes, "innermost": innermost}

    def _run(self, platform: Platform, arrays: Arrays, roles: tuple[int, ...], senders: int, receivers: int) -> Arrays:
        rows = {name: arrays[name] for name in _OPERANDS if name in arrays}
        first = next(iter(rows.values()))
        items, edges = first.shape[:2], arrays["senders"].shape[1]
        count = {"sender": senders, "receiver": receivers, "edge": edges}[self.to]
        shapes = {name: x.shape[3:] for name, x in rows.items()}
        features = shapes["a" if "a" in shapes else "g"] if self._attends else np.broadcast_shapes(*shapes.values())
        kept = tuple(1 if i in self.summed else size for i, size in enumerate(features))

        def flat(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((*items, count, math.prod(shape)), dtype)

        outputs = {"out": kept, "extra": kept, "head_stats": (*kept[:1], HEAD_STATS)}
        results = {
            "out": flat(kept, wide(first.dtype) if self.widen else first.dtype),
            "extra": flat(kept, wide(first.dtype)) if self.save else None,
            "head_stats": flat(outputs["head_stats"], wide(first.dtype)) if self.save and self._attends else None,
        }
        operands = {name: arrays.get(name) for name in (*TOPOLOGY, *_OPERANDS, "slope")}
        operands |= {name: x.reshape(*x.shape[:3], math.prod(shapes[name])) for name, x in rows.items()}
        operands |= local_noise(arrays, feature0=1)

        state_size = _STATE_SIZES.get(self.kind, _STATE_SIZES.get(self.reduce, 1)) * max(first.dtype.itemsize, 4)
        chunk_bits, scratch = hubs(edges, count, math.prod(items) * math.prod(features), state_size)
        numbers = self._layout(shapes, features) | {
            "kind": KINDS.index(self.kind),
            "op": OPS.index(self.op),
            "reduce": REDUCERS.index(self.reduce),
            "roles": roles,
            "senders": senders,
            "receivers": receivers,
            "mask_stride": self.mask_stride,
            "chunk_bits": chunk_bits,
        }
        attributes: dict[str, Any] = {name: np.asarray(value, np.int64)[()] for name, value in numbers.items()}
        attributes |= {"on_edges": self.to == "edge", "by_sender": self.to == "sender", "negate": self.negate}

        if platform == "cuda" and self.to != "edge":
            results["scratch"] = scratch
        flattened = invoke_on(platform, "graph", operands, results, **attributes)
        return {
            name: flattened[name].reshape(*items, count, *shape) for name, shape in outputs.items() if name in flattened
        }


def topology(graph: Graph, to: str) -> Arrays:
    index = {} if to == "edge" else (graph.by_sender if to == "sender" else graph.by_receiver)._asdict()
    return {"senders": graph.senders, "receivers": graph.receivers, **index}


def hubs(edges: int, nodes: int, features: int, state_bytes: int) -> tuple[int, jax.ShapeDtypeStruct]:
    """A GPU cuts a hub's edges at multiples of 2 to this power, and keeps a state for each cut in this scratch."""
    # At a few mean degrees, the hubs' scratch stays under the size of the result.
    longest = min(max((4 * edges // max(nodes, 1)).bit_length(), 7), 11)
    # A small graph needs more chunks to fill the GPU, but a hub merges its own one after another.
    filling, mergeable = (edges * features).bit_length() - 22, edges.bit_length() // 2 - 3
    bits = min(longest, max(filling, mergeable, 6))
    return bits, jax.ShapeDtypeStruct((-(-edges >> bits) * features * state_bytes,), jnp.uint8)
