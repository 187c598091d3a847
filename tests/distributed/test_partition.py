import jax
import numpy as np
import pytest
from helpers import assert_close, assert_identical, normal, pull_back
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxgrad as jg


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("parts", "nodes", "edges", "reduce", "owners"),
    [
        (4, 37, 300, "sum", None),
        (3, 20, 50, "mean", np.arange(20) // 10),
        (1, 5, 9, "sum", None),
        (4, 2, 0, "sum", None),
    ],
)
def test_aggregation_is_the_whole_graphs(parts, nodes, edges, reduce, owners):
    rng, mesh = np.random.default_rng(0), Mesh(jax.devices()[:parts], ("parts",))
    graph = jg.Graph.from_edges(*rng.integers(0, nodes, (2, edges)), nodes, mask=rng.random(edges) < 0.9)
    x, d_y, weights = normal(rng, nodes, 3), normal(rng, nodes, 3), normal(rng, edges)
    split = jg.partition_graph(graph, parts, owners=owners)
    assert_identical(split.merge_nodes(split.split_nodes(x)), x)

    @jax.shard_map(mesh=mesh, in_specs=P("parts"), out_specs=P("parts"))
    def aggregate(graph, x, weights):
        return graph.aggregate(x, "parts", reduce, edge_weights=weights)

    y, (d_x, d_weights) = pull_back(
        lambda *arguments: aggregate(split, *arguments),
        (split.split_nodes(x), split.split_edges(weights)),
        split.split_nodes(d_y),
    )
    want = pull_back(lambda x, e: jg.send_ue_recv(graph, x, e, "mul", reduce), (x, weights), d_y)
    assert_close((split.merge_nodes(y), split.merge_nodes(d_x)), (want[0], want[1][0]))
    assert_close(d_weights, split.split_edges(want[1][1]))


def test_errors():
    with pytest.raises(ValueError, match="one set of nodes"):
        jg.partition_graph(jg.Graph.from_edges([0], [0], (1, 2)), 2)
    with pytest.raises(ValueError, match="owners needs one of the 2 parts"):
        jg.partition_graph(jg.Graph.from_edges([0], [0], 2), 2, owners=[0, 2])
