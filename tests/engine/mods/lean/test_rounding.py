"""The rounding of dense weights, and the way back to block FP8."""

import pytest
import torch

from sparkserve_mods.lean import block_fp8
from sparkserve_mods.lean.rounding import GROUPS, round_matrix


def gaussian(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def squared_error(found, weight):
    return float((found - weight).square().sum() / weight.square().sum())


def plainly_rounded(weight, bits):
    """Evenly between each group's least and greatest weight: the same bytes, with no rotation or search."""
    groups = weight.unflatten(1, (-1, GROUPS[bits]))
    low, high = torch.aminmax(groups, dim=-1, keepdim=True)
    step = (high - low) / (2**bits - 1)
    return (((groups - low) / step).round() * step + low).flatten(1)


@pytest.mark.parametrize(("bits", "most"), [(4, 0.0052), (6, 0.00042), (8, 0.000035)])
def test_the_error_is_small_whatever_the_weights_tails(bits, most):
    normal = gaussian(64, 1024)
    outliers = normal * (1 + 9 * (torch.arange(1024) % 50 == 0))
    for weight in (normal, outliers, 1e-6 * normal, torch.ones(4, 256), torch.eye(128)):
        assert squared_error(round_matrix(weight, bits).matrix(), weight) < most
    assert squared_error(plainly_rounded(outliers, bits), outliers) > 1.5 * most


@pytest.mark.parametrize("bits", [4, 6])
def test_the_search_beats_plain_rounding_where_a_rotation_cannot(bits):
    weight = gaussian(64, 1024)
    plain = squared_error(plainly_rounded(weight, bits), weight)
    assert squared_error(round_matrix(weight, bits).matrix(), weight) < 0.92 * plain


def test_zeros_stay_zeros_and_rows_do_not_affect_each_other():
    weight = gaussian(8, 256)
    weight[3] = 0
    whole = round_matrix(weight, 4).matrix()
    assert whole[3].abs().max() < 1e-25
    assert torch.allclose(whole[4:], round_matrix(weight[4:], 4).matrix(), atol=1e-6)


def test_an_expanded_fp8_matrix_returns_to_fp8_exactly():
    values = (40 * gaussian(256, 384)).to(torch.float8_e4m3fn)
    scales = torch.tensor([[-12, -9, -10], [-11, 0, -20]]).exp2()
    expanded = block_fp8.expand(values, scales)
    assert torch.equal(expanded[128:, 128:256], values[128:, 128:256].float())
    assert torch.equal(block_fp8.expand(*block_fp8.shrink(expanded.bfloat16())), expanded)
    assert torch.equal(block_fp8.expand(values, scales, slice(128, 256)), expanded[128:])
