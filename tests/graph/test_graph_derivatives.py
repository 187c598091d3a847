"""Derivatives of every order stay on the kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_finite, assert_identical, normal
from jax.test_util import check_grads

import jaxgrad as jg
from jaxgrad._ffi.library import HAS_CUDA

SENDERS, RECEIVERS, EDGES = 7, 6, 30
S, R, E = (SENDERS, 2, 3), (RECEIVERS, 2, 3), (EDGES, 2, 3)


def dot_attention(graph, q, k, v, edge_keys, edge_values, bias, **options):
    return jg.graph_dot_attention(graph, q, k, v, edge_keys=edge_keys, edge_values=edge_values, bias=bias, **options)


def attention_v2(graph, x, y, attention, edges, **options):
    return jg.graph_attention_v2(graph, x, y, attention, edges=edges, **options)


KEYED = {"dropout_rate": 0.3, "key": np.zeros(2, np.uint32)}
# Name: (op, options, shapes).
LINEAR = {
    "send_u": (jg.send_u, {}, [S]),
    "send_v": (jg.send_v, {}, [R]),
    "sub": (jg.send_uv, {"op": "sub"}, [(SENDERS, 1, 3), (RECEIVERS, 2, 1)]),
    "dot": (jg.send_uv, {"op": "dot"}, [S, (RECEIVERS, 2, 1)]),
    "div": (jg.send_uv, {"op": "div"}, [S, (RECEIVERS,)]),
    "mean": (jg.send_u_recv, {"reduce": "mean"}, [S]),
    "weighted sum": (jg.send_ue_recv, {}, [S, (EDGES, 2, 1)]),
    "mean of quotients": (jg.send_ue_recv, {"op": "div", "reduce": "mean"}, [(SENDERS, 1, 3), E]),
    "sum of sums": (jg.send_ue_recv, {"op": "add"}, [S, (EDGES,)]),
    "sum of edges": (jg.send_e_recv, {}, [E]),
}
OPS = LINEAR | {
    "max": (jg.send_u_recv, {"reduce": "max"}, [S]),
    "min of products": (jg.send_ue_recv, {"reduce": "min"}, [S, (EDGES, 2, 1)]),
    "softmax": (jg.edge_softmax, {}, [E]),
    "attention": (jg.graph_attention, KEYED, [S, S[:2], R[:2]]),
    "dot attention": (dot_attention, KEYED, [R, S, S, E, E, E[:2]]),
    "attention v2": (attention_v2, KEYED, [S, R, S[1:], E]),
}


def problem(name, dtype="float32", padding=1.0):
    """The last node at each end has no edges, and the first three edges are masked and hold `padding`."""
    rng, (op, options, shapes) = np.random.default_rng(0), OPS[name]
    ends = [rng.integers(0, count - 1, EDGES) for count in (SENDERS, RECEIVERS)]
    graph = jg.Graph.from_edges(*ends, (SENDERS, RECEIVERS), mask=np.arange(EDGES) > 2)
    arrays = [(rng.uniform(0.7, 1.5, shape) * rng.choice([-1, 1], shape)).astype(dtype) for shape in shapes]
    for x in arrays:
        x[: 3 * (len(x) == EDGES)] = padding
    return functools.partial(op, graph, **options), arrays


def penalty_gradient(f):
    """The gradient of a loss on a gradient, as in training on forces."""

    def forces(arrays):
        return jax.grad(lambda arrays: jnp.sin(f(*arrays)).sum())(arrays)

    return jax.jit(jax.grad(lambda arrays: sum(jnp.square(g).sum() for g in forces(arrays))))


@pytest.mark.parametrize("name", OPS)
def test_third_derivatives(name, x64):
    f, arrays = problem(name, "float64")
    f = jax.jit(functools.partial(f, implementation="kernel"))
    check_grads(f, arrays, 3, modes=["rev"], eps=1e-6)
    if name in LINEAR:
        check_grads(f, arrays, 2, modes=["fwd", "rev"], eps=1e-6)


@pytest.mark.parametrize("name", OPS)
def test_second_derivatives_read_no_padding_and_repeat(name):
    f, arrays = problem(name, padding=np.nan)
    run = penalty_gradient(f)
    got = run(arrays)
    assert_finite(got)
    assert_close(got, penalty_gradient(functools.partial(f, implementation="reference"))(arrays))
    assert len({b"".join(np.asarray(x).tobytes() for x in run(arrays)) for _ in range(100)}) == 1
    if HAS_CUDA:
        assert "scatter" not in run.trace(arrays).lower(lowering_platforms=("cuda",)).as_text()


def test_second_derivatives_through_rows_that_xla_gathers():
    """On a GPU, the default leaves so many rows on the edges to XLA."""
    rng, nodes, edges = np.random.default_rng(0), 300, 2**15
    graph = jg.Graph.from_edges(*rng.integers(0, nodes, (2, edges)), nodes, mask=np.arange(edges) > 2)
    arrays = [normal(rng, nodes, 128), normal(rng, edges, 128)]
    arrays[1][:3] = np.nan

    def f(x, e, **options):
        return jg.send_ue_recv(graph, x, e + jg.send_uv(graph, x, x, "mul", **options), reduce="mean", **options)

    run = penalty_gradient(f)
    assert_close(got := run(arrays), penalty_gradient(functools.partial(f, implementation="kernel"))(arrays))
    assert_finite(got)
    assert_identical(run(arrays), got)
    if HAS_CUDA:
        assert "scatter" not in run.trace(arrays).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_the_second_derivative_of_an_aggregation_has_no_row_for_each_edge(reduce):
    graph = problem("max")[0].args[0]
    text = penalty_gradient(lambda x: jg.send_u_recv(graph, x, reduce)).lower([np.ones((SENDERS, 5), "f")]).as_text()
    assert f"{SENDERS}x5x" in text
    assert f"{EDGES}x5x" not in text


def test_tied_extremes_share_second_derivatives():
    graph, x = jg.Graph.from_edges([0, 1, 2], [0, 0, 0], 3), np.array([2, 2, 1], np.float32)
    hessian = jax.hessian(lambda x: jg.send_u_recv(graph, x, "max")[0] ** 2)(x)
    assert hessian.tolist() == [[0.5, 0.5, 0], [0.5, 0.5, 0], [0, 0, 0]]


def test_transposes_jacobians_and_gmres():
    rng = np.random.default_rng(0)
    senders, receivers = rng.integers(0, 9, (2, 40))
    graph, weights, b = jg.Graph.from_edges(senders, receivers, 9), normal(rng, 40, scale=0.1), normal(rng, 9)

    def product(x, weights=weights):
        return (
            x + jg.send_ue_recv(graph, x, weights) + jg.send_e_recv(graph, jg.send_uv(graph, x, x, "sub"), "mean") / 4
        )

    def dense(weights):
        return jax.jacrev(product)(b, weights)

    def solve(weights):
        return jax.scipy.sparse.linalg.gmres(functools.partial(product, weights=weights), b, tol=1e-7)[0].sum()

    assert_identical(jax.jacfwd(product)(b), jax.vmap(product, out_axes=1)(np.eye(9, dtype="f")))
    assert_close(jax.linear_transpose(product, b)(b)[0], b @ dense(weights))
    want = jax.jit(jax.value_and_grad(lambda weights: jnp.linalg.solve(dense(weights), b).sum()))(weights)
    assert_close(jax.jit(jax.value_and_grad(solve))(weights), want)
    with pytest.raises(ValueError, match="'mul' is not linear"):
        jax.linear_transpose(lambda x: jg.send_uv(graph, x, x, "mul"), b)(weights)
