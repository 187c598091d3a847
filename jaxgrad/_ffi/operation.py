"""The one wrapper that every op goes through: the choice of implementation, and first and second derivatives."""

import abc
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxgrad._arrays import usual_promotion, vary_together
from jaxgrad._ffi import library
from jaxgrad._ffi.folding import call_foldable

Implementation = Literal["kernel", "reference"] | None

RESIDUALS = "jaxgrad_residuals"
"""The name that `jax.checkpoint` policies know every op's outputs and residuals by."""


class Operation(abc.ABC):
    """An op with its static options. Subclasses are frozen dataclasses.

    `inputs` is a pytree of the float arrays that get gradients, and `constants` one of those that do not.
    """

    backward_reads_inputs = True
    """If not, the op is linear in its one input, which has its output's shape, and the pullback keeps no array."""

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
    def forward(self, inputs: Any, constants: Any, *, save: bool) -> tuple[Any, Any]:
        """The outputs from the kernel, and if `save`, the residuals."""

    @abc.abstractmethod
    def backward(self, inputs: Any, constants: Any, residuals: Any, cotangents: Any) -> Any:
        """The gradients of `inputs`. A cotangent that is known to be zero is `None`; not all are."""

    def prefers_reference(self, platform: str, inputs: Any) -> bool:
        """Whether the reference was measured to be faster, and is as repeatable."""
        return False


def apply(op: Operation, implementation: Implementation, inputs: Any, constants: Any) -> Any:
    """Runs an op. Call it under `jit_op`."""
    if implementation is None and not library.HAS_CUDA and library.cuda_devices():
        _warn_of_missing_kernels()
    rules = _Rules(op, implementation, jax.default_matmul_precision.value)

    def run(inputs: Any, constants: Any) -> Any:
        # Outside the custom rule, so that JAX sums the gradients of what was replicated.
        inputs, constants = vary_together((inputs, jax.lax.stop_gradient(constants)))
        with jax.named_scope(f"jaxgrad.{op.name}"):
            if implementation == "reference":
                return op.reference(inputs, constants)
            return _differentiable(rules, inputs, constants)

    if implementation == "reference" or op.is_data is None:
        return run(inputs, constants)
    return call_foldable(run, (inputs, constants), op.is_data)


@functools.cache
def _warn_of_missing_kernels() -> None:
    warnings.warn(
        "jaxgrad was built without CUDA kernels, so on this GPU it runs plain JAX. Reinstall it with JAXGRAD_CUDA=on.",
        stacklevel=2,
    )


@dataclasses.dataclass(frozen=True)
class _Rules:
    """An op's forward and backward pass, each on the kernel or the reference as the platform decides at lowering."""

    op: Operation
    implementation: Implementation
    precision: Any  # as it was at the call: the backward pass may be traced under another

    @usual_promotion()
    def choose(self, inputs: Any, kernel: Callable[[], Any], reference: Callable[[], Any]) -> Any:
        with jax.default_matmul_precision(self.precision):
            if self.implementation == "kernel":
                return kernel()
            built = ("cpu", "cuda") if library.HAS_CUDA else ("cpu",)
            branches = {platform: kernel for platform in built if not self.op.prefers_reference(platform, inputs)}
            return jax.lax.platform_dependent(default=reference, **branches)

    def forward(self, inputs: Any, constants: Any, *, save: bool) -> tuple[Any, Any]:
        kernel = functools.partial(_kernel_forward, self.op, save, inputs, constants)

        def reference() -> tuple[Any, Any]:
            unused = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(kernel)[1])
            return vary_together((self.op.reference(inputs, constants), unused), like=inputs)

        return self.choose(inputs, kernel, reference)

    def backward(self, inputs: Any, constants: Any, residuals: Any, cotangents: Any) -> Any:
        return self.choose(
            inputs,
            lambda: vary_together(self.op.backward(inputs, constants, residuals, cotangents), like=inputs),
            lambda: self.reference_backward(inputs, constants, cotangents),
        )

    @usual_promotion()
    def reference(self, inputs: Any, constants: Any) -> Any:
        with jax.default_matmul_precision(self.precision):
            return self.op.reference(inputs, constants)

    def reference_backward(self, inputs: Any, constants: Any, cotangents: Any) -> Any:
        outputs, pullback = jax.vjp(lambda x: self.reference(x, constants), inputs)
        filled = jax.tree.map(lambda y, dy: jnp.zeros_like(y) if dy is None else dy, outputs, cotangents)
        return pullback(filled)[0]


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _kernel_forward(op: Operation, save: bool, inputs: Any, constants: Any) -> tuple[Any, Any]:
    return vary_together(op.forward(inputs, constants, save=save), like=inputs)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(rules: _Rules, inputs: Any, constants: Any) -> Any:
    return _infer(rules, inputs, constants)[0]


def _forward_rule(rules: _Rules, inputs: Any, constants: Any) -> tuple[Any, Any]:
    inputs, constants = custom_vjp_primal_tree_values((inputs, constants))
    outputs, residuals = _forward(rules, inputs, constants)
    if not rules.op.backward_reads_inputs:
        return outputs, (None, constants, None)
    # The outputs too: a policy that kept only the residuals would still have to run the kernel again.
    outputs, residuals = jax.tree.map(lambda x: checkpoint_name(x, RESIDUALS), (outputs, residuals))
    return outputs, (inputs, constants, residuals)


def _backward_rule(rules: _Rules, saved: Any, cotangents: Any) -> tuple[Any, None]:
    cotangents = jax.tree.map(lambda dy: None if isinstance(dy, SymbolicZero) else dy, cotangents)
    if not jax.tree.leaves(cotangents):
        return None, None
    inputs, constants, residuals = saved
    return _backward(rules, cotangents if inputs is None else inputs, constants, residuals, cotangents), None


_differentiable.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)


# Second derivatives. The kernels give the values, and the reference gives the tangents: the backward pass counts as a
# function of the inputs and the cotangents, with the residuals held constant.


def _with_reference_tangents(*, save: bool) -> Any:
    @functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
    def forward(rules: _Rules, inputs: Any, constants: Any) -> tuple[Any, Any]:
        return rules.forward(inputs, constants, save=save)

    @forward.defjvp
    def _(rules: _Rules, primals: Any, tangents: Any) -> tuple[Any, Any]:
        inputs, constants = primals
        outputs, residuals = forward(rules, inputs, constants)
        d_outputs = jax.jvp(lambda x: rules.reference(x, constants), (inputs,), (tangents[0],))[1]
        return (outputs, residuals), (d_outputs, jax.tree.map(_zero_tangent, residuals))

    return forward


_infer = _with_reference_tangents(save=False)
_forward = _with_reference_tangents(save=True)


def _zero_tangent(x: jax.Array) -> Any:
    return jnp.zeros_like(x) if jnp.issubdtype(x.dtype, jnp.floating) else np.zeros(x.shape, jax.dtypes.float0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _backward(rules: _Rules, inputs: Any, constants: Any, residuals: Any, cotangents: Any) -> Any:
    return rules.backward(inputs, constants, residuals, cotangents)


@_backward.defjvp
def _backward_jvp(rules: _Rules, primals: Any, tangents: Any) -> tuple[Any, Any]:
    inputs, constants, _, cotangents = primals
    d_gradients = jax.jvp(
        lambda x, dy: rules.reference_backward(x, constants, dy), (inputs, cotangents), (tangents[0], tangents[3])
    )[1]
    return _backward(rules, *primals), d_gradients
