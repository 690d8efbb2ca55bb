"""Compile a recipe's FlashInfer modules before its weights load, while there is memory for the compiler.

vLLM would compile them at first use, beside a nearly full unified memory. They are built in a child process,
which gives all its memory back, into the cache where vLLM then finds them.
"""

import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

from sparkserve.plan.findings import Finding, warning
from sparkserve.plan.warmup import ATTENTION, MODULES, check_modules


def module_spec(name: str) -> Any:
    """FlashInfer's description of the build. Imports torch."""
    if attention := ATTENTION.fullmatch(name):
        import torch
        from flashinfer.jit.attention.modules import _gen_batch_prefill_primary_module

        # vLLM decodes on tensor cores, so this one module serves both prefill and decode.
        size, cache = int(attention[1]), torch.float8_e4m3fn if attention[2] == "fp8" else torch.bfloat16
        types = (torch.bfloat16, cache, torch.bfloat16, torch.int32)
        return _gen_batch_prefill_primary_module("fa2", *types, size, size, 0, False, False, False)
    module, _, function = MODULES[name].partition(":")
    return getattr(import_module(f"flashinfer.{module}"), function)()


def warm_up(names: Sequence[str], environ: Mapping[str, str]) -> list[Finding]:
    """`environ` must be vLLM's own, or it compiles again. A failure only warns: vLLM may not need it."""
    if (findings := check_modules(names)) or not names:
        return findings
    command = [sys.executable, "-m", "sparkserve.container.warmup", *names]
    status = subprocess.run(command, env=dict(environ), stdin=subprocess.DEVNULL).returncode
    if not status:
        return []
    fix = "The cause is above. vLLM compiles what it needs itself; if memory runs out, set MAX_JOBS=1."
    return [warning("warmup-failed", f"the FlashInfer warm-up ended with status {status}", fix)]


def _compile(names: Sequence[str]) -> int:
    failed = False
    for number, name in enumerate(names, 1):
        title, began = f"FlashInfer warm-up {number}/{len(names)}: {name}", time.monotonic()
        print(f"{title} (minutes the first time, then cached)", file=sys.stderr, flush=True)
        try:
            module_spec(name).build(verbose=False, need_lock=True)
        except RuntimeError as problem:
            failed = True
            print(f"{title} failed: {problem}", file=sys.stderr, flush=True)
        else:
            print(f"{title} ready after {time.monotonic() - began:.0f} s", file=sys.stderr, flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(_compile(sys.argv[1:]))
