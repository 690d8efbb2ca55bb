"""Compile a recipe's FlashInfer modules before its weights load, while there is memory for the compiler.

vLLM would compile them at first use, beside a nearly full unified memory. They are built in a child process,
which gives all its memory back, into the cache where vLLM then finds them.
"""

import re
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

from sparkserve.plan.findings import Finding, error, nearest, warning

# Each name with the generator, under `flashinfer.`, that FlashInfer itself calls on sm_121.
MODULES = {
    "sampling": "jit.sampling:gen_sampling_module",
    "topk": "jit.topk:gen_topk_module",
    "norm": "jit.norm:gen_norm_module",
    "page": "jit.page:gen_page_module",
    "gemm": "jit.gemm.core:gen_gemm_module",
    "gemm-fp8": "jit.gemm.core:gen_gemm_sm120_module",
    "gemm-fp4": "jit.gemm.core:gen_gemm_sm120_module_cutlass_fp4",
    "gemm-mxfp8": "jit.gemm.core:gen_gemm_sm120_module_cutlass_mxfp8",
    "quantize-fp4": "quantization.fp4_quantization:gen_fp4_quantization_sm120f_module",
    "quantize-mxfp8": "jit.fp8_quantization:gen_mxfp8_quantization_sm100_module",
    "fused-moe": "jit.fused_moe:gen_cutlass_fused_moe_sm120_module",
    "sparse-mla": "jit.mla:gen_sparse_mla_sm120_module",
}
_ATTENTION = re.compile(r"attention-(64|128|256)-(bf16|fp8)")


def check_modules(names: Sequence[str]) -> list[Finding]:
    findings = []
    for name in names:
        if name not in MODULES and not _ATTENTION.fullmatch(name):
            close = nearest(name, MODULES)
            known = f"Known: {', '.join(MODULES)}, attention-{{64,128,256}}-{{bf16,fp8}}."
            fix = f"Did you mean {close}? {known}" if close else known
            findings.append(
                error("unknown-warmup", f"there is no FlashInfer module {name!r} to warm up", fix)
            )
    return findings


def module_spec(name: str) -> Any:
    """FlashInfer's description of the build. Imports torch."""
    if attention := _ATTENTION.fullmatch(name):
        import torch
        from flashinfer.jit.attention.modules import _gen_batch_prefill_primary_module

        # vLLM decodes on tensor cores, so this one module serves both prefill and decode.
        size, cache = int(attention[1]), torch.float8_e4m3fn if attention[2] == "fp8" else torch.bfloat16
        types = (torch.bfloat16, cache, torch.bfloat16, torch.int32)
        return _gen_batch_prefill_primary_module("fa2", *types, size, size, 0, False, False, False)
    module, _, function = MODULES[name].partition(":")
    return getattr(import_module(f"flashinfer.{module}"), function)()


def warm_up_command(names: Sequence[str]) -> list[str]:
    return [sys.executable, "-m", "sparkserve.container.warmup", *names]


def warm_up(names: Sequence[str], environ: Mapping[str, str]) -> list[Finding]:
    """`environ` must be vLLM's own, or it compiles again. A failure only warns: vLLM may not need it."""
    if (findings := check_modules(names)) or not names:
        return findings
    status = subprocess.run(warm_up_command(names), env=dict(environ), stdin=subprocess.DEVNULL).returncode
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
