"""Decides whether to build the CUDA kernels, and finds what the build needs. CMake and the Makefile ask it."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

# Pinned together: these packages do not pin each other, and only matching versions work.
PYPI_TOOLKIT = [f"nvidia-{part}==13.0.*" for part in ("cuda-nvcc", "nvvm", "cuda-crt", "cuda-runtime", "cuda-cccl")]
OLDEST_NVCC = (12, 8)  # for PTX's one-way fences, and the runtime's loading of libraries
OLDEST_GPU = (8, 0)
CUDA_13_DRIVER = (580, 0)


def version_in(text: str) -> tuple[int, ...]:
    found = re.search(r"(\d+)\.(\d+)", text)
    return tuple(map(int, found.groups())) if found else ()


def output_of(program: str | None, *arguments: str) -> str:
    """Nothing if the program is missing or fails."""
    if not program or not shutil.which(program):
        return ""
    done = subprocess.run([program, *arguments], capture_output=True, text=True, check=False)
    return "" if done.returncode else done.stdout


def gpu_versions(field: str) -> list[tuple[int, ...]]:
    lines = output_of("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader").splitlines()
    return sorted(set(map(version_in, lines)) - {()})


def served_gpus() -> list[tuple[int, ...]]:
    return [capability for capability in gpu_versions("compute_cap") if capability >= OLDEST_GPU]


def system_nvcc() -> str | None:
    """That of `CUDACXX` or the path, if it can build the kernels."""
    named = os.environ.get("CUDACXX")
    program = shutil.which(named or "nvcc")
    if version_in(output_of(program, "--version").partition("release")[2]) >= OLDEST_NVCC:
        return program
    return named and sys.exit(f"CUDACXX={named} is not an nvcc of CUDA {OLDEST_NVCC[0]}.{OLDEST_NVCC[1]} or later")


def cuda_setting() -> str:
    setting = os.environ.get("JAXGRAD_CUDA", "").lower()
    if setting not in ("", "on", "off"):
        sys.exit(f"JAXGRAD_CUDA must be 'on' or 'off', got {setting!r}")
    return setting


def wants_cuda() -> bool:
    """An nvcc without a GPU is a machine that builds for others, such as a container's image."""
    return cuda_setting() == "on" if cuda_setting() else bool(served_gpus() or shutil.which("nvcc") or system_nvcc())


def settings_for_this_machine() -> str:
    """The build's variables for `make`, which runs what it builds. Those that are set stay as they are."""
    found = [f"{major}{minor}{'a' * (major == 9)}-real" for major, minor in served_gpus()]
    architectures = os.environ.get("JAXGRAD_CUDA_ARCHITECTURES") or ";".join(found)
    cuda = cuda_setting() or ("on" if architectures else "off")
    return f"JAXGRAD_CUDA={cuda}" + f" JAXGRAD_CUDA_ARCHITECTURES='{architectures}'" * bool(architectures)


def gpu_extra() -> str:
    """JAX's plugin for this machine's driver, with or without the kernels."""
    drivers = gpu_versions("driver_version")
    if not drivers or cuda_setting() == "off":
        return ""
    return ",cuda13" if drivers[0] >= CUDA_13_DRIVER and gpu_versions("compute_cap")[0] >= (7, 5) else ",cuda12"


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
    "gpu-extra": gpu_extra,
    "settings": settings_for_this_machine,
}

if __name__ == "__main__":
    print(QUESTIONS[sys.argv[1]](*sys.argv[2:]))
