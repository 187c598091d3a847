"""What `scan`, `fuse_scans` and `explain_scans` do around the kernel."""

import functools
import inspect
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compare import assert_like_lax_scan, check_cell, kernels
from helpers import assert_close, assert_identical, normal, rnn_weights

import jaxgrad as jg
from jaxgrad._compiler import binaries, chunks, scalars
from jaxgrad._ffi import library

RNG = np.random.default_rng(0)
W, H, XS = normal(RNG, 20, 20, scale=0.2), normal(RNG, 18, 20), normal(RNG, 11, 18, 20)
H100 = library.native.DeviceLimits(132, 227 << 10, [0, 0, 66, 39, 30, 22, 17, 15, 15, 9, 7, 7, 7, 7, 7, 7, 7], True)


def plain(w, h, xs, scan=jax.lax.scan):
    return scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, h, xs)[1]


@jax.custom_jvp
def softened(x):
    return jax.nn.softmax(x)


softened.defjvp(lambda primals, tangents: jax.jvp(jax.nn.softmax, primals, tangents))

UNFIT = {
    "`debug_.*` at .* has an effect": lambda h, _: jax.debug.callback(len, h) or h,
    "`while` at .* Write the inner loop out": lambda h, _: jax.lax.while_loop(lambda h: h.sum() > 1e9, jnp.sin, h),
    "`gather` at .* a product with a constant matrix": lambda h, _: h[:, np.arange(20) % 7],
    "`.*` at .* complex numbers": lambda h, _: (h * 1j).imag,
    "`cond` at .* `jnp.where`": lambda h, _: jax.lax.cond(h[0, 0] > 0, jnp.sin, jnp.cos, h),
    "`slice` at .* across single units": lambda h, _: jnp.concatenate([h[:, 1:], h[:, :1]], -1),
    "`reduce_sum` at .* across single units or sequences": lambda h, _: (h - h.mean(0)) @ W,
    "`dot_general` at .* a third product": lambda h, _: jnp.sin(jnp.sin(h @ W) @ W) @ W,
    "`dot_general` at .* changes from step to step": lambda h, x: h @ (x.T @ x),
    "`mul` at .* integer too large": lambda h, _: h + ((h > 0) + 5000) * ((h > 1) + 5000) / 1e9,
    "`softened` at .* more than single units": lambda h, _: softened(h),
}


@pytest.mark.parametrize("reason", UNFIT)
def test_a_step_that_does_not_fit(reason, gpus):
    def f(h, **options):
        return jg.scan(lambda h, x: (UNFIT[reason](h, x) + x, h), h, XS, **options)

    (entry,) = report = jg.explain_scans(f, H)
    line = inspect.getsourcelines(f)[1] + 1
    assert not entry.fused
    assert re.search(reason, entry.reason), entry.reason
    assert f" at {__file__}:" in entry.reason
    assert str(report).startswith(f"{__file__}:{line}: not fused, because")
    with pytest.raises(
        ValueError, match=f"scan: the scan at {re.escape(__file__)}:{line} cannot be fused, because {reason}"
    ):
        f(H, implementation="kernel")
    gpus(H100)
    assert_identical(jax.jvp(f, (H,), (H,)), jax.jvp(functools.partial(f, implementation="reference"), (H,), (H,)))


@pytest.mark.cpu
def test_with_no_gpu_the_default_is_lax_scan_and_starts_no_compiler(monkeypatch, gpus):
    monkeypatch.setenv("CXX", "no such compiler")
    fused = functools.partial(plain, scan=jg.scan)
    assert str(jax.make_jaxpr(fused)(W, H, XS)) == str(jax.make_jaxpr(plain)(W, H, XS))
    assert str(jax.make_jaxpr(jg.fuse_scans(plain))(W, H, XS)) == str(jax.make_jaxpr(plain)(W, H, XS))
    with pytest.raises(ValueError, match=r"needs a C\+\+ compiler"):
        jg.fuse_scans(plain, implementation="kernel")(W, H, XS)
    gpus(H100)  # which these arrays are not on
    gradients = (jax.grad(lambda *x, f=f: f(*x).sum(), (0, 1, 2))(W, H, XS) for f in (fused, plain))
    assert_close(*gradients)


