"""The kernels' own CUDA source, packing and launch code, run on the CPU against the reference."""

import dataclasses
import shutil
from functools import cache

import pytest
import torch

from sparkserve_mods.moe import reference, synthetic
from sparkserve_mods.moe.errors import KernelError, SelfTestError
from sparkserve_mods.moe.kernels import DECODE_ROWS, KernelLayer, Kernels
from sparkserve_mods.moe.packing import pack
from sparkserve_mods.moe.program import MAX_SPLITS, Program
from sparkserve_mods.moe.selftest import SelfTest
from tests.support.cuda_on_cpu import EmulatedModule

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")

EXPERTS, HIDDEN, WIDTH, TOP_K, LIMIT, MAX_ROWS = 16, 512, 256, 2, 10.0, 200
ROWS = {"decode": 19, "small": DECODE_ROWS + 1, "large": MAX_ROWS}
FORMATS = {"exl3": synthetic.exl3_experts, "hybrid": synthetic.hybrid_experts}


def seeded():
    return torch.Generator().manual_seed(3)


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    return cache(lambda program: EmulatedModule(program, tmp_path_factory.mktemp("emulated")))


class Bench:
    """Experts as the checkpoint has them, and a layer over a packed copy."""

    def __init__(self, experts, modules, top_k=TOP_K, max_rows=MAX_ROWS):
        self.experts, program = experts, Program.of(experts, top_k)
        self.module = modules(program)
        self.module.reset()
        copy = dataclasses.replace(experts, **{name: value.clone() for name, value in vars(experts).items()})
        self.layer = KernelLayer(Kernels(program, self.module, max_rows, experts.device), pack(copy))

    def draw(self, rows):
        x = torch.randn(rows, self.experts.hidden, generator=seeded()).bfloat16()
        return x, *synthetic.routing(
            rows, self.experts.count, self.layer.kernels.program.top_k, seeded(), 2.0
        )

    def check(self, x, ids, weights, limit=LIMIT):
        """Row by row, so that one lost slot shows and a padding row must be exactly zero."""
        for tensor in self.layer.kernels.scratch:
            tensor.view(torch.uint8).fill_(0xFF)
        original = x.clone()
        found = self.layer.forward(x, ids, weights, limit)
        expected = reference.forward(self.experts, x, ids, weights, limit)
        assert found.dtype == torch.bfloat16
        assert ((found - expected).norm(dim=1) <= 5e-3 * expected.norm(dim=1)).all()
        assert torch.equal(x.view(torch.int16), original.view(torch.int16))
        return found


@pytest.fixture(params=FORMATS)
def experts(request):
    return FORMATS[request.param](EXPERTS, HIDDEN, WIDTH, seeded())


@pytest.fixture
def bench(experts, modules):
    return Bench(experts, modules)


@pytest.mark.parametrize("path", ROWS)
def test_each_path_handles_skew_repeated_ids_and_padding(bench, path):
    x, ids, weights = bench.draw(ROWS[path])
    ids = ids.clamp(min=EXPERTS - 3)  # the most popular expert needs several tiles
    ids[2::5, 1] = -1
    x[1::9], ids[1::9] = torch.nan, -1
    bench.check(x, ids, weights)
    assert f"{path}_down" in bench.module.launched


def test_a_batch_of_only_padding_gives_zeros(bench):
    x, ids, weights = bench.draw(3)
    assert not bench.check(x, ids.fill_(-1), weights).any()


def test_the_limit_acts_only_when_it_is_given(bench):
    inputs = bench.draw(1)
    assert reference.relative_error(bench.check(*inputs, limit=2.0), bench.check(*inputs, limit=None)) > 0.1


def test_float16_holds_very_quiet_and_very_loud_rows(bench):
    x, ids, weights = bench.draw(2)
    x[0] /= 100
    x[1, ::64] *= 500
    bench.check(x, ids, weights)


def test_long_batches_strided_inputs_and_int64_ids(experts, modules):
    bench = Bench(experts, modules, max_rows=2)
    x, ids, weights = bench.draw(6)
    bench.check(x[::2], ids.long()[::2], weights[::2])


