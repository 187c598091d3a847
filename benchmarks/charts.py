"""Draws the charts in `docs/` from the results in `benchmarks/results/`."""

import json
import statistics
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

RESULTS, DOCS = Path(__file__).parent / "results", Path(__file__).parents[1] / "docs"
BLUE, GREY = "#2b6cb0", "#777777"
LABELS = {
    "scan": "any step",
    "staged": "any step, with norms or two products",
    "stacked": "LSTM and GRU in applications",
    "lstm": "LSTM",
    "gru": "GRU",
    "egru": "event-based GRU",
    "sum": "graph sum",
    "max": "graph max",
    "weighted sum": "graph weighted sum",
    "dynamic": "dynamic convolution",
    "lightweight": "lightweight convolution",
    "dropout": "dropout",
}


def load(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_text(encoding="utf-8"))


def draw_speed(report: Any) -> None:
    leads: dict[str, list[float]] = {}
    for op, label in LABELS.items():
        for row in sorted(report["rows"], key=lambda row: row["dtype"]):
            if (
                row["name"].rpartition(" ")[0] == op
                and row["peers"]
                and not row["suite"].endswith(("sweep", "awkward"))
            ):
                leads.setdefault(f"{label}, {row['dtype']}", []).append(min(row["peers"].values()) / row["ms"])

    figure, axes = plt.subplots(figsize=(8, 5), layout="constrained")
    for place, values in enumerate(leads.values()):
        mean = statistics.geometric_mean(values)
        axes.barh(place, mean - 1, left=1, color=BLUE, alpha=0.35)
        axes.plot(values, [place] * len(values), ".", color=BLUE)
        axes.annotate(f"{mean:.1f}×", (1.01, place), xycoords=("axes fraction", "data"), va="center")
    axes.axvline(1, color=GREY)
    axes.set_xscale("log")
    axes.set_xticks([1, 2, 4, 8, 16], ["1×", "2×", "4×", "8×", "16×"])
    axes.minorticks_off()
    axes.set_yticks(range(len(leads)), leads)
    axes.invert_yaxis()
    figure.suptitle(f"Speed against the best peer, forward plus backward ({report['device']})", fontsize=11)
    axes.set_xlabel("Dots are workloads, and bars their geometric mean")
    figure.savefig(DOCS / "speed.png", dpi=110)


def draw_activity(report: Any) -> None:
    rows = [row for row in report["rows"] if row["suite"] == "activity"]
    shares = [float(row["name"].split()[-1].rstrip("%")) for row in rows]
    figure, axes = plt.subplots(figsize=(6, 3.2), layout="constrained")
    axes.plot(shares, [row["peers"]["GRU"] for row in rows], ".--", color=GREY, label="GRU")
    axes.plot(shares, [row["ms"] for row in rows], ".-", color=BLUE, label="EGRU")
    axes.set(xlabel="Units that fire (%)", ylabel="ms for 256 steps", xlim=(0, 100), ylim=(0, None))
    axes.legend()
    figure.savefig(DOCS / "activity.png", dpi=110)


if __name__ == "__main__":
    draw_speed(load("gpu"))
    draw_activity(load("cpu"))
