"""`python -m jaxgrad`: prints what is installed and found, and checks each family's kernels on each device."""

import functools
import platform
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np

import jaxgrad as jg
from jaxgrad._ffi import devices, library, scan_sweeps

_TOLERANCE = 1e-4
_ENDS = np.random.default_rng(0).integers(0, 12, (2, 40))
# Each takes `[12, 16]` data and `[16, 64]` weights.
_CHECKS: dict[str, Callable[..., jax.Array]] = {
    "recurrent": lambda x, w, **options: jg.lstm(x, jg.RNNWeights(w, w), **options)[0],
    "scan": lambda x, w, **options: jg.scan(lambda h, x: (jnp.tanh(h @ w[:, :16] + x), h), x[0], x, **options)[1],
    "graph": lambda x, w, **options: jg.send_u_recv(jg.Graph.from_edges(_ENDS[0], _ENDS[1], 12), x @ w, **options),
    "convolution": lambda x, w, **options: jg.lightweight_conv(x, w[:4, :5], **options),
    "dropout": lambda x, w, **options: jg.dropout(x @ w, 0.5, jax.random.key(0), **options),
}


def _error(check: Callable[..., jax.Array], device: Any) -> float:
    """The largest difference between the kernel and the reference, in the output or a gradient."""

    def run(implementation: str, *arguments: jax.Array) -> jax.Array:
        y, pullback = jax.vjp(functools.partial(check, implementation=implementation), *arguments)
        return jnp.concatenate([a.ravel() for a in (y, *pullback(jnp.cos(y)))])

    rng = np.random.default_rng(0)
    arguments = jax.device_put([rng.standard_normal(shape, np.float32) / 4 for shape in ((12, 16), (16, 64))], device)
    with jax.default_matmul_precision("highest"):
        got, want = (jax.jit(run, static_argnums=0)(name, *arguments) for name in ("kernel", "reference"))
    return float(np.abs(np.asarray(got) - np.asarray(want)).max())


def _passes(name: str, device: Any) -> bool:
    if name == "scan" and (obstacle := scan_sweeps.obstacle("cpu" if device.platform == "cpu" else "cuda")):
        print(f"  {name} runs plain JAX: {obstacle}")
        return True
    try:
        error = _error(_CHECKS[name], device)
    except RuntimeError as failure:
        print(f"  {name}: FAILED: {failure}")
        return False
    print(f"  {name}: {'ok' if error <= _TOLERANCE else 'FAILED'} (error {error:.0e})")
    return error <= _TOLERANCE


def main() -> int:
    versions = {"jaxgrad": jg, "jax": jax, "jaxlib": jaxlib}
    print(*(f"{name} {module.__version__}," for name, module in versions.items()), "Python", platform.python_version())
    cuda = f"CUDA ({library.native.cuda_architectures})" if library.HAS_CUDA else "no CUDA"
    print(f"Kernels built: CPU (using {library.native.cpu_isa()}), {cuda}")

    obstacle = devices.obstacle("cuda")
    with_kernels = jax.local_devices(backend="cpu")[:1] + ([] if obstacle else devices.cuda_devices())
    results = []
    for device in with_kernels:
        print(f"{device} ({device.device_kind})")
        results += [_passes(name, device) for name in _CHECKS]
    for device in jax.local_devices():
        if device.platform != "cpu" and device not in with_kernels:
            reason = obstacle if device in devices.cuda_devices() else "there are no kernels for it"
            print(f"{device} ({device.device_kind}) runs plain JAX: {reason}")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
