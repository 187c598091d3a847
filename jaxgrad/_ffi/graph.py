"""The graph ops that are not linear. Each backward pass is a gather too, by sender or over the caller's edges."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgrad._arrays import roomy, wide
from jaxgrad._ffi.devices import Built
from jaxgrad._ffi.dropout import noise_operands
from jaxgrad._ffi.graph_kernel import GraphCall, Operand
from jaxgrad._ffi.graph_messages import KernelEdges, Messages, Routes, shared_among, with_features
from jaxgrad._transforms.implementation import Implementation
from jaxgrad._transforms.operation import Operation, apply
from jaxgrad._transforms.platforms import Platform
from jaxgrad.graph import Graph
from jaxgrad.reference import graph as reference
from jaxgrad.reference.dropout import Noise
from jaxgrad.reference.graph import Edges

# Up to so many edges times features, dividing by the ties at each edge is quicker than another launch.
_LAUNCH_IN_MESSAGES = 2**22
_LEAST_FEATURES = 8  # a narrower row takes as long to fetch


@dataclasses.dataclass(frozen=True)
class Extreme(Built, Operation):
    """The max or the min of messages, by receiver."""

    messages: Messages

    @property
    def name(self) -> str:
        return self.messages.name

    def reference(self, inputs: tuple[jax.Array, ...], constants: Graph) -> jax.Array:
        return self.messages.reference(inputs, Routes(constants))

    def forward(self, platform: Platform, inputs: Any, constants: Graph, *, save: bool) -> tuple[jax.Array, Any]:
        # Ties are found on the messages before rounding, so the saved extreme is wide.
        call = GraphCall("message", "receiver", self.messages.op, self.messages.reduce, widen=save, save=save)
        results = call(platform, constants, self.messages.operands(inputs))
        return results["out"].astype(inputs[0].dtype), results if save else None

    def backward(
        self, platform: Platform, inputs: Any, constants: Graph, residuals: Any, cotangents: jax.Array
    ) -> tuple[jax.Array, ...]:
        roles, ties = self.messages.roles, residuals["extra"]
        messages = constants.num_edges * max(math.prod(ties.shape[1:]), _LEAST_FEATURES)
        divides = roles == ("sender",) and messages <= _LAUNCH_IN_MESSAGES
        g = cotangents if divides else shared_among(ties, cotangents)
        by_receiver = {"g": g, "p": residuals["out"]} | ({"q": ties} if divides else {})
        operands = self.messages.operands([x.astype(g.dtype) for x in inputs])
        operands |= {name: (x, "receiver") for name, x in by_receiver.items()}
        calls = map(GraphCall, ("left_gradient", "right_gradient"), roles, [self.messages.op] * 2)
        return tuple(
            with_features(x.shape[1:], call, platform, constants, operands).astype(x.dtype)
            for x, call in zip(inputs, calls, strict=True)
        )

    def for_higher_orders(self, implementation: Implementation, inputs: Any, constants: Graph) -> jax.Array:
        """The mean of the messages that win."""
        edges, op = KernelEdges(constants, self.name, implementation), self.messages
        operands = list(op.operands([x.astype(wide(x.dtype)) for x in inputs]).values())
        x, role = operands[0] if op.op == "copy" else (edges.send(op.op, "edge", *operands), "edge")
        rivals = jax.lax.stop_gradient(x)
        routes = Routes(constants, rivals, edges.send("copy", "receiver", (rivals, role), reduce=op.reduce))
        winners = Messages(self.name, (role,), "copy", "receiver", op.features, rivals=role)
        sums, ties = (apply(winners, implementation, (y,), routes) for y in (x, jnp.ones_like(x)))
        return shared_among(ties, sums).astype(inputs[0].dtype)


@dataclasses.dataclass(frozen=True)
class EdgeSoftmax(Built, Operation):
    name = "edge_softmax"

    def reference(self, inputs: jax.Array, constants: Graph) -> jax.Array:
        return reference.edge_softmax(Edges(constants), inputs)

    def for_higher_orders(self, implementation: Implementation, inputs: jax.Array, constants: Graph) -> jax.Array:
        return reference.edge_softmax(KernelEdges(constants, self.name, implementation), inputs)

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
class Attention(Built, Operation):
    """Its inputs are `(values, sender_scores, receiver_scores)`. `src/graph/attention.h` derives the gradients."""

    name = "graph_attention"

    def reference(self, inputs: Any, constants: AttentionConstants) -> jax.Array:
        return self._on(Edges(constants.graph), inputs, constants)

    def for_higher_orders(
        self, implementation: Implementation, inputs: Any, constants: AttentionConstants
    ) -> jax.Array:
        return self._on(KernelEdges(constants.graph, self.name, implementation), inputs, constants)

    def _on(self, edges: Edges, inputs: Any, constants: AttentionConstants) -> jax.Array:
        values, sender_scores, receiver_scores = inputs
        return reference.graph_attention(
            edges, values, sender_scores, receiver_scores, constants.slope, constants.noise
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
