"""Gathers and sums of products on edges. Their tangents and transposes are more of the same, at every order."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgrad._arrays import along_rows, roomy, wide
from jaxgrad._ffi.devices import Built
from jaxgrad._ffi.graph_kernel import GraphCall, Operand
from jaxgrad._transforms.implementation import Implementation
from jaxgrad._transforms.operation import Multilinear, apply
from jaxgrad._transforms.platforms import Platform
from jaxgrad.graph import Graph
from jaxgrad.reference import graph as reference

_LEAST_FUSED_ELEMENTS = 2**22  # fewer stay in the cache


class Routes(NamedTuple):
    """With `rivals`, a feature passes only along the edges where the rival equals the receiver's `extreme`."""

    graph: Graph
    rivals: Any = None
    extreme: Any = None


@dataclasses.dataclass(frozen=True)
class Messages(Built, Multilinear):
    """`op` of one or two inputs on each edge.

    Attributes:
        roles: whose rows each input has: the "sender", the "receiver" or the "edge".
        to: whose rows the result has. A node reduces its edges; a max or a min has no derivative here.
        features: the result's, which the messages' are summed or broadcast to.
        rivals: the role of `Routes.rivals`.
    """

    label: str
    roles: tuple[str, ...]
    op: str
    to: str
    features: tuple[int, ...]
    reduce: str = "sum"
    negate: bool = False
    rivals: str = "edge"

    @property
    def name(self) -> str:
        return self.label

    def prefers_reference(self, platform: Platform, inputs: tuple[jax.Array, ...], constants: Routes) -> bool:
        """Rows for the edges take only gathers, which XLA fuses into what reads them. A kernel has to store them."""
        is_large = constants.graph.num_edges * math.prod(self.features) >= _LEAST_FUSED_ELEMENTS
        return platform == "cuda" and self.to == "edge" and is_large and not summed_axes(inputs, self.features)

    def reference(self, inputs: tuple[jax.Array, ...], constants: Routes) -> jax.Array:
        dtype, edges = inputs[0].dtype, reference.Edges(constants.graph)
        widened = (x.astype(wide(dtype)) if jnp.issubdtype(dtype, jnp.floating) else x for x in inputs)
        a, *b = map(edges.gather, widened, self.roles)
        y = reference.message(self.op, a, b[0] if b else None)
        if constants.rivals is not None:
            y = jnp.where(
                edges.gather(constants.rivals, self.rivals) == edges.gather(constants.extreme, "receiver"), y, 0
            )
        y = y.sum([i + 1 for i in summed_axes(inputs, self.features)], keepdims=True, dtype=y.dtype)
        if self.to == "edge":
            y = reference.where_real(y, constants.graph.senders, 0)
        else:
            y = reference.reduce_by_receiver(self.reduce, y, *edges.ends(self.to))
        return jnp.broadcast_to(-y if self.negate else y, (y.shape[0], *self.features)).astype(dtype)

    def forward(self, platform: Platform, inputs: Any, constants: Routes, *, save: bool) -> tuple[jax.Array, None]:
        call, operands = GraphCall("message", self.to, self.op, self.reduce, negate=self.negate), self.operands(inputs)
        if constants.rivals is not None:
            call = dataclasses.replace(call, kind="left_gradient")
            operands = {"a": (constants.rivals, self.rivals), "g": operands["a"], "p": (constants.extreme, "receiver")}
        return with_features(self.features, call, platform, constants.graph, operands), None

    def operands(self, inputs: Sequence[jax.Array]) -> dict[str, Operand]:
        return dict(zip("ab", zip(inputs, self.roles, strict=True), strict=False))

    def jvp(self, implementation: Implementation, inputs: Any, constants: Routes, tangents: Sequence[Any]) -> jax.Array:
        def term(side: int, tangent: jax.Array) -> jax.Array:
            op, operands = self, (*inputs[:side], tangent, *inputs[side + 1 :])
            if self.op in ("add", "sub"):
                op, operands = self._alone(side), (tangent,)
            elif self.op == "div" and side == 1:
                # A row that no edge reads may hold anything.
                b = jnp.where(along_rows(_is_read(constants.graph, self.roles[1]), tangent), inputs[1], 1)
                scaled = -tangent.astype(wide(b.dtype)) / b / b
                op = dataclasses.replace(self, op="mul")
                operands = tuple(x.astype(roomy(b.dtype)) for x in (inputs[0], scaled))
            return apply(op, implementation, operands, constants).astype(tangent.dtype)

        if self.op in ("add", "sub") and all(t is not None for t in tangents):
            return apply(self, implementation, tuple(tangents), constants)
        return functools.reduce(jnp.add, (term(side, t) for side, t in enumerate(tangents) if t is not None))

    def transpose(self, implementation: Implementation, inputs: Any, constants: Routes, cotangent: jax.Array) -> Any:
        is_linear = [isinstance(x, jax.ShapeDtypeStruct) for x in inputs]
        if (self.op == "mul" and all(is_linear)) or (self.op == "div" and is_linear[1]):
            raise ValueError(f"{self.name}: {self.op!r} is not linear in these arguments, and cannot be transposed")
        g = (
            cotangent
            if self.reduce == "sum"
            else shared_among(along_rows(constants.graph.in_degrees, cotangent), cotangent)
        )

        def gradient(side: int) -> jax.Array:
            op, roles, operands = self._alone(side), [self.to], [g]
            if self.op in ("mul", "div"):
                op, roles, operands = self, [self.to, self.roles[1 - side]], [g, inputs[1 - side].astype(g.dtype)]
            x, to = inputs[side], self.roles[side]
            op = dataclasses.replace(op, roles=tuple(roles), to=to, features=x.shape[1:], reduce="sum")
            return apply(op, implementation, tuple(operands), constants).astype(x.dtype)

        return [gradient(side) if wanted else None for side, wanted in enumerate(is_linear)]

    def _alone(self, side: int) -> "Messages":
        """One side of a sum or a difference."""
        negate = self.negate != (self.op == "sub" and side == 1)
        return dataclasses.replace(self, roles=(self.roles[side],), op="copy", negate=negate)


