"""What a fresh interpreter sees."""

import os
import platform
import subprocess
import sys

import pytest


def python(*arguments, **settings):
    # -P keeps the current folder, which may be a checkout, from hiding the installed package.
    command = [sys.executable, "-P", *arguments]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_importing_it_imports_no_framework_and_starts_no_back_end():
    program = """
import sys, jax, jaxgrad, jaxgrad.convert
jax.config.update("jax_num_cpu_devices", 3)  # raises once a back end has started
print([name for name in ("flax", "equinox", "torch") if name in sys.modules])
"""
    assert python("-c", program).strip() == "[]"


@pytest.mark.parametrize("isa", ["baseline", pytest.param("avx2", marks=pytest.mark.cpu)])
def test_the_self_check_passes_with_fewer_instructions(isa):
    report = python("-m", "jaxgrad", JAXGRAD_CPU_ISA=isa)
    assert report.count(": ok") >= 4
    assert platform.machine() != "x86_64" or f"using {isa}" in report
