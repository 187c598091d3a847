"""Classifies the papers of Cora with a two-layer GCN, GraphSAGE or GAT, by the recipes of the papers."""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from cora_data import CLASSES, WEIGHT_DECAY, load_cora
from flax import nnx

import jaxgrad as jg
import jaxgrad.nnx as layers

# (learning rate, epochs)
RECIPES = {"gcn": (0.01, 200), "sage": (0.01, 200), "gat": (0.005, 600)}


class Classifier(nnx.Module):
    def __init__(self, kind: str, features: int, rngs: nnx.Rngs) -> None:
        self.activation = nnx.elu if kind == "gat" else nnx.relu
        self.dropout = layers.Dropout(0.6 if kind == "gat" else 0.5, rngs=rngs)
        if kind == "gat":
            self.first = layers.GATConv(features, 8, num_heads=8, dropout_rate=0.6, rngs=rngs)
            self.second = layers.GATConv(64, CLASSES, dropout_rate=0.6, rngs=rngs)
        else:
            layer = layers.GCNConv if kind == "gcn" else layers.SAGEConv
            self.first, self.second = layer(features, 16, rngs=rngs), layer(16, CLASSES, rngs=rngs)

    def __call__(self, graph: jg.Graph, x: jax.Array) -> jax.Array:
        return self.second(graph, self.dropout(self.activation(self.first(graph, self.dropout(x)))))


@jax.jit(static_argnums=(0, 1))
def train_and_test(kind: str, epochs: int, graph: jg.Graph, data: Any, key: jax.Array) -> jax.Array:
    """The test accuracy of the epoch with the best validation loss."""
    structure, params, rest = nnx.split(Classifier(kind, data["features"].shape[1], nnx.Rngs(key)), nnx.Param, ...)
    optimizer = optax.chain(optax.add_decayed_weights(WEIGHT_DECAY), optax.adam(RECIPES[kind][0]))

    def loss(logits: jax.Array, split: str) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits, data["labels"]).mean(where=data[f"{split}_mask"])

    def training_loss(params: Any, rest: Any) -> tuple[jax.Array, Any]:
        model = nnx.merge(structure, params, rest, copy=True)
        return loss(model(graph, data["features"]), "train"), nnx.state(model, nnx.Not(nnx.Param))

    def epoch(carry: Any, _: None) -> tuple[Any, Any]:
        params, rest, moments = carry
        gradients, rest = jax.grad(training_loss, has_aux=True)(params, rest)
        updates, moments = optimizer.update(gradients, moments, params)
        params = optax.apply_updates(params, updates)
        model = nnx.merge(structure, params, rest)
        model.eval()
        logits = model(graph, data["features"])
        return (params, rest, moments), (
            loss(logits, "val"),
            (logits.argmax(-1) == data["labels"]).mean(where=data["test_mask"]),
        )

    _, (losses, accuracies) = jax.lax.scan(epoch, (params, rest, optimizer.init(params)), length=epochs)
    return accuracies[jnp.argmin(losses)]


def main(arguments: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=RECIPES, default="gcn")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--epochs", type=int)
    options = parser.parse_args(arguments)

    data = load_cora()
    graph = jg.Graph.from_edges(data.pop("senders"), data.pop("receivers"), len(data["labels"]))
    # Once, so that the layers need not do it at each step.
    graph = graph if options.model == "sage" else graph.with_self_loops()
    epochs = options.epochs or RECIPES[options.model][1]
    accuracies = [
        float(train_and_test(options.model, epochs, graph, data, jax.random.key(seed))) for seed in range(options.seeds)
    ]
    mean, spread = np.mean(accuracies), np.std(accuracies)
    print(f"{options.model}: test accuracy {mean:.2%} ± {spread:.2%} over {options.seeds} seeds")
    return float(mean)


if __name__ == "__main__":
    main()
