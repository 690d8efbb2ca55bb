"""The expert kernels' own source, run on the CPU, on an expert that exllamav3 quantized."""

from functools import cache

import pytest
import torch

from sparkserve_mods.moe.kernels import KernelLayer, Kernels
from sparkserve_mods.moe.packing import pack
from sparkserve_mods.moe.program import Program
from tests.support.cuda_on_cpu import EmulatedModule
from tests.support.exl3_layers import GRANITE_CASES, GRANITE_TOLERANCE, granite_expert_error

CPU = torch.device("cpu")
ROWS = (1, 2, 200)


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    module_of = cache(lambda program: EmulatedModule(program, tmp_path_factory.mktemp("emulated")))

    def make_layer(experts):
        program = Program.of(experts, 1)
        return KernelLayer(Kernels(program, module_of(program), max(ROWS), CPU), pack(experts))

    return make_layer


@pytest.mark.parametrize("name", GRANITE_CASES)
def test_it_gives_exllamav3s_own_outputs(emulated, name):
    for rows in ROWS:
        assert granite_expert_error(name, CPU, emulated, rows) < GRANITE_TOLERANCE, rows
