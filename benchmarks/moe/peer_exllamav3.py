"""exllamav3's three ways to run an EXL3 layer, built from its wheel. It gets float16 and returns float32."""

import importlib
import importlib.util
import itertools
import os
import shutil
import sys
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
from torch.utils import cpp_extension
from wheels import PeerUnavailable, unpacked
from workload import EXPERTS, HIDDEN, LIMIT, TOP_K, WIDTH, Batch, Call, Contender

from sparkserve_mods.moe.exl3 import MixedExl3Experts

NAME = "exllamav3 1.6.5"
_MODULE = "exllamav3_k234"
_RATES = (2, 3, 4)
_SOURCES = (
    "quant/exl3_moe_coop.cu quant/exl3_moe.cu quant/exl3_devctx.cu quant/reconstruct.cu quant/hadamard.cu "
    "hgemm.cu hgemm_f16acc.cu activation.cu"
)
_HEADERS = "quant/exl3_moe quant/exl3_moe_coop quant/reconstruct quant/hadamard hgemm activation"
_EXPORTS = (
    "exl3_moe_coop exl3_moe exl3_moe_gather exl3_moe_max_concurrency reconstruct_batch reconstruct_had_batch "
    "had_r_128_batch hgemm_batched silu_mul gelu_mul silu_oai_mul relu2_mul relu_mul"
)
_COOP_ROWS = 42
_MCG = (True, False)


def contenders(copies: list[MixedExl3Experts], folder: Path, workspace: Path) -> list[Contender]:
    """All experts must have one rate, and the MCG codebook."""
    # The settings that made it fastest on an H100. Split-K acts only where the scratch has room for it.
    os.environ.update(EXL3_MOE_COOP_KSPLIT="2", EXL3_MOE_RECON_BATCH="32", EXL3_MOE_RECON_MB="1024")
    peer = _Peer(*_loaded(folder, workspace), copies)
    return [
        Contender("exl3_moe_coop", lambda copy, batch: peer.coop(copy, batch, 1), range(1, 49)),
        Contender("exl3_moe_coop, split-K", lambda copy, batch: peer.coop(copy, batch, 2), range(1, 7)),
        Contender("exl3_moe", peer.fused),
        Contender("reconstruct, then cuBLAS", peer.reconstruct, range(512, 4097), capturable=False),
    ]


@cache
def _loaded(folder: Path, workspace: Path) -> tuple[ModuleType, ModuleType]:
    """Its extension, and the module that drives its reconstruct path."""
    package = unpacked("exllamav3", "1.6.5", folder, workspace)
    extension = _extension(package / "exllamav3_ext", folder, workspace)
    return extension, _reconstruct_driver(extension, package)


def _extension(sources: Path, folder: Path, workspace: Path) -> ModuleType:
    """Only the kernels for `_RATES`. The whole package is 169 CUDA files."""
    major, minor = torch.cuda.get_device_capability()
    build = f"torch{torch.__version__}-{sys.implementation.cache_tag}-sm{major}{minor}".replace("+", "_")
    kept = folder / f"{_MODULE}-{build}.so"
    if kept.exists():
        spec = importlib.util.spec_from_file_location(_MODULE, kept)
        assert spec is not None and spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    (workspace / "stubs.cu").write_text(_stubs())
    (workspace / "binding.cpp").write_text(_binding())
    os.environ["TORCH_CUDA_ARCH_LIST"] = f"{major}.{minor}"
    files = [
        *(sources / name for name in _SOURCES.split()),
        *(sources / f"quant/comp_units/exl3_moe_inst_k{rate}_cb1.cu" for rate in _RATES),
        *(sources / f"quant/comp_units/exl3_moe_coop_inst_k{rate}.cu" for rate in _RATES),
        workspace / "stubs.cu",
        workspace / "binding.cpp",
    ]
    try:
        module = cpp_extension.load(
            _MODULE,
            list(map(str, files)),
            extra_cflags=["-O2"],
            extra_cuda_cflags=["-O3", "--use_fast_math", "-w"],
            extra_ldflags=["-lcublas"],
            extra_include_paths=[str(sources)],
            build_directory=str(workspace),
        )
    except (ImportError, OSError, RuntimeError) as error:
        raise PeerUnavailable(f"its build failed: {str(error)[-1500:]}") from error
    shutil.copy(module.__file__, kept)
    return module


