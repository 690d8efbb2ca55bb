"""python -m sparkserve_mods.precompile PROCESSES vllm serve FOLDER [FLAG...]

Each process builds the model without weights, lists the same jobs, and takes the next one that is free.
Progress goes to standard output, a line at a time.
"""

import os
import sys
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.utils.system_utils import get_mp_context

from sparkserve_mods.precompile.skeleton import build_skeleton, engine_config

_SECONDS_BETWEEN_LINES = 10
_TAKEN, _DONE, _TOTAL = range(3)


def _work(config: VllmConfig, rendezvous: Path, counts: Any) -> None:
    from sparkserve_mods.precompile.jobs import list_jobs  # importing the kernels may start CUDA

    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    device = torch.device("cuda", 0)
    jobs = list_jobs(build_skeleton(config, device, rendezvous), device)
    counts[_TOTAL] = len(jobs)
    while (number := _advance(counts, _TAKEN)) < len(jobs):
        jobs[number]()
        _advance(counts, _DONE)
    torch.cuda.synchronize()


def _advance(counts: Any, which: int) -> int:
    """Add one to a shared count, and return what it was."""
    with counts.get_lock():
        counts[which] += 1
        return int(counts[which] - 1)


def main(processes: int, argv: list[str]) -> int:
    config = engine_config(argv)
    context = get_mp_context()
    counts = context.Array("i", 3)
    with tempfile.TemporaryDirectory() as folder:
        workers = [
            context.Process(target=_work, args=(config, Path(folder, str(number)), counts))
            for number in range(processes)
        ]
        for worker in workers:
            worker.start()
        shown_at = time.monotonic()
        while running := [worker.sentinel for worker in workers if worker.is_alive()]:
            wait(running, _SECONDS_BETWEEN_LINES)
            if counts[_TOTAL] and time.monotonic() - shown_at >= _SECONDS_BETWEEN_LINES:
                shown_at = time.monotonic()
                print(f"Compiling kernels: {counts[_DONE]} of {counts[_TOTAL]} jobs done", flush=True)
    return int(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