def test_on_a_gpu_the_default_is_the_kernel_unless_nvrtc_is_missing(gpus, monkeypatch):
    gpus(H100)
    assert kernels(jg.fuse_scans(plain), W, H, XS, platform="cuda") == 1
    assert kernels(jg.fuse_scans(plain), W, H, XS, platform="tpu") == 0
    monkeypatch.setattr(binaries, "find_nvrtc", lambda: None)
    jax.clear_caches()
    with pytest.warns(UserWarning, match="runs plain JAX on this GPU: scans need NVRTC") as caught:
        assert kernels(jax.grad(lambda *x: jg.fuse_scans(plain)(*x).sum()), W, H, XS, platform="cuda") == 0
    assert len(caught) == 1


@pytest.mark.parametrize(("hidden", "rank", "is_fused"), [(256, 16, True), (4096, 2048, True), (4096, 16, False)])
def test_large_weights_of_low_rank_are_not_padded_by_default(hidden, rank, is_fused, gpus):
    def run(down, up, xs):
        return jg.scan(lambda h, x: (jnp.tanh(h @ down @ up + x), h), xs[0], xs)

    gpus(H100)
    shapes = (hidden, rank), (rank, hidden), (20, 8, hidden)
    assert bool(kernels(run, *(jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in shapes), platform="cuda")) == is_fused


@pytest.mark.parametrize("reverse", [False, True])
def test_a_projected_lstm_with_zoneout_is_a_fused_scan(reverse, gpus):
    rng, lengths = np.random.default_rng(0), np.array([11, 0, 6])
    x, weights = normal(rng, 3, 11, 4), rnn_weights(rng, "lstm", 4, 19, projected=5)
    x[2, 6:] = np.nan
    options = {"lengths": lengths, "resets": rng.random((3, 11)) < 0.2, "zoneout_mask": rng.random((3, 11, 5)) < 0.7}
    layer = functools.partial(jg.lstm, reverse=reverse, **options)

    def run(x, weights, implementation):
        return jg.fuse_scans(layer, implementation=implementation)(x, weights, implementation="reference")

    assert_like_lax_scan(run, (x, weights))
    gpus(H100)
    assert kernels(layer, x, weights, platform="cuda")


@pytest.mark.cpu
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("name", ["gru_with_resets", "recurrent_lif", "norm_lstm"])
def test_the_first_scan_of_a_process_may_be_under_a_mesh(name, kind):
    scalars._pullback.cache_clear()
    with jax.set_mesh(jax.make_mesh((2,), ("x",), axis_types=(kind,))):
        check_cell(name, hidden=11)


def in_shard_map(w, h, xs):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
    return jax.shard_map(
        plain, mesh=mesh, in_specs=(jax.P(), jax.P("x"), jax.P(None, "x")), out_specs=jax.P(None, "x")
    )(w, h, xs)


NESTS = {
    "jit": jax.jit(jax.jit(plain)),
    "checkpoint": jax.checkpoint(plain),
    "cond": lambda w, h, xs: jax.lax.cond(h[0, 0] < 9, plain, lambda w, h, xs: xs, w, h, xs),
    "scan": lambda w, h, xs: jax.lax.scan(lambda xs, w: (plain(w, h, xs), None), xs, jnp.stack([w, w.T]))[0],
    "vmap": jax.vmap(plain, (None, 0, 1)),
    "shard_map": in_shard_map,
}


@pytest.mark.parametrize("name", NESTS)
def test_scans_are_found_inside(name):
    def run(*arguments, implementation):
        return jg.fuse_scans(NESTS[name], implementation=implementation)(*arguments)

    assert [entry.fused for entry in jg.explain_scans(NESTS[name], W, H, XS)] == [False] * (name == "scan") + [True]
    assert kernels(functools.partial(run, implementation="kernel"), W, H, XS)
    assert_like_lax_scan(run, (W, H, XS))


def test_a_scan_in_a_while_loop_and_arguments_that_are_no_arrays():
    def repeated(xs, times, *, label):
        return (
            label,
            None,
            jax.lax.while_loop(lambda s: s[0] < times, lambda s: (s[0] + 1, plain(W, H, s[1])), (0, xs))[1],
        )

    fused = jg.fuse_scans(repeated, implementation="kernel")
    label, nothing, y = fused(XS, 2, label="text")
    assert (label, nothing) == ("text", None)
    assert_close(y, repeated(XS, 2, label="")[2])
    assert kernels(lambda xs: fused(xs, 2, label="text")[2], XS)


