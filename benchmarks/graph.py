"""Message passing with 128 features on skewed graphs, built beforehand; beside cuSPARSE and XLA."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxgrad as jg
from benchmarks.harness import ON_GPU, Case, random_arrays, torch_peer

# (nodes, edges), as in ogbn-arxiv, Reddit and ogbn-products
GRAPHS = {"arxiv": (169_343, 2_332_486), "reddit": (232_965, 114_615_892), "products": (2_449_029, 123_718_280)}
FEATURES, HEADS = 128, 8
MOLECULES, ATOMS, BONDS = 128, 32, 64  # the last two after padding


@functools.partial(jax.jit, static_argnums=(0, 1))
def skewed_edges(nodes: int, edges: int) -> tuple[jax.Array, jax.Array]:
    """Each end is node ⌊u² · nodes⌋ of a shuffled order. Sorted by receiver."""
    names = jax.random.permutation(jax.random.key(0), nodes)
    ends = names[(jax.random.uniform(jax.random.key(1), (2, edges)) ** 2 * nodes).astype(int).clip(max=nodes - 1)]
    receivers, senders = jax.lax.sort_key_val(ends[1], ends[0])
    return senders, receivers


def skewed_graph(nodes: int, edges: int) -> jg.Graph:
    return jg.Graph.from_edges(*skewed_edges(nodes, edges), nodes)


def xla_reduce(segment: Callable[..., jax.Array], graph: jg.Graph, x: jax.Array, e: Any = None) -> jax.Array:
    """In float32, since XLA's 16-bit scatter is several times slower."""
    messages = x.astype("float32")[graph.senders]
    sums = segment(messages if e is None else messages * e, graph.receivers, len(x), indices_are_sorted=True)
    return jnp.where(jnp.isneginf(sums), 0, sums).astype(x.dtype)


def attention_arguments(nodes: int) -> Callable[[str], tuple[jax.Array, ...]]:
    return random_arrays((nodes, HEADS, FEATURES // HEADS), (nodes, HEADS), (nodes, HEADS))


def attention_by_parts(graph: jg.Graph, values: jax.Array, senders: jax.Array, receivers: jax.Array) -> jax.Array:
    """The reference takes too much memory on the large graphs."""
    weights = jg.edge_softmax(graph, jax.nn.leaky_relu(jg.send_uv(graph, senders, receivers), 0.2))
    return jg.send_ue_recv(graph, values, weights[..., None])


def graph_cases(name: str, nodes: int, edges: int) -> Iterator[Case]:
    graph, rows = skewed_graph(nodes, edges), (nodes, FEATURES)
    case = functools.partial(Case, constants=(graph,))
    xla_sum, xla_max = (functools.partial(xla_reduce, f) for f in (jax.ops.segment_sum, jax.ops.segment_max))
    indexes = [index[:2] for index in (graph.by_receiver, graph.by_sender)]
    sparse = {"cuSPARSE" if ON_GPU else "PyTorch": torch_peer("sparse_sum", indexes, FEATURES)}

    yield case(f"sum {name}", "float32", random_arrays(rows), jg.send_u_recv, xla_sum, {"XLA": xla_sum}, sparse)
    if not ON_GPU:
        return
    yield case(f"sum {name}", "bfloat16", random_arrays(rows), jg.send_u_recv, xla_sum, foreign=sparse)
    yield case(
        f"max {name}",
        "float32",
        random_arrays(rows),
        functools.partial(jg.send_u_recv, reduce="max"),
        xla_max,
        {"XLA": xla_max},
    )
    yield case(
        f"weighted sum {name}", "float32", random_arrays(rows, (edges, 1)), jg.send_ue_recv, xla_sum, {"XLA": xla_sum}
    )

    attention = attention_arguments(nodes)
    if name != "arxiv":
        yield case(f"attention {name}", "float32", attention, jg.graph_attention, attention_by_parts)
        return
    plain = functools.partial(jg.graph_attention, implementation="reference")
    yield case(f"attention {name}", "float32", attention, jg.graph_attention, plain, {"XLA": plain})

    heads = (nodes, 4, FEATURES // 4)
    for op, last in ((jg.graph_dot_attention, heads), (jg.graph_attention_v2, heads[1:])):
        plain = functools.partial(op, implementation="reference")
        yield case(f"{op.__name__} {name}", "float32", random_arrays(heads, heads, last), op, plain, {"XLA": plain})

    def xla_product(graph: jg.Graph, x: jax.Array, y: jax.Array) -> jax.Array:
        return x[graph.senders] * y[graph.receivers]

    product = functools.partial(jg.send_uv, op="mul")
    yield case(f"send_uv {name}", "float32", random_arrays(rows, rows), product, xla_product, {"XLA": xla_product})


def cases() -> Iterator[Case]:
    for name, size in list(GRAPHS.items())[: None if ON_GPU else 1]:
        yield from graph_cases(name, *size)


def building_cases() -> Iterator[Case]:
    """`Graph.from_edges` alone, and inside a step of three sums over a padded batch of molecules."""
    for name, (nodes, edges) in list(GRAPHS.items())[: None if ON_GPU else 1]:
        build = functools.partial(jg.Graph.from_edges, num_nodes=nodes)
        yield Case(
            f"build {name}",
            "float32",
            random_arrays(),
            build,
            None,
            constants=skewed_edges(nodes, edges),
            backward=False,
        )

    def three_sums(aggregate: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        for _ in range(3):
            x = jnp.tanh(aggregate(x))
        return x

    def ours(senders: jax.Array, receivers: jax.Array, mask: jax.Array, x: jax.Array) -> jax.Array:
        return three_sums(
            functools.partial(jg.send_u_recv, jg.Graph.from_edges(senders, receivers, len(x), mask=mask, mode="drop")),
            x,
        )

    def xla(senders: jax.Array, receivers: jax.Array, mask: jax.Array, x: jax.Array) -> jax.Array:
        return three_sums(lambda x: jax.ops.segment_sum(jnp.where(mask[:, None], x[senders], 0), receivers, len(x)), x)

    ends = (
        jax.random.randint(jax.random.key(0), (2, MOLECULES, BONDS), 0, ATOMS) + ATOMS * jnp.arange(MOLECULES)[:, None]
    )
    constants = (*ends.reshape(2, -1), jnp.arange(MOLECULES * BONDS) % BONDS < 56)
    yield Case(
        "build and 3 sums molecules",
        "float32",
        random_arrays((MOLECULES * ATOMS, FEATURES)),
        ours,
        xla,
        {"XLA": xla},
        constants=constants,
    )
