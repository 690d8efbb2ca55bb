"""The dense EXL3 kernels on a GPU, and both kinds of kernel on data that exllamav3 made."""

from functools import partial

import pytest
import torch

from sparkserve_mods.exl3.dense import DIRECT_ROWS, prepare_dense
from sparkserve_mods.exl3.inventory import HALF_RATES
from sparkserve_mods.exl3.pieces import joined_weight
from sparkserve_mods.moe.layer import prepare
from sparkserve_mods.moe.reference import relative_error
from sparkserve_mods.moe.supported import CODEBOOKS, RATES
from tests.support import exl3_layers
from tests.support.exl3_layers import GRANITE_TOLERANCE, random_matrix

GPU = torch.device("cuda", 0)
BFLOAT16 = 4e-3
ROWS = (1, 8, 9, 33, DIRECT_ROWS, DIRECT_ROWS + 1, 2048)


def matrix(outputs, inputs, rate, codebook="mul1"):
    return random_matrix(outputs, inputs, rate, codebook, torch.Generator().manual_seed(outputs))


def inputs(rows, count):
    return torch.randn(rows, count, device=GPU, generator=torch.Generator(GPU).manual_seed(rows)).bfloat16()


def assert_matches(*pieces):
    pieces = [each.to(GPU) if torch.is_tensor(each) else each.copied_to(GPU) for each in pieces]
    layer, weight = prepare_dense(pieces, GPU), joined_weight(pieces)
    for rows in ROWS:
        x = inputs(rows, weight.shape[1])
        assert relative_error(layer.forward(x), x.float() @ weight.T) < BFLOAT16, rows


@pytest.mark.parametrize("codebook", CODEBOOKS)
def test_every_rate_matches_the_reference(codebook):
    rates = [rate for rate in RATES if codebook == "mul1" or rate not in HALF_RATES]
    assert_matches(*(matrix(512, 2816, rate, codebook) for rate in rates))


def test_a_head_is_written_out_in_bands():
    assert_matches(matrix(151_936, 2048, 6).cut(slice(75_968, None)))


def test_a_fused_layer_mixes_codebooks_odd_shares_and_unquantized_rows():
    share = slice(1440, 2880)
    query, key = matrix(4096, 2880, 4, "mcg"), matrix(576, 2880, 2.5)
    plain = torch.randn(7, 1440).bfloat16() / 38
    assert_matches(query.cut(slice(2048), share), plain, key.cut(slice(288, 576), share))


def test_graphs_on_two_streams_give_the_same_bits_every_time():
    layers = [prepare_dense([matrix(1024, 8192, rate).copied_to(GPU)], GPU) for rate in (3, 5)]
    batches, graph, side = [inputs(rows, 8192) for rows in ROWS], torch.cuda.CUDAGraph(), torch.cuda.Stream()
    expected = [layer.forward(x) for layer in layers for x in batches]
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            found = [layers[0].forward(x) for x in batches]
        found += [layers[1].forward(x) for x in batches]
        torch.cuda.current_stream().wait_stream(side)
    for _ in range(50):
        for each in found:
            each.fill_(torch.nan)
        graph.replay()
        assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("name", exl3_layers.GRANITE_CASES)
def test_a_trained_matrix_gives_exllamav3s_own_outputs(name):
    for rows in ROWS:
        error = exl3_layers.granite_dense_error(name, GPU, partial(prepare_dense, device=GPU), rows)
        assert error < GRANITE_TOLERANCE, rows


@pytest.mark.parametrize("name", exl3_layers.GRANITE_CASES)
def test_a_trained_expert_gives_exllamav3s_own_outputs(name):
    for rows in ROWS:
        error = exl3_layers.granite_expert_error(
            name, GPU, partial(prepare, top_k=1, max_rows=max(ROWS)), rows
        )
        assert error < GRANITE_TOLERANCE, rows
