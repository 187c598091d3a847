"""The graph ops as kernels. Each backward pass is a gather too, over the index by sender or the caller's edges."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgrad._arrays import along_rows, roomy, wide
from jaxgrad._ffi.devices import BuiltOperation
from jaxgrad._ffi.dropout import noise_operands
from jaxgrad._ffi.graph_kernel import GraphCall, Operand
from jaxgrad._transforms.platforms import Platform
from jaxgrad.graph import Graph
from jaxgrad.reference import graph as reference
from jaxgrad.reference.dropout import Noise

# Up to so many edges times features, dividing by the ties at each edge is quicker than another launch.
_LAUNCH_IN_MESSAGES = 2**22
_LEAST_FEATURES = 8  # a narrower row takes as long to fetch


@dataclasses.dataclass(frozen=True)
class MessagePassing(BuiltOperation):
    """`op` of one or two inputs on each edge, reduced by receiver unless `reduce` is `None`."""

    label: str
    roles: tuple[str, ...]
    op: str
    reduce: str | None

    @property
    def name(self) -> str:
        return self.label

    def reference(self, inputs: tuple[jax.Array, ...], constants: Graph) -> jax.Array:
        dtype, ends = inputs[0].dtype, {"sender": constants.senders, "receiver": constants.receivers}
        widened = (x.astype(wide(dtype)) if jnp.issubdtype(dtype, jnp.floating) else x for x in inputs)
        a, *b = (
            reference.where_real(x, constants.senders, 1) if role == "edge" else reference.on_edges(x, ends[role])
            for x, role in zip(widened, self.roles, strict=True)
        )
        messages = reference.message(self.op, a, b[0] if b else None)
        if self.reduce is None:
            return reference.where_real(messages, constants.senders, 0).astype(dtype)
        return reference.reduce_by_receiver(self.reduce, messages, constants.receivers, constants.num_receivers).astype(
            dtype
        )

    def forward(
        self, platform: Platform, inputs: tuple[jax.Array, ...], constants: Graph, *, save: bool
    ) -> tuple[jax.Array, Any]:
        # Ties are found on the messages before rounding, so the saved extreme is wide.
        save = save and self.reduce in ("max", "min")
        summed = (inputs[0].ndim - 2,) if self.op == "dot" else ()
        call = GraphCall("message", self._to, self._elementwise, self.reduce or "sum", summed, widen=save, save=save)
        results = call(platform, constants, self._operands(inputs))
        return results["out"].astype(inputs[0].dtype), results if save else None

    def backward(
        self, platform: Platform, inputs: Any, constants: Graph, residuals: Any, cotangents: jax.Array
    ) -> tuple[jax.Array, ...]:
        def gradients(g: jax.Array, **extremes: Operand) -> tuple[jax.Array, ...]:
            alike = tuple(x.astype(g.dtype) for x in inputs)
            return tuple(
                self._gradient(platform, i, alike, constants, extremes, (g, self._to)).astype(x.dtype)
                for i, x in enumerate(inputs)
            )

        def divided(by: jax.Array) -> jax.Array:
            return (cotangents / jnp.maximum(by, 1).astype(wide(cotangents.dtype))).astype(roomy(cotangents.dtype))

        if not residuals:
            is_mean = self.reduce == "mean"
            return gradients(divided(along_rows(constants.in_degrees, cotangents)) if is_mean else cotangents)
        extreme, ties = (residuals["out"], "receiver"), residuals["extra"]
        messages = constants.num_edges * max(math.prod(ties.shape[1:]), _LEAST_FEATURES)
        if self.roles == ("sender",) and messages <= _LAUNCH_IN_MESSAGES:
            return gradients(cotangents, p=extreme, q=(ties, "receiver"))
        return gradients(divided(ties), p=extreme)

    @property
    def _to(self) -> str:
        return "edge" if self.reduce is None else "receiver"

    @property
    def _elementwise(self) -> str:
        return "mul" if self.op == "dot" else self.op

    def _operands(self, inputs: tuple[jax.Array, ...]) -> dict[str, Operand]:
        return dict(zip("ab", zip(inputs, self.roles, strict=True), strict=False))

    def _gradient(
        self, platform: Platform, side: int, inputs: Any, graph: Graph, extremes: dict[str, Operand], g: Operand
    ) -> jax.Array:
        x, to, op, operands = inputs[side], self.roles[side], self._elementwise, self._operands(inputs)
        if extremes or (op == "div" and side == 1):
            call = GraphCall(("left_gradient", "right_gradient")[side], to, op)
            operands |= {"g": g} | extremes
        elif op in ("mul", "div"):
            call, operands = GraphCall("message", to, op), {"a": g, "b": operands["ba"[side]]}
        else:
            call, operands = GraphCall("message", to, negate=op == "sub" and side == 1), {"a": g}

        features = jnp.broadcast_shapes(*(rows.shape[1:] for rows, _ in operands.values()))
        summed = tuple(i for i, size in enumerate(features) if size > x.shape[i + 1])
        if to == "edge":
            return dataclasses.replace(call, summed=summed)(platform, graph, operands)["out"]
        full = dataclasses.replace(call, widen=bool(summed))(platform, graph, operands)["out"]
        return jnp.broadcast_to(full.sum([i + 1 for i in summed], keepdims=True).astype(x.dtype), x.shape)


@dataclasses.dataclass(frozen=True)
class EdgeSoftmax(BuiltOperation):
    name = "edge_softmax"

    def reference(self, inputs: jax.Array, constants: Graph) -> jax.Array:
        scores = inputs.astype(wide(inputs.dtype))
        return reference.edge_softmax(scores, constants.receivers, constants.num_receivers).astype(inputs.dtype)

    def forward(self, platform: Platform, inputs: jax.Array, constants: Graph, *, save: bool) -> tuple[jax.Array, Any]:
        # The backward pass scales the weights, which at a high degree are too small for float16.
        scores = {"a": (inputs.astype(roomy(inputs.dtype)) if save else inputs, "edge")}
        sums = GraphCall("softmax", "receiver", widen=True, save=True)(platform, constants, scores)
        by_receiver = {"p": (sums["out"], "receiver"), "q": (sums["extra"], "receiver")}
        weights = GraphCall("softmax", "edge")(platform, constants, scores | by_receiver)["out"]
        return weights.astype(inputs.dtype), weights if save else None

    def backward(
        self, platform: Platform, inputs: jax.Array, constants: Graph, residuals: jax.Array, cotangents: jax.Array
    ) -> jax.Array:
        weights, g = (residuals, "edge"), (cotangents.astype(residuals.dtype), "edge")
        mean = GraphCall("message", "receiver", "mul", widen=True)(platform, constants, {"a": weights, "b": g})["out"]
        operands = {"a": weights, "g": g, "p": (mean, "receiver")}
        return GraphCall("softmax_gradient", "edge")(platform, constants, operands)["out"].astype(inputs.dtype)


class AttentionConstants(NamedTuple):
    graph: Graph
    slope: jax.Array
    noise: Noise | None


@dataclasses.dataclass(frozen=True)
class Attention(BuiltOperation):
    """Its inputs are `(values, sender_scores, receiver_scores)`. `src/graph/attention.h` derives the gradients."""

    name = "graph_attention"

    def reference(self, inputs: Any, constants: AttentionConstants) -> jax.Array:
        (values, sender_scores, receiver_scores), (graph, slope, noise) = inputs, constants
        return reference.graph_attention(
            values, sender_scores, receiver_scores, graph.senders, graph.receivers, slope, noise
        )

    def forward(
        self, platform: Platform, inputs: Any, constants: AttentionConstants, *, save: bool
    ) -> tuple[jax.Array, Any]:
        values, _, receiver_scores = inputs
        call = GraphCall("attention", "receiver", widen=save, save=save)
        results = self._run(
            platform,
            call,
            inputs,
            constants,
            receiver_scores[..., None].astype(wide(values.dtype)),
            a=(values, "sender"),
        )
        return results["out"].astype(values.dtype), results if save else None

    def backward(
        self, platform: Platform, inputs: Any, constants: AttentionConstants, residuals: Any, cotangents: jax.Array
    ) -> Any:
        values, _, receiver_scores = inputs
        highest, inverse, negative_weight, _ = jnp.unstack(residuals["head_stats"], axis=-1)
        delta = (cotangents * residuals["out"]).sum(-1)
        by_receiver = jnp.stack([receiver_scores.astype(delta.dtype), highest, inverse, delta], axis=-1)
        call = GraphCall("attention_gradient", "sender", save=True)
        sums = self._run(platform, call, inputs, constants, by_receiver, g=(cotangents, "receiver"))

        def where_any(degrees: jax.Array, gradient: jax.Array) -> jax.Array:
            """A node without edges gets 0, even if its own row is NaN."""
            return jnp.where(degrees[:, None] > 0, gradient, 0).astype(values.dtype)

        d_senders = (values * sums["extra"]).sum(-1) - sums["head_stats"][..., 0]
        d_receivers = (constants.slope - 1) * ((cotangents * residuals["extra"]).sum(-1) - delta * negative_weight)
        return (
            sums["out"],
            where_any(constants.graph.out_degrees, d_senders),
            where_any(constants.graph.in_degrees, d_receivers),
        )

    def _run(
        self,
        platform: Platform,
        call: GraphCall,
        inputs: Any,
        constants: AttentionConstants,
        p: jax.Array,
        **rows: Operand,
    ) -> Any:
        scores = {"b": (inputs[1][..., None], "sender"), "p": (p, "receiver")}
        call = dataclasses.replace(call, mask_stride=p.shape[1])
        return call(platform, constants.graph, rows | scores, slope=constants.slope, **noise_operands(constants.noise))
