"""Which savings are on, as the recipe says in the environment."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from sparkserve.base.findings import refuse

RELEASED_BITS = 8
DRAFTER_BITS = 4
FINE_BITS = 8
"""Of the head and the compressors, when the attention projections have fewer than `RELEASED_BITS`."""
SCOPE_VARIABLE = "SPARKSERVE_DENSE_SCOPE"

_SWITCH = {"1": True, "0": False, "true": True, "false": False}
_Choice = TypeVar("_Choice")


@dataclass(frozen=True)
class Levers:
    """Without arguments, all are off."""

    lean_step: bool = False
    """The savings that leave the answers as they are: the drafter's, and the hybrid's `wo_a`."""
    adaptive_draft: bool = False
    dense_bits: int = RELEASED_BITS
    all_batches: bool = False
    """Whether long batches use the rounded weights too."""

    @property
    def lossy(self) -> bool:
        return self.dense_bits < RELEASED_BITS


def read_levers(env: Mapping[str, str]) -> Levers:
    """Raises `Refusal` for a value that means nothing."""
    return Levers(
        lean_step=_choose(env, "SPARKSERVE_LEAN_STEP", _SWITCH),
        adaptive_draft=_choose(env, "SPARKSERVE_ADAPTIVE_DRAFT", _SWITCH),
        dense_bits=_choose(env, "SPARKSERVE_DENSE_BITS", {"8": 8, "6": 6, "4": 4}),
        all_batches=_choose(env, SCOPE_VARIABLE, {"decode": False, "all": True}),
    )


def _choose(env: Mapping[str, str], name: str, choices: Mapping[str, _Choice]) -> _Choice:
    """The first choice is the default."""
    value = env.get(name, next(iter(choices)))
    if value.lower() not in choices:
        raise refuse("bad-value", f"{name} is {value!r}", f"Write one of: {', '.join(choices)}.")
    return choices[value.lower()]
