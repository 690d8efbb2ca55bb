import dataclasses
import hashlib
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch

from sparkserve_mods.moe import exl3, hybrid, layer, mxfp4, reference, supported, synthetic, trellis
from sparkserve_mods.moe.activation import Activation
from sparkserve_mods.moe.reference import relative_error

VECTOR = Path(__file__).parents[3] / "data" / "exl3_k2_mcg.npz"
FORMATS = [synthetic.exl3_experts, synthetic.hybrid_experts, synthetic.mxfp4_experts]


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


@pytest.mark.parametrize("rate", supported.RATES)
def test_states_are_windows_on_the_ring_of_a_tile(rate):
    tile = torch.randint(-(2**15), 2**15, (1, 1, int(16 * rate)), generator=seeded(), dtype=torch.int16)
    ring = "".join(f"{word & 0xFFFFFFFF:032b}" for word in tile.view(torch.int32).flatten().tolist())
    ends = [len(ring) + int((position + 1) * rate) for position in range(256)]
    assert trellis.tile_states(tile).flatten().tolist() == [
        int((2 * ring)[end - 16 : end], 2) for end in ends
    ]


def test_each_matrix_of_mixed_experts_has_its_own_memory_and_none_is_left_over():
    rates = [(2, 3, 4), (2.5, 2, 8), (4, 1, 1.5)]
    experts = exl3.MixedExl3Experts.empty(rates, 256, 128, "mul1")
    places = [(expert, projection) for expert in range(3) for projection in ("gate", "up", "down")]
    for number, place in enumerate(places):
        for half in experts.matrix(*place).trellis.chunk(2, 1):
            half.fill_(number)
    stored = torch.cat((experts.w13_trellis, experts.w2_trellis)).long().bincount()
    assert stored.tolist() == [256 * 128 * rate / 16 for row in rates for rate in row]
    assert experts.matrix(1, "gate").trellis.shape == (16, 8, 40)
    assert experts.matrix(2, "down").trellis.shape == (8, 16, 24)


def test_stacked_experts_are_mixed_experts_at_rate_2():
    stacked = synthetic.exl3_experts(3, 256, 128, seeded())
    assert all(map(torch.equal, stacked.dequantize(2), stacked.as_mixed().dequantize(2)))


@pytest.mark.parametrize(
    ("rates", "codebook", "message"),
    [
        ([(2, 2, 9)], "mcg", "the rate is 9 bits a weight"),
        ([(2, 2, 2), (2, 2)], "mcg", "every expert needs three rates"),
        ([], "mcg", "every expert needs three rates"),
        ([(2, 2, 2)], "2mad", "the codebook is 2mad"),
    ],
)
def test_mixed_experts_name_what_they_cannot_hold(rates, codebook, message):
    with pytest.raises(ValueError, match=message):
        exl3.MixedExl3Experts.empty(rates, 128, 128, codebook)


def test_every_problem_of_a_layer_is_named_without_pytorch():
    sound = {"experts": 216, "hidden": 2944, "width": 384, "top_k": 22}
    assert supported.problems(**sound, rates=[2.0, 3.5], codebooks=["mul1"], activation="gelu") == []
    unsound = {"experts": 5000, "hidden": 2880, "width": 0, "top_k": 2}
    found = supported.problems(**unsound, rates=[4.5, 2], codebooks=["mcg", "mul1"], activation="tanh")
    words = "5000 experts", "size is 2880", "width is 0", "rate is 4.5", "mcg and mul1", "activation is tanh"
    assert all(word in problem for word, problem in zip(words, found, strict=True))
    program = "import sys, sparkserve_mods.moe.supported; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_activations_equal_vllms():
    from vllm.model_executor.layers import activation as theirs
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation

    assert {each.value: each.is_gated for each in MoEActivation} == {
        name: Activation(name, situ_beta=1).gated for name in supported.ACTIVATIONS
    }
    gate, up = 5 * torch.randn(2, 3, 64, generator=seeded())
    stacked, interleaved = torch.cat((gate, up), -1), torch.stack((gate, up), -1).flatten(-2)

    def native(kind, inputs=stacked, **fields):
        return kind.forward_native(SimpleNamespace(**fields), inputs)

    expected = {
        "silu": native(theirs.SiluAndMulWithClamp, swiglu_limit=3, alpha=1, beta=0),
        "swigluoai_uninterleave": native(theirs.SiluAndMulWithClamp, swiglu_limit=3, alpha=1.5, beta=0.5),
        "swigluoai": native(theirs.SwigluOAIAndMul, interleaved, alpha=1.702, limit=7),
        "swiglustep": native(theirs.SwigluStepAndMul, limit=3),
        "situ": native(theirs.SituAndMul, beta=4, linear_beta=8),
        "gelu": native(theirs.GeluAndMul, approximate="none"),
        "gelu_tanh": native(theirs.GeluAndMul, approximate="tanh"),
        "silu_no_mul": torch.nn.functional.silu(gate),
        "relu2_no_mul": native(theirs.ReLUSquaredActivation, gate),
    }
    for name, values in expected.items():
        activation = Activation(name, 1.5, 0.5, 4.0, 8.0)
        found = reference.activate(activation.formula(3.0), gate, up if activation.gated else None)
        assert relative_error(found, values) < 1e-6, name


def test_an_activation_must_suit_the_experts():
    experts = synthetic.mixed_exl3_experts([(2, 2)], 128, 128, seeded())
    with pytest.raises(ValueError, match="silu is for experts with a gate"):
        layer.prepare(experts, top_k=1, max_rows=1)


def test_mxfp4_equals_gguf():
    """ggml puts inputs n and n + 16 of a block into one byte, where DeepSeek puts neighbours."""
    experts = synthetic.mxfp4_experts(1, 256, 128, seeded())
    codes = experts.w2_codes.unflatten(-1, (-1, 16))
    first, second = torch.stack((codes & 15, codes >> 4), -1).flatten(-2).chunk(2, -1)
    expected = gguf_values(gguf.GGMLQuantizationType.MXFP4, experts.w2_scales[..., None], first | second << 4)
    assert torch.equal(mxfp4.dequantize(experts.w2_codes, experts.w2_scales), expected)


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
    assert 2.8 < (torch.randn(64, 512, generator=seeded()) @ gate_matrix.T).std() < 5.7


def test_container_names_a_transposed_tensor():
    experts = synthetic.exl3_experts(1, 512, 256, seeded())
    with pytest.raises(ValueError, match=r"w2_trellis is torch.int16 \[1, 32, 16, 32\], expected"):
        dataclasses.replace(experts, w2_trellis=experts.w2_trellis.transpose(1, 2).contiguous())


def test_widths_must_be_whole_blocks():
    with pytest.raises(ValueError, match="expert width is 384"):
        hybrid.HybridExperts.specs(1, 256, 384)
