"""Linen: recurrent PPO on a task that needs memory, for several seeds at once, with and without `fuse_scans`.

Each episode shows a cue at its first step alone, and pays for naming it at its last.
"""

import argparse
import functools
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import linen

import jaxgrad as jg

CUES, EPISODE, ENVIRONMENTS, STEPS, HIDDEN, EPOCHS, SEEDS = 4, 6, 32, 32, 32, 4, 3
DISCOUNT, TRACE, CLIP = 0.99, 0.95, 0.2


class Memory(linen.Module):
    """Time leads, as it does in a rollout."""

    @functools.partial(linen.scan, variable_broadcast="params", split_rngs={"params": False})
    @linen.compact
    def __call__(self, h: jax.Array, inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        x, resets = inputs
        return linen.GRUCell(HIDDEN)(jnp.where(resets[:, None], 0, h), x)


class Agent(linen.Module):
    @linen.compact
    def __call__(self, h: jax.Array, observations: jax.Array, resets: jax.Array) -> tuple[jax.Array, ...]:
        h, y = Memory()(h, (observations, resets))
        return h, jax.nn.log_softmax(linen.Dense(CUES)(y)), linen.Dense(1)(y)[..., 0]


class World(NamedTuple):
    clock: jax.Array
    cue: jax.Array
    h: jax.Array


class Rollout(NamedTuple):
    observations: jax.Array
    resets: jax.Array
    actions: jax.Array
    log_probabilities: jax.Array
    values: jax.Array
    rewards: jax.Array


def act(params: Any, world: World, key: jax.Array) -> tuple[World, Rollout]:
    (first, second), resets, ends = jax.random.split(key), world.clock == 0, world.clock == EPISODE - 1
    cue = jnp.where(resets, jax.random.randint(first, resets.shape, 0, CUES), world.cue)
    seen = jnp.concatenate([jax.nn.one_hot(cue, CUES) * resets[:, None], ends[:, None]], -1)
    h, (policy,), (value,) = Agent().apply(params, world.h, seen[None], resets[None])
    action = jax.random.categorical(second, policy)
    step = Rollout(seen, resets, action, chosen(policy, action), value, 1.0 * (ends & (action == cue)))
    return World((world.clock + 1) % EPISODE, cue, h), step


def chosen(policy: jax.Array, actions: jax.Array) -> jax.Array:
    return (policy * jax.nn.one_hot(actions, CUES)).sum(-1)


def advantages(rollout: Rollout, following: Rollout) -> jax.Array:
    def step(later: Any, now: Rollout) -> tuple[Any, jax.Array]:
        advantage, value, reset = later
        advantage = now.rewards - now.values + DISCOUNT * (1 - reset) * (value + TRACE * advantage)
        return (advantage, now.values, now.resets), advantage

    return jax.lax.scan(step, (0 * following.values, following.values, following.resets), rollout, reverse=True)[1]


def train(apply: Any, updates: int, key: jax.Array) -> jax.Array:
    """The share of episodes won in each rollout."""
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(0.005))

    def loss(params: Any, h: jax.Array, rollout: Rollout, advantage: jax.Array) -> jax.Array:
        _, policy, values = apply(params, h, rollout.observations, rollout.resets)
        ratio = jnp.exp(chosen(policy, rollout.actions) - rollout.log_probabilities)
        scaled = jax.nn.standardize(advantage, axis=(0, 1))
        gain = jnp.minimum(ratio * scaled, ratio.clip(1 - CLIP, 1 + CLIP) * scaled)
        entropy = -(jnp.exp(policy) * policy).sum(-1)
        return (jnp.square(values - rollout.values - advantage) / 2 - gain - 0.03 * entropy).mean()

    def update(carry: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        params, moments, start = carry
        world, rollout = jax.lax.scan(functools.partial(act, params), start, jax.random.split(key, STEPS))
        advantage = advantages(rollout, act(params, world, key)[1])

        def epoch(_: int, state: Any) -> Any:
            changes, moments = optimizer.update(jax.grad(loss)(state[0], start.h, rollout, advantage), state[1])
            return optax.apply_updates(state[0], changes), moments

        return (*jax.lax.fori_loop(0, EPOCHS, epoch, (params, moments)), world), EPISODE * rollout.rewards.mean()

    world = World(jnp.arange(ENVIRONMENTS) % EPISODE, jnp.zeros(ENVIRONMENTS, int), jnp.zeros((ENVIRONMENTS, HIDDEN)))
    params = Agent().init(key, world.h, jnp.zeros((1, ENVIRONMENTS, CUES + 1)), jnp.zeros((1, ENVIRONMENTS), bool))
    return jax.lax.scan(update, (params, optimizer.init(params), world), jax.random.split(key, updates))[1]


def main(arguments: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--implementation", choices=["kernel", "reference"], help="reference is plain lax.scan")
    apply, updates = jg.fuse_scans(Agent().apply, implementation=parser.parse_args(arguments).implementation), 60

    keys = jax.random.split(jax.random.key(0), SEEDS)
    run = jax.jit(jax.vmap(functools.partial(train, apply, updates))).lower(keys).compile()
    start = time.perf_counter()
    won = jax.device_get(run(keys))[:, -5:].mean(1)
    print(
        f"Episodes won by each seed: {won.round(2)}, at {updates / (time.perf_counter() - start):.0f} updates a second"
    )
    return float(won.min())


if __name__ == "__main__":
    main()
