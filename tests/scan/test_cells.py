"""Cells of every kind, at odd sizes, in each type and schedule."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compare import SCHEDULES, assert_compiles_for_cuda, assert_like_lax_scan, check_cell, program
from helpers import assert_close, assert_identical, forced, normal, pull_back
from steps import CELLS, make, norm

import jaxgrad as jg
from jaxgrad._compiler.nodes import ARITHMETIC, DECISIONS

NAMES = list(CELLS)
WITH_PRODUCTS = [name for name in NAMES[NAMES.index("peephole_lstm_with_dropout") :] if name != "norm_alone"]
# In 16 bits, rounding would flip the others' spikes and slopes.
SMOOTH = [
    "min_gru",
    "sru",
    "gru_with_resets",
    "peephole_lstm_with_dropout",
    "norm_lstm",
    "reset_first_gru",
    "projected_lstm",
]
# (batch, hidden), for one slice and several, whole and ragged.
ODD_SIZES = [(3, 37), (21, 100), (77, 70), (150, 45), (11, 131)]


@pytest.mark.parametrize("name", NAMES)
def test_cell(name):
    check_cell(name, reverse=NAMES.index(name) % 2 == 1)


@pytest.mark.cpu
@pytest.mark.parametrize("name", NAMES)
def test_cell_compiles_for_cuda(name):
    step, weights, states, xs = make(name)
    run, floats = program(step, xs)
    assert_compiles_for_cuda(lambda *arguments: run(*arguments[0], "kernel"), ((weights, states, floats),))


@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.parametrize("kind", ["bfloat16", "float16", "float64", pytest.param("tf32", marks=pytest.mark.gpu)])
def test_types(name, kind):
    check_cell(name, kind, hidden=34)


@pytest.mark.parametrize("name", ["ind_rnn", "gru_with_resets", "slstm", "reset_first_gru"])
@pytest.mark.parametrize("sizes", [{"steps": 1}, {"batch": 1}, {"hidden": 1}, {"hidden": 2, "batch": 1}])
def test_sizes_of_one(name, sizes):
    check_cell(name, **sizes)


@pytest.mark.gpu
@pytest.mark.parametrize("name", WITH_PRODUCTS)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_schedules(name, schedule):
    case = NAMES.index(name) + len(schedule)
    batch, hidden = ODD_SIZES[case % len(ODD_SIZES)]
    if schedule == "cluster":  # under "highest" it takes operands up to 256 wide, and some here are 2H
        hidden = min(hidden, 127)
    with forced(schedule):  # 19 steps go once round the grid's ring
        check_cell(name, reverse=case % 2 == 0, steps=19, batch=batch, hidden=hidden)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", [name for name in WITH_PRODUCTS if "norm" not in CELLS[name][0].__code__.co_names and "norm" not in name]
)
def test_a_lone_block(name):
    case = NAMES.index(name)
    batch, hidden = [(3, 13), (531, 21), (203, 29)][case % 3]
    with forced("block"):
        check_cell(name, reverse=case % 2 == 0, steps=19, batch=batch, hidden=hidden)


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [75, 128])
def test_a_lone_block_with_two_units_a_thread(hidden):
    with forced("block"):
        check_cell("gru_with_resets", "bfloat16", steps=19, batch=7, hidden=hidden)


@pytest.mark.gpu
@pytest.mark.parametrize(("steps", "batch", "hidden"), [(101, 3, 37), (35, 600, 514)])
@pytest.mark.parametrize("name", ["min_gru", "rg_lru"])
def test_steps_that_are_loaded_ahead(name, steps, batch, hidden):
    check_cell(name, "bfloat16" if name == "min_gru" else "float32", steps=steps, batch=batch, hidden=hidden)


@pytest.mark.parametrize("name", ["gru_with_resets", "norm_lstm", "projected_lstm"])
def test_nan_stays_in_its_sequence(name):
    step, weights, states, xs = make(name, batch=9)
    xs[0][2, 4, 7] = np.nan
    run, floats = program(step, xs)
    (_, ys), (_, _, (d_x, *_)) = pull_back(functools.partial(run, implementation="kernel"), (weights, states, floats))
    for array in (ys, d_x):
        assert np.isnan(array).any(axis=(0, 2)).tolist() == [i == 4 for i in range(9)]


def test_units_of_padding_reach_nothing():
    """They start from zero, where this step gives NaN."""
    _, (w,), (h,), (x,) = make("li_gru")

    def run(w, h, x, implementation):
        def step(h, x):
            h = 1.5 + jnp.tanh(x @ w + norm((h / h**2) @ w) / h)
            return h, h

        return jg.scan(step, h, x, implementation=implementation)

    assert_like_lax_scan(run, (w[:, :19], 1 + h**2, x[..., :19]))


def test_nothing_comes_back_from_beyond_the_last_step():
    """The last state is 0, where the square root of a further step would have no slope."""
    _, (w,), (h,), (x,) = make("li_gru")
    x = np.where(np.arange(5)[:, None, None] == 4, 0, 1 + x[..., :19] ** 2).astype(np.float32)

    def run(w, h, x, implementation):
        return jg.scan(lambda h, x: (x * jax.nn.sigmoid(h**0.5 @ w), h), h, x, implementation=implementation)

    assert_like_lax_scan(run, (w[:, :19], 1 + h**2, x))


@pytest.mark.parametrize("kind", ["float32", "float64"])
def test_every_operation(kind):
    """On numbers in (0, 1), and with the special ones as literals."""
    names = sorted({*ARITHMETIC, *DECISIONS} - {"select", "clamp", "round_to_even"})

    def step(h, x):
        def apply(name):
            operands = (x, h) if "{1}" in (ARITHMETIC | DECISIONS)[name] else (1 + h * x if name == "acosh" else h * x,)
            return getattr(jax.lax, name)(*operands).astype(x.dtype)

        special = (
            jnp.where(h == np.inf, np.nan, jnp.maximum(h, -np.inf)) + jnp.round(3 * h) + jax.lax.clamp(x / 2, h, x)
        )
        h = jax.nn.sigmoid(sum(jnp.tanh(apply(name) / 2) for name in names) / 9 + special - 4)
        return h, h

    def run(h, xs, implementation):
        return jg.scan(step, h, xs, implementation=implementation)

    with jax.enable_x64(kind == "float64"):
        h, *xs = np.random.default_rng(0).uniform(0.1, 0.9, (4, 5, 33)).astype(kind)
        assert_like_lax_scan(run, (h, np.stack(xs)), kind)
        assert_compiles_for_cuda(functools.partial(run, implementation="kernel"), (h, np.stack(xs)))


def test_the_carry_is_rounded_at_each_step():
    x = np.full((600, 3), 1, jnp.bfloat16)
    carry, ys = jg.scan(lambda total, x: (total + x, total), x[0], x, implementation="kernel")
    assert_identical((carry, ys[-1]), (np.full(3, 256),) * 2)


def test_a_threshold_is_not_crossed_again_from_rounded_values():
    """The sum is just over 1 in the kernel, and 1 in bfloat16. Either way, the gradient follows the output."""
    x = np.full((2, 4), 2.0**-10, jnp.bfloat16)

    def step(h, x):
        return h * h, jnp.where(h + x > 1, 2 * (h + x), h + x) * h

    def run(h, x):
        return jg.scan(step, h, x, implementation="kernel")[1]

    y, (_, d_x) = pull_back(run, (np.ones(4, x.dtype), x), np.ones(x.shape))
    assert_identical(d_x, y)


def test_a_norm_of_values_far_from_zero_is_as_accurate_as_its_formula():
    step, weights, states, xs = make("norm_lstm", steps=1, hidden=200)
    states[1] = 3000 + states[1]
    xs[0][..., 200:400] = 30  # the forget gate

    def run(implementation, dtype):
        arguments = jax.tree.map(lambda x: x.astype(dtype), (weights, states, xs))
        return np.asarray(program(step, xs)[0](*arguments, implementation=implementation)[1], np.float64)

    with jax.enable_x64():
        exact = run("reference", np.float64)
    ours, theirs = (np.linalg.norm(run(name, np.float32) - exact) for name in ("kernel", "reference"))
    assert ours < 2 * theirs
    assert_close(run("kernel", np.float32), exact, 1e-3)


def test_arithmetic_on_truths():
    def run(v, xs, implementation):
        def step(v, x):
            sign = 2 * (v > 0) - 1
            level = jnp.maximum(abs(-sign - (v > 0.5)), 1)
            return v * (1 - (v > 1)) / level + x + 0.1 * sign + jnp.arctan2(-1 * (v > 9), -1.0) / 9, level / 2

        return jg.scan(step, v, xs, implementation=implementation)

    v, *xs = normal(np.random.default_rng(0), 7, 3, 19)
    assert_like_lax_scan(run, (v, np.stack(xs)))


def test_cond_and_switch_under_vmap():
    rng = np.random.default_rng(0)
    resets, modes = rng.random((3, 6)) < 0.3, rng.integers(-1, 4, (3, 6))

    def sequence(w, xs, resets, modes):
        def step(h, x):
            h = jax.lax.cond(x[1], jnp.zeros_like, lambda h: h, h)
            return jax.lax.switch(x[2], [jnp.tanh, jnp.sin, jnp.cos], h @ w + x[0]), h

        return jax.lax.scan(step, xs[0], (xs, resets, modes))

    def run(w, xs, implementation):
        return jg.fuse_scans(jax.vmap(sequence, (None, 0, 0, 0)), implementation=implementation)(w, xs, resets, modes)

    assert_like_lax_scan(run, (normal(rng, 19, 19, scale=0.2), normal(rng, 3, 6, 19)))
