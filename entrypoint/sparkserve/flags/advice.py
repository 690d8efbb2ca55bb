"""What to write in place of a name that vLLM lacks: from a table where we know, else only for a near typo."""

import json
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
    "--enable-prefix-cache": "--enable-prefix-caching",
    "--speculative-num-draft-tokens": "--speculative-config.num_speculative_tokens VALUE",
    "--speculative-draft-model-path": "--speculative-config.model VALUE",
    "--ngram-prompt-lookup-min": "--speculative-config.prompt_lookup_min VALUE",
    "--chat-template-kwargs": "--default-chat-template-kwargs 'VALUE'",
    "--enable-thinking": "--default-chat-template-kwargs.enable_thinking true",
    "--temperature": "--override-generation-config.temperature VALUE",
    "--temp": "--override-generation-config.temperature VALUE",
    "--top-p": "--override-generation-config.top_p VALUE",
    "--top-k": "--override-generation-config.top_k VALUE",
    "--max-tokens": "--override-generation-config.max_new_tokens VALUE",
    "--min-p": "--override-generation-config.min_p VALUE",
    "--repetition-penalty": "--override-generation-config.repetition_penalty VALUE",
    "--presence-penalty": "--override-generation-config.presence_penalty VALUE",
    "--speculative-method": "--speculative-config.method VALUE",
    "--speculative-draft-tensor-parallel-size": "--speculative-config.draft_tensor_parallel_size VALUE",
    "--json-model-override-args": "--hf-overrides 'VALUE'",
    "--moe-runner-backend": "--moe-backend VALUE",
    "--page-size": "--block-size VALUE",
    "--pp-size": "--pipeline-parallel-size VALUE",
    "--alias": "--served-model-name VALUE",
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
    "--device": "Remove it; vLLM finds the device by itself.",
    "--model-path": "Remove it, and set MODEL_PATH or choose another recipe.",
    "--enable-metrics": "Remove it; /metrics is always served.",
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
    "VLLM_USE_TRTLLM_ATTENTION": "--attention-config.use_trtllm_attention VALUE",
    "VLLM_USE_FLASHINFER_MOE_MXFP4_MXFP8_CUTLASS=1": "--moe-backend flashinfer_cutlass",
    "VLLM_USE_FLASHINFER_MOE_FP16=1": "--moe-backend flashinfer_cutlass",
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
_RENAMED_VARIABLES = {"VLLM_LOG_LEVEL": "VLLM_LOGGING_LEVEL"}
_FORK_VARIABLES = {
    "VLLM_USE_B12X_MOE": "vLLM itself has --moe-backend b12x.",
    "VLLM_USE_B12X_FP8_GEMM": "vLLM itself has --linear-backend b12x.",
}
# The parsers' are SGLang's names, the other parser's, and those of plugins that vLLM has since taken in.
_RENAMED_VALUES = {
    **{flag: {"bf16": "bfloat16", "fp16": "float16"} for flag in ("--dtype", "--kv-cache-dtype")},
    "--tool-call-parser": {
        "gpt-oss": "openai",
        "gpt_oss": "openai",
        "openai_gptoss": "openai",
        "qwen25": "hermes",
        "llama3": "llama3_json",
    },
    "--reasoning-parser": {
        "gpt-oss": "openai_gptoss",
        "gpt_oss": "openai_gptoss",
        "openai": "openai_gptoss",
        "nano_v3": "nemotron_v3",
        "super_v3": "nemotron_v3",
    },
    "--attention-backend": {
        "triton": "TRITON_ATTN",
        "triton_attn_vllm_v1": "TRITON_ATTN",
        "flash_attn_vllm_v1": "FLASH_ATTN",
        "flashinfer_vllm_v1": "FLASHINFER",
    },
}
_RENAMED_KEYS = {
    "level": ("mode", "Write mode in its place."),
    "full_cuda_graph": ("cudagraph_mode", 'In its place, write "cudagraph_mode": "FULL".'),
    "use_cudagraph": ("cudagraph_mode", 'Remove it. To turn the graphs off, write "cudagraph_mode": "NONE".'),
    "num_spec_tokens": ("num_speculative_tokens", "Write num_speculative_tokens in its place."),
    "enable_fusion": ("fuse_norm_quant", "Write fuse_norm_quant and fuse_act_quant in its place."),
    "enable_attn_fusion": ("fuse_attn_quant", "Write fuse_attn_quant in its place."),
}
"""Today's key, which the object must have for the advice to hold, and the advice."""
_FROM_CHECKPOINT = "Remove the flag: vLLM reads the format from the checkpoint."
_VALUES = {
    **{
        ("--quantization", name): f"{_FROM_CHECKPOINT} NVFP4's name is modelopt_fp4."
        for name in ("fp4", "nvfp4", "modelopt_nvfp4")
    },
    **{("--quantization", name): _FROM_CHECKPOINT for name in ("auto", "none", "int4", "int8", "auto-round")},
    **{
        (flag, name): f"This vLLM cannot load {name} checkpoints by itself. Use another one of the model."
        for flag in ("--quantization", "--load-format")
        for name in ("gguf", "bitsandbytes")
    },
    ("--dtype", "fp8"): "Remove the flag. The checkpoint decides the weights; --kv-cache-dtype takes fp8.",
    ("--attention-backend", "xformers"): "vLLM has dropped it. Remove the flag, and vLLM chooses.",
}
_FORK_VALUE = re.compile(r"(?i)b12x_\w+|kvarn\w*|instanttensor_\w+")
_OTHER_VENDOR = re.compile(r"(?i)rocm|xpu|aiter|amx|rdna|flydsl|tpu|cpu_|zen_|_")
_FILLERS = ("num", "auto", "use", "enable", "call", "size")
"""A name that lacks one of these words still means the same."""