def _binding() -> str:
    includes = "".join(f'#include "{header}.cuh"\n' for header in _HEADERS.split())
    exports = "".join(f'm.def("{name}", &{name});' for name in _EXPORTS.split())
    return (
        f"#include <cuda_fp16.h>\n#include <torch/extension.h>\n{includes}"
        "void Graph::record_param(void*, int, int, int) {}\n"
        f"PYBIND11_MODULE({_MODULE}, m) {{ {exports} }}\n"
    )


def _stubs() -> str:
    """Null getters for the other bit rates and codebooks, which the launchers' tables name."""
    whole, halves = [f"k{bits}" for bits in range(9)], ["h1", "h2", "h3"]
    absent = [f"k{bits}" for bits in range(9) if bits not in _RATES]
    getters = [f"{rate}_n{n}_cb1" for rate in absent for n in (128, 256)]
    shapes = ("n128_cb2", "n256_cb2", "n128_cb2_m32", "n128_cb2_m64")
    getters += [f"{rate}_{shape}" for rate in whole + halves for shape in shapes]
    lines = [f'#include "quant/comp_units/exl3_moe{kind}_instances.cuh"' for kind in ("", "_coop")]
    lines += [f"fp_exl3_moe_kernel exl3_moe_kernel_{getter}() {{ return nullptr; }}" for getter in getters]
    for rate in [*absent[1:], *halves]:
        codebook = "int, " if rate in whole else ""
        lines.append(f"MoeCoopKernel exl3_moe_coop_kernel_a_{rate}({codebook}int, bool) {{ return {{}}; }}")
        lines.append(f"MoeCoopKernel exl3_moe_coop_kernel_b_{rate}({codebook}bool) {{ return {{}}; }}")
    return "\n".join([*lines, ""])


def _reconstruct_driver(extension: ModuleType, package: Path) -> ModuleType:
    """Import one of its modules without running the package's `__init__`, which compiles everything."""
    for name in ("exllamav3", "exllamav3.modules", "exllamav3.util"):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(package.parent.joinpath(*name.split(".")))]
    sys.modules["exllamav3.ext"] = SimpleNamespace(exllamav3_ext=extension)  # type: ignore[assignment]
    return importlib.import_module("exllamav3.modules.moe_batch_recon")


def _projections(experts: MixedExl3Experts) -> list[list[torch.Tensor]]:
    """Trellis, suh and svh for gate, up and down."""
    fused = experts.w13_trellis.view(EXPERTS, 2, -1), experts.w13_suh, experts.w13_svh
    down = [experts.w2_trellis.view(EXPERTS, -1), experts.w2_suh, experts.w2_svh]
    return [[tensor[:, 0] for tensor in fused], [tensor[:, 1] for tensor in fused], down]


