"""The kernels' own CUDA source, packing and launch code, run on the CPU against the reference."""

import dataclasses
import itertools
import math
import shutil
from collections import defaultdict
from functools import cache

import pytest
import torch

from sparkserve_mods.moe import reference, supported, synthetic
from sparkserve_mods.moe.activation import SILU, Activation
from sparkserve_mods.moe.errors import KernelError, SelfTestError
from sparkserve_mods.moe.exl3 import MixedExl3Experts
from sparkserve_mods.moe.kernels import KernelLayer, Kernels
from sparkserve_mods.moe.packing import pack
from sparkserve_mods.moe.program import GROUP, MAX_SPLITS, TILE_ROWS, Program
from sparkserve_mods.moe.selftest import SelfTest
from sparkserve_mods.moe.tensors import tensors_of
from tests.support.cuda_on_cpu import EmulatedModule

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")

EXPERTS, HIDDEN, WIDTH, TOP_K, LIMIT, MAX_ROWS = 16, 512, 256, 2, 10.0, 200
ROWS = {"decode": 19, "small": 65, "large": MAX_ROWS}


def mixed(count, hidden, width, generator):
    """Neighbouring experts differ in every rate, and so do an expert's projections."""
    rates = [[2 + (expert + projection) % 3 for projection in range(3)] for expert in range(count)]
    return synthetic.mixed_exl3_experts(rates, hidden, width, generator)


FORMATS = {"exl3": mixed, "hybrid": synthetic.hybrid_experts}


def seeded():
    return torch.Generator().manual_seed(3)


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    return cache(lambda program: EmulatedModule(program, tmp_path_factory.mktemp("emulated")))


class Bench:
    """Experts as the checkpoint has them, and a layer over a packed copy."""

    def __init__(self, experts, modules, top_k=TOP_K, max_rows=MAX_ROWS, activation=SILU):
        self.experts, program = experts, Program.of(experts, top_k)
        self.module = modules(program)
        self.module.reset()
        copy = dataclasses.replace(
            experts, **{name: each.clone() for name, each in tensors_of(experts).items()}
        )
        kernels = Kernels(program, self.module, max_rows, experts.device)
        self.layer = KernelLayer(kernels, pack(copy), activation)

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
        expected = reference.forward(self.experts, x, ids, weights, limit, self.layer.activation)
        assert found.dtype == x.dtype
        assert ((found - expected).norm(dim=1) <= 5e-3 * expected.norm(dim=1)).all()
        assert torch.equal(x.view(torch.int16), original.view(torch.int16))
        return found

    def check_every_path(self):
        """With as few rows as each path takes, and a padding slot."""
        kernels = self.layer.kernels
        fewest = {kernels.path(rows): rows for rows in range(kernels.pass_rows, 2, -1)}
        assert fewest.keys() == ROWS.keys()
        for rows in fewest.values():
            x, ids, weights = self.draw(rows)
            ids[:, 0] = torch.arange(rows) % self.experts.count
            ids[1, -1] = -1
            self.check(x, ids, weights)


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


