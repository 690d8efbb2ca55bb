"""Compile a recipe's FlashInfer modules before its weights load, while there is memory for the compiler.

vLLM would compile them at first use, beside a nearly full unified memory. They are built side by side in a
child process, which gives all its memory back, into the cache where vLLM then finds them.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sparkserve.base.findings import Finding, Refusal, warning
from sparkserve.container.compile_jobs import compile_jobs
from sparkserve.recipes.warmup import ATTENTION, MODULES, XQA, check_modules

_BYTES_PER_JOB = 6 * 2**30
"""An allowance for one nvcc on FlashInfer's largest CUTLASS sources."""
_PROGRESS_EVERY_S = 30
_MOST_JOBS = 4096
"""The job slots are bytes in a pipe, which holds at least this many."""
_NOT_INSTALLED = 3


def module_spec(name: str) -> Any:
    """FlashInfer's description of the build. Imports torch."""
    import torch

    caches = {"fp8": torch.float8_e4m3fn, "bf16": torch.bfloat16}
    if attention := ATTENTION.fullmatch(name):
        from flashinfer.jit.attention.modules import _gen_batch_prefill_primary_module

        # Prefill. It decodes too where vLLM does not use XQA, as on a host that cannot reach NVIDIA's server.
        size, types = int(attention[1]), (torch.bfloat16, caches[attention[2]], torch.bfloat16, torch.int32)
        return _gen_batch_prefill_primary_module("fa2", *types, size, size, 0, False, False, False)
    if xqa := XQA.fullmatch(name):
        from flashinfer.jit.xqa import gen_xqa_module

        return gen_xqa_module(
            input_dtype=torch.bfloat16,
            kv_cache_dtype=caches[xqa["cache"]],
            page_size=int(xqa["page"]),
            head_dim=int(xqa["head"]),
            head_group_ratio=int(xqa["group"]),
            use_sliding_window=False,
            output_dtype=torch.bfloat16,
            q_seq_len=int(xqa["query"]),
        )
    module, _, function = MODULES[name].partition(":")
    return getattr(import_module(f"flashinfer.{module}"), function)()


def warm_up(names: Sequence[str], environ: Mapping[str, str]) -> list[Finding]:
    """Compile the named FlashInfer modules.

    `environ` must be vLLM's own, or it compiles again. A failure only warns: vLLM may not need it.
    """
    if (findings := check_modules(names)) or not names:
        return findings
    try:
        jobs = min(compile_jobs(_BYTES_PER_JOB, environ), _MOST_JOBS)
    except Refusal as refusal:
        return list(refusal.findings)
    command = [sys.executable, "-P", "-m", "sparkserve.container.warmup", *dict.fromkeys(names)]
    env = {**environ, "MAX_JOBS": str(jobs)}
    status = subprocess.run(command, env=env, stdin=subprocess.DEVNULL).returncode
    if not status:
        return []
    if status == _NOT_INSTALLED:
        message = f"FlashInfer is not installed for {sys.executable}, so {', '.join(names)} stay uncompiled"
        fix = "Use the image or environment built from wheels.lock. A model that needs FlashInfer fails here."
        return [warning("warmup-skipped", message, fix)]
    fix = "The cause is above. vLLM compiles what it needs itself; if memory runs out, set MAX_JOBS=1."
    return [warning("warmup-failed", f"the FlashInfer warm-up ended with status {status}", fix)]


@contextmanager
def _job_slots(jobs: int) -> Iterator[int]:
    """A GNU jobserver, from which every ninja that this process starts takes its jobs after the first.

    One ninja for all modules would log its work in another folder, and vLLM's own would then repeat it.
    """
    with tempfile.TemporaryDirectory() as folder:
        os.mkfifo(pipe := Path(folder, "jobs"))
        with pipe.open("r+b", buffering=0) as slots:
            slots.write(b"+" * jobs)
            os.environ["MAKEFLAGS"] = f"-j{jobs} --jobserver-auth=fifo:{pipe}"
            yield slots.fileno()


def _say(text: str) -> None:
    sys.stderr.write(f"FlashInfer warm-up: {text}\n")
    sys.stderr.flush()


def _build(name: str, spec: Any, slots: int, began: float) -> bool:
    slot = os.read(slots, 1)  # for this ninja's first job
    try:
        spec.build(verbose=False, need_lock=True)
    except (RuntimeError, OSError) as problem:
        _say(f"{name} failed: {problem}")
        return False
    finally:
        os.write(slots, slot)
    _say(f"{name} ready after {time.monotonic() - began:.0f} s")
    return True


def _compile(names: Sequence[str]) -> int:
    if find_spec("flashinfer") is None:
        return _NOT_INSTALLED
    jobs = int(os.environ.pop("MAX_JOBS"))  # given a count of its own, a ninja ignores the jobserver
    began, specs = time.monotonic(), {}
    _say(f"{', '.join(names)}; {jobs} at a time (minutes the first time, then cached)")
    for name in names:
        try:
            specs[name] = module_spec(name)
        except (RuntimeError, OSError, ImportError) as problem:
            _say(f"{name} failed: {problem}")
    objects = [path for spec in specs.values() for path in spec.get_object_paths()]
    with _job_slots(jobs) as slots, ThreadPoolExecutor(len(names)) as pool:
        builds = [pool.submit(_build, name, spec, slots, began) for name, spec in specs.items()]
        while wait(builds, _PROGRESS_EVERY_S).not_done:
            done = sum(path.exists() for path in objects)
            _say(f"{done} of {len(objects)} files compiled after {time.monotonic() - began:.0f} s")
    return int(sum(build.result() for build in builds) < len(names))


if __name__ == "__main__":
    sys.exit(_compile(sys.argv[1:]))
