"""Decides whether to build the CUDA kernels, and finds what the build needs. CMake and the Makefile ask it."""

import ctypes.util
import importlib.util
import os
import shutil
import sys
import tomllib
from pathlib import Path

# Pinned together: these packages do not pin each other, and only matching versions work.
PYPI_TOOLKIT = [f"nvidia-{part}==13.0.*" for part in ("cuda-nvcc", "nvvm", "cuda-crt", "cuda-runtime", "cuda-cccl")]


def has_driver() -> bool:
    return bool(shutil.which("nvidia-smi") or ctypes.util.find_library("cuda"))


def system_nvcc() -> str | None:
    return shutil.which(os.environ.get("CUDACXX", "nvcc"))


def wants_cuda() -> bool:
    setting = os.environ.get("JAXGRAD_CUDA", "").lower()
    if setting not in ("", "on", "off"):
        sys.exit(f"JAXGRAD_CUDA must be 'on' or 'off', got {setting!r}")
    return setting == "on" if setting else bool(system_nvcc()) or has_driver()


def package_file(package: str, relative: str) -> str | None:
    """A file of an installed package, found without importing it."""
    spec = importlib.util.find_spec(package)
    paths = (Path(folder, relative) for folder in (spec and spec.submodule_search_locations) or ())
    return next((str(path) for path in paths if path.exists()), None)


def nvcc() -> str:
    """The compiler to use, or nothing for a build without CUDA."""
    if not wants_cuda():
        return ""
    found = system_nvcc() or package_file("nvidia", "cu13/bin/nvcc")
    return found or sys.exit(f"No nvcc found. Set JAXGRAD_CUDA=off, or install: {' '.join(PYPI_TOOLKIT)}")


def extra(name: str) -> str:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return "\n".join(project["optional-dependencies"][name])


QUESTIONS = {
    "extra": extra,
    "nvcc": nvcc,
    "xla-include": lambda: package_file("jaxlib", "include") or sys.exit("The build needs jaxlib's headers."),
    "gpu-extra": lambda: ",cuda13" if has_driver() and wants_cuda() else "",
}

if __name__ == "__main__":
    print(QUESTIONS[sys.argv[1]](*sys.argv[2:]))
