"""The dense kernels' own source on the CPU emulator, and compiled for a GB10."""

from functools import cache

import pytest
import torch

from sparkserve_mods.lean import product
from sparkserve_mods.lean.program import DenseProgram
from sparkserve_mods.lean.rounding import GROUPS, round_matrix
from sparkserve_mods.moe.errors import KernelError, SelfTestError
from tests.support.cuda_on_cpu import EmulatedModule
from tests.support.machine_code import compile_to_fit

RANDOM = torch.Generator().manual_seed(0)


@pytest.fixture(scope="module", autouse=True)
def emulator(tmp_path_factory):
    @cache
    def load_module(program, _device):
        return EmulatedModule(program, tmp_path_factory.mktemp("dense"))

    with pytest.MonkeyPatch.context() as changes:
        changes.setattr(product, "load_module", load_module)
        yield


def packed(outputs, inputs, bits, **options):
    weight = torch.randn(outputs, inputs, generator=RANDOM) * torch.rand(outputs, 1, generator=RANDOM)
    found = product.prepare(weight.__getitem__, weight.shape, bits, **{"self_test": False} | options)
    found.module.reset()
    return found, round_matrix(weight, bits).matrix()


def assert_close(found, expected, tolerance):
    """Row by row, so that one lost row shows."""
    assert found.shape == expected.shape
    assert ((found - expected).flatten(1).norm(dim=1) < tolerance * expected.flatten(1).norm(dim=1)).all()


@pytest.mark.parametrize("bits", GROUPS)
@pytest.mark.parametrize(("rows", "resident_blocks"), [(1, 1), (9, 2), (25, 100), (36, 1), (53, 1)])
def test_every_kernel_multiplies_with_the_rounded_weights(bits, rows, resident_blocks):
    matrix, weight = packed(96, 512, bits)
    matrix.module.blocks = resident_blocks
    x = torch.randn(rows, 512, generator=RANDOM).bfloat16()
    assert_close(matrix.multiply(x, torch.float32), x.float() @ weight.T, 1e-3)


def test_each_part_meets_its_own_inputs_however_they_lie():
    matrix, weight = packed(384, 128, 6, parts=3)
    x = torch.randn(3, 5, 128, generator=RANDOM).bfloat16().transpose(0, 1)
    expected = torch.einsum("rpi,poi->rpo", x.float(), weight.view(3, 128, 128))
    assert matrix.multiply(x).dtype == torch.bfloat16
    assert_close(matrix.multiply(x), expected, 4e-3)
    assert_close(matrix.multiply(torch.nn.functional.pad(x, (1, 0))[..., 1:]), expected, 4e-3)
    assert matrix.multiply(x[:0]).shape == (0, 3, 128)


def test_a_matrix_that_is_packed_in_pieces_passes_its_self_test(monkeypatch):
    monkeypatch.setattr(product, "_PIECE_WEIGHTS", 1)
    matrix, _ = packed(160, 128, 4, self_test=True)
    assert matrix.shape == (160, 128)
    assert matrix.nbytes == 160 * 128 * 4.5 / 8 + 160 * 4


def test_the_self_test_refuses_wrong_packing(monkeypatch):
    pack_grids = product.pack_grids
    monkeypatch.setattr(product, "pack_grids", lambda rounded: pack_grids(rounded).flip(2))
    with pytest.raises(SelfTestError, match=r"4-bit dense kernel disagrees.*DENSE_BITS=8"):
        packed(32, 128, 4, self_test=True)


def test_other_shapes_are_refused():
    with pytest.raises(KernelError, match="32 outputs and 192 inputs cannot be packed"):
        packed(32, 192, 4)
    with pytest.raises(ValueError, match="not bfloat16 rows of 128 inputs"):
        packed(32, 128, 4)[0].multiply(torch.zeros(2, 128))


@pytest.mark.parametrize("bits", GROUPS)
def test_every_kernel_compiles_for_a_gb10_and_fits_it(bits, tmp_path):
    compile_to_fit(DenseProgram(bits), tmp_path / "dense.cubin", spilled_bytes=0)
