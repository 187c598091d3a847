"""Steps as people write them, each a function of `(weights, states, inputs)`."""

import jax
import jax.numpy as jnp
import numpy as np
from helpers import normal
from jax.nn import sigmoid


@jax.custom_vjp
def spike(u):
    return (u > 0).astype(u.dtype)


spike.defvjp(lambda u: (spike(u), u), lambda u, g: (g * 0.7 * jnp.maximum(0, 1 - jnp.abs(u)),))


@jax.custom_jvp
def soft_spike(u, width):
    return jnp.where(u > 0, 1, 0).astype(u.dtype)


@soft_spike.defjvp
def _(primals, tangents):
    u, width = primals
    return soft_spike(u, width), (tangents[0] + 0.1 * tangents[1]) / (1 + width * jnp.abs(u)) ** 2


@jax.custom_gradient
def clip_gradient(x):
    return x, lambda g: jnp.clip(g, -0.5, 0.5)


def norm(x, gain=1):
    return gain * (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-3)


def dot(h, w):
    return jnp.dot(h.astype(w.dtype), w, preferred_element_type=h.dtype)


def lstm_update(gates, c):
    i, f, g, o = jnp.split(gates, 4, -1)
    return sigmoid(o), sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)


CELLS = {}


def cell(weights, states, inputs):
    """The shapes are strings of axes. B is the batch, H the hidden size, P a second width, and 2H is twice H."""

    def register(step):
        CELLS[step.__name__] = step, weights, states, inputs
        return step

    return register


