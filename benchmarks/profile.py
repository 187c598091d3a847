"""Splits a step's time on the GPU among its kernels."""

import collections
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from jax.profiler import ProfileData

_CALLS = 3


def kernel_milliseconds(steps: Iterator[Callable[[], Any]]) -> list[dict[str, float]]:
    """For each step, the time of each kernel by name. One trace serves all, since starting one takes seconds."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for step in steps:
                jax.block_until_ready(step())
                time.sleep(0.002)  # the host's clock and the GPU's differ a little
                with jax.profiler.TraceAnnotation("timed"):
                    time.sleep(0.002)
                    jax.block_until_ready([step() for _ in range(_CALLS)][-1])
                    time.sleep(0.002)
                time.sleep(0.002)
        planes = list(ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb")))).planes)

    def events(plane_name: str, line_name: str = "") -> list[tuple[float, float, str]]:
        lines = [line for plane in planes if plane_name in plane.name for line in plane.lines if line_name in line.name]
        return sorted((event.start_ns, event.duration_ns, event.name) for line in lines for event in line.events)

    kernels, results = events("/device:GPU", "Stream"), []
    for begin, span, _ in (event for event in events("/host:CPU") if event[2] == "timed"):
        results.append(totals := collections.defaultdict(float))
        for start, duration, name in kernels:
            if begin <= start < begin + span:
                totals[name] += duration / 1e6 / _CALLS
    return results


def by_part(kernels: dict[str, float]) -> dict[str, float]:
    parts = dict.fromkeys(("forward sweep", "backward sweep", "other kernels", "XLA"), 0.0)
    for name, ms in kernels.items():
        sweep = "forward sweep" if "ForwardSweep" in name else "backward sweep" if "BackwardSweep" in name else None
        parts[sweep or ("other kernels" if "jaxgrad" in name else "XLA")] += ms
    return {name: ms for name, ms in parts.items() if ms}
