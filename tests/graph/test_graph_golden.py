import functools

import jax.numpy as jnp
import pytest
from helpers import check_golden, golden_names

import jaxgrad as jg


def run(meta, inputs, implementation):
    senders, receivers = inputs.get("edge_index", (inputs.get("src_index"), inputs.get("dst_index")))
    if meta["op"] == "edge_softmax":
        senders = receivers = inputs["index"]
    graph = jg.Graph.from_edges(senders, receivers, (meta["num_senders"], meta["num_receivers"]))
    x, y, options = inputs.get("x"), inputs.get("y"), {"implementation": implementation}
    match meta["op"]:
        case "send_uv":
            out = jg.send_uv(graph, x, y, meta["message_op"], **options)
        case "send_u_recv":
            out = jg.send_u_recv(graph, x, meta["reduce_op"], **options)
        case "send_ue_recv":
            out = jg.send_ue_recv(graph, x, y, meta["message_op"], meta["reduce_op"], **options)
        case "edge_softmax":
            out = jg.edge_softmax(graph, inputs["src"], **options)
        case "gat":
            out = jg.graph_attention(graph, x, inputs["alpha_src"], inputs["alpha_dst"], **options)
        case "gcn":
            graph = graph.with_self_loops()
            scale = 1 / jnp.sqrt(graph.in_degrees[:, None].astype(x.dtype))
            out = scale * jg.send_u_recv(graph, scale * x, **options)
    return {"out": out}


@pytest.mark.parametrize(
    ("implementation", "dtype"), [("kernel", "float64"), ("kernel", "float32"), ("reference", "float64")]
)
@pytest.mark.parametrize("name", golden_names("graph"))
def test_graph(name, implementation, dtype):
    check_golden(name, dtype, functools.partial(run, implementation=implementation))
