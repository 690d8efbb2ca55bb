"""Names from other Spark projects' `.env` files, and the settings that mean the same here."""

from sparkserve.base.entries import Entry, clip, shown
from sparkserve.base.findings import Finding, warning
from sparkserve.flags.table import FlagTable
from sparkserve.settings.guesses import suits_setting

_THEIRS = {
    "PORT": "VLLM_PORT API_PORT SERVER_PORT HOST_PORT SERVE_PORT VLLM_API_PORT",
    "BIND_ADDRESS": "VLLM_HOST HOST API_HOST SERVER_HOST BIND_HOST LISTEN_HOST",
    "API_KEY": "OPENAI_API_KEY SERVER_API_KEY",
    "HF_TOKEN": "HUGGINGFACE_TOKEN HUGGINGFACE_HUB_TOKEN HF_API_TOKEN HF_ACCESS_TOKEN HUGGING_FACE_TOKEN",
    "HF_HOME": "HF_CACHE HF_CACHE_DIR HF_CACHE_PATH",
    "HF_HUB_CACHE": "TRANSFORMERS_CACHE",
    "MODEL_PATH": "MODEL_DIR LOCAL_MODEL_PATH VLLM_MODEL_PATH",
    "MAX_MODEL_LEN": "VLLM_MAX_MODEL_LEN CONTEXT_LENGTH CTX_SIZE MAX_LEN MAX_SEQ_LEN MAX_CONTEXT "
    "MAX_CONTEXT_LEN CONTEXT_SIZE",
    "GPU_MEMORY_UTILIZATION": "VLLM_GPU_MEMORY_UTILIZATION GPU_MEMORY_UTIL GPU_MEM_UTIL GPU_MEM GPU_UTIL "
    "GPU_MEMORY_FRACTION MEM_FRACTION_STATIC",
    "MAX_NUM_SEQS": "VLLM_MAX_NUM_SEQS MAX_SEQS MAX_RUNNING_REQUESTS",
    "MAX_NUM_BATCHED_TOKENS": "VLLM_MAX_NUM_BATCHED_TOKENS MAX_BATCHED_TOKENS CHUNKED_PREFILL_SIZE",
    "TENSOR_PARALLEL_SIZE": "VLLM_TENSOR_PARALLEL_SIZE TENSOR_PARALLEL TP_SIZE TP",
    "SERVED_MODEL_NAME": "VLLM_SERVED_MODEL_NAME SERVED_NAME MODEL_ALIAS",
    "EXTRA_VLLM_ARGS": "VLLM_EXTRA_ARGS VLLM_ARGS EXTRA_ARGS EXTRA_SGLANG_ARGS",
    "RECIPE_IMAGE": "VLLM_IMAGE IMAGE IMAGE_NAME",
}
SETTING_FOR = {name: setting for setting, names in _THEIRS.items() for name in names.split()}
_EXAMPLES = {
    "PORT": "PORT=8000",
    "BIND_ADDRESS": "BIND_ADDRESS=127.0.0.1",
    "GPU_MEMORY_UTILIZATION": "GPU_MEMORY_UTILIZATION=0.8",
    "MAX_MODEL_LEN": "MAX_MODEL_LEN=32K",
}
_NO_EQUAL = {
    **dict.fromkeys(
        ("MODEL", "MODEL_ID", "MODEL_NAME", "MODEL_HANDLE", "HF_MODEL", "VLLM_MODEL"),
        "Name the model with RECIPE, or a local folder with MODEL_PATH.",
    ),
    **dict.fromkeys(
        (
            *("HEAD_IP", "HEAD_NODE_IP", "WORKER_IP", "WORKER_IPS", "WORKER_HOST", "NNODES", "NODE_RANK"),
            *("MASTER_ADDR", "HEAD_HOST", "WORKER_VLLM_HOST_IP"),
        ),
        "List the machines, head first, as CLUSTER_NODES=HEAD,WORKER.",
    ),
}


def is_foreign_name(name: str) -> bool:
    return name in SETTING_FOR or name in _NO_EQUAL


def check_foreign_name(entry: Entry, table: FlagTable) -> Finding | None:
    if (setting := SETTING_FOR.get(entry.name)) == "MODEL_PATH" and not entry.value.startswith("/"):
        fix = "Set MODEL_PATH to the folder's full path."
    elif setting and not suits_setting(setting, entry, table):
        example = _EXAMPLES.get(setting) or f"{setting}=VALUE"
        fix = f"Its setting does not take this value. Write a line like {example}"
    elif setting:
        fix = f"Write {setting}={clip(shown(setting, entry.value))}"
    elif (fix := _NO_EQUAL.get(entry.name, "")) == "":
        return None
    effect = (
        "sets vLLM's internal port, not the API's" if entry.name == "VLLM_PORT" else "is not a setting here"
    )
    return warning("foreign-setting", f"{entry} {effect}", fix)
