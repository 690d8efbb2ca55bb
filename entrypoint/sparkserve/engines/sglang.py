"""SGLang, which runs on the image that a recipe names."""

from sparkserve.engines.kind import BootLog, EngineKind, Metric

# Its other counters of tokens wait for the end of a request.
_PROMPTS = Metric("sglang:prefill_effective_tokens_total")
_HITS = Metric("sglang:prefill_effective_tokens_total", ("device_hit", "host_hit", "storage_hit"))

SGLANG = EngineKind(
    name="sglang",
    title="SGLang",
    flag_names={
        "--model": "--model-path",
        "--max-model-len": "--context-length",
        "--gpu-memory-utilization": "--mem-fraction-static",
        "--max-num-seqs": "--max-running-requests",
        "--max-num-batched-tokens": "--chunked-prefill-size",
        "--tensor-parallel-size": "--tp-size",
        "--pipeline-parallel-size": "--pp-size",
        "--master-addr": "--dist-init-addr",
        "--hf-overrides": "--json-model-override-args",
        "--tokenizer": "--tokenizer-path",
        "--spec-model": "--speculative-draft-model-path",
        "--grpc": "--smg-grpc-mode",
    },
    unlimited="--max-num-batched-tokens",
    switches=("--enable-metrics",),
    default_env={"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"},  # /health needs no key
    meeting_flags=("--dist-init-addr", "{address}:{port}"),
    worker_flags=(),
    port_offset=2,  # with data-parallel attention it also takes the ports above its own
    module="sparkserve.container.sglang_server",
    takes_warm_up=False,
    log=BootLog(
        phases={
            "Load weight begin": "weights",
            "Load weight end": "kv-cache",
            "CUDA graph begin": "graphs",
            "cuda graph begin": "graphs",
            "max_total_num_tokens=": "server",
            "Application startup complete": "answer",
        },
        loaded="Load weight end",
        doomed=("Scheduler hit an exception", "Received sigquit from a child process"),
    ),
    metrics={
        "vllm:prompt_tokens_total": _PROMPTS,
        "vllm:prompt_tokens_cached_total": _HITS,
        "vllm:generation_tokens_total": Metric("sglang:realtime_tokens_total", ("decode",)),
        "vllm:prefix_cache_queries_total": _PROMPTS,
        "vllm:prefix_cache_hits_total": _HITS,
        "vllm:num_preemptions_total": Metric("sglang:num_retracted_requests_total"),
        "vllm:num_requests_running": Metric("sglang:num_running_reqs"),
        "vllm:num_requests_waiting": Metric("sglang:num_queue_reqs"),
        "vllm:kv_cache_usage_perc": Metric("sglang:token_usage"),
    },
)
