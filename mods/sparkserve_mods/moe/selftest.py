"""Compares the kernels with the reference on a few of a layer's own experts, on the GPU that will serve."""

from dataclasses import dataclass

import torch

from sparkserve_mods.moe import reference
from sparkserve_mods.moe.errors import SelfTestError
from sparkserve_mods.moe.kernels import KernelLayer, Kernels
from sparkserve_mods.moe.program import TILE_ROWS
from sparkserve_mods.moe.reference import Experts

TOLERANCE = 1e-2
_LIMIT = 10.0
_TILE_UNIT = 16


@dataclass(frozen=True)
class SelfTest:
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    expected: torch.Tensor

    @classmethod
    def record(cls, experts: Experts, top_k: int) -> "SelfTest":
        """Compute the expected output. Call this before packing, so that the test covers the packing too."""
        device, rows = experts.device, max(TILE_ROWS.values())
        generator = torch.Generator(device).manual_seed(0)
        x = torch.randn(
            rows, experts.hidden, generator=generator, device=device, dtype=torch.float32
        ).bfloat16()
        weights = torch.rand(rows, top_k, generator=generator, device=device, dtype=torch.float32) + 0.5

        # The middle expert gets each row once. The other slots repeat the first and last, or are padding.
        others = torch.tensor([-1, 0, experts.count - 1], dtype=torch.int32, device=device)
        ids = others[torch.randint(len(others), (rows, top_k), generator=generator, device=device)]
        ids[:, 0] = experts.count // 2
        expected = reference.forward(experts, x, ids, weights, _LIMIT)
        if not expected.isfinite().all():
            raise SelfTestError(
                "the MoE self-test cannot run: this layer's expert scales hold NaN or infinity. "
                "Verify the checkpoint's files with `sparkserve download`."
            )
        return cls(x, ids, weights, expected)

    def check(self, layer: KernelLayer) -> None:
        """Raise SelfTestError if any path is further than `TOLERANCE` from the reference."""
        failures: dict[str, str] = {}
        for rows, used in _batches(layer.kernels):
            x, weights, expected = (_padded(t[:used], rows, 0) for t in (self.x, self.weights, self.expected))
            found = layer.forward(x, _padded(self.ids[:used], rows, -1), weights, _LIMIT)
            if not (found - expected).norm() <= TOLERANCE * expected.norm():
                path, error = layer.kernels.path(rows), reference.relative_error(found, expected)
                failures.setdefault(path, f"{error:.2g} on the {path} path ({used} of {rows} rows used)")
        if failures:
            raise SelfTestError(
                "the MoE kernels disagree with the reference on this GPU, so its answers would be wrong. "
                f"Relative error: {', '.join(failures.values())}; allowed: {TOLERANCE}. "
                "Please open an issue with this message and the output of `sparkserve doctor`."
            )


def _padded(tensor: torch.Tensor, rows: int, value: int) -> torch.Tensor:
    return torch.nn.functional.pad(tensor, (0, 0, 0, rows - len(tensor)), value=value)


def _batches(kernels: Kernels) -> list[tuple[int, int]]:
    """Rows, and how many of them are not padding, to reach all the code that serving can.

    The prefill paths have their own loop for each multiple of 16 rows in a tile.
    """
    batches = [(rows, rows) for rows in (1, 6, 48)]
    for path in ("small", "large"):
        rows = next((rows for rows in range(1, kernels.pass_rows + 1) if kernels.path(rows) == path), None)
        if rows is not None:
            batches += [(rows, used - 3) for used in range(_TILE_UNIT, TILE_ROWS[path] + 1, _TILE_UNIT)]
    return batches
