"""The checkpoints that release 0.1 wrote still open, and give the outputs that it gave. Never write them again."""

from pathlib import Path

import equinox as eqx
import jax
import numpy as np
from helpers import NeedsFlax, assert_close, nnx

import jaxgrad as jg
import jaxgrad.equinox

HERE = Path(__file__).parent
LAYERS = [
    ("LSTM", (4, 6), {"num_layers": 2, "bidirectional": True, "projected_features": 3}),
    ("GRU", (4, 5), {"num_layers": 2, "dropout_rate": 0.1}),
    ("RNN", (4, 5), {"use_bias": False}),
    ("EGRU", (4, 5), {}),
    ("DynamicConv", (4, 3, 2), {"use_bias": True}),
    ("LightweightConv", (4, 3, 2), {"use_bias": True}),
    ("GCNConv", (4, 3), {}),
    ("SAGEConv", (4, 3), {}),
    ("GATConv", (4, 3), {"num_heads": 2}),
]
EQUINOX_OUTPUTS, FLAX_OUTPUTS = np.split(np.load(HERE / "format_1_outputs.npy"), 2)


def outputs(layers):
    x = np.sin(np.arange(24, dtype=np.float32)).reshape(6, 4)
    graph = jg.Graph.from_edges([0, 1, 2, 4, 5], [1, 2, 0, 2, 5], 6)
    results = [layer(graph, x) if i >= 6 else layer(x) for i, layer in enumerate(layers)]
    return np.concatenate([jax.tree.leaves(result)[0].ravel() for result in results])


def test_equinox():
    fresh = [
        getattr(jaxgrad.equinox, name)(*sizes, **options, key=jax.random.key(2)) for name, sizes, options in LAYERS
    ]
    assert_close(outputs(eqx.tree_deserialise_leaves(HERE / "format_1.eqx", fresh)), EQUINOX_OUTPUTS, 1e-5)


def test_flax():
    kinds, serialization = NeedsFlax("jaxgrad.nnx"), NeedsFlax("flax.serialization")
    layers = nnx.List([getattr(kinds, name)(*sizes, **options, rngs=nnx.Rngs(2)) for name, sizes, options in LAYERS])
    layers.eval()
    state = nnx.state(layers, nnx.Param)
    stored = serialization.from_bytes(nnx.to_pure_dict(state), (HERE / "format_1.msgpack").read_bytes())
    nnx.replace_by_pure_dict(state, stored)
    nnx.update(layers, state)
    assert_close(outputs(layers), FLAX_OUTPUTS, 1e-5)
