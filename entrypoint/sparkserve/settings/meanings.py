"""What each general setting means, in one line, for `sparkserve show`."""

from sparkserve.settings.general import Settings, setting_fields
from sparkserve.settings.supervision import Supervision

FIELDS = setting_fields(Settings) | setting_fields(Supervision)

_MEANINGS = {
    "MAX_MODEL_LEN": "The context: the most tokens of a prompt and its answer together.",
    "GPU_MEMORY_UTILIZATION": "The share of memory that vLLM may take, for the weights and the KV cache.",
    "MAX_NUM_SEQS": "The most requests that run at once.",
    "MAX_NUM_BATCHED_TOKENS": "The most tokens in one step. Fewer keep a long prompt from stalling others.",
    "TENSOR_PARALLEL_SIZE": "How many GPUs share each layer.",
    "SERVED_MODEL_NAME": "The names by which clients ask for the model.",
    "RECIPE": "The recipe that runs when none is named.",
    "PORT": "The API's port.",
    "BIND_ADDRESS": "The address that the API listens on.",
    "API_KEY": "The key that clients must send.",
    "HF_TOKEN": "The Hugging Face token, for gated models.",
    "MODEL_PATH": "A local folder to serve in place of the download.",
    "EXTRA_VLLM_ARGS": "More flags for vLLM.",
    "ALLOW_EMPTY_ENV": "Variables that are empty on purpose.",
    "ALLOW_HIGH_MEMORY": "Allow a memory share that leaves the host very little.",
    "CLUSTER_NODES": "The machines, in rank order.",
    "MASTER_PORT": "The port on which the nodes meet.",
    "ETH_IF": "The interface between the nodes.",
    "IB_IF": "The RDMA devices.",
    "ALLOW_LOCK_DRIFT": "Start although an installed version differs from the lock.",
    "RECIPE_IMAGE": "Another image than the recipe's.",
    "RECIPE_DEVICE": "Run on the CPU or the GPU, whatever the recipe says.",
    "SKIP_MODS": "The run.sh mods to leave out.",
    "MODS_PATH": "More folders in which run.sh mods are looked for.",
    "CONTAINER_NAME": "The container's name.",
    "LOCAL_IP": "eugr's: the node that is the head.",
    "COPY_HOSTS": "eugr's: without effect here.",
    "CLUSTER_LINKS": "eugr's: without effect here.",
    "DEMO_BASE_IMAGE": "The base of the CPU image.",
    "SPARK_BASE_IMAGE": "The base of the Spark image.",
    "APT_SNAPSHOT": "The day of Ubuntu's packages from which the Spark image is built.",
}


def meaning_of(name: str) -> str | None:
    """The line above, or else the description of the setting's field."""
    return _MEANINGS.get(name) or (FIELDS[name].description if name in FIELDS else None)
