"""The dense kernels on a real GPU, at DeepSeek-V4-Flash's sizes."""

import pytest
import torch

from sparkserve_mods.lean.product import prepare
from sparkserve_mods.lean.rounding import round_matrix

SHAPES = [(1, 32768, 1024), (8, 8192, 4096), (1, 4096, 8192), (1, 1536, 4096), (1, 64640, 4096)]


@pytest.mark.parametrize("bits", [4, 6, 8])
@pytest.mark.parametrize(("parts", "outputs", "inputs"), SHAPES)
def test_graphs_of_every_length_match_the_rounded_weights(bits, parts, outputs, inputs):
    random = torch.Generator("cuda").manual_seed(0)
    weight = torch.randn(outputs, inputs, generator=random, device="cuda")
    packed = prepare(weight.__getitem__, weight.shape, bits, parts=parts)
    rounded = torch.cat([round_matrix(rows, bits).matrix() for rows in weight.split(1024)])
    for rows in (*range(1, 50), 200):
        x, graph = (
            torch.zeros(rows, parts, inputs, device="cuda", dtype=torch.bfloat16),
            torch.cuda.CUDAGraph(),
        )
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            out = packed.multiply(x)
            graph.capture_end()
        x.normal_(generator=random)
        out.fill_(torch.nan)
        graph.replay()
        expected = torch.einsum("rpi,poi->rpo", x.float(), rounded.view(parts, -1, inputs))
        assert ((out - expected).norm(dim=2) < 5e-3 * expected.norm(dim=2)).all(), rows
