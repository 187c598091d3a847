"""Repeatability under load, memory, and arrays past 2³¹ elements. Run with `-m stress`, on a GPU with 60 GiB free."""

import contextlib
import functools
import gc
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import TOLERANCE, assert_close, rnn_weights
from stress_programs import PROGRAMS, checksums, compiled

import jaxgrad as jg
from jaxgrad.reference.dropout import make_noise, philox

pytestmark = [pytest.mark.stress, pytest.mark.gpu]

RUNS = 1000
LOAD = """
import time, jax
x, end = jax.numpy.ones((2048, 2048)), time.time() + 120
print((x @ x)[0, 0], flush=True)
while time.time() < end:
    (x @ x).block_until_ready()
"""


@contextlib.contextmanager
def another_process_on_the_gpu():
    with subprocess.Popen([sys.executable, "-c", LOAD], stdout=subprocess.PIPE) as load:
        try:
            assert load.stdout.readline()
            yield
            assert load.poll() is None
        finally:
            load.kill()


def test_the_programs_launch_every_kernel(tmp_path):
    """Sizes pick the kernel, so tuning can move a program off the one that it was written for."""
    sources = "".join(path.read_text() for path in (Path(__file__).parents[1] / "src").rglob("*.cu*"))
    kernels = set(re.findall(r"__global__[^{]*?void (\w+)\(", sources))
    calls = [compiled(name) for name in PROGRAMS]
    jax.block_until_ready([call() for call in calls])  # compiling under the profiler is slow
    with jax.profiler.trace(tmp_path):
        jax.block_until_ready([call() for call in calls])
    planes = jax.profiler.ProfileData.from_file(str(next(tmp_path.rglob("*.xplane.pb")))).planes
    names = [event.name for plane in planes if "GPU" in plane.name for line in plane.lines for event in line.events]
    launched = set(re.findall(r"jaxgrad::(?:\w+::|\(anonymous namespace\)::)+(\w+)[<(]", "\n".join(names)))
    assert kernels - launched == {"whole_processor"}  # which only serves a query of occupancy


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_bits_repeat_also_in_memory_that_held_nan(name):
    first = checksums(name, 1)
    jax.block_until_ready([jnp.full(1 << 20, jnp.nan) for _ in range(100)])
    assert checksums(name, RUNS) == first


def test_threads_and_another_process_share_the_gpu():
    names = list(PROGRAMS)[:7] * 2
    alone = [checksums(name, 1) for name in names]
    with another_process_on_the_gpu(), ThreadPoolExecutor(len(names)) as pool:
        assert list(pool.map(functools.partial(checksums, runs=50), names)) == alone


def test_steps_in_stages_repeat_beside_another_process():
    names = [name for name in PROGRAMS if name.startswith("scan with")]
    alone = [checksums(name, 1) for name in names]
    with another_process_on_the_gpu():
        assert [checksums(name, RUNS) for name in names] == alone


@pytest.mark.parametrize("scheduling", ["SERIALIZE", "CONCURRENT"])
def test_a_command_buffer_replays_two_persistent_kernels(scheduling):
    f, (x, *rest) = PROGRAMS["lstm grid"]()
    options = {"xla_gpu_graph_min_graph_size": 1, "xla_gpu_command_buffer_scheduling_mode": scheduling}
    both = jax.jit(lambda x, rest: [f(x, *rest)[0], f(-x, *rest)[0]], compiler_options=options)
    want = [f(x, *rest)[0], f(-x, *rest)[0]]
    for _ in range(20):
        assert_close(both(x, rest), want, 0)


def test_calls_grow_no_memory():
    def in_use_after(calls):
        for _ in range(calls // 100):
            for name in ("lstm grid", "graph_attention", "banded conv", "dropout"):
                checksums(name, 25)
        time.sleep(0.2)  # the runtime lets go of the last call's buffers on another thread
        gc.collect()
        with open("/proc/self/statm") as statm:
            return jax.devices()[0].memory_stats()["bytes_in_use"], int(statm.read().split()[1]) * 4096

    # Under plain JAX too, the process grows by a few MiB in some rounds. A leak would show in all.
    growth = np.diff([in_use_after(calls) for calls in (1000, *[10_000] * 6)], axis=0)
    assert growth[:, 0].max() <= 0
    assert growth[:, 1].min() < 1 << 20


def test_running_out_of_memory_raises_and_the_next_call_works():
    before, weights = checksums("lstm cluster", 1), rnn_weights(np.random.default_rng(0), "lstm", 1, 64)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="RESOURCE_EXHAUSTED"):
        jax.block_until_ready(jg.lstm(jnp.ones((1 << 15, 1 << 14, 1)), weights))
    assert checksums("lstm cluster", 1) == before


def large_lstm(x):
    return jg.lstm(x, rnn_weights(np.random.default_rng(0), "lstm", 128, 128, "bfloat16"))[0]


def large_graph(x):
    pairs = jnp.arange(len(x) * 128)
    return jg.send_u_recv(jg.Graph.from_edges(pairs ^ 1, pairs, len(pairs)), x.reshape(-1, 128)).reshape(x.shape)


def large_conv(x, taps):
    return jg.dynamic_conv(x, x.reshape(*x.shape[:2], 2, 64)[..., :taps])


@pytest.mark.parametrize(
    ("f", "items"),
    [
        (large_lstm, 33_000),
        (large_graph, 132_000),
        *((functools.partial(large_conv, taps=k), 132_000) for k in (5, 40)),
    ],
)
def test_past_two_billion_elements(f, items):
    """The last items must get what they get alone. The LSTM's large arrays are its gates."""

    @functools.partial(jax.jit, static_argnums=0)
    def last_two(count):
        ids = jnp.arange(items - count, items)[:, None, None] % 251
        x = jnp.sin(ids + jnp.arange(128.0 * 128).reshape(128, 128)).astype("bfloat16")
        y, pullback = jax.vjp(f, x)
        return y[-2:], pullback(x)[0][-2:]

    assert_close(last_two(items), last_two(2), TOLERANCE["bfloat16"])


def test_dropout_past_two_billion_elements():
    rows, key = (1 << 22) + 8, jax.random.key(0)
    kept = jax.jit(lambda: jg.dropout(jnp.ones((rows, 1024), "bfloat16"), 0.5, key)[-1] != 0)()
    blocks = (rows - 1) * 256 + jnp.arange(256, dtype="uint32")
    seed = make_noise(key, 0.5, "float32").seed
    bits = jnp.stack(philox(seed[:2], (blocks, *[0 * blocks] * 3)), axis=-1).ravel()
    np.testing.assert_array_equal(kept, bits >> 1 >= seed[2])
