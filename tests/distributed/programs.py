"""Programs that need a process of their own. Run with a program's name; prints its result as JSON."""

import json
import sys

import distributed_gcn
import jax
import jax.numpy as jnp
import numpy as np
from helpers import normal, rnn_weights
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgrad as jg


def train_lstm(devices, rate):
    """Data parallel: each step's loss."""
    rng, mesh = np.random.default_rng(0), Mesh(devices, ("data",))
    layers, x = [rnn_weights(rng, "lstm", 4, 4) for _ in range(2)], normal(rng, 12, 6, 4)
    x = jax.make_array_from_callback(x.shape, NamedSharding(mesh, P("data")), x.__getitem__)

    def loss(layers, x, key):
        y, _ = jg.stacked(jg.lstm, x, layers, dropout_rate=rate, key=key, implementation="kernel")
        return jnp.square(y - jnp.tanh(x)).mean()

    @jax.jit
    def run(layers, x):
        def step(layers, key):
            value, gradients = jax.value_and_grad(loss)(layers, x, key)
            return jax.tree.map(lambda w, g: w - 3 * g, layers, gradients), value

        return jax.lax.scan(step, layers, jax.random.split(jax.random.key(0), 10))[1]

    return jax.device_get(run(layers, x)).tolist()


def train_both(devices, rate):
    return {"gcn": distributed_gcn.train(devices, 10, rate)[0], "lstm": train_lstm(devices, rate)}


def one_of_two_processes(address, rank):
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address, initialization_timeout=120)
    return [train_both(jax.devices(), rate) for rate in (0.0, 0.5)]


def cut_eight_ways(power):
    """The parts' edges, and a device's peak bytes for a GCN's gradient: with one device, and with eight."""
    nodes, rng, mesh = 20_000, np.random.default_rng(0), Mesh(jax.devices(), ("parts",))
    ends = rng.permutation(nodes)[(rng.random((2, 16 * nodes)) ** float(power) * nodes).astype(int)]
    graph, x, kernels = jg.Graph.from_edges(*ends, nodes), normal(rng, nodes, 128), list(normal(rng, 2, 128, 128))
    parts = jg.partition_graph(graph, 8)

    def gcn(aggregate, kernels, x):
        return jnp.square(aggregate(jax.nn.relu(aggregate(x @ kernels[0])) @ kernels[1])).sum()

    def whole(kernels, graph, x):
        return gcn(lambda x: jg.send_u_recv(graph, x), kernels, x)

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("parts"), P("parts")), out_specs=P())
    def split(kernels, graph, x):
        return jax.lax.psum(gcn(lambda x: graph.aggregate(x, "parts"), kernels, x), "parts")

    def peak(f, *arguments):
        memory = jax.jit(jax.grad(f)).lower(kernels, *arguments).compile().memory_analysis()
        return memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes

    shares = jax.device_put((parts, parts.split_nodes(x)), NamedSharding(mesh, P("parts")))
    return {"edges": parts.edge_counts.tolist(), "one": peak(whole, graph, x), "eight": peak(split, *shares)}


def cached_compilation(folder):
    """Each family's gradient, and how many programs came from the persistent cache."""
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    rng, hits = np.random.default_rng(0), []

    def loss(x, weights, ends):
        x = jg.dropout(jg.gru(x, weights)[0], 0.5, jax.random.key(0))
        return jg.send_u_recv(jg.Graph.from_edges(*ends, len(x)), jg.lightweight_conv(x, x[:2])).sum()

    lowered = jax.jit(jax.grad(loss)).lower(
        *(arguments := (normal(rng, 6, 4), rnn_weights(rng, "gru", 4, 4), rng.integers(0, 6, (2, 9))))
    )
    jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("/cache_hits")))
    return {"gradient": lowered.compile()(*arguments).tolist(), "hits": sum(hits)}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
