"""The dense kernels' own source, run on the CPU, and compiled for a GB10."""

import re
import subprocess
from functools import cache, partial

import pytest
import torch
import triton

from sparkserve_mods.exl3 import dense
from sparkserve_mods.exl3.dense import KernelDense, check_dense
from sparkserve_mods.exl3.pieces import joined_weight
from sparkserve_mods.exl3.program import THREADS, DenseProgram
from sparkserve_mods.moe.compiler import compile_cubin
from sparkserve_mods.moe.errors import SelfTestError
from sparkserve_mods.moe.reference import relative_error
from sparkserve_mods.moe.supported import RATES
from tests.support.cuda_on_cpu import EmulatedModule
from tests.support.exl3_layers import GRANITE_CASES, GRANITE_TOLERANCE, granite_dense_error, random_matrix

CPU = torch.device("cpu")
BFLOAT16 = 4e-3
"""Two roundings: of the weights, if they are written out, and of the result."""


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    return cache(lambda codebook: EmulatedModule(DenseProgram(codebook), tmp_path_factory.mktemp(codebook)))


@pytest.fixture
def module(compiled, monkeypatch):
    monkeypatch.setattr(dense, "DIRECT_ROWS", 48)
    compiled("mul1").reset()
    return compiled("mul1")


def matrix(outputs, inputs, rate):
    return random_matrix(outputs, inputs, rate, "mul1", torch.Generator().manual_seed(outputs))


def layer_of(module, *pieces):
    return KernelDense(
        [each if torch.is_tensor(each) else each.copied_to(CPU) for each in pieces], lambda _: module
    )


def error(layer, rows):
    x = torch.randn(rows, layer.inputs, generator=torch.Generator().manual_seed(0)).bfloat16()
    return relative_error(layer.forward(x), x.float() @ joined_weight(layer.pieces).T)


@pytest.mark.parametrize("rate", RATES)
def test_every_kernel_reads_every_rate(module, rate):
    layer = layer_of(module, matrix(128, 128, rate))
    assert all(error(layer, rows) < BFLOAT16 for rows in (3, 9, 49))
    assert module.launched.keys() == {"multiply_8", "multiply_32", "reconstruct"}


@pytest.mark.parametrize("name", GRANITE_CASES)
def test_trained_weights_give_exllamav3s_own_outputs(compiled, module, name):
    for rows in (2, 9, 49):
        assert (
            granite_dense_error(name, CPU, partial(KernelDense, module_for=compiled), rows)
            < GRANITE_TOLERANCE
        )


@pytest.mark.parametrize(("rows", "blocks", "splits"), [(1, 1, 1), (8, 4, 2), (5, 99, 5), (35, 12, 3)])
def test_split_sums_add_up_again_and_again(module, rows, blocks, splits):
    module.blocks = blocks
    layer = layer_of(module, matrix(256, 1408, 3))
    assert error(layer, rows) == error(layer, rows) < BFLOAT16
    [grid] = module.launched.values()
    assert grid == (splits * -(-rows // 32), 2)


@pytest.mark.parametrize("rows", [2, 11, 49])
def test_a_fused_layer_mixes_rates_padding_odd_shares_and_unquantized_rows(module, monkeypatch, rows):
    monkeypatch.setattr(dense, "_SCRATCH_WEIGHTS", 256 * 256)
    shares = [(2, slice(64, 450)), (8, slice(3, 8)), (2.5, slice(128)), (5, slice(120, 136)), (6, slice(9))]
    pieces = [matrix(450, 320, rate).cut(outputs, slice(77, 250)) for rate, outputs in shares]
    plain = torch.randn(5, 173, generator=torch.Generator().manual_seed(0)).bfloat16() / 13
    assert error(layer_of(module, *pieces, plain, pieces[1]), rows) < BFLOAT16


def test_a_cut_of_a_matrix_is_that_part_of_its_weights():
    whole = matrix(450, 320, 4)
    assert torch.equal(whole.cut(slice(130, 300), slice(200, 320)).weight(), whole.weight()[130:300, 200:])


def test_a_wrong_input_is_refused(module):
    with pytest.raises(ValueError, match=r"x is torch.float32 \[1, 128\] on cpu"):
        layer_of(module, matrix(128, 128, 2)).forward(torch.ones(1, 128))


@pytest.mark.parametrize(("broken", "rows"), [("multiply_8", 7), ("multiply_32", 41), ("reconstruct", 257)])
def test_the_self_test_notices_each_broken_kernel(module, broken, rows):
    layer = layer_of(module, matrix(128, 128, 4))
    check_dense(layer)
    module.skipped.add(broken)
    # A shape of its own, or freed memory could still hold the right answer from another case.
    with pytest.raises(SelfTestError, match=f"disagree with the reference.* for {rows} rows;"):
        check_dense(layer_of(module, matrix(90 + rows % 37, 128, 3)))


def test_the_self_test_names_damaged_scales(module):
    damaged = matrix(128, 128, 4)
    damaged.suh[5] = torch.nan
    with pytest.raises(SelfTestError, match="scales hold NaN"):
        check_dense(layer_of(module, damaged))


def test_every_kernel_fits_a_gb10(tmp_path):
    program, cubin = DenseProgram("mul1"), tmp_path / "dense.cubin"
    cubin.write_bytes(compile_cubin(program, "sm_121"))
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    used = re.findall(r"Function (\w+):\n\s*REG:(\d+) STACK:(\d+) SHARED:(\d+)", listing)
    assert {name for name, *_ in used} == program.dynamic_shared_bytes().keys()
    for name, registers, stack, shared in used:
        assert int(shared) + program.dynamic_shared_bytes()[name] <= 99 * 1024, name
        assert int(registers) * THREADS <= 64 * 1024, name
        assert int(stack) <= 128, f"{name} spills registers"
