"""What the gateway costs, beside a direct connection to the same scripted server in the same run.

    .venv-test/bin/python -m benchmarks.gateway [--decode-tok-s 50] [--json]

The client, the gateway and the server are three processes on this machine. Direct and relayed turns
alternate, so that other load falls on both alike.
"""

import argparse
import asyncio
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp

from tests.support.gateways import Gateway, running_as
from tests.support.serving import ROOT, Cli

STREAMS, TOKENS, ROUNDS, SINGLE_REQUESTS = 64, 256, 3, 300


async def stream(session, url, model, words, tokens):
    """Return the seconds to the first token, and the number of tokens."""
    body = {"messages": [{"role": "user", "content": "word " * words}], "max_tokens": tokens, "model": model}
    data = json.dumps(body | {"stream": True, "stream_options": {}})
    first, count, began = None, 0, time.perf_counter()
    async with session.post(f"{url}/v1/chat/completions", data=data) as reply:
        reply.raise_for_status()
        async for line in reply.content:
            if b"chat.completion.chunk" in line:
                first, count = first or time.perf_counter() - began, count + 1
    assert count == tokens, f"{count} of {tokens} tokens came"
    return first, count


async def measure(ways, headers):
    figures = {way: {} for way in ways}
    async with aiohttp.ClientSession(headers=headers, connector=aiohttp.TCPConnector(limit=0)) as session:
        for words in (100, 20_000):
            times = {way: [] for way in ways}
            for _ in range(SINGLE_REQUESTS):
                for way, target in ways.items():
                    times[way].append((await stream(session, *target, words, 1))[0] * 1000)
            for way in ways:
                figures[way][f"first token, {words:,} words, median ms"] = statistics.median(times[way])
                figures[way][f"first token, {words:,} words, p95 ms"] = statistics.quantiles(
                    times[way], n=20
                )[-1]
        rates = {way: [] for way in ways}
        for _ in range(ROUNDS):
            for way, target in ways.items():
                began = time.perf_counter()
                done = await asyncio.gather(*(stream(session, *target, 100, TOKENS) for _ in range(STREAMS)))
                rates[way].append(sum(count for _, count in done) / (time.perf_counter() - began))
        for way in ways:
            figures[way][f"{STREAMS} streams, tok/s"] = statistics.median(rates[way])
    return figures


def peak_megabytes(process):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024 / 1e6


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--decode-tok-s", type=float, default=50, help="of each stream")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    script = json.dumps({"decode_tok_s": args.decode_tok_s, "prefix_cache": False})
    command = [sys.executable, "-m", "tests.support.scripted_server", script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryDirectory() as folder, subprocess.Popen(command, cwd=ROOT, **pipes) as server:
        url, cli = server.stdout.readline().strip(), Cli(folder)
        # With recipes to plan, as a gateway in use has.
        with running_as(cli.state, "demo", url, ["scripted"]), Gateway(cli, "demo", "qwen3-4b") as gateway:
            ways = {"direct": (url, "scripted"), "gateway": (gateway.url, "demo")}
            figures = asyncio.run(measure(ways, gateway.headers))
            peak = peak_megabytes(gateway.process)
    if args.json:
        print(json.dumps(figures | {"peak_megabytes": peak, "load": os.getloadavg()[0]}, indent=2))
        return
    print("| | Direct | Gateway | Difference |\n|---|---|---|---|")
    for name, direct in figures["direct"].items():
        relayed = figures["gateway"][name]
        difference = f"{relayed / direct:.1%}" if "tok/s" in name else f"{relayed - direct:+.2f}"
        print(f"| {name} | {direct:,.2f} | {relayed:,.2f} | {difference} |")
    print(f"\nThe gateway's peak resident memory: {peak:.0f} MB. Load average: {os.getloadavg()[0]:.1f}.")


if __name__ == "__main__":
    main()