def make(name, steps=5, batch=3, hidden=19, dtype="float32", seed=0):
    """`(step, weights, states, xs)`. States have at least 32 bits, and an input whose shape ends in ? is a bool."""
    (step, *shapes), rng = CELLS[name], np.random.default_rng(seed)
    sizes = {"B": batch, "H": hidden, "P": hidden // 2 + 1, "": 1}

    def array(axes, lead, dtype, is_weight=False):
        shape = [int(a.rstrip("BHP") or 1) * sizes[a.lstrip("0123456789")] for a in axes.rstrip("?").split()]
        if axes.endswith("?"):
            return rng.random((*lead, *shape)) < 0.3
        is_matrix = is_weight and len(shape) > 1 and "B" not in axes
        return normal(rng, *lead, *shape, dtype=dtype, scale=0.7 * shape[-2] ** -0.5 if is_matrix else 0.7)

    weights, states, xs = shapes
    wide = jnp.promote_types(dtype, "float32")
    return (
        step,
        [array(a, (), dtype, True) for a in weights],
        [array(a, (), wide) for a in states],
        [array(a, (steps,), dtype) for a in xs],
    )


# No product.


@cell([], ["B H"], ["B 2H"])
def min_gru(_, state, x):
    z, n = jnp.split(x[0], 2, -1)
    h = (1 - sigmoid(z)) * state[0] + sigmoid(z) * n
    return [h], h


@cell(["H", "4 H", "4 H"], ["B H"], ["B H", "B 4", "B?"])
def rg_lru(w, state, x):
    a = jnp.exp(-8 * jax.nn.softplus(w[0]) * sigmoid(x[1] @ w[1]))
    h = jnp.where(x[2][:, None], 0, a * state[0]) + jnp.sqrt(1 - a**2) * sigmoid(x[1] @ w[2]) * x[0]
    return [h], h


@cell(["H", "H", "H 3H"], ["B H"], ["B H"])
def sru(w, state, x):
    u, f, r = jnp.split(x[0] @ w[2], 3, -1)
    f, r = sigmoid(f + w[0] * state[0]), sigmoid(r + w[1] * state[0])
    c = f * state[0] + (1 - f) * u
    return [c], r * c + (1 - r) * x[0]


@cell(["H"], ["B H"], ["B H"])
def ind_rnn(w, state, x):
    h = jax.nn.relu(w[0] * state[0] + x[0])
    return [h], h


@cell([""], ["B 2 H", "B 2 H"], ["B 2 H"])
def lif(w, state, x):
    v = sigmoid(w[0]) * state[0] * (1 - jax.lax.stop_gradient(state[1])) + x[0]
    return [v, spike(v - 1)], spike(v - 1)


@cell(["H", "H"], ["B H", "B H"], ["B H"])
def adaptive_lif(w, state, x):
    s = soft_spike(state[0] - 0.5 - 0.2 * state[1], w[1] ** 2)
    return [sigmoid(w[0]) * state[0] + x[0] - s, 0.95 * state[1] + s], s


@cell([], ["B", "B"], ["B", "B", "B?"])
def advantages(_, state, x):
    (advantage, next_value), (reward, value, done) = state, x
    advantage = reward + 0.99 * next_value * (1 - done) - value + 0.99 * 0.95 * (1 - done) * advantage
    return [advantage, value.astype(next_value.dtype)], advantage


@cell(["H 3"], ["B H 3"], ["B H", "B 3", "B 3"])
def state_space(w, state, x):
    h = jnp.exp(-(w[0] ** 2) * sigmoid(x[0])[..., None]) * state[0] + x[0][..., None] * x[1][:, None]
    return [h], (h * x[2][:, None]).sum(-1)


# One product.


@cell(["H 4H", "4H", "3 H", "B H"], ["B H", "B H"], ["B 4H"])
def peephole_lstm_with_dropout(w, state, x):
    h, c = state
    i, f, g, o = jnp.split(x[0] + dot(h * (w[3] > 0) * 2, w[0]) + w[1], 4, -1)
    c = sigmoid(f + w[2][1] * c) * c + sigmoid(i + w[2][0] * c) * jnp.tanh(g)
    h = sigmoid(o + w[2][2] * c) * jnp.tanh(c)
    return [h, c], h


@cell(["H 3H", "B H"], ["B H"], ["B 3H", "B?"])
def gru_with_resets(w, state, x):
    h = jnp.where(x[1][:, None], w[1], state[0])
    p, q = jnp.split(x[0], 3, -1), jnp.split(dot(h, w[0]), 3, -1)
    z = sigmoid(p[1] + q[1])
    h = z * h + (1 - z) * jnp.tanh(p[2] + sigmoid(p[0] + q[0]) * q[2])
    return [h], h


@cell(["H H", "H H"], ["B H"], ["B 2H", "B"])
def mgu(w, state, x):
    h = clip_gradient(state[0] * sigmoid(x[1])[:, None])
    p = x[0].reshape(len(h), 2, -1)
    f = sigmoid(p[:, 0] + dot(h, w[0]))
    h = (1 - f) * h + f * jnp.tanh(p[:, 1] + f * dot(h, w[1]))
    return [h], h


@cell(["H 2H"], ["B H"], ["B 2H"])
def li_gru(w, state, x):
    gates = x[0] + dot(state[0], w[0])
    z = sigmoid(gates[:, ::2])
    h = z * state[0] + (1 - z) * jax.nn.relu(gates[:, 1::2])
    return [h], h


@cell(["3H H", ""], ["B H", "B H"], ["B H"])
def co_rnn(w, state, x):
    (y, z), dt = state, sigmoid(w[1])
    z = z + dt * (jnp.tanh(dot(jnp.concatenate([x[0], y, z], -1), w[0])) - 2 * y - 1.5 * z)
    return [y + dt * z, z], y + dt * z


@cell(["2H 2H"], ["B 2H"], ["B H"])
def joined_states(w, state, x):
    y, z = jnp.split(jnp.tanh(dot(state[0], w[0])), 2, -1)
    return [jnp.concatenate([y + x[0], z * state[0][:, : y.shape[1]]], -1)], z


@cell(["H H", "H"], ["B H", "B H"], ["B H"])
def recurrent_lif(w, state, x):
    v, a = state
    s = spike(v - 0.5 - 0.2 * a)
    return [sigmoid(w[1]) * v + x[0] + dot(s, w[0]) - s, 0.95 * a + s], s


@cell(["H H"], ["B H"], ["B H"])
def boolean_spikes(w, state, x):
    v = 0.9 * state[0] + x[0] + (state[0] > 0.5) @ w[0]
    return [v], v


@cell(["3 H 4H", "4 3 H"], ["B 3H"] * 4, ["B 12H"])
def slstm(w, state, x):
    h, c, n, m = (part.reshape(len(part), 3, -1) for part in state)
    recurrent = jnp.einsum("bnh,nhk->bnk", h.astype(w[0].dtype), w[0], preferred_element_type=h.dtype)
    gates = x[0].reshape(len(h), 4, 3, -1) + w[1] + recurrent.reshape(len(h), 3, 4, -1).swapaxes(1, 2)
    i, f, z, o = jnp.unstack(gates, axis=1)
    kept = jax.nn.log_sigmoid(f) + m
    m = jnp.maximum(kept, i)
    i, f = jnp.exp(i - m), jnp.exp(kept - m)
    c, n = f * c + i * jnp.tanh(z), f * jnp.abs(n) + i
    state = [part.reshape(len(h), -1) for part in (sigmoid(o) * c / n, c, n, m)]
    return state, state[0]


# Norms.


@cell(["H 4H", "4H", "H"], ["B H", "B H"], ["B 4H"])
def norm_lstm(w, state, x):
    """With a larger gain, the steps amplify rounding until it hides faults."""
    o, c = lstm_update(x[0] + norm(dot(state[0], w[0]), w[1] / 2), state[1])
    h = o * jnp.tanh(norm(c, w[2]))
    return [h, c], h


@cell(["H 3H"], ["B H"], ["B 3H"])
def norm_gru(w, state, x):
    p, q = jnp.split(x[0], 3, -1), [norm(part) for part in jnp.split(dot(state[0], w[0]), 3, -1)]
    z = sigmoid(p[1] + q[1])
    h = z * state[0] + (1 - z) * jnp.tanh(p[2] + sigmoid(p[0] + q[0]) * q[2])
    return [h], h


@cell(["H 2H"], ["B H"], ["B 2H"])
def sli_gru(w, state, x):
    z, n = jnp.split(x[0] + norm(dot(state[0], w[0])), 2, -1)
    h = sigmoid(z) * state[0] + (1 - sigmoid(z)) * jax.nn.relu(n)
    return [h], h


@cell(["2H 3H", "3H"], ["B H"], ["B H"])
def dreamer_gru(w, state, x):
    r, n, z = jnp.split(norm(dot(jnp.concatenate([x[0], state[0]], -1), w[0]), w[1]), 3, -1)
    h = sigmoid(z - 1) * jnp.tanh(sigmoid(r) * n) + (1 - sigmoid(z - 1)) * state[0]
    return [h], h


@cell(["2 H H"], ["B 2 H"], ["B 2 H"])
def norm_before_heads(w, state, x):
    h = state[0] * jax.lax.rsqrt(jnp.square(state[0]).mean(-1, keepdims=True) + 1e-3)
    h = jnp.tanh(x[0] + jnp.einsum("bnh,nhk->bnk", h.astype(w[0].dtype), w[0], preferred_element_type=h.dtype)) + h / 4
    return [h], h.mean(-1)


@cell([], ["B H"], ["B H"])
def norm_alone(_, state, x):
    h = norm(state[0] + x[0])
    return [h], h


# Two products.


@cell(["H 2H", "H H"], ["B H"], ["B 3H"])
def reset_first_gru(w, state, x):
    (h,), hidden = state, len(w[0])
    r, z = jnp.split(sigmoid(x[0][:, : 2 * hidden] + dot(h, w[0])), 2, -1)
    h = z * h + (1 - z) * jnp.tanh(x[0][:, 2 * hidden :] + dot(r * h, w[1]))
    return [h], h


@cell(["P 4H", "H P"], ["B P", "B H"], ["B 4H"])
def projected_lstm(w, state, x):
    o, c = lstm_update(x[0] + dot(state[0], w[0]), state[1])
    h = dot(o * jnp.tanh(c), w[1])
    return [h, c], h


@cell(["H 3H", "H H"], ["B H", "B H"], ["B 4H"])
def lem(w, state, x):
    (y, z), p, q = state, jnp.split(x[0], 4, -1), jnp.split(dot(state[0], w[0]), 3, -1)
    slow, fast = sigmoid(p[0] + q[0]), sigmoid(p[1] + q[1])
    z = (1 - slow) * z + slow * jnp.tanh(p[2] + q[2])
    y = (1 - fast) * y + fast * jnp.tanh(p[3] + dot(z, w[1]))
    return [y, z], y


@cell(["H P", "P 4H", "P"], ["B H"], ["B P", "B"])
def cfc(w, state, x):
    backbone = jax.nn.silu(norm(x[0] + dot(state[0], w[0]), w[2]) * x[1][:, None])
    first, second, a, b = jnp.split(dot(backbone, w[1]), 4, -1)
    share = sigmoid(a * x[1][:, None] + b)
    h = jnp.tanh(first) * (1 - share) + share * jnp.tanh(second)
    return [h], h
