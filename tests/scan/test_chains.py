"""Steps that are fused as several loops in turn."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compare import assert_like_lax_scan, kernels
from helpers import assert_close, normal, pull_back
from steps import clip_gradient

import jaxgrad as jg
from jaxgrad._compiler import chunks

RNG = np.random.default_rng(0)
W, H, XS = normal(RNG, 3, 2, 20, 20, scale=0.2), normal(RNG, 3, 18, 20), normal(RNG, 11, 18, 20)


def stack(w, h, xs, implementation="kernel", **options):
    def step(states, x):
        new = []
        for (u, v), h in zip(w, states, strict=True):
            new.append(x := jnp.tanh(x @ u + h @ v))
        return new, x

    return jg.scan(step, list(h), xs, implementation=implementation, **options)


def loops(f, *arguments):
    """On the CPU, each has more than one call."""
    return kernels(f, *arguments) / kernels(stack, W[:1], H[:1], XS)


@pytest.mark.parametrize(("layers", "reverse"), [(2, False), (3, True)])
def test_each_layer_of_a_stack_has_a_loop(layers, reverse):
    run, arguments = functools.partial(stack, reverse=reverse), (W[:layers], H[:layers], XS)
    assert [entry.fused for entry in jg.explain_scans(run, *arguments)] == [True]
    assert loops(run, *arguments) == layers
    assert_like_lax_scan(run, arguments)


def test_states_that_fit_one_pass_stay_in_one_kernel():
    def run(xs):
        return jg.scan(lambda s, x: ((s[0] / 2 + x, s[1] / 2 + s[0]), s[1]), (H[0], H[1]), xs, implementation="kernel")

    assert kernels(run, XS) == 1


def test_a_loss_and_the_last_prediction_in_the_carry():
    labels = RNG.integers(0, 20, (11, 18, 1))

    def run(w, h, xs, implementation):
        def step(carry, x):
            h = jnp.tanh(carry["h"] @ w[0] + x[0])
            scores = jax.nn.log_softmax(h @ w[1])
            return {"h": h, "loss": carry["loss"] - jnp.take_along_axis(scores, x[1], 1).mean(), "scores": scores}, None

        return jg.scan(step, {"h": h, "loss": 0.0, "scores": h}, (xs, labels), implementation=implementation)[0]

    assert_like_lax_scan(run, (W[0], H[0], XS))


def test_layers_share_a_key_a_counter_and_a_custom_rule():
    def run(w, h, xs, implementation):
        def step(carry, x):
            (low, high), key, index = carry
            key, own = jax.random.split(key)
            x, kept = clip_gradient(x), jax.random.bernoulli(own, 0.8, x.shape)
            low = clip_gradient(jnp.tanh(x + (kept * low) @ w[0, 0]))
            high = jnp.tanh(x + (kept * low) @ w[1, 0] + high @ w[1, 1] + jnp.cos(index))
            return ((low, high), key, index + 1), (low, high, x, w[0, 0, 0])

        (states, key, index), ys = jg.scan(step, (tuple(h), jax.random.key(0), 0), xs, implementation=implementation)
        return states, jax.random.uniform(key) + index, ys

    assert loops(functools.partial(run, implementation="kernel"), W, H[:2], XS) == 2
    assert_like_lax_scan(run, (W, H[:2], XS))


@pytest.mark.parametrize("reverse", [False, True])
def test_what_is_passed_on_goes_by_chunks_if_it_is_large(reverse, monkeypatch):
    monkeypatch.setattr(chunks, "_CHUNK_BYTES", 1 << 15)
    xs = normal(RNG, 1003)

    def run(w, h, xs, implementation):
        def step(carry, x):
            h = jnp.tanh(carry[0] @ w + x)
            return (h, carry[1] + h.max() / 1000), None

        return jg.scan(step, (h, 0.0), xs, reverse=reverse, implementation=implementation)[0]

    assert_like_lax_scan(run, (W[0, 0], H[0], xs))
    lower = functools.partial(jax.jit(functools.partial(run, implementation="kernel")).lower, W[0, 0], H[0])
    # A GPU's kernel has scratch memory, however few the steps.
    few, many = (lower(x).compile().memory_analysis().temp_size_in_bytes for x in (xs[:10], xs))
    assert many - few < len(xs) * H[0].nbytes / 4


def test_the_reason_names_the_line_in_the_layer_that_does_not_fit():
    def sort(h):
        return jnp.sort(h)

    def run(xs):
        def step(s, x):
            low = jnp.sin(jnp.sin(s[0] @ W[0, 0]) @ W[0, 1] + x)
            return (low, sort(s[1] + low)), None

        return jax.lax.scan(step, (H[0], H[1]), xs)

    (entry,) = jg.explain_scans(run, XS)
    assert entry.reason.startswith(f"`sort` at {__file__}:{sort.__code__.co_firstlineno + 1} ")


TRANSFORMS = {
    "vmap over sequences": lambda f: jax.vmap(f, (None, 1, 1)),
    "vmap over weights": lambda f: lambda w, h, xs: jax.vmap(f, (0, None, None))(jnp.stack([w, -w]), h, xs),
    "checkpoint": jax.checkpoint,
    "grad": lambda f: jax.grad(lambda *arguments: f(*arguments)[1].sum() / 100),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(name):
    fused, plain = (TRANSFORMS[name](functools.partial(stack, implementation=i)) for i in ("kernel", "reference"))
    assert_close(pull_back(fused, (W[:2], H[:2], XS)), pull_back(plain, (W[:2], H[:2], XS)))


@pytest.mark.cpu
@pytest.mark.parametrize("is_manual", [False, True])
def test_a_sharded_batch(is_manual):
    mesh, rows = jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,)), jax.P(None, "x")
    want = pull_back(lambda *arguments: stack(*arguments, "reference")[1], (W[:2], H[:2], XS))

    def run(*arguments):
        return stack(*arguments)[1]

    with jax.set_mesh(mesh):
        arguments = jax.device_put((W[:2], H[:2], XS), (jax.P(), rows, rows))
        assert_close(pull_back(jax.shard_map(run, out_specs=rows) if is_manual else run, arguments), want)
