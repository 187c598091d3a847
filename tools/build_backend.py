"""scikit-build-core, which also asks for nvcc from PyPI when a CUDA build finds none that is new enough."""

import toolchain
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403


def _toolkit() -> list[str]:
    return toolchain.PYPI_TOOLKIT if toolchain.wants_cuda() and not toolchain.system_nvcc() else []


def get_requires_for_build_wheel(config_settings: dict[str, str | list[str]] | None = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _toolkit()


def get_requires_for_build_editable(config_settings: dict[str, str | list[str]] | None = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _toolkit()
