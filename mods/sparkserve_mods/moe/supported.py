"""Which layers the kernels serve. Needs no PyTorch, so a checkpoint's headers can be judged on the host."""

from collections.abc import Iterable

from sparkserve_mods.moe.activation import CURVES

TILE = 16
"""The side of the square of weights that one EXL3 trellis holds."""
RATES: tuple[float, ...] = (1, 1.5, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8)
"""EXL3's bits for a weight. A trellis's last axis is 16 times its rate."""
CODEBOOKS = ("3inst", "mcg", "mul1")
MARKERS = {"mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}
"""The tensor whose presence selects a codebook, and the number that it holds. With neither it is 3inst."""
ACTIVATIONS = tuple(CURVES)
SIZE_MULTIPLE = 128
"""Of the hidden size and the expert width on each rank, for EXL3 and MXFP4."""
MAX_SIZE = 32768
MAX_EXPERTS = 4096
MAX_TOP_K = 32


def problems(
    *,
    experts: int,
    hidden: int,
    width: int,
    top_k: int,
    rates: Iterable[float] = (),
    codebooks: Iterable[str] = (),
    activation: str = "silu",
) -> list[str]:
    """Every reason why the kernels cannot serve one layer of EXL3 or MXFP4 experts."""
    found = [
        *count_problems(experts, top_k),
        *size_problems(hidden, width),
        *rate_problems(rates),
        *codebook_problems(codebooks),
    ]
    if activation not in ACTIVATIONS:
        found.append(f"the activation is {activation}; the kernels have {', '.join(ACTIVATIONS)}")
    return found


def count_problems(experts: int, top_k: int) -> list[str]:
    if 1 <= experts <= MAX_EXPERTS and 1 <= top_k <= MAX_TOP_K:
        return []
    return [
        f"the layer has {experts} experts and picks {top_k}; "
        f"the kernels take 1 to {MAX_EXPERTS} experts and pick 1 to {MAX_TOP_K}"
    ]


def size_problems(hidden: int, width: int, multiple: int = SIZE_MULTIPLE) -> list[str]:
    return [
        f"the {name} is {size}; it must be a positive multiple of {multiple}, up to {MAX_SIZE}"
        for name, size in (("hidden size", hidden), ("expert width", width))
        if not 0 < size <= MAX_SIZE or size % multiple
    ]


def rate_problems(rates: Iterable[float]) -> list[str]:
    return [
        f"the rate is {rate:g} bits a weight; the kernels read {', '.join(map(str, RATES))}"
        for rate in sorted(set(rates))
        if rate not in RATES
    ]


def codebook_problems(codebooks: Iterable[str]) -> list[str]:
    names = sorted(set(codebooks))
    found = [
        f"the codebook is {name}; the kernels have {', '.join(CODEBOOKS)}"
        for name in names
        if name not in CODEBOOKS
    ]
    if len(names) > 1:
        found.append(f"the layer's experts mix the codebooks {' and '.join(names)}; the kernels take one")
    return found
