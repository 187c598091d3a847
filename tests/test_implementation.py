"""What `implementation=None` runs: by default, on GPUs that the kernels cannot serve, and on symbolic shapes."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, rnn_arguments

import jaxgrad as jg
from jaxgrad._ffi import devices, library

X, WEIGHTS, _ = rnn_arguments("gru", (3,), 9, 16, features=8)
ENDS = np.random.default_rng(0).integers(0, 9, (2, 20))


def model(x, **options):
    graph = jg.Graph.from_edges(*ENDS, 9)
    y = jg.lightweight_conv(jg.gru(x, WEIGHTS, **options)[0], WEIGHTS.kernel[:2, :3], **options)
    y = jg.dropout(y, 0.5, jax.random.key(0), **options)
    return jg.send_u_recv(graph, y.swapaxes(0, 1), **options).sum()


def lowered(platform, **options):
    traced = jax.jit(jax.grad(functools.partial(model, **options))).trace(X)
    return traced.lower(lowering_platforms=(platform,)).as_text()


LARGE = library.native.DeviceLimits(108, 163 << 10, [0] * 17, False)
SMALL = library.native.DeviceLimits(16, 99 << 10, [0] * 17, False)


@pytest.mark.parametrize("answers", [["needs driver 580"], [LARGE, "needs driver 580"]])
def test_a_gpu_that_the_kernels_cannot_serve(gpus, answers):
    gpus(*answers)
    with warnings.catch_warnings(action="error"):
        assert "@jaxgrad_rnn_backward" in lowered("cpu")
        assert "@jaxgrad_" not in lowered("cuda", implementation="reference")
    with pytest.warns(UserWarning, match="runs plain JAX on this GPU: needs driver 580") as caught:
        assert "@jaxgrad_" not in lowered("cuda")
    assert len(caught) == 1
    with pytest.raises(ValueError, match="implementation='kernel' cannot run: needs driver 580"):
        lowered("cuda", implementation="kernel")


def test_a_graph_is_built_and_checked_under_jit_without_the_kernels(monkeypatch):
    monkeypatch.setattr(devices, "obstacle", lambda platform: None if platform == "shapes" else "needs driver 580")
    jax.clear_caches()
    degrees = jax.jit(lambda senders: jg.Graph.from_edges(senders, senders, 2).in_degrees)
    assert "@jaxgrad_" not in degrees.lower(np.array([1, 1])).as_text()
    assert degrees(np.array([1, 1])).tolist() == [0, 2]
    with pytest.raises(Exception, match=r"senders\[1\] needs an index in \[0, 2\), got 5"):
        degrees(np.array([1, 5])).block_until_ready()
    jax.clear_caches()


@pytest.mark.parametrize(("answers", "handler"), [([LARGE], "rnn_forward"), ([LARGE, SMALL], "rnn_forward_pass")])
def test_the_schedule_fits_every_gpu(gpus, answers, handler):
    gpus(*answers)
    traced = jax.jit(jg.gru).trace(*rnn_arguments("gru", (8,), 64, 768, "bfloat16"))
    assert f"@jaxgrad_{handler}(" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("x", "weights", "is_kernel"),
    [
        ((16, 4096, 1024), (1024, 4), True),
        ((16, 4096, 1024), (1024, 2), True),
        ((16, 4096, 1024), (16, 4096, 1024, 4), True),
        ((64, 512, 1024), (64, 512, 16, 3), True),
        ((8192, 4, 400), (8, 7), True),
        ((8192, 4, 400), (8, 4), False),
        ((256, 4096, 24), (1, 4), False),
        ((64, 512, 999), (37, 2), False),
        ((64, 512, 1000), (64, 512, 200, 2), False),
        ((64, 512, 903), (64, 512, 3, 4), False),
    ],
)
def test_awkward_convolutions_take_the_reference_on_a_gpu(gpus, x, weights, is_kernel):
    gpus(LARGE)
    op = jg.dynamic_conv if len(weights) > 2 else jg.lightweight_conv
    traced = jax.jit(op).trace(*(jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in (x, weights)))
    assert ("@jaxgrad_conv" in traced.lower(lowering_platforms=("cuda",)).as_text()) == is_kernel


@pytest.mark.parametrize(
    ("op", "features", "is_kernel"), [("mul", 128, False), ("add", 128, False), ("mul", 3, True), ("dot", 128, True)]
)
def test_large_rows_on_edges_are_left_for_xla_to_fuse(gpus, op, features, is_kernel):
    gpus(LARGE)
    graph, x = jg.Graph.from_edges(*np.zeros((2, 2**15), int), 5), jax.ShapeDtypeStruct((5, features), jnp.float32)
    traced = jax.jit(functools.partial(jg.send_uv, op=op)).trace(graph, x, x)
    assert ("@jaxgrad_graph" in traced.lower(lowering_platforms=("cuda",)).as_text()) == is_kernel


def test_streams_of_filters_take_the_reference_on_the_cpu_unless_they_are_dropped():
    def is_kernel(heads, **options):
        arrays = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((512, 512), (512, heads, 4)))
        traced = jax.jit(functools.partial(jg.dynamic_conv, softmax=False, **options)).trace(*arrays)
        return "@jaxgrad_conv" in traced.lower(lowering_platforms=("cpu",)).as_text()

    assert not is_kernel(512)
    assert is_kernel(32)
    assert is_kernel(512, dropout_rate=0.1, key=jax.random.key(0))


def test_the_default_can_be_set_and_is_part_of_the_cache_key():
    def calls_kernel(f):
        return "@jaxgrad_rnn_backward" in f.lower(X).as_text()

    default, chosen = (jax.jit(jax.grad(functools.partial(model, implementation=i))) for i in (None, "kernel"))
    assert calls_kernel(default)
    with jg.default_implementation("reference"):
        assert not calls_kernel(default)
        assert calls_kernel(chosen)
        with jg.default_implementation(None):
            assert calls_kernel(default)
    assert calls_kernel(default)
    with pytest.raises(ValueError, match="default_implementation: implementation needs one of"):
        jg.default_implementation("fast")


@pytest.mark.parametrize("f", [model, lambda x: jax.vmap(lambda one: model(one[None]))(x).sum()], ids=["op", "vmap"])
@pytest.mark.parametrize("transform", [lambda f: f, jax.grad, lambda f: jax.vmap(jax.grad(lambda x: f(x[None])))])
def test_export_with_a_symbolic_batch(f, transform):
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 9, 8"), jnp.float32)
    exported = jax.export.export(jax.jit(transform(f)), disabled_checks=jg.EXPORT_CHECKS)(shape)
    assert_close(exported.call(X), jax.jit(transform(f))(X))


def test_the_kernel_refuses_a_symbolic_batch():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 9, 8"), jnp.float32)
    with pytest.raises(ValueError, match="not symbolic"):
        jax.export.export(jax.jit(functools.partial(model, implementation="kernel")))(shape)


@pytest.mark.parametrize("op", [jg.lightweight_conv, jg.dynamic_conv])
def test_the_default_traces_no_reference(op):
    def lines(taps):
        weights = normal(np.random.default_rng(0), *[9] * (op is jg.dynamic_conv), 2, taps)
        return len(str(jax.make_jaxpr(jax.grad(lambda x, w: op(x, w).sum(), (0, 1)))(X, weights)).split(" = "))

    assert lines(300) == lines(4096)
