"""vLLM, the engine of our own image."""

from sparkserve.engines.kind import BootLog, EngineKind

VLLM = EngineKind(
    name="vllm",
    title="vLLM",
    flag_names={},
    unlimited="--max-model-len",
    switches=(),
    default_env={
        "VLLM_NO_USAGE_STATS": "1",
        # Owners report cold starts of 32 minutes. The supervisor notices a real hang sooner.
        "VLLM_ENGINE_READY_TIMEOUT_S": "3600",
        "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "1800",
    },
    meeting_flags=("--master-addr", "{host}", "--master-port", "{port}"),
    worker_flags=("--headless",),
    port_offset=0,
    module=None,
    takes_warm_up=True,
    log=BootLog(
        # A line that vLLM logs as one step ends is the sign that the next has begun.
        phases={
            "Loading model from scratch": "weights",
            "Starting to load model": "weights",
            "Model loading took": "compile",
            "Dynamo bytecode transform time": "compile",
            "Available KV cache memory": "kv-cache",
            "KV cache size:": "kv-cache",
            "JIT kernel warmup starting": "graphs",
            "Capturing CUDA graphs": "graphs",
            "init engine (profile, create kv cache, warmup model) took": "server",
            "Starting vLLM server on": "server",
            "Application startup complete": "answer",
        },
        loaded="Model loading took",
        doomed=("EngineCore failed to start", "WorkerProc failed to start"),
    ),
    metrics={},
)
