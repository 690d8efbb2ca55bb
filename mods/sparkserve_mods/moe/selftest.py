"""Compares the kernels with the reference on a few of a layer's own experts, on the GPU that will serve."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from sparkserve_mods.moe import reference
from sparkserve_mods.moe.activation import SILU, Activation
from sparkserve_mods.moe.errors import SelfTestError
from sparkserve_mods.moe.exl3 import MixedExl3Experts
from sparkserve_mods.moe.kernels import KernelLayer, Kernels
from sparkserve_mods.moe.program import GROUP, TILE_ROWS
from sparkserve_mods.moe.reference import Experts

TOLERANCE = 1e-2
_LIMIT = 10.0
_RUN = max(TILE_ROWS.values())
_RANDOM_ROWS = 48


@dataclass(frozen=True)
class SelfTest:
    """Rows come in runs of `_RUN` that all choose the same experts, so any start of a run makes equal tiles.

    After the runs come `_RANDOM_ROWS` with repeated ids and padding.
    """

    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    expected: torch.Tensor

    @classmethod
    def record(cls, experts: Experts, top_k: int, activation: Activation = SILU) -> "SelfTest":
        """Compute the expected output. Call this before packing, so that the test covers the packing too."""
        device, sample = experts.device, _sample(experts)
        generator = torch.Generator(device).manual_seed(0)
        pool = torch.tensor(
            [*sample, *[-1] * (top_k - len(sample) % top_k)], dtype=torch.int32, device=device
        )
        runs = pool.view(-1, top_k)[: math.ceil(len(sample) / top_k)].repeat_interleave(_RUN, 0)
        drawn = torch.randint(len(sample) + 1, (_RANDOM_ROWS, top_k), generator=generator, device=device)
        ids = torch.cat((runs, pool[drawn]))
        rows = len(ids)
        x = torch.randn(
            rows, experts.hidden, generator=generator, device=device, dtype=torch.float32
        ).bfloat16()
        weights = torch.rand(rows, top_k, generator=generator, device=device, dtype=torch.float32) + 0.5
        expected = reference.forward(experts, x, ids, weights, _LIMIT, activation)
        if not expected.isfinite().all():
            raise SelfTestError(
                "the MoE self-test cannot run: this layer's expert scales hold NaN or infinity. "
                "Verify the checkpoint's files with `sparkserve download`."
            )
        return cls(x, ids, weights, expected)

    def check(self, layer: KernelLayer) -> None:
        """Raise SelfTestError if any path is further than `TOLERANCE` from the reference."""
        failures: dict[str, str] = {}
        for rows, part in _batches(layer.kernels, len(self.x)):
            x, weights, expected = (_padded(t[part], rows, 0) for t in (self.x, self.weights, self.expected))
            found = layer.forward(x, _padded(self.ids[part], rows, -1), weights, _LIMIT)
            if not (found - expected).norm() <= TOLERANCE * expected.norm():
                path, error = layer.kernels.path(rows), reference.relative_error(found, expected)
                used = len(self.x[part])
                failures.setdefault(path, f"{error:.2g} on the {path} path ({used} of {rows} rows used)")
        if failures:
            raise SelfTestError(
                "the MoE kernels disagree with the reference on this GPU, so its answers would be wrong. "
                f"Relative error: {', '.join(failures.values())}; allowed: {TOLERANCE}. "
                "Please open an issue with this message and the output of `sparkserve doctor`."
            )


def _sample(experts: Experts) -> list[int]:
    """The middle, first and last expert, and enough others to have every rate of each projection."""
    chosen = list(dict.fromkeys((experts.count // 2, 0, experts.count - 1)))
    if isinstance(experts, MixedExl3Experts):
        reached = {kind for expert in chosen for kind in enumerate(experts.rates[expert])}
        for expert, rates in enumerate(experts.rates):
            if not reached.issuperset(enumerate(rates)):
                chosen.append(expert)
                reached.update(enumerate(rates))
    return chosen


def _padded(tensor: torch.Tensor, rows: int, value: int) -> torch.Tensor:
    return torch.nn.functional.pad(tensor, (0, 0, 0, rows - len(tensor)), value=value)


def _batches(kernels: Kernels, recorded: int) -> Iterator[tuple[int, slice]]:
    """Rows, and which of the recorded ones come before the padding, to reach all the code that serving can.

    Each path has a loop for each rate, and the prefill paths have several, by the number of groups in a tile.
    """
    sizes: dict[str, list[int]] = {}
    for rows in range(1, kernels.pass_rows + 1):
        sizes.setdefault(kernels.path(rows), []).append(rows)
    random = recorded - _RANDOM_ROWS
    for path, served in sizes.items():
        counts = (1, 6) if path == "decode" else range(GROUP - 3, TILE_ROWS[path], GROUP)
        wanted = [*itertools.product(range(0, random, _RUN), counts), (random, _RANDOM_ROWS)]
        for start, used in dict.fromkeys((start, min(count, served[-1])) for start, count in wanted):
            yield max(served[0], used), slice(start, start + used)
