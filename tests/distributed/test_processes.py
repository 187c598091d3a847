"""What needs several processes, or a number of devices of its own."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import programs
import pytest
from helpers import assert_close


def run(program, *arguments, devices=1):
    settings = {"JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, programs.__file__, program, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.cpu
def test_two_processes_train_as_one_does():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda rank: run("one_of_two_processes", address, rank, devices=2), (0, 1))
    assert first == second
    plain, with_dropout = first
    assert_close(plain, programs.train_both(jax.devices()[:1], 0.0))
    assert_close(with_dropout, programs.train_both(jax.devices(), 0.5))
    for name, losses in plain.items():
        assert losses[-1] < losses[0]
        assert losses != with_dropout[name]


@pytest.mark.cpu
@pytest.mark.parametrize("power", [1, 3], ids=["random", "skewed"])
def test_eight_parts_are_even_and_each_needs_under_half_the_memory(power):
    result = run("cut_eight_ways", power, devices=8)
    assert max(result["edges"]) <= 1.1 * np.mean(result["edges"])
    assert result["eight"] < result["one"] / 2


def test_the_persistent_compilation_cache(tmp_path):
    first, second = (run("cached_compilation", tmp_path) for _ in range(2))
    assert (first["hits"], second["hits"]) == (0, 1)
    assert first["gradient"] == second["gradient"]
