"""The kernels on a real GPU: at DeepSeek-V4-Flash's size, at half its width, and at other models' sizes."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

from sparkserve_mods.moe import layer, packing, reference, synthetic
from sparkserve_mods.moe.activation import Activation
from sparkserve_mods.moe.errors import SelfTestError
from sparkserve_mods.moe.kernels import DECODE_ROWS
from sparkserve_mods.moe.supported import ACTIVATIONS, RATES

EXPERTS, HIDDEN, TOP_K, LIMIT, MAX_ROWS = 256, 4096, 6, 10.0, 4096
ROWS = (1, 6, 48, DECODE_ROWS, DECODE_ROWS + 1, 512, 4096)
ROUTINGS = ("uniform", "skewed", "one expert", "repeated ids", "padding")


def mixed(count, hidden, width, generator, rates=(2, 3, 4), codebook="mcg", gated=True, bias=False):
    table = synthetic.rate_table(count, dict.fromkeys(rates, 1), generator, gated=gated)
    return synthetic.mixed_exl3_experts(table, hidden, width, generator, codebook, bias=bias)


FORMATS = {"exl3": mixed, "hybrid": synthetic.hybrid_experts, "mxfp4": synthetic.mxfp4_experts}
# Experts, hidden size, width and top-k; then what else `mixed` needs.
OTHER_LAYERS = {
    "many small experts": ((512, 2048, 384, 10), {"rates": RATES[1:7], "codebook": "mul1"}),
    "biases": ((32, 2944, 2944, 3), {"rates": (3, 4), "codebook": "3inst", "bias": True}),
    "no gate": ((128, 1024, 2688, 22), {"rates": (4, 5, 6, 7, 8), "gated": False}),
    "few experts": ((8, 1152, 1408, 1), {"rates": (1,), "codebook": "mul1"}),
}


def draw(rows, routing, generator):
    x = torch.randn(rows, HIDDEN, generator=generator, device="cuda").bfloat16()
    ids, weights = synthetic.routing(rows, EXPERTS, TOP_K, generator, 2.0 if routing == "skewed" else 0.0)
    if routing == "one expert":
        ids.fill_(EXPERTS - 1)
    elif routing == "repeated ids":
        ids[:, 3:] = ids[:, :1]
    elif routing == "padding":
        x[1::3], ids[1::3], weights[1::3] = torch.nan, -1, 0
        ids[:, 2], weights[:, 2] = -1, 0
    return x, ids, weights


@pytest.fixture(scope="module", params=[(name, width) for name in FORMATS for width in (2048, 1024)], ids=str)
def real(request):
    name, width = request.param
    generator = torch.Generator("cuda").manual_seed(1)
    experts = FORMATS[name](EXPERTS, HIDDEN, width, generator)
    inputs = {(rows, routing): draw(rows, routing, generator) for rows in ROWS for routing in ROUTINGS}
    joined = map(torch.cat, zip(*inputs.values(), strict=True))
    outputs = reference.forward(experts, *joined, LIMIT).split([rows for rows, _ in inputs])
    unclamped = reference.forward(experts, *inputs[6, "uniform"], None)

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    prepared = layer.prepare(experts, top_k=TOP_K, max_rows=MAX_ROWS)
    return SimpleNamespace(
        layer=prepared,
        inputs=inputs,
        expected=dict(zip(inputs, outputs, strict=True)),
        unclamped=unclamped,
        kept_bytes=torch.cuda.memory_allocated() - before,
        peak_bytes=torch.cuda.max_memory_allocated() - before,
    )


@pytest.mark.parametrize("rows", ROWS)
def test_one_graph_follows_every_routing(real, rows):
    static = [tensor.clone() for tensor in real.inputs[rows, "uniform"]]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = real.layer.forward(*static, LIMIT)
    for routing in ROUTINGS:
        for target, source in zip(static, real.inputs[rows, routing], strict=True):
            target.copy_(source)
        for tensor in (out, *real.layer.kernels.scratch):
            tensor.view(torch.uint8).fill_(0xFF)
        graph.replay()
        expected = real.expected[rows, routing]
        worst = ((out - expected).norm(dim=1) / expected.norm(dim=1)).nan_to_num().max()
        error = reference.relative_error(out, expected)
        print(f"{rows} rows, {routing}: error {error:.2e}, worst row {worst:.2e}")
        # Row by row, so that one lost slot among thousands shows, and a padding row must be exactly zero.
        assert ((out - expected).norm(dim=1) <= 1e-2 * expected.norm(dim=1)).all(), routing


@pytest.mark.parametrize("rows", [48, 512, 4096])
def test_results_repeat_exactly_and_x_is_untouched(real, rows):
    x, ids, weights = real.inputs[rows, "skewed"]
    original = x.clone()
    first = real.layer.forward(x, ids, weights, LIMIT)
    assert all(torch.equal(real.layer.forward(x, ids.long(), weights, LIMIT), first) for _ in range(10))
    assert torch.equal(x, original)


def test_a_batch_beyond_the_scratch_runs_in_passes(real):
    keys = (4096, "uniform"), (512, "padding")
    joined = map(torch.cat, zip(*(real.inputs[key] for key in keys), strict=True))
    expected = torch.cat([real.expected[key] for key in keys])
    assert reference.relative_error(real.layer.forward(*joined, LIMIT), expected) < 1e-2


def test_no_limit_means_no_clamp(real):
    out = real.layer.forward(*real.inputs[6, "uniform"], None)
    assert (
        reference.relative_error(out, real.unclamped)
        < 1e-2
        < reference.relative_error(out, real.expected[6, "uniform"])
    )


def test_preparing_keeps_only_the_scratch(real):
    print(f"kept {real.kept_bytes >> 20} MiB, peak {real.peak_bytes >> 20} MiB")
    scratch = sum(tensor.nbytes for tensor in real.layer.kernels.scratch)
    assert scratch < 1 << 30
    assert real.kept_bytes < scratch + (16 << 20)
    assert real.peak_bytes < scratch + (512 << 20)


def test_layers_share_scratch_and_the_self_test_refuses_wrong_packing(monkeypatch):
    def prepare():
        experts = synthetic.hybrid_experts(16, 512, 256, torch.Generator("cuda").manual_seed(2))
        return layer.prepare(experts, top_k=2, max_rows=256)

    def swap_projections(experts):
        packed = packing.pack(experts)
        packed.down.codes = packed.gate_up.codes
        return packed

    assert prepare().kernels is prepare().kernels
    monkeypatch.setattr(layer, "pack", swap_projections)
    with pytest.raises(SelfTestError, match=r"decode path.*small path.*large path"):
        prepare()


@pytest.mark.parametrize("name", OTHER_LAYERS)
def test_other_layers_with_each_activation_and_input_type(name):
    (count, hidden, width, top_k), options = OTHER_LAYERS[name]
    generator = torch.Generator("cuda").manual_seed(3)
    experts = mixed(count, hidden, width, generator, **options)
    activations = [Activation(each, 1.5, 0.5, 4.0, 8.0) for each in ACTIVATIONS]
    activations = [each for each in activations if each.gated == options.get("gated", True)]
    sizes = (1, 5, 40, 129, 1500)
    x = torch.randn(sum(sizes), hidden, generator=generator, device="cuda").bfloat16()
    ids, weights = synthetic.routing(len(x), count, top_k, generator, 1.0)
    ids[3::7, -1] = -1
    # The reference is slow with many experts, and the activation does not depend on their number.
    activations = activations if count <= 32 else activations[-1:]
    expected = [reference.forward(experts, x, ids, weights, LIMIT, each) for each in activations]

    prepared = layer.prepare(experts, top_k=top_k, max_rows=1024, activation=activations[0])
    assert {prepared.kernels.path(min(rows, 1024)) for rows in sizes} >= {"decode", "small"}
    for activation, wanted in zip(activations, expected, strict=True):
        forward = dataclasses.replace(prepared, activation=activation).forward
        for dtype in (torch.bfloat16, torch.float16):
            parts = zip(*(tensor.split(sizes) for tensor in (x.to(dtype), ids, weights)), strict=True)
            out = torch.cat([forward(*part, LIMIT) for part in parts])
            worst = ((out - wanted).norm(dim=1) / wanted.norm(dim=1)).nan_to_num().max()
            print(f"{name}, {activation.name}, {dtype}: worst row {worst:.2e}")
            assert out.dtype == dtype
            assert ((out - wanted).norm(dim=1) <= 1e-2 * wanted.norm(dim=1)).all(), (activation, dtype)


@pytest.mark.parametrize("rows", [1, 6, 200])
def test_kernels_that_start_early_wait_for_their_inputs_beside_another_stream(rows):
    """Each layer reads what the last one has only just made, as in a model with a shared expert."""
    generator = torch.Generator("cuda").manual_seed(4)
    routed = layer.prepare(mixed(64, 1024, 512, generator, rates=(3,)), top_k=4, max_rows=rows)
    x = torch.randn(rows, 1024, generator=generator, device="cuda").bfloat16()
    ids, weights = synthetic.routing(rows, 64, 4, generator)
    side = torch.cuda.Stream()

    def model(between):
        state = x
        for index in range(8):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                shared = state.sin()
            chosen = (ids + index) % 64
            between()
            first = routed.forward(state, chosen, weights, LIMIT)
            between()
            second = routed.forward(first, ids, weights, LIMIT)
            torch.cuda.current_stream().wait_stream(side)
            state = second.tanh() + shared
        return state

    expected = model(torch.cuda.synchronize)
    assert expected.isfinite().all() and torch.equal(model(lambda: None), expected)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = model(lambda: None)
    for _ in range(50):
        out.zero_()
        graph.replay()
        assert torch.equal(out, expected)
