"""What a checkpoint in exllamav3's layout holds, from its headers. Needs neither torch nor vLLM."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from sparkserve.weights.headers import TensorInfo
from sparkserve_mods.moe import supported
from sparkserve_mods.moe.supported import TILE

BLOCK = supported.SIZE_MULTIPLE
"""Of the rotation. exllamav3 pads both sizes of every matrix to a multiple of it."""
HALF_RATES = (1.5, 2.5, 3.5)
"""They exist only with the mul1 codebook."""

_PARTS = ("trellis", "suh", "svh", *supported.MARKERS)
_EXPERT = re.compile(r"(.+\.experts)\.(\d{1,6})\.(\w+)")
_ROLES = {"gate_proj": "gate", "w1": "gate", "up_proj": "up", "w3": "up", "down_proj": "down", "w2": "down"}
_NOT_SERVED = {
    r"\.s[uv]$": "holds packed signs, as exllamav3's first versions wrote; use a newer conversion",
    r"\.signs$": "belongs to a quantized embedding table; use a conversion with --embed_bits 16",
    r"(?<!\.wo_a)\.slice\.\d+\.trellis$": "is part of a wide MLP, and sliced matrices are not served",
}


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


class Stored(NamedTuple):
    """One matrix. Its sizes include the padding."""

    inputs: int
    outputs: int
    rate: float
    codebook: str

    @property
    def parts(self) -> tuple[str, ...]:
        """The last words of its tensors' names."""
        return ("trellis", "suh", "svh", *([self.codebook] if self.codebook in supported.MARKERS else []))


class Place(NamedTuple):
    """Which expert a matrix belongs to."""

    block: str
    expert: int
    projection: str


@dataclass(frozen=True)
class ExpertBlock:
    """The routed experts of one layer."""

    name: str
    projections: tuple[str, ...]
    rates: list[tuple[float, ...]]
    hidden: int
    width: int
    codebook: str
    bias: bool
    tensors: frozenset[str]


@dataclass
class Inventory:
    matrices: dict[str, Stored] = field(default_factory=dict)
    """By the name before `.trellis`. The experts' are among them."""
    places: dict[str, Place] = field(default_factory=dict)
    """Of the matrices that belong to routed experts."""
    blocks: dict[str, ExpertBlock] = field(default_factory=dict)
    plain: dict[str, TensorInfo] = field(default_factory=dict)
    """Every other tensor, biases included."""
    problems: list[str] = field(default_factory=list)

    @property
    def dense(self) -> list[str]:
        return [name for name in self.matrices if name not in self.places]

    @property
    def has_packed_head(self) -> bool:
        return any(name.endswith("head") for name in self.matrices)


def take_inventory(headers: list[dict[str, TensorInfo]]) -> Inventory:
    """Sort the tensors of all shards, and note whatever cannot be served."""
    found = Inventory()
    groups: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
    refusals = [(re.compile(pattern), reason) for pattern, reason in _NOT_SERVED.items()]
    for name, tensor in (entry for header in headers for entry in header.items()):
        owner, _, part = name.rpartition(".")
        found.problems += [f"{name} {reason}" for pattern, reason in refusals if pattern.search(name)]
        if name in found.plain or part in groups.get(owner, ()):
            found.problems.append(f"{name} is in the checkpoint twice")
        if part in _PARTS:
            groups[owner][part] = tensor
            continue
        found.plain[name] = tensor
        if part == "weight" and len(tensor.shape) > 1 and tensor.dtype not in ("BF16", "F16", "F32"):
            found.problems.append(f"{name} is {tensor.dtype}; a matrix must be EXL3 or unquantized")
    for name, parts in groups.items():
        if faults := list(_matrix_problems(name, parts)):
            found.problems += faults
        elif f"{name}.weight" in found.plain:
            found.problems.append(f"{name} is in the checkpoint both quantized and unquantized")
        else:
            rows, columns, length = parts["trellis"].shape
            codebook = next((marker for marker in supported.MARKERS if marker in parts), "3inst")
            found.matrices[name] = Stored(rows * TILE, columns * TILE, length / TILE, codebook)
    if not groups:
        found.problems.append("no tensor's name ends in .trellis, so nothing in it is EXL3")
    if not found.problems:
        _gather_experts(found)
    return found


