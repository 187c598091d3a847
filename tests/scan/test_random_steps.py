"""Random steps beside `lax.scan`. `JAXGRAD_TEST_STEPS=3000` runs more of them."""

import functools
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, pull_back
from steps import clip_gradient, norm, soft_spike, spike

import jaxgrad as jg

# All keep their values and slopes moderate, so that a difference is a fault and not chaos.
UNARY = [
    *(jnp.tanh, jnp.sin, jnp.cos, jnp.abs, jnp.negative, jnp.arctan, jnp.arcsinh, jnp.sign, jnp.round, jnp.floor),
    *(jax.nn.sigmoid, jax.nn.relu, jax.nn.softplus, jax.nn.gelu, jax.nn.silu, jax.nn.elu, jax.nn.hard_sigmoid),
    *(jax.nn.log_sigmoid, jax.nn.soft_sign, jax.lax.erf, jax.lax.stop_gradient, jax.checkpoint(jnp.sin)),
    *(spike, clip_gradient, lambda x: soft_spike(x, 2.0), lambda x: jnp.clip(x, -0.5, 0.7), lambda x: x > 0.1),
    lambda x: jnp.exp(-(x**2)),
    lambda x: jnp.log(1 + x**2) - jnp.expm1(-jnp.abs(x)),
    lambda x: (1 + x**2) ** -0.75 + jnp.sqrt(2 + jnp.tanh(x) ** 3),
    lambda x: jnp.where(jnp.isfinite(x) & ~(x < -1), x, 1) % 7.3,
]
BINARY = [
    *(jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, jnp.minimum, jnp.logaddexp),
    lambda x, y: x / (1 + y**2),
    lambda x, y: jnp.where(y > 0.05, x, 0.5 * y),
    lambda x, y: soft_spike(x, y**2),
    lambda x, y: x * (1 - (x + y > 0.21)) + (2 * (x > 0.11) - 1) / 9,
    lambda x, y: jnp.arctan2(x, 1 + y**2),
]
ACROSS_UNITS = [
    norm,
    lambda x: x * jax.lax.rsqrt(1 + jnp.square(x).mean(-1, keepdims=True)),
    lambda x: x - x.mean(-1, keepdims=True),
]
UNSUPPORTED = [
    lambda x: jnp.cumsum(x, -1) / x.shape[-1],
    lambda x: x[..., np.arange(x.shape[-1])[::-1]],
    lambda x: x - x.max(-1, keepdims=True),
    lambda x: jnp.exp(1j * x).real,
    lambda x: jax.lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x),
    lambda x: (
        x
        + jax.lax.while_loop(
            lambda i: i < 0.01 * jax.lax.stop_gradient(x).max(), lambda i: i + 1, jnp.zeros((), x.dtype)
        )
    ),
    lambda x: x + (3 * x).astype(int) % 2,
]
# What a step of supported operations may still run into, about once in 200.
KNOWN_LIMITS = "takes and gives 1[1-9] arrays|a value that several units share"


