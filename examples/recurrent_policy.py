"""Equinox: a recurrent policy acts one step at a time, then trains on the whole trajectory with `resets`.

Each episode shows a cue at its first step alone, and ends at random. Repeating the cue earns 1 at every step.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import jaxgrad.equinox as layers

ENVIRONMENTS, STEPS, HIDDEN, CUES = 32, 24, 16, 3


class Policy(eqx.Module):
    memory: layers.LSTM
    head: jax.Array

    def __init__(self, key: jax.Array) -> None:
        self.memory, self.head = layers.LSTM(CUES, HIDDEN, key=key), jnp.zeros((HIDDEN, CUES))

    def __call__(self, observations: jax.Array, state: Any, resets: jax.Array) -> tuple[jax.Array, Any]:
        y, state = self.memory(observations, state, resets=resets)
        return y @ self.head, state


class Trajectory(NamedTuple):
    observations: jax.Array
    resets: jax.Array  # true at an episode's first step: the `done` of the step before
    logits: jax.Array
    actions: jax.Array
    rewards: jax.Array


def act(policy: Policy, carry: Any, key: jax.Array) -> tuple[Any, Trajectory]:
    """One step of every environment, as sequences of length 1."""
    state, cues, done = carry
    cue_key, action_key, end_key = jax.random.split(key, 3)
    cues = jnp.where(done, jax.random.randint(cue_key, cues.shape, 0, CUES), cues)
    observations = jax.nn.one_hot(cues, CUES) * done[:, None]
    logits, state = policy(observations[:, None], state, done[:, None])
    actions = jax.random.categorical(action_key, logits[:, 0])
    step = Trajectory(observations, done, logits[:, 0], actions, (actions == cues).astype(float))
    return (state, cues, jax.random.bernoulli(end_key, 0.2, done.shape)), step


def main(updates: int = 150) -> tuple[float, float]:
    policy, optimizer = Policy(jax.random.key(0)), optax.adam(0.03)

    @eqx.filter_jit
    def update(policy: Policy, moments: Any, start: Any, key: jax.Array) -> tuple[Any, ...]:
        end, steps = jax.lax.scan(lambda carry, key: act(policy, carry, key), start, jax.random.split(key, STEPS))
        trajectory = jax.tree.map(lambda x: x.swapaxes(0, 1), steps)

        def loss(policy: Policy) -> tuple[jax.Array, jax.Array]:
            logits, _ = policy(trajectory.observations, start[0], trajectory.resets)
            surprise = optax.softmax_cross_entropy_with_integer_labels(logits, trajectory.actions)
            return (surprise * (trajectory.rewards - trajectory.rewards.mean())).mean(), logits

        gradients, logits = eqx.filter_grad(loss, has_aux=True)(policy)
        changes, moments = optimizer.update(gradients, moments)
        difference = jnp.abs(logits - trajectory.logits).max()
        return eqx.apply_updates(policy, changes), moments, end, trajectory.rewards.mean(), difference

    carry = policy.memory.init_state((ENVIRONMENTS,)), jnp.zeros(ENVIRONMENTS, int), jnp.ones(ENVIRONMENTS, bool)
    moments, largest = optimizer.init(eqx.filter(policy, eqx.is_array)), 0.0
    for key in jax.random.split(jax.random.key(1), updates):
        policy, moments, carry, reward, difference = update(policy, moments, carry, key)
        largest = max(largest, float(difference))
    print(
        f"Reward a step: {reward:.2f}. Largest difference between the logits of acting and of training: {largest:.1e}"
    )
    return float(reward), largest


if __name__ == "__main__":
    main()
