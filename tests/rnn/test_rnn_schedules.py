"""Each CUDA schedule against the reference."""

import functools

import jax
import numpy as np
import pytest
from helpers import RNN_OPS, assert_matches_reference, forced, rnn_arguments

from jaxgrad._ffi.devices import gpu_limits

pytestmark = pytest.mark.gpu

# (batch, hidden), for one block and for many, one slice and several, whole and ragged.
ODD_SIZES = [(1, 1), (3, 37), (21, 100), (77, 203), (299, 130), (11, 251), (1101, 45)]
# For each capacity of a lone block, full and not, and each width of a slice.
SMALL_SIZES = [(1, 1), (3, 37), (21, 32), (203, 64), (1101, 20), (531, 45), (5, 128), (299, 100), (531, 65)]
BENCHMARK_SIZES = [(32, 128), (16, 256), (64, 512), (16, 768), (32, 1024), (64, 1350), (512, 256)]
KINDS = ["bfloat16", "float16", "tf32", "float32"]
STEPS = 37  # over twice round the grid's ring


def check(cell, schedule, kind, batch, hidden, steps, **options):
    dtype = "float32" if kind == "tf32" else kind
    x, weights, *rest = rnn_arguments(cell, (batch,), steps, hidden, dtype)
    if kind not in ("float32", "float64") or batch * hidden > 2000:
        # Rounding flips an event or a slope near its kink, so these cases keep every unit far from it.
        sides = np.where(np.arange(hidden) % 3, 1, -1).astype(x.dtype)
        if cell == "relu":
            weights = weights._replace(bias=sides * x.dtype.type(12), recurrent_kernel=weights.recurrent_kernel / 16)
        if cell == "egru":
            rest[0], options["support"] = sides * x.dtype.type(4), 0.1
            weights = weights._replace(recurrent_kernel=weights.recurrent_kernel / 16)
    precision = "default" if kind == "tf32" else "highest"
    with forced(schedule), jax.default_matmul_precision(precision), jax.enable_x64(kind == "float64"):
        assert_matches_reference(functools.partial(RNN_OPS[cell], **options), (x, weights, *rest), kind)


@pytest.mark.parametrize("cell", RNN_OPS)
@pytest.mark.parametrize(
    ("schedule", "kind"),
    [(schedule, kind) for schedule in ("block", "cluster", "grid", "stepwise") for kind in KINDS]
    + [("stepwise", "float64")],
)
def test_odd_sizes(schedule, kind, cell):
    case = list(RNN_OPS).index(cell) + 2 * [*KINDS, "float64"].index(kind)
    sizes = SMALL_SIZES if schedule == "block" else ODD_SIZES
    (batch, hidden), rng = sizes[case % len(sizes)], np.random.default_rng(case)
    if (schedule, kind, cell) == ("block", "float32", "lstm") and not gpu_limits()[0].moves_registers:
        hidden = min(hidden, 61)  # wider weights fit one block only with the movers' registers
    options = {"lengths": rng.integers(5, STEPS + 4, batch), "resets": rng.random((batch, STEPS)) < 0.1}
    check(cell, schedule, kind, batch, hidden, STEPS, reverse=case % 3 == 0, zoneout_mask=0.9, **options)


@pytest.mark.parametrize("schedule", ["any", "grid"])
@pytest.mark.parametrize(("cell", "kind"), [("lstm", "bfloat16"), ("gru", "tf32"), ("lstm", "tf32")])
@pytest.mark.parametrize(("batch", "hidden"), BENCHMARK_SIZES)
def test_benchmark_sizes(batch, hidden, cell, kind, schedule):
    if schedule == "grid" and (hidden > 512 or not any(gpu_limits()[0].clusters)):
        pytest.skip("the default covers it")
    check(cell, schedule, kind, batch, hidden, STEPS)


def test_a_layer_too_large_for_the_chip():
    check("tanh", "any", "bfloat16", 3, 6000, steps=3)
    with pytest.raises(ValueError, match="grid schedule does not fit"):
        check("tanh", "grid", "bfloat16", 3, 6000, steps=3)


@pytest.mark.parametrize("kind", ["tf32", "float32"])
@pytest.mark.parametrize(("cell", "hidden"), [("gru", 128), ("gru", 90), ("lstm", 40)])
def test_a_block_of_wide_weights(cell, hidden, kind):
    check(cell, "block", kind, 7, hidden, STEPS)


@pytest.mark.parametrize("steps", [1, 2, 3, 8])
def test_a_block_with_fewer_steps_than_it_loads_ahead(steps):
    check("lstm", "block", "float32", 6, 24, steps, resets=np.arange(steps) == 1)


@pytest.mark.parametrize("schedule", ["block", "cluster", "grid"])
def test_a_nan_that_looks_like_an_empty_mailbox_does_not_hang(schedule):
    x, weights, state = rnn_arguments("gru", (3,), 12, 40)
    state[1, 7] = np.uint32(0xFFFFFFFF).view(np.float32)
    with forced(schedule):
        y, _ = RNN_OPS["gru"](x, weights, state, implementation="kernel")
    np.testing.assert_array_equal(np.isnan(y).any(axis=(1, 2)), [False, True, False])
