"""The one wrapper that every op goes through: the choice of implementation, and first and second derivatives."""

import abc
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxgrad._arrays import is_symbolic, usual_promotion, vary_together
from jaxgrad._transforms.folding import call_foldable
from jaxgrad._transforms.implementation import Implementation
from jaxgrad._transforms.multilinear import RESIDUALS, call_multilinear
from jaxgrad._transforms.platforms import Platform, by_platform


class Computation(abc.ABC):
    """An op's values, with its static options. Subclasses are frozen dataclasses.

    `inputs` is a pytree of the float arrays that get gradients, and `constants` one of those that do not.
    """

    varies_together = True
    """Whether, inside `shard_map`, all its arrays are cast to vary alike. If not, the op keeps each one's type."""

    is_data: ClassVar[Any] = None
    """For an op with large shared inputs: which of `(inputs, constants)` lead with its batch axes, as a prefix."""

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """What a profile calls the op."""

    @abc.abstractmethod
    def reference(self, inputs: Any, constants: Any) -> Any:
        """The outputs, in plain JAX."""

    @abc.abstractmethod
    def forward(self, platform: Platform, inputs: Any, constants: Any, *, save: bool) -> tuple[Any, Any]:
        """The outputs from the kernel, and if `save`, the residuals."""

    @abc.abstractmethod
    def obstacle(self, platform: Platform) -> str | None:
        """Why the kernels for "cpu" or "cuda" cannot run on this machine."""

    def prefers_reference(self, platform: Platform, inputs: Any, constants: Any) -> bool:
        """Whether the reference was measured to be faster, and is as repeatable."""
        return False


class Operation(Computation):
    """An op with a backward pass of its own."""

    backward_reads_inputs = True
    """If not, the op is linear in its one input, which has its output's shape, and the pullback keeps no array."""

    @abc.abstractmethod
    def backward(self, platform: Platform, inputs: Any, constants: Any, residuals: Any, cotangents: Any) -> Any:
        """The gradients of `inputs`. A cotangent that is known to be zero is `None`; not all are."""

    def differentiated(self, perturbed: Any) -> Self:
        """The op for when just these inputs need gradients. It may give zeros for the others."""
        return self

    def for_higher_orders(self, implementation: Implementation, inputs: Any, constants: Any) -> Any:
        """A function with the op's derivatives, that JAX can differentiate to any order."""
        return self.reference(inputs, constants)


class Multilinear(Computation):
    """An op whose tangent and transpose are more such ops. Its inputs are a tuple, and it has one output."""

    @abc.abstractmethod
    def jvp(self, implementation: Implementation, inputs: Any, constants: Any, tangents: Sequence[Any]) -> jax.Array:
        """A tangent that is known to be zero is `None`; not all are."""

    @abc.abstractmethod
    def transpose(self, implementation: Implementation, inputs: Any, constants: Any, cotangent: jax.Array) -> Any:
        """For each input that is a `ShapeDtypeStruct` its gradient, and `None` for the others."""


def apply(op: Computation, implementation: Implementation, inputs: Any, constants: Any) -> Any:
    """Runs an op. Call it under `jit_op`."""
    rules = _Rules(op, implementation, jax.default_matmul_precision.value)

    def run(inputs: Any, constants: Any) -> Any:
        # Outside the custom rule, so that JAX sums the gradients of what was replicated.
        inputs, constants = rules.vary((inputs, jax.lax.stop_gradient(constants)))
        with jax.named_scope(f"jaxgrad.{op.name}"):
            if implementation == "reference" or (
                is_symbolic((inputs, constants)) and not rules.takes_kernel("other", inputs, constants)
            ):
                return op.reference(inputs, constants)
            if isinstance(op, Multilinear):
                return call_multilinear(
                    lambda *arguments: rules.forward(*arguments, save=False)[0],
                    functools.partial(op.jvp, implementation),
                    functools.partial(op.transpose, implementation),
                    inputs,
                    constants,
                )
            return _differentiable(rules, inputs, constants)

    if implementation == "reference" or op.is_data is None:
        return run(inputs, constants)
    return call_foldable(run, (inputs, constants), op.is_data)


