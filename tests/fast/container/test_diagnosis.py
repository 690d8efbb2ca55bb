"""The logs here are model-written, around messages from vLLM 0.35.0's source and from public bug reports."""

import re
from pathlib import Path
from string import Template

import pytest

from sparkserve.container.diagnosis.explain import Diagnoser, explain
from sparkserve.container.diagnosis.signatures import signatures

CORE = "(EngineCore pid=71) ERROR 01-02 03:04:05 [core.py:1231] "
CUTE = "/opt/venv/lib/python3.12/site-packages/nvidia_cutlass_dsl/python_packages/cutlass"
AFTERMATH = [
    "(APIServer pid=1) Traceback (most recent call last):",
    "(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above. "
    "Failed core proc(s): {}",
]


def failed_boot(exception, file="/opt/venv/lib/python3.12/site-packages/vllm/v1/engine/core.py"):
    traceback = ["Traceback (most recent call last):", f'  File "{file}", line 1, in run', exception]
    return [CORE + line for line in ["EngineCore failed to start.", *traceback]] + AFTERMATH


def codes(lines):
    return [finding.code for finding in explain(lines)]


FAILURES = [
    ("cute-arch-empty", "sm_121a", failed_boot("KeyError: ''", f"{CUTE}/base_dsl/arch.py")),
    (
        "memory-share",
        "113.49 / 121.37",
        failed_boot(
            "ValueError: Free memory on device cuda:0 (113.49/121.37 GiB) on startup is less than desired "
            "GPU memory utilization (0.9375, 113.78 GiB). Decrease GPU memory utilization"
        ),
    ),
    (
        "kv-cache-too-small",
        "MAX_MODEL_LEN=98304",
        failed_boot(
            "ValueError: To serve at least one request with the model's max seq len (262144), (8.0 GiB KV "
            "cache is needed, which is larger than the available KV cache memory (3.01 GiB). Based on the "
            "available memory, the estimated maximum model length is 98304. Try increasing"
        ),
    ),
    ("kv-cache-no-room", "Raise GPU", failed_boot("ValueError: No available memory for the cache blocks.")),
    (
        "attention-workspace",
        "MAX_MODEL_LEN",
        failed_boot("ValueError: attention workspace insufficient for resolved plan"),
    ),
    (
        "block-size-clash",
        "TRITON_ATTN",
        failed_boot(
            "ValueError: No common block size for 128 (FLASHINFER: [16, 32, 64]; MINIMAX_M3_SPARSE: [128])."
        ),
    ),
    (
        "rdma-registration",
        "kho=off",
        [
            "spark:71:90 [0] misc/ibvwrap.cc:213 NCCL WARN Call to ibv_reg_mr_iova2 failed with error Cannot "
            "allocate memory",
            *failed_boot("RuntimeError: NCCL error: unhandled system error"),
        ],
    ),
    ("nccl-init", "race", failed_boot("RuntimeError: NCCL error: unhandled system error")),
    (
        "unsupported-ptx",
        "13.2",
        failed_boot(
            "torch.AcceleratorError: CUDA error: the provided PTX was compiled with an unsupported toolchain."
        ),
    ),
    (
        "cutlass-mixed",
        "image verify",
        failed_boot("TypeError: OpView.__init__() takes 2 positional arguments but 12 were given"),
    ),
    (
        "cutlass-mixed",
        "image verify",
        failed_boot(
            "TypeError: __init__(): incompatible function arguments.",
            f"{CUTE}/_mlir/dialects/_gpu_ops_gen.py",
        ),
    ),
    (
        "quantization-undetected",
        "--hf-overrides",
        failed_boot("RuntimeError: start (0) + length (12288) exceeds dimension size (6144)."),
    ),
    (
        "model-gated",
        "HF_TOKEN",
        [
            "httpx.HTTPStatusError: Client error '401 Unauthorized'",
            "The above exception was the direct cause of the following exception:",
            "huggingface_hub.errors.GatedRepoError: 401 Client Error.",
        ],
    ),
    ("model-missing", "MODEL_PATH", ["huggingface_hub.errors.RepositoryNotFoundError: 404 Client Error."]),
    ("port-in-use", "another PORT", ["(APIServer pid=1) OSError: [Errno 98] Address already in use"]),
    (
        "port-in-use",
        "MASTER_PORT",
        failed_boot(
            "torch.distributed.DistNetworkError: The server socket has failed to listen on any local network "
            "address. port: 29501, code: -98, name: EADDRINUSE, message: address already in use"
        ),
    ),
    ("oom-kill", "memory", ["[ 812.1] Out of memory: Killed process 4242 (VLLM::EngineCor)", *AFTERMATH]),
    ("killed", "earlyoom", ["vllm-1 exited with code 137"]),
    ("killed", "earlyoom", ["start.sh: line 9:  4242 Killed                  vllm serve"]),
    (
        "engine-died",
        "journalctl",
        [CORE + "x.EngineDeadError: EngineCore encountered an issue. See stack trace"],
    ),
    ("exception", "first error", failed_boot("KeyError: ''")),
    ("exception", "first error", failed_boot("TypeError: __init__(): incompatible function arguments.")),
]


