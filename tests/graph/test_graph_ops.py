"""Each op, reducer and broadcast pattern against the reference, and the edges of their meaning."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import FLOATS, assert_close, assert_finite, assert_identical, assert_matches_reference, normal, pull_back

import jaxgrad as jg

SENDERS, RECEIVERS, EDGES = 23, 19, 700
OPS, REDUCERS = ["add", "sub", "mul", "div"], ["sum", "mean", "max", "min"]
PATTERNS = [
    ((), ()),
    ((5,), (5,)),
    ((160,), ()),
    ((), (8,)),
    ((3, 16), (3, 1)),
    ((1, 8), (3, 8)),
    ((3, 1), (1, 5)),
    ((2, 3, 8), (1, 3, 1)),
    ((2, 3, 8), (2, 1, 8)),
    ((3, 21), (3, 1)),
    ((2, 1, 7), (1, 3, 7)),
]


@functools.cache
def skewed_graph(senders=SENDERS, receivers=RECEIVERS, edges=EDGES):
    """With hubs at both ends, duplicates, isolated nodes, and masked edges that hold wild indices."""
    rng = np.random.default_rng(0)
    mask = rng.random(edges) < 0.9
    ends = [np.where(mask, (rng.random(edges) ** 4 * (n - 2)).astype(int), 10**6) for n in (senders, receivers)]
    return jg.Graph.from_edges(*ends, (senders, receivers), mask=mask), mask


def values(rng, rows, features, dtype):
    """Few distinct values, none zero, so that there are ties and every message is exact or rounds alike."""
    return rng.choice([-4, -2, -1, -0.5, 0.25, 0.5, 1, 2], (rows, *features)).astype(jnp.dtype(dtype))


def on_edges(rng, features, dtype):
    e = values(rng, EDGES, features, dtype)
    e[~skewed_graph()[1]] = np.nan
    return e


def check(ops, arguments, dtype, sizes=()):
    """Several ops share a compilation, each on its own copy of the arguments."""
    graph, _ = skewed_graph(*sizes)

    def run(*copies, implementation):
        return [op(graph, *copy, implementation=implementation) for op, copy in zip(ops, copies, strict=True)]

    with jax.enable_x64(dtype == "float64"):
        assert_finite(assert_matches_reference(run, [arguments] * len(ops), dtype))


@pytest.mark.parametrize("seed", range(len(PATTERNS)))
def test_send_ue_recv(seed):
    rng, (left, right), dtype = np.random.default_rng(seed), PATTERNS[seed], FLOATS[seed % 4]
    ops = [functools.partial(jg.send_ue_recv, op=op, reduce=reduce) for op, reduce in itertools.product(OPS, REDUCERS)]
    check(ops, (values(rng, SENDERS, left, dtype), on_edges(rng, right, dtype)), dtype)


@pytest.mark.parametrize("seed", range(len(PATTERNS)))
def test_send_uv(seed):
    rng, (left, right), dtype = np.random.default_rng(seed), PATTERNS[seed], FLOATS[(seed + 1) % 4]
    ops = [functools.partial(jg.send_uv, op=op) for op in OPS + ["dot"] * bool(left or right)]
    check(ops, (values(rng, SENDERS, left, dtype), values(rng, RECEIVERS, right, dtype)), dtype)


@pytest.mark.parametrize(
    ("dtype", "features"), [("float32", ()), ("float64", (2, 3)), ("bfloat16", (264,)), ("float16", (37,))]
)
def test_one_operand(dtype, features):
    rng = np.random.default_rng(0)
    check(
        [functools.partial(jg.send_u_recv, reduce=r) for r in REDUCERS], (values(rng, SENDERS, features, dtype),), dtype
    )
    ops = [functools.partial(jg.send_e_recv, reduce=r) for r in REDUCERS]
    check([*ops, jg.edge_softmax], (on_edges(rng, features, dtype),), dtype)


@pytest.mark.parametrize(
    ("dtype", "heads", "depth", "rate"),
    [
        ("float32", 8, 16, 0),
        ("float32", 3, 1, 0.4),
        ("float64", 1, 7, 0.4),
        ("bfloat16", 5, 8, 0.4),
        ("float16", 2, 12, 0),
        ("float32", 3, 19, 0),
    ],
)
def test_attention(dtype, heads, depth, rate):
    rng = np.random.default_rng(0)
    shapes = [(SENDERS, heads, depth), (SENDERS, heads), (RECEIVERS, heads)]
    op = functools.partial(jg.graph_attention, negative_slope=0.3, dropout_rate=rate, key=jax.random.key(0))
    check([op], tuple(normal(rng, *shape, dtype=dtype) for shape in shapes), dtype)


def test_attention_is_its_parts_with_dropouts_own_mask():
    (graph, _), rng, key = skewed_graph(), np.random.default_rng(0), jax.random.key(5)

    def by_parts(values, senders, receivers):
        weights = jg.edge_softmax(graph, jax.nn.leaky_relu(jg.send_uv(graph, senders, receivers), 0.2))
        return jg.send_ue_recv(graph, values, jg.dropout(weights, 0.5, key)[..., None])

    arguments = normal(rng, SENDERS, 3, 4), normal(rng, SENDERS, 3, scale=5), normal(rng, RECEIVERS, 3, scale=5)
    fused = functools.partial(jg.graph_attention, graph, dropout_rate=0.5, key=key, implementation="kernel")
    assert_close(pull_back(fused, arguments), pull_back(by_parts, arguments))


def test_nan_in_a_masked_cotangent_reaches_nothing():
    (graph, mask), rng = skewed_graph(), np.random.default_rng(0)

    def run(x, y, e, implementation):
        return jg.send_uv(graph, x, y, "mul", implementation=implementation), jg.edge_softmax(
            graph, e, implementation=implementation
        )

    arguments = normal(rng, SENDERS, 4), normal(rng, RECEIVERS, 4), on_edges(rng, (4,), "float32")
    outputs, gradients = assert_matches_reference(run, arguments, cotangents=(arguments[2],) * 2)
    assert_finite(gradients)
    assert not any(np.asarray(e)[~mask].any() for e in (*outputs, gradients[2]))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("implementation", ["kernel", "reference"])
@pytest.mark.usefixtures("x64")
def test_integers(dtype, implementation):
    graph = jg.Graph.from_edges([0, 1, 1], [1, 0, 1], 2)
    big = np.iinfo(dtype).max - 10
    x, y = np.array([[big, 7], [-7, 3]], dtype), np.array([[2, 0], [1, -2]], dtype)
    wanted = {
        "add": [[big + 1, 5], [-5, 3], [-6, 1]],
        "div": [[big, -3], [-3, -1], [-7, -1]],
        "dot": [[big - 14], [-14], [-13]],
    }
    for op, want in wanted.items():
        np.testing.assert_array_equal(
            jg.send_uv(graph, x, y, op, implementation=implementation), np.array(want, dtype), strict=True
        )


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("reduce", ["sum", "max", "min"])
@pytest.mark.usefixtures("x64")
def test_integers_are_reduced_exactly(dtype, reduce):
    """Over their whole range, so that sums and products wrap around."""
    (graph, _), rng, limits = skewed_graph(), np.random.default_rng(0), np.iinfo(dtype)
    x, e = (rng.integers(limits.min, limits.max, shape, dtype) for shape in ((SENDERS, 3, 5), (EDGES, 3, 1)))
    x[0, 0, :2] = limits.min, limits.max
    for op in (functools.partial(jg.send_u_recv, graph, x), functools.partial(jg.send_ue_recv, graph, x, e)):
        got, want = (op(reduce=reduce, implementation=name) for name in ("kernel", "reference"))
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize(("nodes", "features"), [(3, 2), (0, 2), (3, 0)])
def test_no_edges(nodes, features):
    graph = jg.Graph.from_edges([], [], nodes)

    def run(x, e, scores, implementation):
        options = {"implementation": implementation}
        reduced = [jg.send_ue_recv(graph, x, e, reduce=reduce, **options) for reduce in REDUCERS]
        attended = jg.graph_attention(graph, x[:, None], scores, scores, **options)
        return reduced, attended, jg.send_uv(graph, x, x, **options), jg.edge_softmax(graph, e, **options)

    arguments = np.ones((nodes, features), "f"), np.ones((0, features), "f"), np.ones((nodes, 1), "f")
    assert not any(np.any(x) for x in jax.tree.leaves(assert_matches_reference(run, arguments)))


@pytest.mark.parametrize("implementation", ["kernel", "reference"])
def test_nan_infinity_and_ties_under_max(implementation):
    graph = jg.Graph.from_edges(range(8), [0, 0, 0, 1, 1, 2, 2, 2], (8, 4))
    x = np.array([1, np.nan, 3, -np.inf, -np.inf, 5, 2, 5], "f")
    op = functools.partial(jg.send_u_recv, graph, reduce="max", implementation=implementation)
    out, (d_x,) = pull_back(op, (x,), np.ones(4, "f"))
    assert_identical((out, d_x), (np.array([np.nan, -np.inf, 5, 0]), np.array([0, 0, 0, 0.5, 0.5, 0.5, 0, 0.5])))


def test_ties_share_the_gradient_in_a_large_graph():
    """Past 2²² messages, the cotangent is divided among the ties before the kernel, and not in it."""
    nodes, degree, features = 256, 128, 129
    receivers, offsets = np.divmod(np.arange(nodes * degree), degree)
    graph = jg.Graph.from_edges((receivers + offsets) % nodes, receivers, nodes)
    x = np.ones((nodes, features), "f")
    _, (d_x,) = pull_back(functools.partial(jg.send_u_recv, graph, reduce="max", implementation="kernel"), (x,), x)
    assert_identical(d_x, x)


@pytest.mark.parametrize("implementation", ["kernel", "reference"])
def test_scores_of_minus_infinity(implementation):
    graph = jg.Graph.from_edges(range(5), [0, 0, 0, 1, 1], (5, 2))
    scores = np.array([-np.inf, 700, 700, -np.inf, -np.inf], "f")

    def run(scores, values, receivers):
        attended = jg.graph_attention(
            graph, values, scores[:, None], receivers, negative_slope=0, implementation=implementation
        )
        return jg.edge_softmax(graph, scores, implementation=implementation), attended.ravel()

    outputs, gradients = pull_back(run, (scores, np.arange(5, dtype="f").reshape(5, 1, 1), np.zeros((2, 1), "f")))
    assert_close(outputs, (np.array([0, 0.5, 0.5, 0, 0]), np.array([1.5, 0])))
    assert_finite(gradients)


def test_a_star_with_a_million_spokes():
    spokes = 1_000_000
    graph = jg.Graph.from_edges(np.arange(spokes), np.zeros(spokes, int), (spokes, 1))
    reverse = jg.Graph(graph.receivers, graph.senders, graph.by_receiver, graph.by_sender)
    x = np.random.default_rng(0).random((spokes, 2), np.float32)
    op = functools.partial(jg.send_u_recv, implementation="kernel")
    assert_close(op(graph, x), x.sum(0, np.float64, keepdims=True))
    assert_identical(op(graph, x, "max"), x.max(0, keepdims=True))
    assert_close(pull_back(functools.partial(op, reverse), (x[:1],), x)[1][0], x.sum(0, np.float64, keepdims=True))
    weights = np.exp(x.astype(np.float64))
    attended = jg.graph_attention(graph, x[..., None], x, np.zeros((1, 2), "f"), implementation="kernel")
    assert_close(attended.ravel(), (weights * x).sum(0) / weights.sum(0))


def test_a_graph_too_large_for_one_launch():
    """Its nodes take 25,782 blocks, where one launch on 132 processors takes up to 16,896."""
    rng, nodes = np.random.default_rng(0), 100_000
    graph = jg.Graph.from_edges(*(rng.random((2, 520_000)) ** 4 * nodes).astype(int), nodes)

    def run(x, y, implementation):
        if implementation == "reference":  # in float32, its own sum over the largest hub is off by the tolerance
            x, y = x.astype("float64"), y.astype("float64")
        return [jg.send_u_recv(graph, v, r, implementation=implementation) for v, r in ((x, "sum"), (y, "max"))]

    with jax.enable_x64():
        assert_matches_reference(run, (values(rng, nodes, (33,), "float32"),) * 2)


@pytest.mark.parametrize(("dtype", "features"), [("float32", (7, 53)), ("bfloat16", (9, 40))])
def test_rows_that_do_not_fill_whole_warps(dtype, features):
    """On a graph with enough work to fill a GPU, where the threads of a row then cross warps."""
    rng, sizes = np.random.default_rng(0), (3100, 3000, 24_000)
    x = values(rng, sizes[0], features, dtype)
    check([functools.partial(jg.send_u_recv, reduce=r) for r in ("mean", "max")], (x,), dtype, sizes)
    scores = [normal(rng, nodes, features[0], dtype=dtype) for nodes in sizes[:2]]
    check([jg.graph_attention], (x, *scores), dtype, sizes)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_thousands_of_16_bit_ones(dtype):
    graph = jg.Graph.from_edges(np.zeros(6144, int), np.zeros(6144, int), 1)
    ones = jnp.ones((1, 8), dtype)
    out, (d_x,) = pull_back(functools.partial(jg.send_u_recv, graph, implementation="kernel"), (ones,), ones)
    assert_identical((out, d_x), (np.full((1, 8), 6144),) * 2)


def test_no_temporary_has_a_row_for_each_edge():
    nodes, edges, heads, depth = 1000, 200_000, 4, 16
    ends = jax.ShapeDtypeStruct((edges,), "int32")
    graph = jax.eval_shape(lambda s, r: jg.Graph.from_edges(s, r, nodes), ends, ends)

    def loss(graph, x, scores, e):
        return jg.send_ue_recv(graph, jg.graph_attention(graph, x, scores, scores), e, reduce="max").sum()

    shapes = [jax.ShapeDtypeStruct(s, "float32") for s in ((nodes, heads, depth), (nodes, heads), (edges, heads, 1))]
    memory = jax.jit(jax.grad(loss, (1, 2, 3))).lower(graph, *shapes).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * (12 * nodes * heads * depth + edges * heads)


def test_errors():
    graph, _ = skewed_graph()
    x = np.ones((SENDERS, 3, 4), "f")
    with pytest.raises(ValueError, match=r"send_ue_recv: x and e needs one rank.*\(23, 3, 4\) and \(700, 3\)"):
        jg.send_ue_recv(graph, x, np.ones((EDGES, 3), "f"))
    with pytest.raises(ValueError, match=r"send_uv: y needs shape \(receivers, ...\) = \(19, ...\), got \(23, 3, 4\)"):
        jg.send_uv(graph, x, x)
    with pytest.raises(ValueError, match="send_u_recv: reduce needs one of"):
        jg.send_u_recv(graph, x, "prod")
    with pytest.raises(TypeError, match=r"send_u_recv: .* got int32"):
        jg.send_u_recv(graph, x.astype("int32"), "mean")
    with pytest.raises(TypeError, match="graph needs a Graph"):
        jg.edge_softmax((graph.senders, graph.receivers), x)
    with pytest.raises(ValueError, match="graph_attention: key needs"):
        jg.graph_attention(graph, x, x[..., 0], x[:RECEIVERS, :, 0], dropout_rate=0.1)
