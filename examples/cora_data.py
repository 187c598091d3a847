"""The Cora citation graph, for the examples that classify its papers."""

from pathlib import Path

import numpy as np

CLASSES = 7
WEIGHT_DECAY = 5e-4  # as in the papers on GCN and GAT


def load_cora() -> dict[str, np.ndarray]:
    """With each paper's words scaled to sum to 1."""
    data = dict(np.load(Path(__file__).parent / "data" / "cora.npz"))
    return data | {"features": (data["features"] / data["features"].sum(1, keepdims=True)).astype(np.float32)}
