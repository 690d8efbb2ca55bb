"""How long one dense EXL3 layer takes on this GPU, beside the same layer in bfloat16 through cuBLAS.

    python -m benchmarks.exl3_dense

Each time is the median of 7 replays of a CUDA graph, over enough copies of the weights to outgrow the cache.
"""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch

from sparkserve_mods.exl3.dense import prepare_dense
from tests.support.exl3_layers import random_matrix

LAYERS = {
    "q, k, v": (2048, (4096, 512, 512), 4),
    "o": (4096, (2048,), 4),
    "gate, up": (8192, (28672, 28672), 2.5),
    "down": (28672, (8192,), 3),
    "head": (2048, (151936,), 6),
}
"""Inputs, outputs and rate. Attention and head are Qwen3-30B-A3B's, and the others Llama 70B's."""
ROWS = (1, 8, 32, 256, 2048)
_CYCLED_BYTES = 200e6
_GB10_BYTES_PER_SECOND = 273e9


def microseconds(calls: Sequence[Callable[[], object]]) -> float:
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    times = []
    for _ in range(7):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end) / len(calls))
    return statistics.median(times)


def main() -> None:
    gpu, random = torch.device("cuda", 0), torch.Generator().manual_seed(0)
    print(f"{torch.cuda.get_device_name()}: microseconds, ours / bfloat16")
    print(f"| Layer | Size | Rate | A GB10's read | {' | '.join(f'{rows} rows' for rows in ROWS)} |")
    for name, (inputs, outputs, rate) in LAYERS.items():
        matrices = [random_matrix(count, inputs, rate, "mul1", random).copied_to(gpu) for count in outputs]
        size = sum(matrix.trellis.nbytes for matrix in matrices)
        copies = range(max(round(_CYCLED_BYTES / size), 2))
        ours = [prepare_dense([matrix.copied_to(gpu) for matrix in matrices], gpu) for _ in copies]
        plain = [torch.randn(sum(outputs), inputs, device=gpu, dtype=torch.bfloat16) for _ in copies]
        cells = []
        for rows in ROWS:
            x = torch.randn(rows, inputs, device=gpu, dtype=torch.bfloat16)
            packed = microseconds([partial(layer.forward, x) for layer in ours])
            unpacked = microseconds([partial(torch.mm, x, weight.T) for weight in plain])
            cells.append(f"{packed:,.1f} / {unpacked:,.1f}")
        read = size / _GB10_BYTES_PER_SECOND * 1e6
        print(
            f"| {name} | {inputs} x {sum(outputs)} | K{rate} | {read:,.0f} | {' | '.join(cells)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
