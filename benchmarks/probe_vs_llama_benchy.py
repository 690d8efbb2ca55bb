"""Decode and prefill rates of one running server, by `sparkserve bench` and by llama-benchy.

    ./run-recipe.sh demo -d
    python benchmarks/probe_vs_llama_benchy.py --url http://127.0.0.1:8000

llama-benchy is installed in a temporary environment, and reads its "book" from a local server. It needs the
model's tokenizer, which it takes from the Hugging Face cache. The tools take turns, so that a change in the
machine's load falls on both. Exits 1 if they differ by more than 10%.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from statistics import median

from huggingface_hub import hf_hub_download

from sparkserve.probe.bench import Settings, bench
from sparkserve.probe.markdown import table
from sparkserve.probe.target import Target, server_url
from sparkserve.probe.workloads import filler

LLAMA_BENCHY = "llama-benchy==0.4.0"
TOLERANCE = 0.10
Rates = tuple[float, float]


@contextmanager
def _book(folder: Path) -> Iterator[str]:
    (folder / "book.txt").write_text(filler("prose", "book", 2_000_000))
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=str(folder))) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/book.txt"
        server.shutdown()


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


def _theirs(args: argparse.Namespace, program: Path, book: str, folder: Path) -> Rates:
    saved = folder / "result.json"
    options = {
        "--base-url": f"{args.url}/v1",
        "--model": args.model,
        "--tokenizer": args.tokenizer,
        "--book-url": book,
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
    with tempfile.TemporaryDirectory() as name, _book(folder := Path(name)) as book:
        program = _install(folder)
        _ours(args)
        rounds = [(_ours(args), _theirs(args, program, book, folder)) for _ in range(args.rounds)]
    rows, differences = [], []
    for index, figure in enumerate(("prefill tok/s", "decode tok/s")):
        sides = [[pair[side][index] for pair in rounds] for side in (0, 1)]
        differences.append(median(sides[0]) / median(sides[1]) - 1)
        cells = [f"{median(values):.1f} ({min(values):.1f}-{max(values):.1f})" for values in sides]
        rows.append([figure, *cells, f"{differences[-1]:+.1%}"])
    print(table(("", "sparkserve bench", LLAMA_BENCHY, "difference"), rows))
    print(f"\nMedian (lowest-highest) of {args.rounds} rounds. The load average was {load:.1f}.")
    return 0 if max(map(abs, differences)) <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
