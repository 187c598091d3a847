"""Fits the recurrent cost model to a GPU: `python tools/fit_costs.py times.jsonl`, on what `time_plans` printed.

It needs no GPU, and prints the constants for `src/rnn/tuning.h`.
"""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

from jaxgrad._ffi.library import native

_NOISE = 0.03  # a larger relative error counts as an outlier
_INERTIA = 0.01  # which keeps a constant that no timing depends on where it is


class Sweep(NamedTuple):
    problem: Any
    plans: list[Any]
    microseconds: np.ndarray

    def estimates(self, costs: Any) -> np.ndarray:
        return np.array([native.microseconds(self.problem, plan, costs) for plan in self.plans])


def read(lines: Iterable[str]) -> list[Sweep]:
    limits, *rows = map(json.loads, lines)
    times: dict[tuple[Any, ...], dict[str, float]] = {}
    for row in rows:
        times.setdefault(tuple(row["problem"]), {})[row["plan"]] = row["microseconds"]

    def sweep(problem: Any, own: dict[str, float]) -> Sweep:
        plans = {repr(plan): plan for plan in native.candidates(problem, native.DeviceLimits(*limits))}
        return Sweep(problem, [plans[name] for name in own], np.array(list(own.values())))

    return [sweep(native.cell_problem(*problem), own) for problem, own in times.items()]


def errors(sweeps: list[Sweep], costs: Any) -> np.ndarray:
    return np.concatenate([np.log(sweep.estimates(costs) / sweep.microseconds) for sweep in sweeps])


def regrets(sweeps: list[Sweep], costs: Any) -> np.ndarray:
    """How much longer each sweep's chosen plan takes than its fastest."""
    return np.array([s.microseconds[s.estimates(costs).argmin()] / s.microseconds.min() - 1 for s in sweeps])


def fit(sweeps: list[Sweep]) -> Any:
    def scaled(logarithms: np.ndarray) -> Any:
        costs = native.Costs()
        for name, factor in zip(costs.names, np.exp(logarithms), strict=True):
            setattr(costs, name, getattr(costs, name) * factor)
        return costs

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        return np.concatenate([errors(sweeps, scaled(logarithms)), _INERTIA * logarithms])

    start = np.zeros(len(native.Costs.names))
    return scaled(scipy.optimize.least_squares(residuals, start, loss="soft_l1", f_scale=_NOISE).x)


def main(path: str) -> None:
    sweeps = read(Path(path).read_text(encoding="utf-8").splitlines())
    fitted = fit(sweeps)
    for label, costs in (("Built in", native.Costs()), ("Fitted", fitted)):
        error, regret = np.abs(errors(sweeps, costs)).mean(), regrets(sweeps, costs)
        print(f"// {label}: off by {error:.1%}; its plans lose {regret.mean():.1%}, and {regret.max():.1%} at worst")
    print(" \\\n".join(f"  X({name}, {getattr(fitted, name):.3g})" for name in fitted.names))


if __name__ == "__main__":
    main(*sys.argv[1:])
