"""Checks our kernels on data that we did not encode: Granite's experts, quantized by exllamav3.

    python -m benchmarks.exl3_granite extract FOLDER    # needs the Hub and Transformers, but no GPU
    python -m benchmarks.exl3_granite compare FOLDER    # needs a GPU and nvcc

`compare` runs exllamav3's quantizer at every rate with every codebook, and exllamav3's kernels on the result.
It prints how far ours are from those outputs, exits 1 past 1e-2, and writes FOLDER/granite_exl3.safetensors:
the corner of the data that tests/data keeps.
"""

import argparse
import importlib
import importlib.util
import os
import shutil
import sys
import tempfile
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import torch
from safetensors.torch import load_file, save_file
from torch.utils import cpp_extension

from benchmarks.moe.wheels import unpacked

MODEL, REVISION = "ibm-granite/granite-3.1-1b-a400m-instruct", "0da7a48b0276d500ce5922fd2b33944091fc6c09"
LAYER, EXPERTS, TOKENS = 4, 2, 1536
TOLERANCE = 1e-2
PROJECTIONS = ("gate", "up", "down")
KEPT_EXPERTS = ((2, "mcg"), (2.5, "mul1"), (3, "3inst"), (4, "mul1"))
KEPT_GATES = ((1, "mcg"), (1.5, "mul1"), (3.5, "mul1"), (5, "3inst"), (6, "mul1"), (8, "mul1"))
"""The test vector has one expert at each of the first, and its gate alone at each of the second."""
_WHOLE_RATES = [(bits, codebook) for bits in range(1, 9) for codebook in ("mul1", "mcg", "3inst")]
VARIANTS = tuple(dict.fromkeys([*KEPT_EXPERTS, *KEPT_GATES, *_WHOLE_RATES]))
_CORNER, _KEPT_ROWS = 128, 2

_MODULE = "exllamav3_quantizer"
_SOURCES = [
    *(f"quant/{name}.cu" for name in ("quantize", "pack", "frac", "reconstruct", "hadamard", "exl3_devctx")),
    *(f"quant/comp_units/quantize_tiles_inst_k{bits}.cu" for bits in range(1, 9)),
    "quant/comp_units/quantize_tiles_frac_inst.cu",
]
_HEADERS = ("quantize", "pack", "frac", "reconstruct", "hadamard")
_EXPORTS = (
    "quantize_tiles quantize_tiles_scratch quantize_tiles_frac pack_trellis pack_trellis_frac "
    "reconstruct had_r_128"
)

Tensors = dict[str, torch.Tensor]


def extract(folder: Path) -> None:
    """Save one layer's first experts, and the inputs that the layer gets from our own documentation."""
    from huggingface_hub import snapshot_download
    from transformers import AutoModel, AutoTokenizer

    source = snapshot_download(MODEL, revision=REVISION, allow_patterns=["*.json", "*.safetensors"])
    model = AutoModel.from_pretrained(source, num_hidden_layers=LAYER + 1, dtype=torch.float32)
    text = (Path(__file__).parents[1] / "docs/running.md").read_text()
    ids = AutoTokenizer.from_pretrained(source)(text, return_tensors="pt").input_ids[:, :TOKENS]
    block, seen = model.layers[LAYER].block_sparse_moe, []
    block.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    with torch.no_grad():
        model(ids)
    gate, up = block.experts.gate_up_proj[:EXPERTS].chunk(2, 1)
    tensors = {"x": seen[0], "gate": gate, "up": up, "down": block.experts.down_proj[:EXPERTS]}
    folder.mkdir(parents=True, exist_ok=True)
    save_file({key: value.bfloat16().contiguous() for key, value in tensors.items()}, folder / "granite")


class Exllama:
    """exllamav3's quantizer and its reconstructing linear layer, built from its wheel."""

    def __init__(self, folder: Path, workspace: Path) -> None:
        package = unpacked("exllamav3", "1.6.5", folder, workspace)
        self._kernels = _extension(package / "exllamav3_ext", folder, workspace)
        # The packages' own __init__ files would compile all of it, and two modules need more libraries.
        for name in ("exllamav3", "exllamav3.modules", "exllamav3.modules.quant"):
            sys.modules[name] = ModuleType(name)
            sys.modules[name].__path__ = [str(workspace.joinpath(*name.split(".")))]
        sys.modules["exllamav3.ext"] = SimpleNamespace(exllamav3_ext=self._kernels)
        sys.modules["exllamav3.util.progress"] = sys.modules["exllamav3.util.memory"] = MagicMock()
        self._library = importlib.import_module("exllamav3.modules.quant.exl3_lib.quantize")

    def quantize(self, weights: list[torch.Tensor], inputs: list[torch.Tensor], bits: float, codebook: str):
        """Quantize matrices `[outputs, inputs]` of one shape, each calibrated on its own inputs."""
        hessians = [{"H": x.T @ x, "count": len(x), "finalized": False, "device": x.device} for x in inputs]
        settings = [
            {"seed": seed, "K": bits, "devices": [0], "apply_out_scales": None, codebook: True}
            for seed in range(len(weights))
        ]
        matrices = [weight.T.contiguous() for weight in weights]
        return [tensors for _, tensors in self._library.quantize_exl3_batch(matrices, hessians, settings)]

    def linear(self, matrix: Tensors, x: torch.Tensor) -> torch.Tensor:
        trellis, x = matrix["trellis"], x.half().contiguous()
        rotated, inner = torch.empty_like(x), x.new_empty(len(matrix["suh"]), len(matrix["svh"]))
        self._kernels.had_r_128(x, rotated, matrix["suh"], None, 1.0)
        self._kernels.reconstruct(inner, trellis, trellis.shape[2] / 16, "mcg" in matrix, "mul1" in matrix)
        y = rotated @ inner
        self._kernels.had_r_128(y, y, None, matrix["svh"], 1.0)
        return y.float()

    def expert(self, matrices: list[Tensors], x: torch.Tensor) -> torch.Tensor:
        gate, up, down = matrices
        return self.linear(down, torch.nn.functional.silu(self.linear(gate, x)) * self.linear(up, x))


