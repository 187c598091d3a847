"""A fused scan beside `lax.scan`, with all gradients."""

import functools

import jax
import jax.numpy as jnp
from helpers import TOLERANCE, assert_close, pull_back
from steps import make

import jaxgrad as jg
from jaxgrad._ffi.library import HAS_CUDA

SCHEDULES = ["cluster", "grid", "stepwise"]  # those that take any step: a block has no norms


def program(step, xs, **options):
    """A function of the weights, the states and the float inputs."""

    def run(weights, states, floats, implementation):
        inputs = [x if y is None else y for x, y in zip(xs, floats, strict=True)]
        return jg.scan(functools.partial(step, weights), states, inputs, implementation=implementation, **options)

    return run, [None if x.dtype == bool else x for x in xs]


def assert_like_lax_scan(f, arguments, kind="float32"):
    """`f(*arguments, implementation=...)`, with and without differentiation."""
    fused, plain = (functools.partial(f, implementation=name) for name in ("kernel", "reference"))
    got = pull_back(fused, arguments)
    assert jax.tree.map(lambda x: x.dtype, got[0]) == jax.tree.map(lambda x: x.dtype, jax.eval_shape(plain, *arguments))
    widened = jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, "float32")), tuple(arguments))
    with jax.default_matmul_precision("highest"):
        want = pull_back(plain, widened)
    assert_close(got, want, TOLERANCE[kind])
    assert_close(jax.jit(fused)(*arguments), want[0], TOLERANCE[kind])


def check_cell(name, kind="float32", reverse=False, **sizes):
    precision = "default" if kind == "tf32" else "highest"
    with jax.enable_x64(kind == "float64"), jax.default_matmul_precision(precision):
        step, weights, states, xs = make(name, dtype="float32" if kind == "tf32" else kind, **sizes)
        run, floats = program(step, xs, reverse=reverse)
        assert_like_lax_scan(run, (weights, states, floats), kind)


def kernels(f, *arguments, platform=None):
    lowered = jax.jit(f).trace(*arguments).lower(lowering_platforms=platform and (platform,))
    return lowered.as_text().count("@jaxgrad_scan(")


def assert_compiles_for_cuda(f, arguments):
    """With no GPU, that is for sm_80."""
    if HAS_CUDA:
        gradient = jax.grad(lambda *arguments: sum(y.sum() for y in jax.tree.leaves(f(*arguments))))
        text = jax.jit(gradient).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
        assert "backward = true" in text
        assert "@jaxgrad_scan" in text