@functools.cache
def warn_once(obstacle: str) -> None:
    warnings.warn(f"jaxgrad runs plain JAX on this GPU: {obstacle}.", stacklevel=2)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Rules:
    """An op's forward and backward pass, each on the kernel or the reference as the platform decides at lowering."""

    op: Any
    implementation: Implementation
    precision: Any  # as it was at the call: the passes are traced later, perhaps under another

    def vary(self, tree: Any, like: Any = ()) -> Any:
        return vary_together(tree, like) if self.op.varies_together else tree

    def takes_kernel(self, platform: Platform, inputs: Any, constants: Any) -> bool:
        if platform == "shapes":
            return True
        if self.implementation == "kernel":
            elsewhere = "the kernels need the CPU or CUDA, and shapes that are not symbolic"
            if obstacle := elsewhere if platform == "other" else self.op.obstacle(platform):
                raise ValueError(f"{self.op.name}: implementation='kernel' cannot run: {obstacle}")
            return True
        if platform == "other" or self.op.prefers_reference(platform, inputs, constants):
            return False
        if obstacle := self.op.obstacle(platform):
            warn_once(obstacle)
        return not obstacle

    def choose(self, kernel: Callable[..., Any], reference: Callable[..., Any], *arguments: Any) -> Any:
        @usual_promotion()
        def run(platform: Platform, inputs: Any, constants: Any, *others: Any) -> Any:
            with jax.default_matmul_precision(self.precision):
                if not self.takes_kernel(platform, inputs, constants):
                    return reference(inputs, constants, *others)
                return self.vary(kernel(platform, inputs, constants, *others), like=inputs)

        return by_platform(run, *arguments)

    def forward(self, inputs: Any, constants: Any, *, save: bool) -> tuple[Any, Any]:
        kernel = functools.partial(self.op.forward, save=save)
        return self.choose(kernel, lambda *arguments: (self.reference(*arguments), None), inputs, constants)

    def backward(self, inputs: Any, constants: Any, residuals: Any, cotangents: Any) -> Any:
        def reference(inputs: Any, constants: Any, _: Any, cotangents: Any) -> Any:
            return _pull_back(self.reference, inputs, constants, cotangents)

        return self.choose(self.op.backward, reference, inputs, constants, residuals, cotangents)

    @usual_promotion()
    def reference(self, inputs: Any, constants: Any) -> Any:
        with jax.default_matmul_precision(self.precision):
            return self.op.reference(inputs, constants)

    @usual_promotion()
    def for_higher_orders(self, inputs: Any, constants: Any) -> Any:
        with jax.default_matmul_precision(self.precision):
            return self.op.for_higher_orders(self.implementation, inputs, constants)


def _pull_back(f: Callable[..., Any], inputs: Any, constants: Any, cotangents: Any) -> Any:
    outputs, pullback = jax.vjp(lambda x: f(x, constants), inputs)
    return pullback(jax.tree.map(lambda y, dy: _zero_tangent(y) if dy is None else dy, outputs, cotangents))[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(rules: _Rules, inputs: Any, constants: Any) -> Any:
    return _infer(rules, inputs, constants)[0]


def _forward_rule(rules: _Rules, inputs: Any, constants: Any) -> tuple[Any, Any]:
    rules = dataclasses.replace(rules, op=rules.op.differentiated(jax.tree.map(lambda x: x.perturbed, inputs)))
    inputs, constants = custom_vjp_primal_tree_values((inputs, constants))
    outputs, residuals = _forward(rules, inputs, constants)
    if not rules.op.backward_reads_inputs:
        return outputs, (rules, None, constants, None)
    # The outputs too: a policy that kept only the residuals would still have to run the kernel again.
    outputs, residuals = jax.tree.map(lambda x: checkpoint_name(x, RESIDUALS), (outputs, residuals))
    return outputs, (rules, inputs, constants, residuals)


def _backward_rule(_: _Rules, saved: Any, cotangents: Any) -> tuple[Any, None]:
    cotangents = jax.tree.map(
        lambda dy: None if isinstance(dy, SymbolicZero) or dy.dtype == jax.dtypes.float0 else dy, cotangents
    )
    if not jax.tree.leaves(cotangents):
        return None, None
    rules, inputs, constants, residuals = saved
    return _backward(rules, cotangents if inputs is None else inputs, constants, residuals, cotangents), None


_differentiable.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)


# Second derivatives. The kernels give the values, and `for_higher_orders` the tangents: the backward pass counts as
# a function of the inputs and the cotangents, with the residuals held constant.


def _with_tangents(*, save: bool) -> Any:
    @functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
    def forward(rules: _Rules, inputs: Any, constants: Any) -> tuple[Any, Any]:
        return rules.forward(inputs, constants, save=save)

    @forward.defjvp
    def _(rules: _Rules, primals: Any, tangents: Any) -> tuple[Any, Any]:
        inputs, constants = primals
        outputs, residuals = forward(rules, inputs, constants)
        d_outputs = jax.jvp(lambda x: rules.for_higher_orders(x, constants), (inputs,), (tangents[0],))[1]
        return (outputs, residuals), (d_outputs, jax.tree.map(_zero_tangent, residuals))

    return forward


_infer = _with_tangents(save=False)
_forward = _with_tangents(save=True)


def _zero_tangent(x: jax.Array) -> Any:
    return jnp.zeros_like(x) if jnp.issubdtype(x.dtype, jnp.floating) else np.zeros(x.shape, jax.dtypes.float0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _backward(rules: _Rules, inputs: Any, constants: Any, residuals: Any, cotangents: Any) -> Any:
    return rules.backward(inputs, constants, residuals, cotangents)


@_backward.defjvp
def _backward_jvp(rules: _Rules, primals: Any, tangents: Any) -> tuple[Any, Any]:
    inputs, constants, _, cotangents = primals
    d_gradients = jax.jvp(
        lambda x, dy: _pull_back(rules.for_higher_orders, x, constants, dy),
        (inputs, cotangents),
        (tangents[0], tangents[3]),
    )[1]
    return _backward(rules, *primals), d_gradients
