"""Times forward plus backward, with all gradients, beside the peers in the same run."""

import argparse
import functools
import json
import os
import re
import sys
from pathlib import Path

# PyTorch shares the GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

from benchmarks import convolution, graph, harness, recurrent

SUITES = {
    "recurrent": recurrent.cases,
    "egru": functools.partial(recurrent.cases, ("egru",)),
    "graph": graph.cases,
    "graph-building": graph.building_cases,
    "convolution": convolution.cases,
    "dropout": convolution.dropout_cases,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--only", default="", help="a regular expression for 'op workload dtype'")
    parser.add_argument("--no-peers", action="store_true", help="time jaxgrad alone")
    parser.add_argument("--no-check", action="store_true", help="skip the comparison with the reference")
    parser.add_argument("--output", type=Path, help="also write the rows to this JSON file")
    options = parser.parse_args()

    report = {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "rows": []}
    print(f"{report['device']}, jax {report['jax']}")
    for suite in options.suites:
        cases = [case for case in SUITES[suite]() if re.search(options.only, f"{case.name} {case.dtype}")]
        for row in harness.measure(cases, with_peers=not options.no_peers, checked=not options.no_check):
            print(harness.describe(row), flush=True)
            report["rows"].append({"suite": suite, **row})
            if options.output:
                options.output.write_text(json.dumps(report, indent=1) + "\n")
    print(*harness.summarise(report["rows"]), sep="\n")
    return any(row.get("wrong") for row in report["rows"])


if __name__ == "__main__":
    sys.exit(main())
