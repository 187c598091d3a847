"""Results that float16 holds, by way of values that it does not."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import RNN_OPS, pull_back, rnn_arguments

import jaxgrad as jg
import jaxgrad.equinox

HALF = np.float16
either = pytest.mark.parametrize("implementation", ["kernel", "reference"])


def star(spokes):
    """Edges from nodes 1, 2, ... into node 0."""
    return jg.Graph.from_edges(1 + np.arange(spokes), np.zeros(spokes, int), 1 + spokes)


def constant_layer(name, value, **options):
    kernel = jax.nn.initializers.constant(value)
    return getattr(jaxgrad.equinox, name)(1, 1, kernel_init=kernel, dtype=HALF, key=jax.random.key(0), **options)


@either
@pytest.mark.parametrize(
    ("name", "kernel", "options", "want"),
    [
        ("GCNConv", 1, {}, 3161),
        ("SAGEConv", 2**-7, {"reduce": "sum", "root_weight": False}, 781.25),
        ("SAGEConv", 1, {"reduce": "sum", "normalize": True}, 1),
    ],
)
def test_a_layer_scales_its_sum(name, kernel, options, want, implementation):
    y = constant_layer(name, kernel, implementation=implementation, **options)(
        star(1000), np.full((1001, 1), 100, HALF)
    )
    assert y.dtype == HALF
    np.testing.assert_allclose(y[0, 0], want, rtol=1e-3)


@either
@pytest.mark.parametrize("reduce", ["mean", "max"])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_small_cotangent_is_shared_among_many_edges(reduce, weighted, implementation):
    graph, options = jg.Graph.from_edges([0] * 400, [0] * 400, 1), {"reduce": reduce, "implementation": implementation}

    def f(x):
        return (
            jg.send_ue_recv(graph, x, np.ones(400, HALF), **options)
            if weighted
            else jg.send_u_recv(graph, x, **options)
        )

    _, (gradient,) = pull_back(f, (np.ones((1, 1), HALF),), np.full((1, 1), 1e-5, HALF))
    assert gradient.dtype == HALF
    assert gradient[0, 0] == HALF(1e-5)


@either
def test_a_softmax_weight_too_small_for_float16_has_its_gradient(implementation):
    f = functools.partial(jg.edge_softmax, star(2), implementation=implementation)
    _, (gradient,) = pull_back(f, (np.array([0, -18], HALF),), np.array([0, 6e4], HALF))
    np.testing.assert_allclose(gradient[1], 6e4 * np.exp(-18), rtol=2e-3)


@either
def test_shared_filters_sum_their_gradients_wide(implementation):
    x = np.array([300, -299], HALF).reshape(2, 1, 1)
    f = functools.partial(jg.dynamic_conv, x, softmax=False, implementation=implementation)
    assert pull_back(f, (np.ones((1, 1, 1), HALF),), np.full_like(x, 300))[1][0] == 300


def test_a_bias_brings_a_convolution_back_into_range():
    bias = jax.nn.initializers.constant(-6e4)
    layer = constant_layer("LightweightConv", 400, softmax=False, use_bias=True, bias_init=bias)
    assert layer(np.full((1, 1), 200, HALF))[0, 0] == 2e4


@pytest.mark.parametrize(("cell", "size"), [("lstm", 1e5), ("egru", 1e5), ("lstm", 1e9)])
def test_a_state_beyond_float16(cell, size):
    x, weights, *rest, state = rnn_arguments(cell, (2,), 3, 5, "float16")
    state = state._replace(**{state._fields[1]: np.full((2, 5), size, np.float32)})

    def gradients(implementation):
        def loss(x):
            final = RNN_OPS[cell](x, weights, *rest, state, implementation=implementation)[1]
            return (final[0] + 1e-2 * final[1]).sum() if size < 2**24 else final[0].sum()

        return np.asarray(jax.grad(loss)(x), np.float32)

    if cell == "egru":  # which must keep silent, since what it says is a float16
        weights, rest = weights._replace(recurrent_kernel=0 * weights.recurrent_kernel), [jnp.full(5, 2.0**20)]
    got, want = gradients("kernel"), gradients("reference")
    assert np.isfinite(want).all()
    np.testing.assert_allclose(got, want, atol=1e-2 * np.abs(want).max())
