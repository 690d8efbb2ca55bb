"""Decode and prefill rates of one running server, by `sparkserve bench` and by llama-benchy.

    ./run-recipe.sh demo -d
    python benchmarks/probe_vs_llama_benchy.py --url http://127.0.0.1:8000

llama-benchy is installed in a temporary environment, and takes the model's tokenizer from the Hugging Face
cache. The tools take turns. The server's speed varies between turns, so llama-benchy also talks through a
relay that times its very requests with bench's code: what differs there is the method alone.
Exits 1 if a pair of figures differs by more than 10%.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median
from time import perf_counter

import requests
from huggingface_hub import hf_hub_download

from sparkserve.probe.bench import Settings, bench
from sparkserve.probe.markdown import table
from sparkserve.probe.reply import Reply
from sparkserve.probe.target import Target, server_url
from sparkserve.probe.timing import Problem, time_reply
from sparkserve.probe.workloads import filler

LLAMA_BENCHY = "llama-benchy==0.4.0"
TOLERANCE = 0.10
Rates = tuple[float, float]


class _Relay(ThreadingHTTPServer):
    """Passes llama-benchy's requests on, keeps the replies, and serves the text that it cuts prompts from."""

    def __init__(self, upstream: str) -> None:
        super().__init__(("127.0.0.1", 0), _Forward)
        self.upstream, self.url = upstream, f"http://127.0.0.1:{self.server_port}"
        self.replies: list[Reply] = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def last_rates(self, output_tokens: int) -> Rates:
        timing = time_reply(self.replies[-1], output_tokens)
        if isinstance(timing, Problem) or not timing.decode_tok_s:
            sys.exit(f"llama-benchy's request cannot be timed: {timing}")
        return timing.prompt_tokens / timing.ttft_s, timing.decode_tok_s


class _Forward(BaseHTTPRequestHandler):
    server: _Relay
    disable_nagle_algorithm = True

    def log_message(self, *_: object) -> None:
        """Requests are not worth a line each."""

    def _begin(self, status: int, kind: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def do_GET(self) -> None:
        if self.path == "/book.txt":
            self._begin(200, "text/plain")
            self.wfile.write(filler("prose", "book", 2_000_000).encode())
        else:
            self.do_POST()

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url, headers = self.server.upstream + self.path, {"Content-Type": "application/json"}
        reply = Reply(sent_at=perf_counter(), streamed=True)
        self.server.replies.append(reply)
        with requests.request(self.command, url, data=body, headers=headers, stream=True) as response:
            self._begin(response.status_code, response.headers.get("Content-Type", "text/plain"))
            for piece in response.iter_content(None):
                reply.feed(piece, perf_counter())
                self.wfile.write(piece)


def _install(folder: Path) -> Path:
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--python", sys.executable, folder / "venv"], check=True)
    subprocess.run([*uv, "pip", "install", "--python", folder / "venv", LLAMA_BENCHY], check=True)
    return folder / "venv" / "bin" / "llama-benchy"


def _ours(args: argparse.Namespace) -> Rates:
    settings = Settings((args.prompt_tokens,), args.output_tokens, runs=1, warmup=0)
    benchmark = bench(Target(args.url), settings)
    result = benchmark.results[0]
    if not (result.prefill_tok_s and result.decode_tok_s):
        sys.exit("\n".join(map(str, benchmark.findings)))
    return result.prefill_tok_s, result.decode_tok_s


def _theirs(args: argparse.Namespace, program: Path, relay: str, folder: Path) -> Rates:
    saved = folder / "result.json"
    options = {
        "--base-url": f"{relay}/v1",
        "--model": args.model,
        "--tokenizer": args.tokenizer,
        "--book-url": f"{relay}/book.txt",
        "--pp": args.prompt_tokens,
        "--tg": args.output_tokens,
        "--runs": 1,
        "--format": "json",
        "--save-result": saved,
    }
    argv = [str(program), "--exact-tg", "--no-warmup", "--skip-coherence"]
    argv += [str(word) for option in options.items() for word in option]
    env = os.environ | {"HOME": str(folder), "HF_HUB_OFFLINE": "1"}
    subprocess.run(argv, check=True, env=env, stdout=subprocess.DEVNULL)
    result = json.loads(saved.read_text())["benchmarks"][0]
    if not (result["pp_throughput"] and result["tg_throughput"]):
        sys.exit(f"llama-benchy gave no rate, as when a server sends its role chunk at once: {result}")
    return result["pp_throughput"]["mean"], result["tg_throughput"]["mean"]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--url", required=True, type=server_url)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokenizer", help="a tokenizer.json (default: the model's)")
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--output-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    args.tokenizer = args.tokenizer or hf_hub_download(args.model, "tokenizer.json")
    load = os.getloadavg()[0]
    ours, theirs, relayed = [], [], []
    with tempfile.TemporaryDirectory() as name, _Relay(args.url) as relay:
        program = _install(Path(name))
        _ours(args)
        for _ in range(args.rounds):
            ours.append(_ours(args))
            theirs.append(_theirs(args, program, relay.url, Path(name)))
            relayed.append(relay.last_rates(args.output_tokens))
    rows, differences = [], []
    for label, mine in (("in turns", ours), ("same requests", relayed)):
        for index, figure in enumerate(("prefill", "decode")):
            sides = [[rates[index] for rates in side] for side in (mine, theirs)]
            differences.append(median(sides[0]) / median(sides[1]) - 1)
            cells = [f"{median(values):.1f} ({min(values):.1f}-{max(values):.1f})" for values in sides]
            rows.append([f"{figure} tok/s, {label}", *cells, f"{differences[-1]:+.1%}"])
    print(table(("", "sparkserve bench", LLAMA_BENCHY, "difference"), rows))
    print(f"\nMedian (lowest-highest) of {args.rounds} rounds. The load average was {load:.1f}.")
    return 0 if max(map(abs, differences)) <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
