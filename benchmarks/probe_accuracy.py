"""How close `sparkserve bench` comes to the truth, against a scripted server with known timing.

    python benchmarks/probe_accuracy.py

Takes about two minutes and wants two idle cores. Exits 1 if a figure is more than 3% off.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparkserve.probe.markdown import table

ROOT = Path(__file__).resolve().parent.parent
TOLERANCE = 0.03
PROMPT_TOKENS = 1000
TRUTH = {"prefill_tok_s": 2000, "decode_tok_s": 100, "prefix_cache": False}


@dataclass(frozen=True)
class Scenario:
    name: str
    script: dict[str, Any]
    streams: int = 1
    output_tokens: int = 128
    failures: int = 0


# Every stream opens with a role chunk at once, long before the first token.
SCENARIOS = [
    Scenario("one token a chunk", {}),
    Scenario("8 tokens a chunk", {"chunk_tokens": [8]}),
    Scenario("1 token, then 2 to 5 a chunk", {"chunk_tokens": [1, 4, 2, 5, 3], "continuous_usage": True}),
    Scenario("reasoning first, keep-alives", {"reasoning_tokens": 80, "keep_alive": True}),
    Scenario("no /tokenize or /metrics", {"tokenize": False, "metrics": False, "chunk_tokens": [4]}),
    Scenario("3 of 12 streams cut or short", {"mishaps": {1: "cut", 2: "drop", 6: "short"}}, 4, failures=3),
    Scenario(
        "64 streams, 10,240 tok/s", {"prefill_tok_s": 500, "decode_tok_s": 160, "intake_s": 0.5}, 64, 640
    ),
]


@contextmanager
def _server(script: dict[str, Any], core: int) -> Iterator[str]:
    argv = [sys.executable, "-m", "tests.support.scripted_server", json.dumps(script)]
    with subprocess.Popen(argv, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        os.sched_setaffinity(server.pid, {core})
        yield server.stdout.readline().strip()


def _measure(scenario: Scenario, server_core: int) -> tuple[list[str], bool]:
    script = TRUTH | scenario.script
    with _server(script, server_core) as url:
        argv = [
            sys.executable,
            "-m",
            "sparkserve",
            "bench",
            "--json",
            "--url",
            url,
            "--runs",
            "3",
            "--warmup",
            "0",
        ]
        argv += ["--prompt-tokens", str(PROMPT_TOKENS), "--output-tokens", str(scenario.output_tokens)]
        done = subprocess.run([*argv, "--concurrency", str(scenario.streams)], capture_output=True, text=True)
    document = json.loads(done.stdout or "{}")
    if not document.get("results"):
        sys.exit(done.stderr)
    result = document["results"][0]
    truth = {
        "ttft_s": result["measured_prompt_tokens"] / script["prefill_tok_s"],
        "prefill_tok_s": script["prefill_tok_s"],
        "decode_tok_s": script["decode_tok_s"],
        "aggregate_decode_tok_s": script["decode_tok_s"] * scenario.streams,
    }
    errors = [result[name] / value - 1 if result[name] else None for name, value in truth.items()]
    left_out = result["failed"] + result["short"]
    good = left_out == scenario.failures and all(
        error is not None and abs(error) <= TOLERANCE for error in errors
    )
    cells = ["none" if error is None else f"{error:+.2%}" for error in errors]
    load = f"{result['client_load']:.0%}"
    return [scenario.name, *cells, str(left_out), load, "ok" if good else "OFF"], good


def main() -> int:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[0]})
    load = os.getloadavg()[0]
    rows, verdicts = zip(*(_measure(scenario, cores[-1]) for scenario in SCENARIOS), strict=True)
    print(table(("server", "TTFT", "prefill", "decode", "total decode", "left out", "client core", ""), rows))
    print(f"\nErrors against the script. The client ran on one core; the load average was {load:.1f}.")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