def _empty(*shape: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cuda")


def _count(ids: torch.Tensor) -> torch.Tensor:
    return ids.new_zeros(EXPERTS + 1).scatter_add_(0, ids, torch.ones_like(ids))


class _Peer:
    def __init__(self, extension: ModuleType, driver: ModuleType, copies: list[MixedExl3Experts]) -> None:
        self._extension = extension
        self._driver = driver
        self._copies = copies
        (self._rate,) = set(map(int, itertools.chain(*copies[0].rates)))
        self._bits = (float(self._rate),) * 3
        self._tables = [
            [
                torch.tensor([expert.data_ptr() for expert in tensor], device="cuda")
                for tensor in itertools.chain(*_projections(experts))
            ]
            for experts in copies
        ]
        self._scratch: dict[tuple[str, int], list[torch.Tensor]] = {}

    def coop(self, copy: int, batch: Batch, splits: int) -> Call:
        rows = min(len(batch.x), _COOP_ROWS)
        slots = splits * TOP_K * rows
        scratch = self._scratch.setdefault(
            ("coop", slots),
            [
                *(_empty(slots, size) for size in (HIDDEN, HIDDEN, WIDTH, WIDTH, WIDTH)),
                _empty(slots, HIDDEN, dtype=torch.float32),
                _empty(18 * slots + 32 * rows + 3, dtype=torch.int32).zero_(),
            ],
        )
        out = _empty(*batch.x.shape, dtype=torch.float32)
        tensors = batch.x.half(), batch.ids.long(), batch.weights.half(), out
        parts = list(zip(*(tensor.split(rows) for tensor in tensors), strict=True))
        settings = -1, -1, HIDDEN, *self._tables[copy], None, None, None, *self._bits, *_MCG, 0, LIMIT, True

        def call() -> torch.Tensor:
            for *inputs, out_part in parts:
                self._extension.exl3_moe_coop(*inputs, *settings, *scratch, out_part, None, None)
            return out

        return call

    def fused(self, copy: int, batch: Batch) -> Call:
        x, ids, weights = batch.x.half(), batch.ids.long().flatten(), batch.weights.half().flatten()
        # It silently drops an expert with more rows than this.
        capacity = max(128, 1 << (int(_count(ids).max()) - 1).bit_length())
        groups = self._extension.exl3_moe_max_concurrency(torch.cuda.current_device())
        scratch = self._scratch.setdefault(
            ("fused", capacity), [_empty(groups, capacity, size) for size in (HIDDEN, HIDDEN, WIDTH, WIDTH)]
        )
        active = TOP_K if len(x) == 1 else -1
        settings = 0, *self._bits, *self._tables[copy], *_MCG * 3, LIMIT, active, None, None, 1, capacity, 16

        def call() -> torch.Tensor:
            out, order = torch.zeros_like(x, dtype=torch.float32), ids.argsort()
            self._extension.exl3_moe(x, out, _count(ids), order // TOP_K, weights[order], *scratch, *settings)
            return out

        return call

    def reconstruct(self, copy: int, batch: Batch) -> Call:
        scales = {
            key: tensors[1:] for key, tensors in zip("gud", _projections(self._copies[copy]), strict=True)
        }
        shapes = (HIDDEN, WIDTH, self._rate), (HIDDEN, WIDTH, self._rate), (WIDTH, HIDDEN, self._rate)
        layer = self._driver.BatchReconLayer(
            *shapes, _MCG, _MCG, _MCG, "silu", LIMIT, batch.x.device, scales, folded=False
        )
        layer.set_static_pointers(*self._tables[copy][::3])
        rows, ids, weights = len(batch.x), batch.ids.long().flatten(), batch.weights.half().flatten()
        pad = torch.nn.functional.pad
        x = pad(batch.x.half(), (0, 0, 0, 1))

        def call() -> torch.Tensor:
            order = ids.argsort()
            tokens, sorted_weights = pad(order // TOP_K, (0, 1), value=rows), pad(weights[order], (0, 1))
            counts = _count(ids).tolist()[:EXPERTS]
            starts = [0, *itertools.accumulate(counts[:-1])]
            groups = self._driver.plan_groups(
                [e for e in range(EXPERTS) if counts[e]], counts.__getitem__, layer.cap
            )
            places, total = [0] * EXPERTS, 0
            for group in groups:
                for expert in group:
                    places[expert], total = total, total + counts[group[0]]
            slabs = _empty(total, HIDDEN, dtype=torch.float32)
            tables = torch.tensor([starts, places, [2] * EXPERTS], device="cuda")
            for group in groups:
                slab = slabs[places[group[0]] :][: len(group) * counts[group[0]]]
                spans = [starts[e] for e in group], [counts[e] for e in group]
                layer.run_group(x, None, tokens, sorted_weights, group, *spans, out_slab=slab)
            out = slabs.new_zeros(rows, HIDDEN)
            self._extension.exl3_moe_gather(out, slabs, ids, order.argsort(), *tables, sorted_weights[:-1])
            return out

        return call
