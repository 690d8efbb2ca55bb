"""Compile DeepSeek V4's TileLang, DeepGEMM and Triton kernels side by side, before its weights load.

vLLM would compile these hundreds of kernels one after another, beside a nearly full unified memory.
`sparkserve_mods.precompile` does the work, in processes that give all their memory back.
"""

import hashlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from sparkserve.base.console import Say
from sparkserve.base.findings import Finding, warning
from sparkserve.container.compile_jobs import compile_jobs
from sparkserve.plan.launch import flag_value

_BYTES_PER_PROCESS = 5 * 2**30
"""vLLM's imports, a CUDA context, one layer's dense weights and nvcc."""
_QUIET = {"VLLM_LOGGING_LEVEL": "ERROR", "TQDM_DISABLE": "1", "TILELANG_PRINT_ON_COMPILATION": "0"}
_SHAPING_FLAGS = ("--tensor-parallel-size", "--max-num-batched-tokens", "--max-num-seqs", "--max-model-len")
_SHAPING_KEYS = (
    *("hidden_size", "hc_mult", "num_attention_heads", "head_dim", "q_lora_rank", "o_groups", "o_lora_rank"),
    *("index_n_heads", "n_routed_experts", "moe_intermediate_size", "rms_norm_eps"),
)
"""Of config.json. The depth is not among them, so a self-test's four layers compile for the whole model."""
_SHOWN_LINES = 25


def precompile(argv: Sequence[str], folder: Path, env: Mapping[str, str], say: Say) -> list[Finding]:
    """Compile for this command and checkpoint, unless that has been done. A failure only warns.

    `env` must be vLLM's own, or it compiles again.
    """
    config = json.loads((folder / "config.json").read_bytes())
    if config.get("model_type") != "deepseek_v4":
        return []
    shape = [config.get(key) for key in _SHAPING_KEYS] + [flag_value(argv, flag) for flag in _SHAPING_FLAGS]
    shape += [config.get("quantization_config", {}).get("quant_method"), "--speculative-config" in argv]
    shape += [config.get("quantization_config", {}).get("bits"), flag_value(argv, "--hf-overrides")]
    done = Path(env["VLLM_CACHE_ROOT"], "precompiled", hashlib.sha256(json.dumps(shape).encode()).hexdigest())
    if done.exists():
        return []
    processes, began = compile_jobs(_BYTES_PER_PROCESS, env), time.monotonic()
    say(f"Compiling kernels in {processes} processes (minutes the first time, then cached)")
    command = [sys.executable, "-P", "-m", "sparkserve_mods.precompile", str(processes)]
    command += [*argv[:2], str(folder), *argv[3:]]
    if complaint := _run(command, {**env, **_QUIET, "OMP_NUM_THREADS": "1"}, say):
        message = f"not every kernel could be compiled before the load:\n{complaint}"
        fix = "Nothing: vLLM compiles the rest itself, more slowly. If memory ran out, set MAX_JOBS=1."
        return [warning("precompile-failed", message, fix)]
    done.parent.mkdir(parents=True, exist_ok=True)
    done.touch()
    say(f"Compiled the kernels in {time.monotonic() - began:.0f} s")
    return []


def _run(command: Sequence[str], env: Mapping[str, str], say: Say) -> str | None:
    """Pass the command's progress on. If it fails, return its last words."""
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        with subprocess.Popen(
            command, env=dict(env), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, text=True
        ) as process:
            for line in process.stdout or ():
                say(line.rstrip())
        errors.seek(0)
        last_words = "".join(errors.readlines()[-_SHOWN_LINES:])
    return f"{last_words}exit status {process.returncode}" if process.returncode else None