def _matrix_problems(name: str, parts: Mapping[str, TensorInfo]) -> Iterator[str]:
    if missing := [part for part in ("trellis", "suh", "svh") if part not in parts]:
        table = missing == ["suh", "svh"] and len(parts["trellis"].shape) != 3
        if table:
            yield f"{name} is a quantized embedding table, which is not served"
        else:
            yield from (f"{name}.{part} is missing" for part in missing)
        return
    shape = parts["trellis"].shape
    if len(shape) != 3 or any(not size or size * TILE % BLOCK for size in shape[:2]):
        yield f"{name}.trellis has shape {list(shape)}, which is not whole blocks of {BLOCK} weights"
        return
    if (rate := shape[2] / TILE) not in supported.RATES:
        yield f"{name} is K{rate:g}; the rates are {', '.join(f'K{known:g}' for known in supported.RATES)}"
    elif rate in HALF_RATES and "mul1" not in parts:
        yield f"{name} is K{rate:g}, which exists only with the mul1 codebook, and has no {name}.mul1"
    if all(marker in parts for marker in supported.MARKERS):
        yield f"{name} names two codebooks"
    shapes: dict[str, list[tuple[int, ...]]] = {
        "trellis": [shape],
        "suh": [(shape[0] * TILE,)],
        "svh": [(shape[1] * TILE,)],
    }
    for part, tensor in parts.items():
        dtype = {"trellis": "I16", "suh": "F16", "svh": "F16"}.get(part, "I32")
        if tensor.shape not in (allowed := shapes.get(part, [(), (1,)])):
            yield f"{name}.{part} has shape {list(tensor.shape)}, expected {list(allowed[0])}"
        elif tensor.dtype != dtype:
            yield f"{name}.{part} has dtype {tensor.dtype}, expected {dtype}"


def _gather_experts(found: Inventory) -> None:
    names: dict[str, dict[tuple[int, str], str]] = defaultdict(dict)
    for name in found.matrices:
        if not (match := _EXPERT.fullmatch(name)):
            continue
        block, expert, leaf = match.groups()
        if leaf not in _ROLES:
            found.problems.append(f"{name} is no projection that we know; those are {', '.join(_ROLES)}")
            continue
        found.places[name] = place = Place(block, int(expert), _ROLES[leaf])
        names[block][place.expert, place.projection] = name
    for block, members in names.items():
        if isinstance(made := _expert_block(block, members, found), ExpertBlock):
            found.blocks[block] = made
        else:
            found.problems += made


def _expert_block(
    block: str, members: dict[tuple[int, str], str], found: Inventory
) -> ExpertBlock | list[str]:
    """The block, or what is wrong with it."""
    projections = ("gate", "up", "down") if any(role == "gate" for _, role in members) else ("up", "down")
    count = max(expert for expert, _ in members) + 1
    if problems := supported.count_problems(count, 1):
        return [f"{block}: {problem}" for problem in problems]
    wanted = [(expert, role) for expert in range(count) for role in projections]
    if missing := [key for key in wanted if key not in members]:
        return [f"{block}.{expert} has no EXL3 {role} projection" for expert, role in missing]

    matrices = {key: found.matrices[name] for key, name in members.items()}
    hidden, width, _, codebook = matrices[0, "up"]
    bias = any(f"{name}.bias" in found.plain for name in members.values())
    tensors = []
    for key, name in members.items():
        matrix, sizes = matrices[key], (width, hidden) if key[1] == "down" else (hidden, width)
        if matrix[:2] != sizes:
            problems.append(f"{name} is {matrix.inputs} x {matrix.outputs}, expected {sizes[0]} x {sizes[1]}")
        elif bias and getattr(found.plain.get(f"{name}.bias"), "shape", None) != sizes[1:]:
            problems.append(f"{name}.bias is missing, or does not have {sizes[1]} values")
        tensors += [f"{name}.{part}" for part in (*matrix.parts, *["bias"] * bias)]
    unserved = [
        *supported.size_problems(hidden, width),
        *supported.rate_problems(matrix.rate for matrix in matrices.values()),
        *supported.codebook_problems(matrix.codebook for matrix in matrices.values()),
    ]
    if problems := problems + [f"{block}: {problem}" for problem in unserved]:
        return problems
    rates = [tuple(_number(matrices[expert, role].rate) for role in projections) for expert in range(count)]
    return ExpertBlock(block, projections, rates, hidden, width, codebook, bias, frozenset(tensors))


def _number(rate: float) -> float:
    return int(rate) if rate.is_integer() else rate
