"""The graph layers against PyTorch Geometric's, on a graph with self loops, duplicate edges and isolated nodes."""

import jax
import numpy as np
import pytest
from frameworks import both_frameworks, with_parameters
from helpers import GOLDEN, assert_close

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
