"""This machine's GPUs: whether the kernels run on them, and what they offer.

A lowered program may run on any of them, so what is decided while lowering must hold for all.
"""

import functools
from typing import Any

import jax

from jaxgrad._ffi import library
from jaxgrad._transforms.operation import Computation
from jaxgrad._transforms.platforms import Platform

# Assumed when lowering without a GPU: the least that any supported one offers.
_SMALL_GPU = library.native.DeviceLimits(16, 99 << 10, [0] * 17, False)


@functools.cache
def cuda_devices() -> list[Any]:
    try:
        return list(jax.local_devices(backend="cuda"))
    except RuntimeError:
        return []


def query(device: Any) -> Any:
    """Its `DeviceLimits`. Raises `RuntimeError` if the kernels cannot run on it."""
    return library.native.device_limits(device.local_hardware_id)


def gpu_limits() -> list[Any]:
    return [query(device) for device in cuda_devices()] or [_SMALL_GPU]


def obstacle(platform: Platform) -> str | None:
    """Why the built kernels cannot run on the platform."""
    if platform != "cuda":
        return None
    if not library.HAS_CUDA:
        return "it was built without CUDA kernels. Reinstall it with JAXGRAD_CUDA=on"
    for device in cuda_devices():
        try:
            query(device)
        except RuntimeError as failure:
            return f"{failure} (found on {device.device_kind})"
    return None


class Built(Computation):
    """An op whose kernels are in the library."""

    def obstacle(self, platform: Platform) -> str | None:
        return obstacle(platform)
