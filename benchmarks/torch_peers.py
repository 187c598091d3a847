"""The peers that need PyTorch: cuDNN, oneDNN, cuSPARSE and FlashRNN. Each builds a step to time."""

import gc
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.harness import ON_GPU, Timer

DEVICE = "cuda" if ON_GPU else "cpu"

torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True


def _wait(_: Any) -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def _replayed(step: Callable[[], Any]) -> Callable[[], Any]:
    """The step as a CUDA graph, which spares cuDNN its launches."""
    if not ON_GPU:
        return step
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
    # Freeing anything on the GPU would spoil the capture, and JAX's threads or the collector might.
    gc.disable()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
        kept = step()
    gc.enable()
    return lambda: (graph.replay(), kept, step)


def recurrent(cell: str, steps: int, batch: int, hidden: int, dtype: str, features: int = 0, **options: Any) -> Timer:
    kind = {"device": DEVICE, "dtype": getattr(torch, dtype)}
    layer = getattr(torch.nn, cell.upper())(features or hidden, hidden, **options, **kind)
    x = torch.randn(steps, batch, layer.input_size, requires_grad=True, **kind)
    d_y = torch.randn(steps, batch, hidden * (1 + layer.bidirectional), **kind)
    return Timer(_replayed(lambda: torch.autograd.grad(layer(x)[0], [x, *layer.parameters()], d_y)), _wait)


def inference(cell: str, steps: int, hidden: int, dtype: str) -> Timer:
    kind = {"device": DEVICE, "dtype": getattr(torch, dtype)}
    layer, x = getattr(torch.nn, cell.upper())(hidden, hidden, **kind).eval(), torch.randn(steps, 1, hidden, **kind)
    return Timer(_replayed(torch.inference_mode()(lambda: layer(x))), _wait)


def flash_slstm(backend: str, heads: int, steps: int, batch: int, hidden: int, dtype: str) -> Timer:
    from flashrnn import flashrnn

    kind, width = {"device": DEVICE, "dtype": getattr(torch, dtype)}, hidden // heads
    shapes = (batch, steps, 4, heads, width), (4, heads, width, width), (4, heads, width)
    inputs = [(torch.randn(shape, **kind) / width**0.5).requires_grad_() for shape in shapes]
    d_y = torch.randn(batch, steps, heads, width, **kind)

    def step() -> Any:
        states, _ = flashrnn(*inputs, function="slstm", backend=backend, dtype=dtype)
        return torch.autograd.grad(states[0], inputs, d_y)

    return Timer(step, _wait)


def dropout(shape: tuple[int, ...], rate: float, dtype: str) -> Timer:
    x, d_y = (torch.randn(shape, device=DEVICE, dtype=getattr(torch, dtype)) for _ in range(2))
    x.requires_grad_()
    return Timer(lambda: torch.autograd.grad(torch.nn.functional.dropout(x, rate), x, d_y), _wait)


def sparse_sum(indexes: Any, features: int, dtype: str) -> Timer:
    """`indexes`: (offsets, neighbours) by receiver and by sender, so the transpose is built beforehand."""
    kind = {"device": DEVICE, "dtype": getattr(torch, dtype)}

    def matrix(offsets: Any, neighbours: Any) -> torch.Tensor:
        offsets, neighbours = (torch.from_numpy(np.array(a)).to(DEVICE) for a in (offsets, neighbours))
        # Each row's columns in order, as in a coalesced matrix.
        starts = torch.repeat_interleave(torch.arange(len(offsets) - 1, device=DEVICE) << 32, offsets.diff())
        neighbours = ((starts + neighbours).sort().values - starts).int()
        return torch.sparse_csr_tensor(
            offsets, neighbours, torch.ones(len(neighbours), **kind), (len(offsets) - 1,) * 2
        )

    ahead, back = (matrix(*index) for index in indexes)
    x, d_y = (torch.randn(ahead.shape[0], features, **kind) for _ in range(2))
    return Timer(lambda: (ahead @ x, back @ d_y), _wait)
