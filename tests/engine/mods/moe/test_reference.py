import dataclasses
import hashlib
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from sparkserve_mods.moe import exl3, hybrid, layer, reference, synthetic
from sparkserve_mods.moe.reference import relative_error

VECTOR = Path(__file__).parents[3] / "data" / "exl3_k2_mcg.npz"
FORMATS = [synthetic.exl3_experts, synthetic.hybrid_experts]


def seeded():
    return torch.Generator().manual_seed(7)


@pytest.fixture(scope="module")
def vector():
    """Expected values come from exllamav3's and GPTQModel's decoders."""
    with np.load(VECTOR) as arrays:
        return {name: torch.from_numpy(arrays[name]) for name in arrays}


def test_exl3_states_and_inner_matrix_are_exact(vector):
    assert exl3.tile_states(vector["trellis"])[0, 0].tolist() == vector["states_tile00"].tolist()
    assert torch.equal(exl3.inner_matrix(vector["trellis"]), vector["inner"])


def test_exl3_codebook_has_the_known_digest():
    digest = hashlib.sha256(exl3.codebook(torch.device("cpu")).numpy().tobytes()).hexdigest()
    assert digest == "95383563929baa9d1ae5de0be22490284382673620bdd85929feea7bdbef04a9"


def test_exl3_weights_and_product_match_the_vector(vector):
    matrix = exl3.dequantize(vector["trellis"], vector["suh"], vector["svh"])
    assert relative_error(matrix[::16], vector["weight_rows"]) < 5e-4
    assert relative_error(vector["x"].float() @ matrix, vector["y"]) < 5e-4


def gguf_values(kind, *fields):
    parts = [field[..., None].view(torch.uint8) if field.is_floating_point() else field for field in fields]
    return torch.from_numpy(gguf.quants.dequantize(torch.cat(parts, -1).flatten(-2).numpy(), kind))


def test_iq2_xxs_equals_gguf():
    experts = synthetic.hybrid_experts(2, 512, 256, seeded())
    fields = experts.w13_iq2xxs_d, experts.w13_iq2xxs_qs
    expected = gguf_values(gguf.GGMLQuantizationType.IQ2_XXS, *fields)
    assert torch.equal(hybrid.dequantize_iq2_xxs(*fields), expected)


def test_q2_k_equals_gguf():
    experts = synthetic.hybrid_experts(2, 256, 512, seeded())
    fields = experts.w2_q2k_scales, experts.w2_q2k_qs, experts.w2_q2k_d, experts.w2_q2k_dmin
    assert torch.equal(hybrid.dequantize_q2_k(*fields), gguf_values(gguf.GGMLQuantizationType.Q2_K, *fields))


@pytest.mark.parametrize("make", FORMATS)
def test_layer_clamps_skips_padding_and_counts_repeated_ids(make):
    experts = make(3, 512, 256, seeded())
    x = torch.randn(3, 512, generator=seeded())
    x[1] = torch.nan
    ids = torch.tensor([[2, 0], [-1, -1], [1, 1]])
    weights = torch.tensor([[1.0, 0.5], [0.0, 0.0], [0.25, 0.5]])

    def expert_output(row, expert):
        gate_matrix, up_matrix, down_matrix = experts.dequantize(expert)
        gate = (gate_matrix @ x[row]).clamp(max=3)
        return down_matrix @ (gate * gate.sigmoid() * (up_matrix @ x[row]).clamp(-3, 3))

    out = layer.prepare(experts, top_k=2, max_rows=3).forward(x, ids, weights, 3.0)
    assert relative_error(out[0], expert_output(0, 2) + 0.5 * expert_output(0, 0)) < 1e-5
    assert not out[1].any()
    assert relative_error(out[2], 0.75 * expert_output(2, 1)) < 1e-5
    assert relative_error(reference.forward(experts, x, ids, weights, None), out) > 0.1


@pytest.mark.parametrize("make", FORMATS)
def test_synthetic_experts_reach_the_clamp(make):
    gate_matrix, _, _ = make(1, 512, 256, seeded()).dequantize(0)
    assert 3 < (torch.randn(64, 512, generator=seeded()) @ gate_matrix.T).std() < 5


def test_container_names_a_transposed_tensor():
    experts = synthetic.exl3_experts(1, 512, 256, seeded())
    with pytest.raises(ValueError, match=r"w2_trellis is torch.int16 \[1, 32, 16, 32\], expected"):
        dataclasses.replace(experts, w2_trellis=experts.w2_trellis.transpose(1, 2).contiguous())


def test_widths_must_be_whole_blocks():
    with pytest.raises(ValueError, match="expert width is 384"):
        hybrid.HybridExperts.specs(1, 256, 384)
