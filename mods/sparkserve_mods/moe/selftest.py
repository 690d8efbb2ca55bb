"""Compares the kernels with the reference on a few of a layer's own experts, on the GPU that will serve."""

from dataclasses import dataclass

import torch

from sparkserve_mods.moe import reference
from sparkserve_mods.moe.errors import SelfTestError
from sparkserve_mods.moe.kernels import DECODE_ROWS, KernelLayer, Kernels
from sparkserve_mods.moe.program import TILE_ROWS
from sparkserve_mods.moe.reference import Experts

TOLERANCE = 1e-2
_LIMIT = 10.0
_BUSY_ROWS = 160


@dataclass(frozen=True)
class SelfTest:
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    expected: torch.Tensor
    batches: list[int]

    @classmethod
    def record(cls, experts: Experts, kernels: Kernels) -> "SelfTest":
        """Compute the expected output. Call this before packing, so that the test covers the packing too."""
        device, top_k = experts.device, kernels.program.top_k
        batches = _batches(kernels)
        rows = batches[-1]
        generator = torch.Generator(device).manual_seed(0)
        x = torch.randn(
            rows, experts.hidden, generator=generator, device=device, dtype=torch.float32
        ).bfloat16()
        weights = torch.rand(rows, top_k, generator=generator, device=device, dtype=torch.float32) + 0.5

        # Three experts of unequal popularity give repeated ids, and both full and partial tiles.
        # The second row and all rows past the busy ones are padding.
        first, middle, last = 0, experts.count // 2, experts.count - 1
        choices = torch.tensor([last] * 5 + [first] * 2 + [middle], dtype=torch.int32, device=device)
        ids = choices[torch.randint(len(choices), (rows, top_k), generator=generator, device=device)]
        ids[1:2] = ids[_BUSY_ROWS:] = -1
        return cls(x, ids, weights, reference.forward(experts, x, ids, weights, _LIMIT), batches)

    def check(self, layer: KernelLayer) -> None:
        """Raise SelfTestError if any path is further than `TOLERANCE` from the reference."""
        if not self.expected.isfinite().all():
            raise SelfTestError(
                "the MoE self-test cannot run: this layer's expert scales hold NaN or infinity. "
                "Verify the checkpoint's files with `sparkserve download`."
            )
        failures = []
        for rows in self.batches:
            expected = self.expected[:rows]
            found = layer.forward(self.x[:rows], self.ids[:rows], self.weights[:rows], _LIMIT)
            if not (found - expected).norm() <= TOLERANCE * expected.norm():
                error = reference.relative_error(found, expected)
                failures.append(f"{error:.2g} at {rows} rows ({layer.kernels.path(rows)} path)")
        if failures:
            raise SelfTestError(
                f"the MoE kernels disagree with the reference on this GPU, so its answers would be wrong. "
                f"Relative error: {', '.join(failures)}; allowed: {TOLERANCE}. "
                "Please open an issue with this message and the output of `sparkserve doctor`."
            )


def _batches(kernels: Kernels) -> list[int]:
    """Row counts that reach every path that serving can."""
    sizes = {min(rows, kernels.pass_rows) for rows in (1, 6, DECODE_ROWS)}
    for path in TILE_ROWS:
        reaching = (rows for rows in range(1, kernels.pass_rows + 1) if kernels.path(rows) == path)
        sizes.add(next(reaching, 1))
    return sorted(sizes)
