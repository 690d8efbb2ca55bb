"""The expert kernels compile for a GB10, and fit it, in the formats that the default tier leaves out."""

import pytest

from sparkserve_mods.moe.program import Program
from sparkserve_mods.moe.supported import RATES
from tests.support import machine_code

PROGRAMS = {
    "K3 for 216 experts": Program(True, 216, 4096, 2048, 6, rates=(3,)),
    "K2 and K4 with 3inst": Program(True, 256, 4096, 2048, 6, codebook="3inst", rates=(2, 4)),
    "every rate with mul1": Program(True, 4096, 1152, 384, 32, codebook="mul1", rates=RATES, gated=False),
    "MXFP4": Program(False, 64, 4096, 2048, 6, mxfp4=True),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_kernel_fits_a_gb10(name, tmp_path):
    program = PROGRAMS[name]
    # At rate 8 a step's weights take 64 registers, and some of the largest tile's values go to the stack.
    machine_code.compile_to_fit(program, tmp_path / "moe.cubin", 256 if 8 in program.rates else 128)