def _is_read(graph: Graph, role: str) -> jax.Array:
    return graph.mask if role == "edge" else (graph.out_degrees if role == "sender" else graph.in_degrees) > 0


def shared_among(counts: jax.Array, g: jax.Array) -> jax.Array:
    return (g / jnp.maximum(counts, 1).astype(wide(g.dtype))).astype(roomy(g.dtype))


def summed_axes(operands: Sequence[jax.Array], features: tuple[int, ...]) -> tuple[int, ...]:
    full = jnp.broadcast_shapes(*(x.shape[1:] for x in operands))
    return tuple(i for i, size in enumerate(full) if size != 1 and features[i] == 1)


def with_features(
    features: tuple[int, ...], call: GraphCall, platform: Platform, graph: Graph, operands: dict[str, Operand]
) -> jax.Array:
    """The call's result, summed or broadcast to these. The kernel sums for an edge, and XLA for a node."""
    rows = [x for x, _ in operands.values()]
    summed = summed_axes(rows, features)
    if call.to == "edge":
        y = dataclasses.replace(call, summed=summed)(platform, graph, operands)["out"]
    else:
        full = dataclasses.replace(call, widen=bool(summed))(platform, graph, operands)["out"]
        y = full.sum([i + 1 for i in summed], keepdims=True).astype(rows[0].dtype)
    return jnp.broadcast_to(y, (len(y), *features))


@dataclasses.dataclass(frozen=True)
class KernelEdges(reference.Edges):
    """The same steps, on the kernels."""

    label: str
    implementation: Implementation

    def send(self, op: str, to: str, *operands: Operand, reduce: str = "sum") -> jax.Array:
        inputs, roles = zip(*operands, strict=True)
        features = jnp.broadcast_shapes(*(x.shape[1:] for x in inputs))
        return apply(
            Messages(self.label, roles, op, to, features, reduce), self.implementation, inputs, Routes(self.graph)
        )

    def gather(self, x: jax.Array, role: str) -> jax.Array:
        return super().gather(self.send("copy", "edge", (x, role)), "edge")

    def reduce(self, reduce: str, e: jax.Array) -> jax.Array:
        return self.send("copy", "receiver", (e, "edge"), reduce=reduce)

    def weighted_sum(self, values: jax.Array, weights: jax.Array, role: str = "sender") -> jax.Array:
        return self.send("mul", "receiver", (values, role), (weights, "edge"))

    def dot(self, queries: jax.Array, keys: jax.Array, role: str) -> jax.Array:
        op = Messages(self.label, (role, "receiver"), "mul", "edge", (*keys.shape[1:-1], 1))
        return apply(op, self.implementation, (keys, queries), Routes(self.graph))[..., 0]
