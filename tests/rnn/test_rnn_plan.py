"""The host-side choice of CUDA schedule, which needs no GPU."""

import functools
import json

import fit_costs
import jax
import numpy as np
import pytest
from helpers import H100, rnn_arguments

import jaxgrad as jg
from jaxgrad._ffi.library import native
from jaxgrad._ffi.rnn import force_schedule

Schedule = native.Schedule
A100 = native.DeviceLimits(108, 163 << 10, [0] * 17, False)


def lstm_problem(batch, hidden, element_bytes=2, backward=False, layers=1):
    return native.cell_problem("lstm", layers, batch, 256, hidden, element_bytes, backward, False)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("device", "batch", "hidden", "element_bytes", "schedule"),
    [
        (H100, 40, 32, 4, Schedule.block),
        (H100, 32, 256, 2, Schedule.cluster),
        (H100, 32, 1024, 2, Schedule.grid),
        (H100, 64, 1360, 2, Schedule.grid),
        (H100, 32, 1024, 4, Schedule.grid),
        (H100, 32, 4096, 2, Schedule.stepwise),
        (H100, 32, 128, 8, Schedule.stepwise),
        (A100, 32, 128, 2, Schedule.block),
        (A100, 32, 256, 4, Schedule.grid),
    ],
)
def test_choice(device, batch, hidden, element_bytes, schedule, backward):
    assert native.plan(lstm_problem(batch, hidden, element_bytes, backward), device, Schedule.any).schedule == schedule


@pytest.mark.parametrize(
    ("device", "batch", "hidden", "helpers"),
    [(H100, 32, 256, False), (H100, 2048, 256, True), (H100, 64, 1360, True), (A100, 64, 1024, False)],
)
def test_helpers_join_teams_with_several_slices(device, batch, hidden, helpers):
    plan = native.plan(lstm_problem(batch, hidden), device, Schedule.any)
    assert plan.schedule != Schedule.stepwise
    assert plan.helpers == helpers


@pytest.mark.parametrize("device", [H100, A100])
@pytest.mark.parametrize("wanted", [Schedule.cluster, Schedule.grid])
def test_plans_cover_the_problem_and_fit_the_device(device, wanted):
    rng, found = np.random.default_rng(0), 0
    for _ in range(60):
        batch, hidden = int(2 ** rng.uniform(0, 13)), 16 * int(2 ** rng.uniform(0, 7))
        problem = lstm_problem(batch, hidden, int(rng.choice([2, 4])), bool(rng.integers(2)), int(rng.integers(1, 4)))
        plan = native.plan(problem, device, wanted)
        if plan.schedule == Schedule.stepwise:
            continue
        found += 1
        assert plan.schedule == wanted
        assert plan.blocks * plan.units >= hidden
        assert plan.cluster != 1
        assert plan.teams_a_layer * plan.slices * plan.width >= batch
        assert not (plan.helpers and wanted == Schedule.cluster and plan.slices % 2)
        assert plan.shared_bytes <= device.shared_bytes
        assert plan.mailbox_bytes <= problem.scratch_bytes
        resident = device.clusters[plan.cluster] * plan.cluster if plan.cluster else device.processors
        assert plan.blocks * (plan.teams_a_launch if wanted == Schedule.grid else 1) <= resident
    assert found == 0 if (device, wanted) == (A100, Schedule.cluster) else found > 30


@pytest.mark.parametrize(("schedule", "handler"), [("grid", "rnn_backward"), ("stepwise", "rnn_backward_pass")])
def test_a_forced_schedule_is_lowered_for_cuda(schedule, handler, gpus):
    gpus(H100)
    x, weights, _ = rnn_arguments("gru", (3,), 20, 16)
    op = functools.partial(jg.gru, weights=weights, implementation="kernel")
    with force_schedule(schedule):
        traced = jax.jit(jax.grad(lambda x: op(x)[0].sum())).trace(x)
    assert f"@jaxgrad_{handler}(" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_the_cost_model_is_fitted_to_another_gpu():
    rng, other = np.random.default_rng(0), native.Costs()
    other.broadcast, other.mail, other.crew, other.panel = 0.9, 0.3, 0.2, 0.1
    lines = [[H100.processors, H100.shared_bytes, H100.clusters, H100.moves_registers]]
    for batch, steps, hidden in ((8, 8, 64), (32, 136, 128), (64, 136, 512), (512, 136, 256)):
        sizes = "lstm", 1, batch, steps, hidden, 2, False, False
        problem = native.cell_problem(*sizes)
        for plan in rng.choice(native.candidates(problem, H100), 60):
            time = native.microseconds(problem, plan, other) * rng.normal(1, 0.01)
            lines.append({"problem": sizes, "plan": repr(plan), "microseconds": time})
    sweeps = fit_costs.read(map(json.dumps, lines))
    fitted = fit_costs.fit(sweeps)
    assert np.abs(fit_costs.errors(sweeps, native.Costs())).mean() > 0.1
    assert np.abs(fit_costs.errors(sweeps, fitted)).mean() < 0.015
    assert fitted.cluster_total == pytest.approx(other.cluster_total)
