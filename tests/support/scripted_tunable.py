"""The scripted server as a `vllm serve` that can be tuned: it decodes faster with a larger --max-num-seqs.

With 3 it fails to boot. While the file `hold` is in the folder SCRIPTED_ENGINE_DIR, one with the value in
that file takes no streamed request, and writes the file `held`.
"""

import argparse
import asyncio
import os
import shlex
import sys
from pathlib import Path

from aiohttp import web

from tests.support.scripted_scoring import completion
from tests.support.scripted_server import Script, Server

ROOT = Path(__file__).parents[2]


def install(folder):
    (path := folder / "vllm").write_text(
        f'#!/bin/sh\ncd {shlex.quote(str(ROOT))} && exec {shlex.quote(sys.executable)} -m {__name__} "$@"\n'
    )
    path.chmod(0o755)


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--port", type=int)
    parser.add_argument("--max-num-seqs", type=int)
    args, _ = parser.parse_known_args()
    folder = Path(os.environ["SCRIPTED_ENGINE_DIR"])
    with (folder / "boots").open("a") as boots:
        print(args.max_num_seqs, file=boots)
    if args.max_num_seqs == 3:
        sys.exit("ValueError: three will not do")

    async def healthy(_):
        return web.Response()

    async def complete(request):
        body = await request.json()
        usage = {"prompt_tokens": 1, "completion_tokens": 1}
        plain = {"choices": [{"text": "Paris", "finish_reason": "length"}], "usage": usage}
        return web.json_response(completion(body, -0.5) if "prompt_logprobs" in body else plain)

    @web.middleware
    async def hold(request, handler):
        file = folder / "hold"
        if b"stream_options" in await request.read():
            while file.exists() and file.read_text() == str(args.max_num_seqs):
                (folder / "held").touch()
                await asyncio.sleep(0.05)
        return await handler(request)

    app = Server(Script(decode_tok_s=100 * args.max_num_seqs)).app()
    app.middlewares.append(hold)
    app.add_routes([web.get("/health", healthy), web.get("/health_generate", healthy)])
    app.add_routes([web.post("/v1/completions", complete)])
    web.run_app(app, host="127.0.0.1", port=args.port, shutdown_timeout=0.1, handler_cancellation=True)


if __name__ == "__main__":
    main()
