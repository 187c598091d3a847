"""A workload of each family, and the same with ten times the steps, batch or edges."""

import dataclasses
from collections.abc import Iterator

import jaxgrad as jg
from benchmarks import convolution, graph, recurrent
from benchmarks.harness import Case
from benchmarks.recurrent import DTYPES


def cases() -> Iterator[Case]:
    steps, batch, hidden = recurrent.WORKLOADS["medium"]
    items, rows, *widths = convolution.WORKLOADS["k31"]
    for name, (longer, wider) in {"usual": (1, 1), "10x steps": (10, 1), "10x batch": (1, 10)}.items():
        for case in (
            recurrent.case("lstm", name, (longer * steps, wider * batch, hidden), DTYPES[0]),
            convolution.case("dynamic", name, (wider * items, longer * rows, *widths), DTYPES[0]),
        ):
            yield dataclasses.replace(case, reference=None, peers={}, foreign={})

    nodes, edges = graph.GRAPHS["arxiv"]
    attention = graph.attention_arguments(nodes)
    for name, denser in {"usual": 1, "10x edges": 10}.items():
        constants = (graph.skewed_graph(nodes, denser * edges),)
        yield Case(f"attention {name}", "float32", attention, jg.graph_attention, None, constants=constants)