@pytest.mark.parametrize(("name", "hidden", "block"), [("exl3", 17 * 128, 128), ("hybrid", 2048, 256)])
def test_a_gpu_with_idle_processors_splits_the_inputs(name, hidden, block, modules):
    bench = Bench(FORMATS[name](2, hidden, 1024, seeded()), modules, top_k=1, max_rows=1)
    bench.module.blocks = 1000
    bench.check(*bench.draw(1))
    assert bench.module.launched["decode_gate_up"] == (2 * 1024 // block * MAX_SPLITS, 1)
    assert bench.module.launched["decode_down"] == (hidden // block * 2, 1)


def test_two_bit_experts_in_the_stacked_container(modules):
    bench = Bench(synthetic.exl3_experts(EXPERTS, HIDDEN, WIDTH, seeded()), modules)
    bench.check(*bench.draw(2))


def test_every_rate_with_mul1_and_no_gate(modules):
    rates = list(zip(supported.RATES[:6], supported.RATES[5:], strict=True))
    experts = synthetic.mixed_exl3_experts(rates, 128, 256, seeded(), "mul1")
    Bench(experts, modules, top_k=1, activation=Activation("relu2_no_mul")).check_every_path()


@pytest.fixture(scope="module")
def unusual():
    """Sizes that are odd multiples of 128, so that a warp spans two slots and a block has idle warps."""
    return synthetic.mixed_exl3_experts(
        [(2, 3, 4), (4, 4, 2), (3, 2, 3)], 384, 128, seeded(), "3inst", bias=True
    )


def test_3inst_with_biases_odd_sizes_and_an_odd_top_k(unusual, modules):
    Bench(unusual, modules, top_k=3).check_every_path()


@pytest.mark.parametrize(
    "name", [name for name in supported.ACTIVATIONS if Activation(name, situ_beta=1).gated]
)
def test_each_gated_activation_with_float16_input(name, unusual, modules):
    bench = Bench(unusual, modules, top_k=3, activation=Activation(name, 1.5, 0.5, 4.0, 8.0))
    x, ids, weights = bench.draw(1)
    found = bench.check(x.half() / 4, ids, weights, limit=1.0)
    expected = reference.forward(unusual, x.half() / 4, ids, weights, 1.0, bench.layer.activation)
    assert reference.relative_error(found, expected) < 1e-3


def test_mxfp4_on_every_path(modules):
    Bench(synthetic.mxfp4_experts(3, 384, 128, seeded()), modules).check_every_path()


def test_mxfp4_scales_beyond_float16_on_either_side(modules):
    experts = synthetic.mxfp4_experts(3, 384, 128, seeded())
    experts.w13_scales[:, :, 0], experts.w13_scales[:, ::9, 1], experts.w2_scales[:, ::5, 2] = 0, 131, 133
    bench = Bench(experts, modules)
    bench.check(*bench.draw(2))
    assert bench.layer.packed.gains == (8, 32)


def test_layers_with_the_same_set_of_rates_share_a_program():
    def program(rates):
        return Program.of(MixedExl3Experts.empty([rates], 128, 128, "mcg", device="meta"), 1)

    assert len({program(rates) for rates in itertools.product((2, 3), repeat=3)}) == 3
    assert program((2, 2, 2)) == Program.of(synthetic.exl3_experts(1, 128, 128, seeded()), 1)
    assert program((3, 3, 3)) == program((3.0, 3.0, 3.0))


def test_the_self_test_passes_and_runs_every_kernel(unusual, modules):
    bench = Bench(unusual, modules, top_k=3)
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)  # as it may be while vLLM loads a model
    try:
        SelfTest.record(unusual, 3).check(bench.layer)
    finally:
        torch.set_default_dtype(default)
    assert bench.module.launched.keys() == bench.layer.kernels.program.dynamic_shared_bytes().keys()


def test_the_self_test_refuses_weights_that_were_packed_wrongly(experts, modules):
    bench = Bench(experts, modules, max_rows=48)
    codes = "w2_trellis" if bench.layer.kernels.program.exl3 else "w2_q2k_qs"
    getattr(bench.layer.packed.storage, codes).view(-1)[-8192:] = getattr(experts, codes).view(-1)[-8192:]
    with pytest.raises(
        SelfTestError, match=r"disagree with the reference.* on the decode path.*allowed: 0.01"
    ):
        SelfTest.record(experts, TOP_K).check(bench.layer)


@pytest.mark.parametrize("top_k", [1, 6])
def test_the_self_test_reaches_each_rate_with_each_number_of_groups_on_each_path(top_k):
    rates = [[2, 2, 2] for _ in range(40)]
    rates[5][0], rates[7][1], rates[31][2], rates[33][2] = 3, 3, 3, 4
    experts = synthetic.mixed_exl3_experts(rates, 128, 128, seeded())
    reached = defaultdict(set)

    class Layer(KernelLayer):
        def forward(self, x, ids, *rest):
            chosen, counts = ids[ids >= 0].unique(return_counts=True)
            for expert, count in zip(chosen.tolist(), counts.tolist(), strict=True):
                groups = math.ceil(count / GROUP)
                reached[self.kernels.path(len(x))].update((kind, groups) for kind in enumerate(rates[expert]))
            return reference.forward(experts, x, ids, *rest)

    kernels = Kernels(Program.of(experts, top_k), None, 4096, torch.device("meta"))
    SelfTest.record(experts, top_k).check(Layer(kernels, None))
    kinds = {kind for row in rates for kind in enumerate(row)}
    for path, rows in TILE_ROWS.items():
        assert reached[path] >= set(itertools.product(kinds, range(1, rows // GROUP + 1)))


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
    with pytest.raises(
        ValueError, match=r"x is torch.float32 \[2, 512\].*need torch.bfloat16 or torch.float16"
    ):
        bench.layer.forward(x.float(), ids, weights, LIMIT)
    with pytest.raises(ValueError, match=r"topk_ids is torch.int32 \[2, 1\]"):
        bench.layer.forward(x, ids[:, :1], weights, LIMIT)
    assert bench.layer.forward(x[:0], ids[:0], weights[:0], LIMIT).shape == (0, HIDDEN)
    assert not bench.module.launched


def test_launches_are_early_only_for_a_module_that_can_do_that():
    calls = []

    class Plain:
        def resident_blocks(self, name):
            return 1

        def launch(self, name, grid, threads, argument):
            calls.append(None)

    class Early(Plain):
        def launch(self, name, grid, threads, argument, *, early=False):
            calls.append(early)

    experts = synthetic.exl3_experts(2, 128, 128, seeded())
    packed, routing = pack(experts), synthetic.routing(1, 2, 1, seeded())
    for module in (Plain(), Early()):
        kernels = Kernels(Program.of(experts, 1), module, 1, experts.device)
        KernelLayer(kernels, packed).forward(torch.ones(1, 128).bfloat16(), *routing, None)
    assert calls == [None] * 5 + [True] * 5


def test_the_size_limits_are_stated():
    with pytest.raises(KernelError, match="picks 33; the kernels take 1 to 4096 experts and pick 1 to 32"):
        Program(True, 256, 4096, 2048, 33)


@pytest.mark.parametrize("exl3", [True, False])
@pytest.mark.parametrize("max_rows", [4096, 100_000])
def test_scratch_stays_under_a_gibibyte_at_the_real_size(exl3, max_rows):
    kernels = Kernels(Program(exl3, 256, 4096, 2048, 6), None, max_rows, torch.device("meta"))
    assert kernels.pass_rows == 4096
    assert sum(tensor.nbytes for tensor in kernels.scratch) < 1 << 30


def test_a_drafter_borrows_the_scratch_of_its_model_where_that_is_enough():
    device = torch.device("cpu")
    model = Kernels(Program(True, 16, 256, 256, 2), None, 300, device)
    drafter = Kernels(Program(False, 4, 256, 256, 2, mxfp4=True), None, 300, device, [model])
    wider = Kernels(Program(True, 16, 256, 512, 2), None, 300, device, [model])
    assert [ours is theirs for ours, theirs in zip(drafter.scratch, model.scratch, strict=True)] == [True] * 5
    assert wider.scratch[1].nbytes == 2 * model.scratch[1].nbytes
