"""Tells a hung engine from a slow one."""

import math
from dataclasses import dataclass

from sparkserve.base.findings import Finding, error
from sparkserve.protocol.state import duration

# An engine that steps or compiles but moves no token gets this many times HANG_TIMEOUT.
BUSY_ALLOWANCE = 6
_COMPILE_ALLOWANCE = 3


@dataclass(frozen=True)
class Silence:
    """Seconds since each sign of life."""

    step: float
    compiler: float
    token: float
    late_compile: float = math.inf
    """Since a rank logged a compile. Some run inside the worker, where no compiler process shows them."""


def judge(silence: Silence, hang_timeout: float) -> Finding | None:
    excused = silence.late_compile <= _COMPILE_ALLOWANCE * hang_timeout
    if min(silence.step, silence.compiler) > hang_timeout and not excused:
        message = f"the engine hung: no step, token or kernel compile for {duration(silence.step)}"
    elif silence.token > BUSY_ALLOWANCE * hang_timeout:
        message = f"the engine looks busy, but no request has advanced for {duration(silence.token)}"
    else:
        return None
    return error(
        "engine-hung",
        message,
        f"If one step can really take that long, raise HANG_TIMEOUT (now {hang_timeout:g}) in .env "
        "or lower MAX_NUM_BATCHED_TOKENS.",
    )
