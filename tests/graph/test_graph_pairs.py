"""Dot-product and GATv2 attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import FLOATS, assert_close, assert_finite, assert_identical, assert_matches_reference, normal, pull_back

import jaxgrad as jg

SENDERS, RECEIVERS = 23, 19
OPS = {"dot": jg.graph_dot_attention, "v2": jg.graph_attention_v2}
both = pytest.mark.parametrize("kind", OPS)


def problem(kind, rng, heads, depth, edges=700, on_edges=1.0, value_depth=None, dtype="float32", nodes=1):
    """With hubs at both ends. The rows of masked edges, and of the last nodes, which have none, are NaN."""
    mask, counts = rng.random(edges) < 0.9, (nodes * SENDERS, nodes * RECEIVERS)
    graph = jg.Graph.from_edges(*((rng.random(edges) ** 4 * (n - 1)).astype(int) for n in counts), counts, mask=mask)
    row, value = (heads, depth), (heads, value_depth or depth)
    of_nodes = {"keys": (counts[0], *row), "values": (counts[0], *value), "queries": (counts[1], *row)}
    of_edges = {"edge_keys": row, "edge_values": value, "bias": (heads,)}
    if kind == "v2":
        of_nodes, of_edges = (
            {"sender_features": of_nodes["keys"], "receiver_features": of_nodes["queries"]},
            {"edges": row},
        )
    arrays = {name: normal(rng, *shape, dtype=dtype) for name, shape in of_nodes.items()}
    for x in arrays.values():
        x[-1] = np.nan
    for name, shape in of_edges.items():
        if rng.random() < on_edges:
            arrays[name] = normal(rng, edges, *shape, dtype=dtype)
            arrays[name][~mask] = np.nan
    if kind == "v2":
        arrays["attention"] = normal(rng, *row, dtype=dtype, scale=depth**-0.5)
    return lambda arrays, **options: OPS[kind](graph, **arrays, **options), arrays


@both
@pytest.mark.parametrize("seed", range(12))
def test_random_sizes_and_options(kind, seed):
    rng, dtype = np.random.default_rng(seed), FLOATS[seed % 4]
    depth = [1, 4, 7, 16, 32, 48, 128, 130, 8, 32, 64, 3][seed]
    sizes = (
        int(rng.integers(1, 7)),
        depth,
        int(rng.choice([40, 700, 3000])),
        0.6 * (seed % 3 > 0),
        rng.choice([depth, 5]),
    )
    options = {"dropout_rate": 0.3, "key": jax.random.key(seed)} if seed % 3 == 1 else {}
    options |= {"negative_slope": 0.3} if kind == "v2" else {}
    with jax.enable_x64(dtype == "float64"):
        op, arrays = problem(kind, rng, *sizes, dtype)
        assert_finite(assert_matches_reference(functools.partial(op, **options), (arrays,), dtype))


@both
@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "depth"), [(3, 32), (5, 64)])
def test_a_graph_that_fills_the_gpu(kind, heads, depth):
    """There a team takes a whole row, across warps."""
    op, arrays = problem(kind, np.random.default_rng(0), heads, depth, edges=30_000, on_edges=0, nodes=400)
    assert_finite(assert_matches_reference(op, (arrays,)))


def test_dot_attention_is_its_parts_and_its_scale_has_a_gradient():
    rng, key = np.random.default_rng(0), jax.random.key(1)
    graph = jg.Graph.from_edges(*rng.integers(0, 9, (2, 60)), 9)

    def by_parts(q, k, v, scale):
        weights = jg.edge_softmax(graph, scale * jg.send_uv(graph, k, q, "dot")[..., 0])
        return jg.send_ue_recv(graph, v, jg.dropout(weights, 0.5, key)[..., None])

    def fused(q, k, v, scale):
        return jg.graph_dot_attention(graph, q, k, v, scale=scale, dropout_rate=0.5, key=key, implementation="kernel")

    arguments = *normal(rng, 3, 9, 2, 6), np.float32(3)
    assert_close(pull_back(fused, arguments), pull_back(by_parts, arguments))


@pytest.mark.parametrize("implementation", ["kernel", "reference"])
def test_a_bias_of_minus_infinity(implementation):
    graph, ones = jg.Graph.from_edges(range(5), [0, 0, 0, 1, 1], (5, 2)), np.ones((5, 1, 1), np.float32)

    def run(values, bias):
        return jg.graph_dot_attention(graph, ones[:2], ones, values, bias=bias, implementation=implementation).ravel()

    bias = np.array([[-np.inf], [700], [700], [-np.inf], [-np.inf]], np.float32)
    out, gradients = pull_back(run, (ones.cumsum(0), bias), np.ones(2, np.float32))
    assert_identical(
        (out, [d.ravel() for d in gradients]),
        (np.array([2.5, 0]), list(np.array([[0, 2, 2, 0, 0], [0, -1, 1, 0, 0]]) / 4)),
    )


@both
def test_no_features_are_stored_for_each_edge(kind):
    op, arrays = problem(kind, np.random.default_rng(0), 2, 8, on_edges=0)
    text = jax.jit(jax.grad(lambda arrays: jnp.sin(op(arrays)).sum())).lower(arrays).as_text()
    assert "700xi32" in text
    assert not any(f"700x{features}x" in text for features in ("2x8", "16"))
    assert kind == "dot" or "700x2x" not in text  # only products keep their scores' gradients


@both
def test_no_edges(kind):
    op, arrays = problem(kind, np.random.default_rng(0), 2, 3, edges=0)
    assert not any(np.asarray(x).any() for x in jax.tree.leaves(assert_matches_reference(op, (arrays,))))
