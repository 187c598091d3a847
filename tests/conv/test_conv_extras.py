"""Packed sequences, the bias, activation and residual, and filters from a basis, each against its definition."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_finite, assert_identical, assert_matches_reference, normal, pull_back

import jaxgrad as jg

either = pytest.mark.parametrize("implementation", ["kernel", "reference"])
kinds = pytest.mark.parametrize("kind", ["dynamic", "lightweight", "basis"])
STARTS = [0, 1, 3, 31, 33, 40]  # of the packed sequences, and their end
RESETS = np.isin(np.arange(STARTS[-1]), STARTS)


def make(kind, taps, batch=(2,), steps=STARTS[-1], heads=3, depth=8):
    """The arrays with a row for each step, and the others."""
    rng = np.random.default_rng(0)
    rows, shared = {"x": normal(rng, *batch, steps, heads * depth)}, {"bias": normal(rng, heads * depth)}
    if kind == "lightweight":
        return rows, shared | {"weights": normal(rng, heads, taps)}
    if kind == "dynamic":
        return rows | {"weights": normal(rng, *batch, steps, heads, taps)}, shared
    return rows | {"weights": normal(rng, *batch, steps, 5)}, shared | {"basis": normal(rng, 5, heads, taps) / 2}


def run(rows, shared, **options):
    op = jg.lightweight_conv if "weights" in shared else jg.dynamic_conv
    return op(**rows, **shared, **{"activation": "silu", "residual": True} | options)


def cut(rows, start, stop):
    return {name: x[:, start:stop] for name, x in rows.items()}


@kinds
@pytest.mark.parametrize(("taps", "padding"), [(4, 0), (4, 1), (4, 2), (4, 3), (2, 1), (9, 5)])
def test_packed_sequences_give_what_each_gives_alone(kind, taps, padding):
    options = {"padding": padding, "renormalize": padding % 2 == 1, "softmax": padding != 2}

    def alone(rows, shared):
        pieces = (cut(rows, *ends) for ends in itertools.pairwise(STARTS))
        return jnp.concatenate([run(piece, shared, **options, implementation="kernel") for piece in pieces], 1)

    packed = assert_matches_reference(functools.partial(run, resets=RESETS, **options), make(kind, taps))
    assert_close(packed, pull_back(alone, make(kind, taps)))


@either
@kinds
@pytest.mark.parametrize(("taps", "depth", "renormalize"), [(4, 1, False), (3, 8, True), (9, 8, False)])
def test_nan_stays_in_its_packed_sequence(implementation, kind, taps, depth, renormalize):
    rows, shared = make(kind, taps, depth=depth)
    spoilt, d_y = np.searchsorted(STARTS, np.arange(STARTS[-1]), "right") % 2 == 0, rows["x"].copy()
    op = functools.partial(run, resets=RESETS, padding=1, renormalize=renormalize, implementation=implementation)

    def others():
        y, (d_rows, _) = pull_back(op, (rows, shared), d_y)
        return jax.tree.map(lambda x: np.asarray(x)[:, ~spoilt], (y, d_rows))

    want = others()
    for array in (d_y, *rows.values()):
        array[:, spoilt] = np.nan
    assert_identical(others(), want)


@kinds
@pytest.mark.parametrize("taps", [4, 9])
def test_padding_is_never_read(kind, taps):
    (rows, shared), lengths = make(kind, taps, batch=(3,)), np.array([5, 0, 40])
    dead, d_y = np.arange(40) >= lengths[:, None], rows["x"].copy()
    for array in (d_y, *rows.values()):
        array[dead] = np.nan
    op = functools.partial(run, padding="same", lengths=lengths, resets=RESETS)
    y, (d_rows, _) = got = assert_matches_reference(op, (rows, shared), "float32", d_y)
    assert_finite(got)
    assert not any(np.asarray(array)[dead].any() for array in (y, *d_rows.values()))


@either
@kinds
def test_the_formula(implementation, kind):
    options = {"dropout_rate": 0.3, "key": jax.random.key(0), "implementation": implementation}

    def by_parts(rows, shared):
        x, weights = rows["x"], (rows | shared)["weights"]
        filters = jnp.einsum("btr,rhk->bthk", weights, shared["basis"]) if kind == "basis" else weights
        op = jg.lightweight_conv if kind == "lightweight" else jg.dynamic_conv
        return jax.nn.silu(op(x, filters, **options) + shared["bias"]) + x

    assert_close(pull_back(functools.partial(run, **options), make(kind, 4)), pull_back(by_parts, make(kind, 4)))


@either
@kinds
@pytest.mark.parametrize("taps", [4, 6])
def test_streaming(implementation, kind, taps):
    op, past = functools.partial(run, renormalize=True, implementation=implementation), taps - 1

    def chunked(rows, shared):
        padded, pieces = jnp.pad(rows["x"], ((0, 0), (past, 0), (0, 0))), []
        for start, stop in itertools.pairwise([0, 2, 3, 32, 40]):
            real = start - max((first for first in STARTS if first < start), default=0)
            history = {"history": padded[:, start : start + past], "history_lengths": real}
            pieces.append(op(cut(rows, start, stop), shared, resets=RESETS[start:stop], **history))
        return jnp.concatenate(pieces, axis=1)

    assert_close(
        pull_back(chunked, make(kind, taps)), pull_back(functools.partial(op, resets=RESETS), make(kind, taps))
    )


@kinds
@pytest.mark.parametrize(("batch", "steps"), [((0,), 4), ((2,), 0)])
def test_empty_axes(kind, batch, steps):
    assert_matches_reference(functools.partial(run, resets=np.ones(steps)), make(kind, 3, batch, steps))


def test_a_basis_of_no_rank_gives_even_filters():
    x = make("basis", 3)[0]["x"]
    got = jg.dynamic_conv(x, x[..., :0], basis=np.ones((0, 2, 3), np.float32), implementation="kernel")
    assert_close(got, jg.lightweight_conv(x, np.zeros((2, 3), np.float32)))


@pytest.mark.parametrize("softmax", [False, True])
@pytest.mark.parametrize(
    ("dtype", "rank", "heads", "depth", "taps"),
    [("bfloat16", 16, 260, 1, 4), ("float32", 16, 132, 1, 4), ("float32", 3, 7, 20, 3), ("float16", 9, 6, 2, 2)],
)
def test_a_basis_over_several_blocks(dtype, rank, heads, depth, taps, softmax):
    rng, steps = np.random.default_rng(0), 150
    rows = {"x": normal(rng, 2, steps, heads * depth, dtype=dtype), "weights": normal(rng, 2, steps, rank, dtype=dtype)}
    shared = {"basis": normal(rng, rank, heads, taps, dtype=dtype, scale=rank**-0.5)}
    options = {"softmax": softmax, "lengths": np.array([150, 97]), "resets": rng.random(steps) < 0.1}
    assert_matches_reference(functools.partial(run, **options), (rows, shared), dtype)


@pytest.mark.parametrize(("kind", "depth"), [("lightweight", 1), ("dynamic", 16), ("basis", 1)])
@pytest.mark.gpu
def test_the_longest_runs(kind, depth):
    arguments = make(kind, 4, batch=(33,), steps=2100, heads=1024 // depth, depth=depth)
    assert_matches_reference(functools.partial(run, softmax=False, resets=np.arange(2100) % 300 == 0), arguments)


@pytest.mark.parametrize(("kind", "depth"), [("lightweight", 1), ("dynamic", 1), ("dynamic", 16), ("basis", 1)])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("bfloat16", {"softmax": False}),
        ("bfloat16", {"activation": None, "dropout_rate": 0.2, "key": np.zeros(2, np.uint32)}),
        ("float32", {"softmax": False, "activation": None, "residual": False, "padding": 1}),
        ("float32", {"padding": 2, "renormalize": True}),
    ],
)
def test_long_stretches_between_cuts(kind, depth, dtype, options):
    """A GPU takes such steps on a path of their own, in each block that has all its channels."""
    arguments = jax.tree.map(lambda x: x.astype(dtype), make(kind, 4, steps=330, heads=272 // depth, depth=depth))
    controls = {"resets": np.arange(330) == 101, "lengths": np.array([330, 250])}
    assert_matches_reference(functools.partial(run, **controls, **options), arguments, dtype)


def test_filters_from_a_basis_are_not_stored():
    rows, shared = make("basis", 4, steps=1024, heads=64, depth=1)
    step = jax.jit(jax.grad(lambda *arguments: run(*arguments, implementation="kernel").sum(), (0, 1)))
    # The cotangent takes as much as x, and the filters would take four times that.
    assert step.lower(rows, shared).compile().memory_analysis().temp_size_in_bytes < 1.5 * rows["x"].nbytes