def random_scan(seed):
    """`(f, arguments, fits)`."""
    rng = np.random.default_rng(seed)
    batch = tuple(rng.integers(1, 4, rng.integers(0, 3)))
    steps, hidden, other, count = rng.integers(1, 7), *rng.choice([1, 3, 9, 17, 20, 33], 2), rng.integers(1, 4)
    draw = functools.partial(normal, rng, dtype="float64")
    weights = {
        "units": draw(hidden),
        "scalar": draw(),
        "each": draw(*batch, hidden),
        "input": draw(3, hidden),
        "square": draw(2 * hidden, 2 * hidden) / hidden**0.5,
        "down": draw(hidden, other) / hidden**0.5,
        "up": draw(other, hidden) / other**0.5,
    }
    xs = {"units": draw(steps, *batch, 2 * hidden), "narrow": draw(steps, *batch, 3), "time": draw(steps)}
    done, reverse = rng.random((steps, *batch)) < 0.3, bool(rng.integers(2))
    has_key, has_unsupported = rng.random(2) < (0.15, 0.2)

    def step(w, carry, x):
        (states, index, key), (x, done), choose = carry, x, np.random.default_rng(seed).integers
        values, products, norms = list(states), 2, 3
        outside = [*jnp.split(x["units"], 2, -1), x["narrow"] @ w["input"], x["narrow"][..., :1], x["time"]]
        outside += [w["units"], w["scalar"], w["each"], jnp.cos(index * w["units"])]
        if has_key:
            key, own = jax.random.split(key)
            outside[0] = jax.random.bernoulli(own, 0.7, states[0].shape)

        def pick(options):
            return options[choose(len(options))]

        def any_value():
            return pick(values[-3:] if choose(2) else values)

        for _ in range(choose(2, 10)):
            kind, a, b = choose(9), any_value(), any_value()
            if kind == 0 and products:
                products -= 1
                new = jnp.split(jnp.concatenate([a, pick([b, outside[1]])], -1) @ w["square"], 2, -1)
            elif kind == 1 and products == 2:
                products, new = 0, [pick(UNARY)(a @ w["down"] + w["scalar"]) @ w["up"]]
            elif kind == 2 and norms:
                norms -= 1
                new = (
                    jnp.split(pick(ACROSS_UNITS)(jnp.concatenate([a + outside[1], b], -1)), 2, -1)
                    if choose(2)
                    else [pick(ACROSS_UNITS)(a + outside[1])]
                )
            elif kind == 3:
                new = [jnp.where(done[..., None], pick([0, w["each"], b]), a)]
            elif kind < 6:
                new = [pick(UNARY)(a + 0.1 * outside[1])]
            else:
                new = [pick(BINARY)(a, 1.0 * pick(outside) if choose(2) else b + 0.1 * outside[1])]
            values += [value.astype(a.dtype) for value in new]
        nexts = [jnp.tanh(values[-1]), *(jnp.sin(any_value()) if choose(4) else any_value() for _ in states[1:])]
        if has_unsupported:
            nexts[0] = pick(UNSUPPORTED)(nexts[0] + states[0])
        ys = [any_value(), (any_value() @ w["down"]).sum(-1), any_value() * pick(outside), index, any_value() > 0.123]
        return (nexts, index + 2, key), [y for y in ys if choose(2)]

    def stack(w, carry, x):
        (layers, index, key), (x, done), nexts, ys = carry, x, [], []
        for states in layers:
            (states, index, key), own = step(w, (states, index, key), (x, done))
            x = x | {"units": x["units"] + jnp.concatenate([states[0], states[-1]], -1) / 2}
            nexts.append(states)
            ys.append(own)
        return (nexts, index, key), ys

    def f(weights, states, xs, implementation):
        initial = states, 3, jax.random.key(seed)
        (states, index, key), ys = jg.scan(
            functools.partial(stack, weights), initial, (xs, done), reverse=reverse, implementation=implementation
        )
        return jax.tree.map(lambda x: x.astype(float), (states, index, jax.random.key_data(key), ys))

    states = [[draw(*batch, hidden) for _ in range(count)] for _ in range(1 + (seed % 6 == 5))]
    return f, (weights, states, xs), not has_unsupported


@pytest.mark.parametrize("seed", range(int(os.environ.get("JAXGRAD_TEST_STEPS", "24"))))
def test_a_random_step(seed, x64):
    f, arguments, fits = random_scan(seed)
    (entry,) = jg.explain_scans(f, *arguments, "kernel")
    assert entry.fused or not fits or re.search(KNOWN_LIMITS, entry.reason), entry.reason
    if not entry.fused:
        with pytest.raises(ValueError, match="cannot be fused"):
            jax.eval_shape(functools.partial(f, implementation="kernel"), *arguments)
    got, want = (
        pull_back(functools.partial(f, implementation=i), arguments)
        for i in ("kernel" if entry.fused else None, "reference")
    )
    assert_close(got, want, 1e-9)