@pytest.mark.parametrize("name", FORMATS)
def test_a_gpu_with_idle_processors_splits_the_inputs(name, modules):
    bench = Bench(FORMATS[name](2, 2048, 1024, seeded()), modules, top_k=1, max_rows=1)
    bench.module.blocks = 1000
    bench.check(*bench.draw(1))
    assert bench.module.launched["decode_gate_up"] == (2 * 1024 // 256 * MAX_SPLITS, 1)
    assert bench.module.launched["decode_down"] == (2048 // 256 * 2, 1)


def test_the_self_test_passes_and_runs_every_kernel(bench):
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)  # as it may be while vLLM loads a model
    try:
        SelfTest.record(bench.experts, TOP_K).check(bench.layer)
    finally:
        torch.set_default_dtype(default)
    assert bench.module.launched.keys() == bench.layer.kernels.program.dynamic_shared_bytes().keys()


def test_the_self_test_refuses_weights_that_were_packed_wrongly(experts, modules):
    bench = Bench(experts, modules, max_rows=48)
    codes = "w2_trellis" if bench.layer.kernels.program.exl3 else "w2_q2k_qs"
    getattr(bench.layer.packed.storage, codes)[-1] = getattr(experts, codes)[-1]
    with pytest.raises(
        SelfTestError, match=r"disagree with the reference.* on the decode path.*allowed: 0.01"
    ):
        SelfTest.record(experts, TOP_K).check(bench.layer)


@pytest.mark.parametrize("path", ROWS)
def test_the_self_test_names_the_one_path_that_is_broken(path, modules):
    """The reference stands in for the other paths, which saves most of the time."""
    bench = Bench(synthetic.hybrid_experts(EXPERTS, HIDDEN, WIDTH, seeded()), modules)
    bench.module.skipped = {f"{path}_gate_up", f"{path}_down"}
    for tensor in bench.layer.kernels.scratch:
        tensor.view(torch.uint8).fill_(0xFF)

    class Layer(KernelLayer):
        def forward(self, x, *rest):
            if self.kernels.path(len(x)) == path:
                return super().forward(x, *rest)
            return reference.forward(bench.experts, x, *rest).bfloat16()

    with pytest.raises(SelfTestError, match=rf"Relative error: nan on the {path} path \([^)]*\); allowed"):
        SelfTest.record(bench.experts, TOP_K).check(Layer(bench.layer.kernels, bench.layer.packed))


def test_the_self_test_blames_the_checkpoint_for_infinite_scales():
    experts = synthetic.exl3_experts(4, HIDDEN, WIDTH, seeded())
    experts.w2_svh[0, 0] = torch.inf
    with pytest.raises(SelfTestError, match="hold NaN or infinity"):
        SelfTest.record(experts, TOP_K)


def test_packing_twice_is_refused(experts):
    packed = pack(experts)
    with pytest.raises(ValueError, match="already packed"):
        pack(packed.storage)


def test_wrong_inputs_are_named(bench):
    x, ids, weights = bench.draw(2)
    with pytest.raises(ValueError, match=r"x is torch.float16 \[2, 512\].*need torch.bfloat16"):
        bench.layer.forward(x.half(), ids, weights, LIMIT)
    with pytest.raises(ValueError, match=r"topk_ids is torch.int32 \[2, 1\]"):
        bench.layer.forward(x, ids[:, :1], weights, LIMIT)
    assert bench.layer.forward(x[:0], ids[:0], weights[:0], LIMIT).shape == (0, HIDDEN)
    assert not bench.module.launched


def test_the_size_limits_are_stated():
    with pytest.raises(KernelError, match="picks 17; the kernels take 1 to 4096 experts and pick 1 to 16"):
        Program(True, 256, 4096, 2048, 17)


@pytest.mark.parametrize("exl3", [True, False])
@pytest.mark.parametrize("max_rows", [4096, 100_000])
def test_scratch_stays_under_a_gibibyte_at_the_real_size(exl3, max_rows):
    kernels = Kernels(Program(exl3, 256, 4096, 2048, 6), None, max_rows, torch.device("meta"))
    assert kernels.pass_rows == 4096
    assert sum(tensor.nbytes for tensor in kernels.scratch) < 1 << 30