def _extension(sources: Path, folder: Path, workspace: Path) -> ModuleType:
    major, minor = torch.cuda.get_device_capability()
    build = f"torch{torch.__version__}-{sys.implementation.cache_tag}-sm{major}{minor}".replace("+", "_")
    kept = folder / f"{_MODULE}-{build}.so"
    if kept.exists():
        spec = importlib.util.spec_from_file_location(_MODULE, kept)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    includes = "".join(f'#include "quant/{header}.cuh"\n' for header in _HEADERS)
    exports = "".join(f'm.def("{name}", &{name});' for name in _EXPORTS.split())
    binding = workspace / "binding.cpp"
    binding.write_text(
        f"#include <torch/extension.h>\n{includes}PYBIND11_MODULE({_MODULE}, m) {{{exports}}}\n"
    )
    os.environ["TORCH_CUDA_ARCH_LIST"] = f"{major}.{minor}"
    module = cpp_extension.load(
        _MODULE,
        [*(str(sources / name) for name in _SOURCES), str(binding)],
        extra_cuda_cflags=["-O3", "--use_fast_math", "-w"],
        extra_ldflags=["-lcublas"],
        extra_include_paths=[str(sources)],
        build_directory=str(workspace),
    )
    shutil.copy(module.__file__, kept)
    return module


def corner(matrix: Tensors) -> Tensors:
    """The first block of inputs and outputs, which is an EXL3 matrix in its own right."""
    tiles = _CORNER // 16
    cut = {
        "trellis": matrix["trellis"][:tiles, :tiles],
        **{key: matrix[key][:_CORNER] for key in ("suh", "svh")},
    }
    return matrix | {key: value.contiguous() for key, value in cut.items()}


def vector_entries(
    peer: Exllama, expert: list[Tensors], x: torch.Tensor, bits: float, codebook: str
) -> Tensors:
    if (bits, codebook) not in (*KEPT_EXPERTS, *KEPT_GATES):
        return {}
    corners, name = [corner(matrix) for matrix in expert], f"K{bits:g} {codebook}"
    entries = {f"{name}/gate/y": peer.linear(corners[0], x).half()}
    whole = (bits, codebook) in KEPT_EXPERTS
    if whole:
        entries[f"{name}/y"] = peer.expert(corners, x).half()
    for projection, matrix in zip(PROJECTIONS, corners if whole else corners[:1], strict=False):
        entries |= {f"{name}/{projection}/{key}": matrix[key] for key in ("trellis", "suh", "svh")}
    return entries


def distance(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found.float() - expected).norm() / expected.norm())


def compare(folder: Path, peer: Exllama) -> bool:
    from tests.support import exl3_layers

    real = {key: value.cuda().float() for key, value in load_file(folder / "granite").items()}
    x = real["x"]
    hidden = torch.nn.functional.silu(x @ real["gate"].mT) * (x @ real["up"].mT)
    original = hidden @ real["down"].mT
    weights = torch.rand(len(x), EXPERTS, generator=torch.Generator().manual_seed(0)).cuda() + 0.5
    vector = {"x": x[-_KEPT_ROWS:, :_CORNER].bfloat16().contiguous()}
    quantized = {}
    for bits, codebook in VARIANTS:
        widening = peer.quantize([*real["gate"], *real["up"]], [x] * 2 * EXPERTS, bits, codebook)
        downs = peer.quantize(list(real["down"]), list(hidden), bits, codebook)
        experts = quantized[bits, codebook] = list(
            zip(widening[:EXPERTS], widening[EXPERTS:], downs, strict=True)
        )
        vector |= vector_entries(peer, experts[0], vector["x"], bits, codebook)
    save_file(vector, folder / "granite_exl3.safetensors")

    print(f"{torch.cuda.get_device_name()}: relative L2 distances, the worst of {exl3_layers.ROWS} rows")
    print(
        "| Rate | Codebook | Our dense kernels | Our expert kernels | The unquantized experts |\n"
        + "|---" * 5
        + "|"
    )
    passed = True
    for (bits, codebook), experts in quantized.items():
        outputs = torch.stack([peer.expert(expert, x) for expert in experts])
        routed, gated = (outputs * weights.T[..., None]).sum(0), peer.linear(experts[0][0], x)
        dense = exl3_layers.dense_outputs(experts[0][0], codebook, x)
        sparse = exl3_layers.expert_outputs(experts, codebook, x, weights)
        errors = [
            [distance(found, expected[: len(found)]) for found in batches]
            for batches, expected in ((dense, gated), (sparse, routed))
        ]
        passed &= all(error <= TOLERANCE for batches in errors for error in batches)
        cells = " | ".join(f"{max(batches):.1e}" for batches in errors)
        print(f"| K{bits:g} | {codebook} | {cells} | {distance(outputs, original):.1e} |", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("step", choices=["extract", "compare"])
    parser.add_argument("folder", type=Path, help="keeps the experts, exllamav3's wheel and its build")
    arguments = parser.parse_args()
    if arguments.step == "extract":
        return extract(arguments.folder)
    with tempfile.TemporaryDirectory() as workspace:
        sys.exit(not compare(arguments.folder, Exllama(arguments.folder, Path(workspace))))


if __name__ == "__main__":
    main()
