"""A recurrent spiking network learns to tell noisy, shifted spike patterns apart, through a surrogate gradient."""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxgrad as jg

STEPS, CHANNELS, NEURONS, CLASSES, BATCH = 60, 32, 64, 8, 64


@jax.custom_jvp
def spike(excess: jax.Array) -> jax.Array:
    return (excess > 0).astype(excess.dtype)


@spike.defjvp
def surrogate(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The step function has no slope to learn from, so a fast sigmoid's stands in."""
    return spike(*primals), tangents[0] / (1 + 5 * jnp.abs(primals[0])) ** 2


def network(weights: dict[str, jax.Array], spikes: jax.Array, implementation: Any) -> tuple[jax.Array, jax.Array]:
    """The logits, and the share of neurons that fire at a step. They leak, and grow harder to fire when they do."""

    def step(state: Any, arriving: jax.Array) -> tuple[Any, jax.Array]:
        voltage, fatigue, fired = state
        current = arriving @ weights["input"] + fired @ weights["recurrent"]
        voltage = jax.nn.sigmoid(weights["leak"]) * voltage + current - jax.lax.stop_gradient(fired)
        fatigue = 0.95 * fatigue + fired
        fired = spike(voltage - 1 - 0.1 * fatigue)
        return (voltage, fatigue, fired), fired

    at_rest = (jnp.zeros((spikes.shape[1], NEURONS)),) * 3
    _, fired = jg.scan(step, at_rest, spikes, implementation=implementation)
    return 10 * fired.mean(0) @ weights["readout"], fired.mean()


def make_batch(key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each class sweeps the channels in its own order. All fire equally often, so only the timing tells them apart."""
    phases = jax.random.randint(jax.random.key(0), (CLASSES, CHANNELS), 0, 10)
    first, second, third = jax.random.split(key, 3)
    labels, shifts = jax.random.randint(first, (BATCH,), 0, CLASSES), jax.random.randint(second, (BATCH, 1), 0, 10)
    is_due = (jnp.arange(STEPS)[:, None, None] + shifts) % 10 == phases[labels]
    return jax.random.bernoulli(third, jnp.where(is_due, 0.7, 0.03)).astype(jnp.float32), labels


def main(arguments: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--implementation", choices=["kernel", "reference"])
    implementation = parser.parse_args(arguments).implementation

    shapes = {"input": (CHANNELS, NEURONS), "recurrent": (NEURONS, NEURONS), "readout": (NEURONS, CLASSES)}
    weights = {
        name: jax.random.normal(jax.random.key(i), shape) / shape[0] ** 0.5
        for i, (name, shape) in enumerate(shapes.items(), 1)
    }
    weights["leak"], optimizer = jnp.zeros(NEURONS), optax.adam(0.01)

    def loss(weights: Any, spikes: jax.Array, labels: jax.Array) -> tuple[jax.Array, Any]:
        logits, rate = network(weights, spikes, implementation)
        error = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
        return error + rate, ((logits.argmax(-1) == labels).mean(), rate)

    @jax.jit
    def update(weights: Any, moments: Any, key: jax.Array) -> tuple[Any, Any, Any]:
        gradients, scores = jax.grad(loss, has_aux=True)(weights, *make_batch(key))
        updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(weights, updates), moments, scores

    print(jg.explain_scans(loss, weights, *make_batch(jax.random.key(0))))
    moments, history = optimizer.init(weights), []
    for key in jax.random.split(jax.random.key(4), 300):
        weights, moments, scores = update(weights, moments, key)
        history.append(scores)
    accuracy, rate = jnp.array(history[-10:]).mean(0)
    print(f"Accuracy on the last ten batches: {accuracy:.1%}, with {rate:.1%} of the neurons firing at a step")
    return float(accuracy)


if __name__ == "__main__":
    main()
