"""What the build makes of a machine, with stand-ins for nvcc and nvidia-smi."""

import pytest
import toolchain


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("CUDACXX", "JAXGRAD_CUDA", "JAXGRAD_CUDA_ARCHITECTURES"):
        monkeypatch.delenv(name, raising=False)

    def install(nvcc=None, gpu=None, driver="580.65.06"):
        scripts = {
            "nvcc": nvcc
            and f"echo 'Copyright (c) 2005-2025'; echo 'Cuda compilation tools, release {nvcc}, V{nvcc}.1'",
            "nvidia-smi": gpu and f"case $1 in *compute_cap) echo {gpu};; *) echo {driver};; esac",
        }
        for name, script in scripts.items():
            if script:
                (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
                (tmp_path / name).chmod(0o755)
        return str(tmp_path / "nvcc")

    return install


@pytest.mark.parametrize(("version", "is_used"), [("11.8", False), ("12.4", False), ("12.8", True), ("13.0", True)])
def test_an_old_nvcc_is_passed_over(machine, monkeypatch, version, is_used):
    path = machine(nvcc=version, gpu="9.0")
    monkeypatch.setattr(toolchain, "package_file", lambda *_: "from PyPI")
    assert toolchain.nvcc() == (path if is_used else "from PyPI")


def test_an_old_nvcc_that_was_asked_for_is_an_error(machine, monkeypatch):
    monkeypatch.setenv("CUDACXX", machine(nvcc="11.8"))
    with pytest.raises(SystemExit, match=r"CUDA 12\.8 or later"):
        toolchain.nvcc()


@pytest.mark.parametrize(
    ("found", "settings", "extra"),
    [
        ({"nvcc": "13.0"}, "JAXGRAD_CUDA=off", ""),
        ({"gpu": "7.5"}, "JAXGRAD_CUDA=off", ",cuda13"),
        ({"gpu": "7.0"}, "JAXGRAD_CUDA=off", ",cuda12"),
        ({"gpu": "8.9", "driver": "550.54.15"}, "JAXGRAD_CUDA=on JAXGRAD_CUDA_ARCHITECTURES='89-real'", ",cuda12"),
        ({"gpu": "9.0"}, "JAXGRAD_CUDA=on JAXGRAD_CUDA_ARCHITECTURES='90a-real'", ",cuda13"),
    ],
)
def test_make_builds_for_what_the_machine_has(machine, found, settings, extra):
    machine(**found)
    assert (toolchain.settings_for_this_machine(), toolchain.gpu_extra()) == (settings, extra)


def test_make_builds_what_it_is_told_to(machine, monkeypatch):
    monkeypatch.setenv("JAXGRAD_CUDA", "on")
    assert toolchain.settings_for_this_machine() == "JAXGRAD_CUDA=on"
