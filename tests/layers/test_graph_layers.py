"""The graph layers against PyTorch Geometric's, on a graph with self loops, duplicate edges and isolated nodes."""

import jax
import numpy as np
import pytest
from frameworks import Equinox, both_frameworks, with_parameters
from helpers import GOLDEN, assert_close, pull_back
from jax.experimental.sparse import BCOO

import jaxgrad as jg

CASES = {
    "gcn": ("GCNConv", {}),
    "gcn_weighted": ("GCNConv", {}),
    "gcn_plain": ("GCNConv", {"normalize": False}),
    "sage": ("SAGEConv", {}),
    "sage_max": ("SAGEConv", {"reduce": "max", "normalize": True}),
    "gat": ("GATConv", {"num_heads": 2}),
    "gat_mean": ("GATConv", {"num_heads": 2, "concat": False, "add_self_loops": False}),
}


@both_frameworks
@pytest.mark.parametrize("case", CASES)
def test_matches_pytorch_geometric(framework, case):
    golden, (name, options) = np.load(GOLDEN / "layers_pyg.npz"), CASES[case]
    params = {key.removeprefix(f"{case}.in."): golden[key] for key in golden if key.startswith(f"{case}.in.")}
    layer = with_parameters(framework, framework.make(name, 5, 3, **options), params)
    # Two masked edges, which must change nothing.
    senders, receivers = np.pad(golden["edges"], ((0, 0), (0, 2)), constant_values=3)
    graph = jg.Graph.from_edges(senders, receivers, len(golden["x"]), mask=np.arange(len(senders)) < len(senders) - 2)
    weights = [np.pad(golden["weights"], (0, 2), constant_values=np.nan)] if "weighted" in case else []

    @jax.jit
    def run(graph, x):
        y, pullback = jax.vjp(lambda x: layer(graph, x, *weights), x)
        return y, pullback(jax.numpy.cos(y))[0]

    assert_close(run(graph, golden["x"]), (golden[f"{case}.out"], golden[f"{case}.grad"]))


TWO_HEADS = {"num_heads": 2}
ATTENTION_CASES = {
    "gatv2": ("GATv2Conv", TWO_HEADS),
    "gatv2_edges": ("GATv2Conv", TWO_HEADS | {"edge_features": 2, "concat": False}),
    "gatv2_pair": ("GATv2Conv", TWO_HEADS | {"add_self_loops": False, "use_bias": False}),
    "transformer": ("TransformerConv", TWO_HEADS),
    "transformer_edges": ("TransformerConv", TWO_HEADS | {"edge_features": 2, "beta": True, "concat": False}),
    "transformer_pair": ("TransformerConv", TWO_HEADS | {"root_weight": False}),
    "gat_pair": ("GATConv", TWO_HEADS | {"add_self_loops": False}),
    "sage_pair": ("SAGEConv", {}),
}


@both_frameworks
@pytest.mark.parametrize("case", ATTENTION_CASES)
def test_edge_features_and_two_widths_match_pytorch_geometric(framework, case):
    golden, (name, options) = np.load(GOLDEN / "layers_pyg_attention.npz"), ATTENTION_CASES[case]
    params, want = (
        {key.removeprefix(prefix): golden[key] for key in golden if key.startswith(prefix)}
        for prefix in (f"{case}.in.", f"{case}.grad.")
    )
    layer = framework.make(name, (5, 4) if "pair" in case else 5, 3, **options)
    edges = golden["edges"].shape[1]  # and one that is masked, whose features are NaN
    graph = jg.Graph.from_edges(
        *np.pad(golden["edges"], ((0, 0), (0, 1)), constant_values=-1), len(golden["x"]), mode="drop"
    )

    def run(given):
        own = with_parameters(framework, layer, {key: given[key] for key in params})
        e = [jax.numpy.full((edges + 1, 2), np.nan).at[:edges].set(given["e"])] if "e" in given else []
        return own(graph, (given["x"], given["y"]) if "y" in given else given["x"], *e)

    y, (got,) = pull_back(
        run, (params | {key: golden[key] for key in "xye" if key in want},), np.cos(golden[f"{case}.out"])
    )
    assert_close((y, got), (golden[f"{case}.out"], want))


ONES = {"kernel_init": jax.nn.initializers.ones}
CHAIN, X = ([0, 1], [1, 2], 3), np.array([[1], [10], [100]], np.float32)


@both_frameworks
@pytest.mark.parametrize(("loops", "want"), [(True, [1, 11, 110]), (None, [0, 1, 10]), (False, [0, 1, 10])])
def test_self_loops_without_normalising(framework, loops, want):
    layer = framework.make("GCNConv", 1, 1, add_self_loops=loops, normalize=False, **ONES)
    assert layer(jg.Graph.from_edges(*CHAIN), X).ravel().tolist() == want


@both_frameworks
@pytest.mark.parametrize("name", ["GATConv", "GCNConv"])
def test_a_pair_of_inputs_needs_a_word_on_self_loops(framework, name):
    graph = jg.Graph.from_edges(*CHAIN)
    with pytest.raises(ValueError, match=f"{name}: add_self_loops needs to be True or False when x is a pair"):
        framework.make(name, 1, 1)(graph, (X, X))
    for loops in (True, False):
        layer = framework.make(name, 1, 1, add_self_loops=loops)
        assert_close(layer(graph, (X, X)), layer(graph, X))


def test_sparse_features_are_named():
    graph, sparse = jg.Graph.from_edges(*CHAIN), BCOO.fromdense(X)
    for f in (Equinox.make("GCNConv", 1, 1), jg.send_u_recv):
        with pytest.raises(TypeError, match="x needs a dense array, got a sparse BCOO"):
            f(graph, sparse)


@pytest.mark.cpu
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("array", [np.array, jax.numpy.array])
def test_a_graph_built_under_a_mesh(kind, array):
    layer = Equinox.make("GCNConv", 1, 1)
    want = layer(jg.Graph.from_edges(*CHAIN), X)
    with jax.set_mesh(jax.make_mesh((4,), ("x",), axis_types=(kind,))):
        graph = jg.Graph.from_edges(array(CHAIN[0]), array(CHAIN[1]), 3)
        f = jax.shard_map(lambda x: layer(graph, x), in_specs=jax.P("x"), out_specs=jax.P("x"))
        for run in (f, jax.jit(f)):
            assert_close(run(jax.device_put(np.tile(X, (4, 1)), jax.P("x"))), np.tile(want, (4, 1)))
        assert_close(layer(graph, X), want)
    assert_close(layer(graph, jax.device_put(X, jax.devices()[1]) if array is np.array else X), want)


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GATConv", "GATv2Conv", "TransformerConv"])
def test_export_for_graphs_of_any_size(name):
    layer = Equinox.make(name, 1, 2)

    def run(ends, x):
        y = layer(jg.Graph.from_edges(*ends, x.shape[0], mode="drop"), x)
        return jg.segment_max(y, jax.numpy.arange(x.shape[0]) % 2, 2)

    edges, nodes = jax.export.symbolic_shape("edges, nodes")
    types = jax.ShapeDtypeStruct((2, edges), "int32"), jax.ShapeDtypeStruct((nodes, 1), "float32")
    ends = np.array(CHAIN[:2], np.int32)
    assert_close(jax.export.export(jax.jit(run))(*types).call(ends, X), jax.jit(run)(ends, X))
