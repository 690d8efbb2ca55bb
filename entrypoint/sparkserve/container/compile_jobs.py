"""How many compilers may run side by side before the weights load."""

import os
from collections.abc import Mapping

import psutil

from sparkserve.base.findings import refuse

JOBS_BESIDE_WEIGHTS = "2"
"""The images' own MAX_JOBS. It is meant for what vLLM compiles once the memory is nearly full."""

_KEPT_FOR_THE_HOST = 4 * 2**30


def compile_jobs(bytes_per_job: int, environ: Mapping[str, str] = os.environ) -> int:
    """One job for each usable core, or as many as fit the memory that is available now. At least one.

    A MAX_JOBS other than the images' own is the user's, and decides instead.
    """
    if (chosen := environ.get("MAX_JOBS", JOBS_BESIDE_WEIGHTS)) != JOBS_BESIDE_WEIGHTS:
        if not chosen.isdecimal() or int(chosen) < 1:
            raise refuse("bad-value", f"MAX_JOBS={chosen} is not a number of jobs", "Set it to 1 or more.")
        return int(chosen)
    fitting = (psutil.virtual_memory().available - _KEPT_FOR_THE_HOST) // bytes_per_job
    return max(1, min(len(os.sched_getaffinity(0)), fitting))
