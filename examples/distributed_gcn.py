"""Trains a two-layer GCN on all of Cora, cut over every device of one process or of several.

One process, with four CPU devices:   JAX_NUM_CPU_DEVICES=4 python examples/distributed_gcn.py
Each of two processes:                python examples/distributed_gcn.py --coordinator HOST:PORT --processes 2 --rank N
"""

import argparse
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from cora_data import CLASSES, WEIGHT_DECAY, load_cora
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgrad as jg

AXIS, HIDDEN = "parts", 16


def part_logits(params: Any, graph: jg.PartitionedGraph, x: jax.Array, rate: float, key: jax.Array) -> jax.Array:
    """What one device computes: the logits of its own nodes."""
    scale = jax.lax.rsqrt(jnp.maximum(graph.in_degrees[0], 1).astype(x.dtype))[:, None]
    keys = jax.random.split(jax.random.fold_in(key, jax.lax.axis_index(AXIS)), len(params))
    for i, (kernel, bias) in enumerate(params):
        x = jg.dropout(jax.nn.relu(x) if i else x, rate, keys[i])
        x = scale * graph.aggregate(scale * (x @ kernel), AXIS) + bias
    return x


def train(devices: Any, epochs: int, rate: float) -> tuple[list[float], float]:
    """Each epoch's training loss, and the last test accuracy."""
    mesh = jax.sharding.Mesh(devices, (AXIS,))
    data = load_cora()
    whole = jg.Graph.from_edges(data.pop("senders"), data.pop("receivers"), len(data["labels"])).with_self_loops()
    parts = jg.partition_graph(whole, len(devices))
    # Each process hands its own devices their shares, and no more.
    graph, nodes = jax.tree.map(
        lambda a: jax.make_array_from_callback(a.shape, NamedSharding(mesh, P(AXIS)), a.__getitem__),
        (parts, {name: parts.split_nodes(values) for name, values in data.items()}),
    )

    def mean_over(split: str, rate: float, measure: Any, *arguments: Any) -> jax.Array:
        @jax.shard_map(mesh=mesh, in_specs=(P(), P(AXIS), P(AXIS), P()), out_specs=P())
        def run(params: Any, graph: jg.PartitionedGraph, nodes: Any, key: jax.Array) -> jax.Array:
            values, mask = (
                measure(part_logits(params, graph, nodes["features"], rate, key), nodes["labels"]),
                nodes[split],
            )
            return jax.lax.psum(values.sum(where=mask), AXIS) / jax.lax.psum(mask.sum(), AXIS)

        return run(*arguments)

    loss = functools.partial(mean_over, "train_mask", rate, optax.softmax_cross_entropy_with_integer_labels)
    accuracy = functools.partial(mean_over, "test_mask", 0.0, lambda logits, labels: logits.argmax(-1) == labels)
    optimizer = optax.chain(optax.add_decayed_weights(WEIGHT_DECAY), optax.adam(0.01))

    @jax.jit
    def run(graph: jg.PartitionedGraph, nodes: Any) -> tuple[jax.Array, jax.Array]:
        def epoch(carry: Any, key: jax.Array) -> tuple[Any, jax.Array]:
            params, moments = carry
            value, gradients = jax.value_and_grad(loss)(params, graph, nodes, key)
            updates, moments = optimizer.update(gradients, moments, params)
            return (optax.apply_updates(params, updates), moments), value

        shapes, init = [(nodes["features"].shape[1], HIDDEN), (HIDDEN, CLASSES)], jax.nn.initializers.glorot_uniform()
        params = [(init(jax.random.key(i), shape), jnp.zeros(shape[1])) for i, shape in enumerate(shapes)]
        keys = jax.random.split(jax.random.key(2), epochs)
        (params, _), losses = jax.lax.scan(epoch, (params, optimizer.init(params)), keys)
        return losses, accuracy(params, graph, nodes, keys[0])

    losses, tested = jax.device_get(run(graph, nodes))
    return losses.tolist(), float(tested)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--coordinator", help="host:port of process 0")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--rank", type=int)
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--dropout", type=float, default=0.5)
    options = parser.parse_args()
    if options.coordinator:
        # Without this the coordinator would listen on every interface.
        jax.distributed.initialize(
            options.coordinator, options.processes, options.rank, coordinator_bind_address=options.coordinator
        )

    losses, accuracy = train(jax.devices(), options.epochs, options.dropout)
    if jax.process_index() == 0:
        print(f"{jax.device_count()} devices: loss {losses[0]:.4f} to {losses[-1]:.4f}, test accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
