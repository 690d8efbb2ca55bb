"""What to write in place of a name that vLLM lacks: from a table where we know, else only for a near typo."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher, get_close_matches

FORK_ONLY = {
    "--mxfp4-backend": "Remove it; only a fork has this flag.",
    "--mxfp4-layers": "Remove it; only a fork has this flag.",
    "table_memory": "Remove it; only a fork has this key. Our engram-disk mod keeps the tables on disk.",
}
"""Advice that beats the nearest spelling, by the flag or JSON key that vLLM certainly lacks."""

# Earlier vLLMs' flags and other engines', by what says the same today. VALUE stands for the user's value.
_RENAMED_FLAGS = {
    "--rope-scaling": """--hf-overrides '{"rope_parameters": VALUE}'""",
    "--rope-theta": "--hf-overrides.rope_parameters.rope_theta VALUE",
    "--guided-decoding-backend": "--structured-outputs-config.backend VALUE",
    "--guided-decoding-disable-any-whitespace": "--structured-outputs-config.disable_any_whitespace true",
    "--override-pooler-config": "--pooler-config 'VALUE'",
    "--speculative-model": "--speculative-config.model VALUE",
    "--num-speculative-tokens": "--speculative-config.num_speculative_tokens VALUE",
    "--ngram-prompt-lookup-max": "--speculative-config.prompt_lookup_max VALUE",
    "--cuda-graph-sizes": "--cudagraph-capture-sizes VALUE",
    "--disable-mm-preprocessor-cache": "--mm-processor-cache-gb 0",
    "--disable-radix-cache": "--no-enable-prefix-caching",
    "--disable-cuda-graph": "--enforce-eager",
    "--context-length": "--max-model-len VALUE",
    "--ctx-size": "--max-model-len VALUE",
    "--max-seq-len": "--max-model-len VALUE",
    "--mem-fraction-static": "--gpu-memory-utilization VALUE",
    "--max-running-requests": "--max-num-seqs VALUE",
    "--chunked-prefill-size": "--max-num-batched-tokens VALUE",
    "--tp": "--tensor-parallel-size VALUE",
    "--tp-size": "--tensor-parallel-size VALUE",
    "--task generate": "--runner generate",
    "--task embed": "--runner pooling --convert embed",
    "--task embedding": "--runner pooling --convert embed",
    "--task classify": "--runner pooling --convert classify",
    "--task score": "--runner pooling",
    "--task reward": "--runner pooling",
}
_DROPPED_FLAGS = {
    "--task": "Remove it; --runner and --convert say what kind of model it is.",
    "--enable-reasoning": "Remove it; --reasoning-parser alone turns reasoning on.",
    **dict.fromkeys(
        (
            *("--swap-space", "--num-scheduler-steps", "--use-v2-block-manager", "--max-seq-len-to-capture"),
            *("--disable-frontend-multiprocessing", "--disable-async-output-proc", "--preemption-mode"),
        ),
        "Remove it; vLLM has dropped that feature, and needs nothing in its place.",
    ),
}
_KERNELS = (
    "vLLM now chooses kernels by flag: --moe-backend and --linear-backend, such as --moe-backend marlin."
)
_VARIABLES = {
    "VLLM_ATTENTION_BACKEND": "--attention-backend VALUE",
    "VLLM_NVFP4_GEMM_BACKEND": "--linear-backend VALUE",
    "VLLM_ALL2ALL_BACKEND": "--all2all-backend VALUE",
    "VLLM_FLASH_ATTN_VERSION": "--attention-config.flash_attn_version VALUE",
    "VLLM_TORCH_PROFILER_DIR": "--profiler-config.profiler torch --profiler-config.torch_profiler_dir VALUE",
    "VLLM_MXFP4_USE_MARLIN=1": "--moe-backend marlin",
    "VLLM_TEST_FORCE_FP8_MARLIN=1": "--linear-backend marlin --moe-backend marlin",
    "VLLM_USE_FLASHINFER_MOE_FP4=0": "--moe-backend marlin",
    "VLLM_USE_FLASHINFER_MOE_FP4=1": "--moe-backend flashinfer_cutlass",
    "VLLM_USE_FLASHINFER_MOE_FP8=1": "--moe-backend flashinfer_cutlass",
    "VLLM_FLASHINFER_MOE_BACKEND=throughput": "--moe-backend flashinfer_cutlass",
}
_KERNEL_VARIABLE = re.compile(
    r"VLLM_(USE_FLASHINFER_MOE_\w+|\w*(MOE|GEMM|FP4)_BACKEND|\w*(USE|FORCE)\w*_MARLIN)"
)
_NO_FP4 = "Remove the flag: vLLM reads the format from the checkpoint. NVFP4's name is modelopt_fp4."
_VALUES = {("--quantization", "fp4"): _NO_FP4, ("--quantization", "nvfp4"): _NO_FP4}
_FORK_VALUE = re.compile(r"(?i)b12x_\w+|kvarn\w*|instanttensor_\w+")
_OTHER_VENDOR = re.compile(r"(?i)rocm|xpu|aiter|amx|rdna|flydsl|tpu|cpu_|zen_")


def near_typo(word: str, known: Iterable[str]) -> str | None:
    """The known name that differs by a letter or two, its ending or a missing word, and in no digit."""
    word = word[:200]
    alike = [name for name in known if abs(len(name) - len(word)) <= 8]
    return next((name for name in get_close_matches(word, alike, 3, 0.75) if _is_slip(word, name)), None)


def _is_slip(word: str, name: str) -> bool:
    if re.findall(r"\d", word) != re.findall(r"\d", name):
        return False
    edits = SequenceMatcher(None, word, name).get_opcodes()
    changed = sum(max(i2 - i1, j2 - j1) for kind, i1, i2, j1, j2 in edits if kind != "equal")
    parts = re.split("[-_]", name)
    short_of_one = [parts[:at] + parts[at + 1 :] for at in range(len(parts))]
    return (
        changed <= (1 if len(word) < 6 else 2)
        or sorted(word) == sorted(name)
        or (word.startswith(name) and word[len(name) :].isalpha())
        or re.split("[-_]", word) in short_of_one
    )


def suggest(word: str, known: Iterable[str]) -> str:
    """The fix for a value or key that is not among `known`. Another vendor's kernels are never offered."""
    names = {name.lower(): name for name in known if not _OTHER_VENDOR.match(name)}
    starts = [name for name in names if name.startswith(word.lower())]
    guess = min(starts, key=len, default=None) or near_typo(word.lower(), names)
    return f"Did you mean {names[guess]}?" if guess else f"Use one of: {', '.join(names.values())}."


def for_value(flag: str, value: str) -> str | None:
    """The fix for a flag's value that other tools or forks use."""
    if _FORK_VALUE.fullmatch(value):
        return (
            "Only a fork of vLLM supplies it: keep it on that fork's image, and remove the flag on any other."
        )
    return _VALUES.get((flag, value.lower()))


def for_removed_flag(name: str, value: str) -> str | None:
    """The fix for a flag of an earlier vLLM, or of another engine."""
    if today := _RENAMED_FLAGS.get(f"{name} {value}") or _RENAMED_FLAGS.get(name):
        return f"Write `{today.replace('VALUE', value or 'VALUE')}` in its place."
    return _DROPPED_FLAGS.get(name)


def for_removed_variable(name: str, value: str) -> str | None:
    """The fix for a variable that an earlier vLLM read."""
    if today := _VARIABLES.get(f"{name}={value}") or _VARIABLES.get(name):
        flags = today.replace("VALUE", value)
        return f"vLLM has removed it. In its place, add `{flags}` to EXTRA_VLLM_ARGS or the recipe's args."
    if name == "VLLM_USE_V1":
        return "Remove it; V1 is the only engine."
    return f"Remove it. {_KERNELS}" if _KERNEL_VARIABLE.fullmatch(name) else None