@pytest.mark.parametrize("reverse", [False, True])
def test_counters_keys_bools_and_pytrees_in_the_carry(reverse):
    def run(h, scale, implementation):
        def step(carry, _):
            key, own = jax.random.split(carry["key"])
            h = (
                jnp.where(carry["fired"], 0, carry["h"]) * scale
                + jax.random.normal(own, H.shape) * jnp.cos(carry["time"])
                + carry["i"]
            )
            return {"h": h, "fired": h > 3, "key": key, "i": carry["i"] + 1, "time": carry["time"] + scale}, (
                h,
                carry["i"],
            )

        initial = {"h": h, "fired": h > 0, "key": jax.random.key(0), "i": -2, "time": 0.0}
        carry, ys = jg.scan(step, initial, length=6, reverse=reverse, implementation=implementation)
        assert jax.typeof(carry["i"]).weak_type
        return jax.tree.map(lambda x: x.astype("float32"), (carry | {"key": jax.random.key_data(carry["key"])}, ys))

    assert_like_lax_scan(run, (H, np.float32(0.5)))


def test_a_number_that_adds_up_arrays_ends_with_their_type():
    def run(implementation):
        return jg.scan(lambda total, x: (total + x, total), 0.0, XS[:, 0, 0], implementation=implementation)

    assert jax.tree.map(jax.typeof, run("kernel")) == jax.tree.map(jax.typeof, run("reference"))


def test_no_steps():
    carry, ys = jg.scan(lambda h, x: (h * x, h), H, XS[:0], implementation="kernel")
    assert_identical((carry, ys), (H, XS[:0]))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_step_that_makes_something_large_goes_by_chunks(reverse, monkeypatch):
    monkeypatch.setattr(chunks, "_CHUNK_BYTES", 1 << 20)
    wide, xs = normal(RNG, 2000), normal(RNG, 203, 3, 20)

    def run(wide, h, xs, implementation):
        def step(h, x):
            return (jnp.tanh(h @ W + (jnp.sin(x[..., None] * wide) @ wide) / 1000),) * 2

        return jg.scan(step, h, xs, reverse=reverse, implementation=implementation)

    assert_like_lax_scan(run, (wide, H[:3], xs))
    compiled = jax.jit(functools.partial(run, implementation="kernel")).lower(wide, H[:3], xs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < xs.nbytes * len(wide) / 2


def test_a_second_call_compiles_nothing(caplog):
    def step(h, x):
        return (jnp.tanh(h + x),) * 2

    jg.scan(step, H, XS, implementation="kernel")
    with jax.log_compiles():
        jg.scan(step, H, XS, implementation="kernel")
    assert not [record for record in caplog.records if "Compiling" in record.message]


def test_no_text_of_the_user_reaches_the_source(monkeypatch):
    sources = []
    for name in ("compile_for_cpu", "compile_for_cuda"):
        build = getattr(binaries, name)
        monkeypatch.setattr(binaries, name, lambda text, *rest, build=build: sources.append(text) or build(text, *rest))

    def secret_step(secret_state, x):
        with jax.named_scope("secret"):
            return jnp.minimum(secret_state * x, np.inf), jnp.where(x > 9, np.nan, secret_state)

    assert_close(jg.scan(secret_step, H, XS, implementation="kernel"), jax.lax.scan(secret_step, H, XS))
    assert sources
    assert not any("secret" in text or "test_scan" in text for text in sources)


PROGRAM = """
import jax.numpy as jnp, jaxgrad as jg
print(jg.scan(lambda h, x: (2 * h + x, None), jnp.ones(3), jnp.ones((4, 3)), implementation="kernel")[0].tolist())
"""


def test_the_disk_cache(tmp_path):
    def run(folder):
        settings = os.environ | {"JAXGRAD_CACHE_DIR": str(folder)}
        done = subprocess.run(
            [sys.executable, "-P", "-c", PROGRAM], env=settings, capture_output=True, text=True, check=False
        )
        assert done.stdout.strip() == "[31.0, 31.0, 31.0]", done.stderr

    with ThreadPoolExecutor() as pool:
        list(pool.map(run, [tmp_path / "cache"] * 2))
    (entry,) = (tmp_path / "cache").iterdir()
    whole, written = entry.read_bytes(), entry.stat().st_ino
    run(tmp_path / "cache")
    assert entry.stat().st_ino == written
    entry.write_bytes(whole[:-100])
    run(tmp_path / "cache")
    assert len(entry.read_bytes()) == len(whole)
    run(entry / "a folder that cannot be made")
