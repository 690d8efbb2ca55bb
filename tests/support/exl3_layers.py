"""EXL3 matrices for tests, and our layers run on them. Needs no vLLM."""

from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file

from sparkserve_mods.exl3.dense import prepare_dense
from sparkserve_mods.exl3.inventory import padded
from sparkserve_mods.exl3.pieces import Matrix
from sparkserve_mods.moe.exl3 import MixedExl3Experts
from sparkserve_mods.moe.layer import prepare
from sparkserve_mods.moe.reference import relative_error

ROWS = (1, 6, 48, 200, 1536)
PARTS = ("trellis", "suh", "svh")
GRANITE = Path(__file__).parents[1] / "data/granite_exl3.safetensors"
GRANITE_CASES = (
    *("K2 mcg", "K2.5 mul1", "K3 3inst", "K4 mul1"),
    *("K1 mcg", "K1.5 mul1", "K3.5 mul1", "K5 3inst", "K6 mul1", "K8 mul1"),
)
GRANITE_TOLERANCE = 1e-2


def random_matrix(outputs, inputs, rate, codebook, random):
    """Padded as exllamav3 pads, and of a size that keeps the norm of its inputs."""
    rows, columns = padded(inputs), padded(outputs)
    shape = rows // 16, columns // 16, round(16 * rate)
    trellis = torch.randint(-(2**15), 2**15, shape, generator=random, dtype=torch.int16)
    suh, svh = (
        (torch.rand(size, generator=random) + 0.5) * torch.randn(size, generator=random).sign()
        for size in (rows, columns)
    )
    whole = Matrix.whole(trellis, (suh * 0.75 / inputs**0.5).half(), svh.half(), codebook)
    return whole.cut(slice(outputs), slice(inputs))


def as_matrix(tensors, codebook):
    return Matrix.whole(*(tensors[part] for part in PARTS), codebook)


def as_experts(experts, codebook):
    """From each expert's gate, up and down, each a dictionary of tensors."""
    lengths = [[matrix["trellis"].shape[2] for matrix in expert] for expert in experts]
    rates = [[length / 16 if length % 16 else length // 16 for length in row] for row in lengths]
    gate = experts[0][0]
    result = MixedExl3Experts.empty(
        rates, len(gate["suh"]), len(gate["svh"]), codebook, device=gate["suh"].device
    )
    for number, expert in enumerate(experts):
        for projection, tensors in zip(result.projections, expert, strict=True):
            for part in PARTS:
                getattr(result.matrix(number, projection), part).copy_(tensors[part])
    return result


def dense_outputs(tensors, codebook, x):
    """Our result for each of `ROWS` first rows of x."""
    layer = prepare_dense([as_matrix(tensors, codebook).copied_to(x.device)], x.device)
    return [layer.forward(x[:rows].bfloat16()) for rows in ROWS]


def expert_outputs(experts, codebook, x, weights):
    """The same with every row routed to every expert."""
    layer = prepare(as_experts(experts, codebook), top_k=len(experts), max_rows=max(ROWS))
    ids = torch.arange(len(experts), device=x.device).repeat(len(x), 1)
    return [layer.forward(x[:rows].bfloat16(), ids[:rows], weights[:rows], None) for rows in ROWS]


def granite_case(name, device):
    """Inputs, and the matrices and outputs that exllamav3 made of Granite's expert at one rate.

    benchmarks/exl3_granite.py wrote them, and docs/exl3.md has their credit.
    """
    stored = load_file(GRANITE, device=str(device))
    found = {"x": stored["x"], "y": stored.get(f"{name}/y"), "codebook": name.split()[1]}
    for projection in ("gate", "up", "down"):
        prefix = f"{name}/{projection}/"
        found[projection] = {
            key.removeprefix(prefix): each for key, each in stored.items() if key.startswith(prefix)
        }
    return SimpleNamespace(**found)


def granite_dense_error(name, device, make_layer, rows):
    """How far `make_layer(pieces)` is from exllamav3, with the kept rows repeated to fill a batch."""
    case = granite_case(name, device)
    layer, picks = make_layer([as_matrix(case.gate, case.codebook).copied_to(device)]), torch.arange(rows) % 2
    return relative_error(layer.forward(case.x[picks]), case.gate["y"][picks])


def granite_expert_error(name, device, make_layer, rows):
    """The same for `make_layer(experts)`, with the one expert chosen by every row.

    Where only the gate was kept it is all three matrices, and the reference does the last product.
    """
    case, picks = granite_case(name, device), torch.arange(rows) % 2
    if case.y is None:
        case.up = case.down = case.gate
        inner = case.gate["y"].float()
        case.y = torch.nn.functional.silu(inner) * inner @ as_matrix(case.down, case.codebook).weight().T
    layer = make_layer(as_experts([[case.gate, case.up, case.down]], case.codebook))
    ids, weights = torch.zeros(rows, 1, dtype=torch.int32, device=device), torch.ones(rows, 1, device=device)
    return relative_error(layer.forward(case.x[picks], ids, weights, None), case.y[picks])
