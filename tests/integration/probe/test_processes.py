"""What needs real waiting, a signal or a terminal."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from sparkserve.probe.bench import Settings, bench
from sparkserve.probe.smoke import smoke
from sparkserve.probe.target import Target
from tests.support.scripted_server import scripted_server

COMMAND = [
    sys.executable,
    "-m",
    "sparkserve",
    "bench",
    "--output-tokens",
    "16",
    "--warmup",
    "0",
    "--runs",
    "1",
]


@pytest.fixture(autouse=True)
def _nothing_running(monkeypatch, tmp_path):
    monkeypatch.setenv("SPARKSERVE_STATE", str(tmp_path))


def test_the_clock_waits_for_text_and_64_streams_run_together():
    with scripted_server(first_token_s=2, keep_alive=True, prefix_cache=False) as server:
        result = bench(Target(server.url), Settings((100,), 16, (64,), runs=1, warmup=0)).results[0]
    assert (result.requests, result.failed) == (64, 0)
    assert result.spread["ttft_s"].min >= 2
    # Only if the requests overlap can the total be many times that of one stream.
    assert result.aggregate_prefill_tok_s > 8 * result.prefill_tok_s


def test_a_hung_server_ends_the_benchmark_and_keeps_its_results():
    with scripted_server(mishaps={2: "hang"}) as server:
        benchmark = bench(Target(server.url, timeout_s=3), Settings((100, 200, 300), 16, runs=1, warmup=0))
    assert [(result.prompt_tokens, result.failed) for result in benchmark.results] == [(100, 0), (200, 1)]
    assert benchmark.findings[0].code == "server-lost"


def test_a_hung_server_is_waited_for_once():
    with scripted_server(mishaps={1: "hang"}) as server:
        first, *rest = smoke(Target(server.url, timeout_s=3)).outcomes
    assert "hangs" in first.cause
    assert {outcome.detail for outcome in rest} == {"the server stopped answering"}


def test_a_buffering_proxy_fails_streaming():
    with scripted_server(faults=["buffers"], decode_tok_s=20) as server:
        outcomes = smoke(Target(server.url, capabilities=frozenset(["chat"]))).outcomes
    assert [(item.check, "at once" in item.detail) for item in outcomes if item.cause] == [
        ("streaming", True)
    ]


def test_ctrl_c_keeps_the_finished_cases():
    with scripted_server(mishaps={2: "hang"}) as server:
        argv = [*COMMAND, "--json", "--url", server.url, "--prompt-tokens", "100,200"]
        with subprocess.Popen(
            argv,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            next(line for line in process.stderr if "200 tokens" in line)
            process.send_signal(signal.SIGINT)
            printed, messages = process.communicate(timeout=60)
    assert process.returncode == 130
    assert "Traceback" not in messages
    assert [result["prompt_tokens"] for result in json.loads(printed)["results"]] == [100]


def test_a_terminal_sees_live_progress_and_the_table_stays_clean():
    ours, theirs = pty.openpty()
    with scripted_server(decode_tok_s=6) as server:
        argv = [*COMMAND, "--url", server.url, "--prompt-tokens", "100"]
        env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
        with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=theirs, text=True, env=env) as process:
            os.close(theirs)
            seen = b""
            with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
                while data := terminal.read(4096):
                    seen += data
            printed = process.stdout.read()
    assert b"1/1 answering" in seen
    assert printed.startswith("| workload | prompt | streams | cold TTFT s")