@pytest.mark.parametrize(("code", "advice", "log"), FAILURES, ids=[case[0] for case in FAILURES])
def test_the_root_cause_and_its_fix(code, advice, log):
    (finding,) = explain(log)
    assert (finding.level, finding.code) == ("error", code)
    assert advice in finding.fix


@pytest.mark.parametrize(
    "dress",
    [
        lambda line: line + "\r\n",
        lambda line: "\ufeff" + line,
        lambda line: f"\x1b[0;36mvllm-1  | \x1b[0m2026-01-02T03:04:05.000000000Z {line}\n",
        lambda line: "Loading:  50%\r" + line,
    ],
    ids=["crlf", "bom", "compose", "progress-bar"],
)
def test_a_log_reads_the_same_however_it_was_saved(dress):
    log = failed_boot("AssertionError: the experts do not divide")
    assert explain(map(dress, log)) == explain(log)
    assert explain(log)[0].message == "the first error was AssertionError: the experts do not divide"


def test_warnings_come_once_and_before_the_cause():
    notable = [
        "WARNING 01-02 03:04:05 [argparse_utils.py:495] Found duplicate keys --tool-call-parser",
        "FlashInfer kernels are disabled: flashinfer-cubin is not installed",
        "ops.py:1: UserWarning: Input tensor shape suggests potential format mismatch: seq_len (4)",
        "spark:71:90 [0] NCCL INFO Using network Socket",
    ]
    findings = explain(notable * 2 + failed_boot("ValueError: no"))
    assert [finding.code for finding in findings] == [
        "duplicate-flag",
        "flashinfer-disabled",
        "format-mismatch",
        "nccl-sockets",
        "exception",
    ]
    assert "--tool-call-parser" in findings[0].message
    assert "harmless" in findings[2].message
    alone_on_a_cpu = Diagnoser(lacking=["gpu", "cluster"]).feed("\n".join(notable) + "\n")
    assert [finding.code for finding in alone_on_a_cpu] == ["duplicate-flag", "format-mismatch"]


def test_errors_that_the_engine_outlived_are_not_the_cause():
    warned = "(EngineCore pid=71) WARNING 01-02 03:04:05 [a.py:1] torch.OutOfMemoryError: CUDA out of memory."
    assert codes([warned]) == []
    assert codes(["ImportError: optional", "INFO:     Application startup complete."]) == []
    handled = ["KeyError: 'a'", "", "During handling of the above exception, another exception occurred:"]
    assert "ValueError: real" in explain([*handled, "ValueError: real"])[0].message


def test_a_mod_s_own_words_are_passed_on():
    (finding,) = explain(failed_boot("ValueError: eagle3-int4-embedding: the drafter stores it as int8"))
    assert finding.message.endswith(
        "eagle3-int4-embedding cannot load this model: the drafter stores it as int8"
    )
    lines = [CORE + "engram-disk: cannot read b.safetensors", CORE + "Worker proc died unexpectedly"]
    assert explain(lines)[0].message == "the Engram tables could not be read: cannot read b.safetensors"


def test_an_unknown_error_beats_the_nccl_error_that_it_caused():
    log = failed_boot("AssertionError: first") + failed_boot(
        "RuntimeError: NCCL error: remote process exited"
    )
    assert codes(log) == ["exception"]


def test_context_reaches_across_blocks():
    diagnoser = Diagnoser()
    for line in failed_boot("KeyError: ''", f"{CUTE}/base_dsl/arch.py"):
        diagnoser.feed(line + "\n")
    assert diagnoser.cause().finding.code == "cute-arch-empty"


def test_the_supervisor_s_verdict_stands_until_the_next_boot():
    verdict = ["[sparkserve] error: too little memory [memory-guard]", "[sparkserve]   fix: Free some."]
    (finding,) = explain(["RuntimeError: cancelled by the kill", *verdict])
    assert (finding.code, finding.message, finding.fix) == ("memory-guard", "too little memory", "Free some.")
    assert codes([*verdict, "[sparkserve] Phase: starting vLLM (at 0s)"]) == []


def test_noise_gives_no_finding_and_a_log_s_text_stays_text():
    assert codes(["", "\0\xff" * 1000, "(" * 100_000 + "Error", "Error " * 50_000]) == []
    (finding,) = explain(["OSError: No space left on device: '$line {0} \x1b[2J'"])
    assert finding.message.endswith("'$line {0} '")


def test_every_signature_can_fill_its_texts_and_is_in_the_manual():
    manual = (Path(__file__).parents[3] / "docs/troubleshooting.md").read_text()
    for signature in signatures():
        known = {"line", *re.compile(signature.pattern).groupindex}
        for template in map(Template, (signature.message, signature.fix)):
            assert template.is_valid()
            assert set(template.get_identifiers()) <= known
        assert f"`{signature.code}`" in manual
