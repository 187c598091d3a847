import os
import types

import jax
import pytest

from jaxgrad._ffi import devices, library
from jaxgrad._transforms.operation import warn_once
from jaxgrad.ops import rnn_overlap

# Several test processes share one GPU, and the mesh tests need several CPU devices.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Tuning and optimising XLA's own code would take most of a run's time, and tests nothing of ours.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false --xla_backend_optimization_level=0"
    + " --xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11)),
)
os.environ.setdefault("KERAS_BACKEND", "jax")
if "JAX_NUM_CPU_DEVICES" not in os.environ:
    jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")


def pytest_collection_modifyitems(items):
    on_gpu = jax.default_backend() == "gpu"
    for item in items:
        if item.get_closest_marker("gpu") and not on_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("cpu") and on_gpu:
            item.add_marker(pytest.mark.skip(reason="runs on CPU devices; set JAX_PLATFORMS=cpu"))


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def gpus(monkeypatch):
    """Stands in for the machine's GPUs: each is its limits, or why the kernels fail on it."""

    def query(device):
        if isinstance(device.answer, str):
            raise RuntimeError(device.answer)
        return device.answer

    def install(*answers):
        found = [
            types.SimpleNamespace(device_kind="a stand-in", compute_capability="9.0", answer=answer)
            for answer in answers
        ]
        monkeypatch.setattr(devices, "cuda_devices", lambda: found)
        monkeypatch.setattr(devices, "query", query)
        monkeypatch.setattr(library, "HAS_CUDA", True)
        jax.clear_caches()

    warn_once.cache_clear()
    yield install
    jax.clear_caches()


@pytest.fixture
def overlapping(monkeypatch):
    """Every one-way stack runs in waves of three chunks, on the CPU too."""
    usable = types.SimpleNamespace(cuda_devices=lambda: [None], obstacle=lambda _: None)
    monkeypatch.setattr(rnn_overlap, "devices", usable)
    monkeypatch.setattr(rnn_overlap, "choose_chunks", lambda *_: 3)
    monkeypatch.setattr(rnn_overlap, "_LEAST_STEPS", 0)
    jax.clear_caches()
    yield
    jax.clear_caches()
