"""Times forward plus backward, with all gradients, beside the peers in the same run."""

import argparse
import dataclasses
import functools
import json
import os
import re
import sys
from pathlib import Path

# PyTorch shares the GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

from benchmarks import (
    activity,
    applications,
    convolution,
    graph,
    harness,
    recurrent,
    recurrent_uses,
    scaling,
    scans,
    sweep,
)

SUITES = {
    "recurrent": recurrent.cases,
    "egru": functools.partial(recurrent.cases, ("egru",)),
    "applications": applications.cases,
    "recurrent-uses": recurrent_uses.cases,
    "recurrent-inference": recurrent_uses.inference_cases,
    "scan": scans.cases,
    "scan-staged": scans.staged_cases,
    "scan-flax": scans.flax_cases,
    "scan-sweep": scans.sweep_cases,
    "activity": activity.cases,
    "graph": graph.cases,
    "graph-building": graph.building_cases,
    "convolution": convolution.cases,
    "convolution-short": convolution.short_cases,
    "convolution-awkward": convolution.awkward_cases,
    "dropout": convolution.dropout_cases,
    "scaling": scaling.cases,
    "recurrent-sweep": sweep.recurrent_cases,
    "convolution-sweep": sweep.convolution_cases,
    "graph-sweep": sweep.graph_cases,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--only", default="", help="a regular expression for 'op workload dtype'")
    parser.add_argument("--no-peers", action="store_true", help="time jaxgrad alone")
    parser.add_argument("--no-check", action="store_true", help="skip the comparison with the reference")
    parser.add_argument("--profile", action="store_true", help="on a GPU, split each time among the kernels")
    parser.add_argument("--output", type=Path, help="also write the rows to this JSON file")
    options = parser.parse_args()

    report = {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "rows": []}
    print(f"{report['device']}, jax {report['jax']}")
    for suite in options.suites:
        cases = [case for case in SUITES[suite]() if re.search(options.only, f"{case.name} {case.dtype}")]
        if options.no_peers:
            cases = [dataclasses.replace(case, peers={}, foreign={}) for case in cases]
        compiled, rows = harness.compile_all(cases, checked=not options.no_check), []
        for each in compiled:
            rows.append({"suite": suite, **harness.measure(each)})
            print(harness.describe(rows[-1]), flush=True)
        if options.profile:
            harness.add_profiles(compiled, rows)
            for row in rows:
                print(row["name"], row["dtype"], *(f"| {name} {ms:.3f}" for name, ms in row["parts"].items()))
        report["rows"] += rows
        if options.output:
            options.output.write_text(json.dumps(report, indent=1) + "\n")
    print(*harness.summarise(report["rows"]), sep="\n")
    return any(row.get("wrong") for row in report["rows"])


if __name__ == "__main__":
    sys.exit(main())
