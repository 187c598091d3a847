"""Equinox: a bidirectional GRU learns whether padded sequences of different lengths end higher than they began."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import jaxgrad.equinox as layers

LONGEST, HIDDEN, BATCH = 24, 16, 64


class Classifier(eqx.Module):
    recurrent: layers.GRU
    head: eqx.nn.Linear

    def __init__(self, key: jax.Array) -> None:
        first, second = jax.random.split(key)
        self.recurrent = layers.GRU(1, HIDDEN, bidirectional=True, key=first)
        self.head = eqx.nn.Linear(2 * HIDDEN, "scalar", key=second)

    def __call__(self, x: jax.Array, length: jax.Array) -> jax.Array:
        """One sequence, as usual in Equinox. Under `vmap` the whole batch still runs in one launch."""
        _, [(ahead, back)] = self.recurrent(x[:, None], lengths=length)
        return self.head(jnp.concatenate([ahead, back]))


def make_batch(key: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    first, second = jax.random.split(key)
    x, lengths = jax.random.normal(first, (BATCH, LONGEST)), jax.random.randint(second, (BATCH,), 2, LONGEST + 1)
    labels = x[jnp.arange(BATCH), lengths - 1] > x[:, 0]
    # The padding is never read, so it can hold anything.
    return jnp.where(jnp.arange(LONGEST) < lengths[:, None], x, jnp.nan), lengths, labels


def main(steps: int = 200) -> float:
    model, optimizer = Classifier(jax.random.key(0)), optax.adam(0.02)

    @eqx.filter_jit
    def step(model: Classifier, moments: Any, key: jax.Array) -> tuple[Classifier, Any, jax.Array]:
        x, lengths, labels = make_batch(key)

        def loss(model: Classifier) -> tuple[jax.Array, jax.Array]:
            logits = jax.vmap(model)(x, lengths)
            return optax.sigmoid_binary_cross_entropy(logits, labels).mean(), ((logits > 0) == labels).mean()

        gradients, accuracy = eqx.filter_grad(loss, has_aux=True)(model)
        updates, moments = optimizer.update(gradients, moments)
        return eqx.apply_updates(model, updates), moments, accuracy

    moments, accuracies = optimizer.init(eqx.filter(model, eqx.is_array)), []
    for key in jax.random.split(jax.random.key(1), steps):
        model, moments, accuracy = step(model, moments, key)
        accuracies.append(float(accuracy))
    accuracy = sum(accuracies[-10:]) / 10
    print(f"Accuracy on the last ten batches: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