def near_typo(word: str, known: Iterable[str]) -> str | None:
    """The known name that differs by a letter or two, its ending or a filler word, and in no digit."""
    word = word[:200]
    alike = [name for name in known if abs(len(name) - len(word)) <= 8]
    return next((name for name in get_close_matches(word, alike, 3, 0.75) if _is_slip(word, name)), None)


def _is_slip(word: str, name: str) -> bool:
    if re.findall(r"\d", word) != re.findall(r"\d", name):
        return False
    edits = SequenceMatcher(None, word, name).get_opcodes()
    changed = sum(max(i2 - i1, j2 - j1) for kind, i1, i2, j1, j2 in edits if kind != "equal")
    parts = re.split("[-_]", name)
    short_of_one = [parts[:at] + parts[at + 1 :] for at, part in enumerate(parts) if part.lower() in _FILLERS]
    return (
        changed <= (1 if len(word) < 6 else 2)
        or sorted(word) == sorted(name)
        or (word.startswith(name) and word[len(name) :].isalpha())
        or re.split("[-_]", word) in short_of_one
    )


def suggest(word: str, known: Iterable[str]) -> str:
    """The fix for a value or key that is not among `known`. Another vendor's kernels are never offered."""
    names = {name.lower(): name for name in known if not _OTHER_VENDOR.match(name)}
    starts = [names[name] for name in names if word and name.startswith(word.lower())]
    guess = word.lower() if word.lower() in names else near_typo(word.lower(), names)
    if guess and (starts in ([], [names[guess]]) or guess == word.lower()):
        return f"Did you mean {names[guess]}?"
    if starts:
        return f"Use a full name. These start so: {', '.join(starts)}."
    return f"Use one of: {', '.join(names.values())}."


def for_key(key: str, known: Iterable[str]) -> str:
    """The fix for a JSON key that is not among `known`."""
    today, fix = _RENAMED_KEYS.get(key, ("", ""))
    return fix if today in (keys := list(known)) else suggest(key, keys)


def renamed_value(flag: str, value: str) -> str | None:
    return _RENAMED_VALUES.get(flag, {}).get(value.lower())


def for_value(flag: str, value: str) -> str | None:
    """The fix for a flag's value that other tools or forks use."""
    if _FORK_VALUE.fullmatch(value):
        return (
            "Only a fork of vLLM supplies it: keep it on that fork's image, and remove the flag on any other."
        )
    if today := renamed_value(flag, value):
        return f"Write `{flag} {today}` in its place."
    return _VALUES.get((flag, value.lower()))


def for_bad_json(text: str) -> str:
    """The fix for a value that is not JSON, such as Python's spelling or an earlier vLLM's `image=4`."""
    if re.fullmatch(r"\w{1,40}=\d{1,9}(,\w{1,40}=\d{1,9}){0,9}", text):
        counts = {name: int(count) for name, count in re.findall(r"(\w+)=(\d+)", text)}
        return f"Write `'{json.dumps(counts)}'` as its value."
    if re.search(r'": *(True|False|None)\b', text):
        return "Write true, false and null, as JSON spells them."
    return """Use straight double quotes inside and single quotes around it, like '{"key": "value"}'."""


def renamed_flag(name: str, value: str) -> str | None:
    """Today's words for a flag that takes a value."""
    today = _RENAMED_FLAGS.get(name, "")
    return today.replace("VALUE", value) if "VALUE" in today else _RENAMED_FLAGS.get(f"{name} {value}")


def for_removed_flag(name: str, value: str) -> str | None:
    """The fix for a flag of an earlier vLLM, or of another engine."""
    if today := _RENAMED_FLAGS.get(f"{name} {value}") or _RENAMED_FLAGS.get(name):
        return f"Write `{today.replace('VALUE', value or 'VALUE')}` in its place."
    return _DROPPED_FLAGS.get(name)


def flag_of_variable(name: str) -> str | None:
    """The flag that takes a removed variable's value as it is."""
    found = re.fullmatch(r"(--[\w-]+) VALUE", _VARIABLES.get(name, ""))
    return found[1] if found else None


def for_removed_variable(name: str, value: str) -> str | None:
    """The fix for a variable that an earlier vLLM or a fork reads."""
    if today := _VARIABLES.get(f"{name}={value}") or _VARIABLES.get(name):
        flags = today.replace("VALUE", value)
        return f"vLLM has removed it. In its place, add `{flags}` to EXTRA_VLLM_ARGS or the recipe's args."
    if name in _RENAMED_VARIABLES:
        return f"Write {_RENAMED_VARIABLES[name]}={value}"
    if "B12X" in name:
        return f"Only a fork reads it: keep it on that fork's image. {_FORK_VARIABLES.get(name, '')}".strip()
    if name == "VLLM_USE_V1":
        return "Remove it; V1 is the only engine."
    return f"Remove it. {_KERNELS}" if _KERNEL_VARIABLE.fullmatch(name[:200]) else None
