"""Compiles a step's source, with NVRTC or the machine's C++ compiler, and keeps the result on disk."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

_OLDEST_NVRTC = (12, 8)
# No product and sum are fused, so that a value has the same bits wherever it is computed.
_CUDA_OPTIONS = ("-std=c++20", "-default-device", "-fmad=false", "-prec-sqrt=false", "-Xptxas=-v")
_CPU_OPTIONS = ("-std=c++20", "-O1", "-ffp-contract=off", "-fno-math-errno", "-shared", "-fPIC", "-fvisibility=hidden")


class Binary(NamedTuple):
    code: bytes
    entry: str
    spilled_bytes: int = 0

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.code).hexdigest()


@functools.cache
def find_nvrtc() -> Any:
    """The library that JAX's CUDA plugin installs, or else the system's. `None` if none is new enough."""
    package = importlib.util.find_spec("nvidia")
    folders = [Path(folder) for folder in (package and package.submodule_search_locations) or ()]
    names = ("cu13/lib/libnvrtc.so.13", "cuda_nvrtc/lib/libnvrtc.so.12")
    for path in [*(folder / name for name in names for folder in folders), *(Path(name).name for name in names)]:
        with contextlib.suppress(OSError):
            if _nvrtc_version(library := ctypes.CDLL(str(path))) >= _OLDEST_NVRTC:
                # NVRTC opens its other half by name, which the loader finds only if it is loaded.
                for builtins in Path(path).parent.glob("libnvrtc-builtins.so.*") if isinstance(path, Path) else ():
                    ctypes.CDLL(str(builtins))
                return library
    return None


def _nvrtc_version(library: Any) -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def find_cxx() -> list[str] | None:
    command = shlex.split(os.environ.get("CXX") or "c++")
    return command if shutil.which(command[0]) else None


@functools.cache
def compile_for_cuda(source: str, kernel: str, architecture: str, headers: Path) -> Binary:
    options = (*_CUDA_OPTIONS, f"-arch={architecture}")
    build = functools.partial(_run_nvrtc, source, kernel, (*options, f"-I{headers}"))
    return _cached(build, source, kernel, options, _nvrtc_version(find_nvrtc()), _digest_of(headers))


@functools.cache
def compile_for_cpu(source: str, entry: str, headers: Path) -> Binary:
    command = [*(find_cxx() or ()), *_CPU_OPTIONS]

    def build() -> Binary:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "step.so")
            arguments = [*command, f"-I{headers}", "-x", "c++", "-", "-o", str(library)]
            done = subprocess.run(arguments, input=source, capture_output=True, text=True, check=False)
            if done.returncode:
                raise RuntimeError(f"scan: {command[0]} could not compile the step:\n{done.stderr}")
            return Binary(library.read_bytes(), entry)

    return _cached(build, source, command, _cxx_version(*command), _digest_of(headers))


@functools.cache
def _cxx_version(*command: str) -> str:
    return subprocess.run([*command, "-v"], capture_output=True, text=True, check=False).stderr


@functools.cache
def _digest_of(headers: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(headers.rglob("*.*")))).hexdigest()


def _run_nvrtc(source: str, kernel: str, options: tuple[str, ...]) -> Binary:
    nvrtc, program = find_nvrtc(), ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"step.cu", 0, None, None)
    try:
        nvrtc.nvrtcAddNameExpression(program, kernel.encode())
        failed = nvrtc.nvrtcCompileProgram(
            program, len(options), (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
        )
        log = fetch("ProgramLog").decode(errors="replace")
        if failed:
            raise RuntimeError(f"scan: NVRTC could not compile the step:\n{log}")
        name = ctypes.c_char_p()
        nvrtc.nvrtcGetLoweredName(program, kernel.encode(), ctypes.byref(name))
        return Binary(
            fetch("CUBIN"), (name.value or b"").decode(), sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
        )
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _cached(build: Callable[[], Binary], *key: Any) -> Binary:
    """An entry is its checksum, a line of JSON and the code. One that cannot be read is built again."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("JAXGRAD_CACHE_DIR") or Path(home, "jaxgrad"))
    path = folder / hashlib.sha256(repr(key).encode()).hexdigest()
    with contextlib.suppress(OSError):
        checksum, _, entry = path.read_bytes().partition(b"\n")
        if checksum == hashlib.sha256(entry).hexdigest().encode():
            fields, _, code = entry.partition(b"\n")
            return Binary(code, *json.loads(fields))

    binary = build()
    entry = json.dumps(binary[1:]).encode() + b"\n" + binary.code
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            Path(scratch, "entry").write_bytes(hashlib.sha256(entry).hexdigest().encode() + b"\n" + entry)
            Path(scratch, "entry").replace(path)
    return binary
