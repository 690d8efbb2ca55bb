"""An OpenAI-compatible server whose timing is known and whose faults can be chosen.

A word is a token. `python -m tests.support.scripted_server JSON` serves a script and prints its URL.
"""

import asyncio
import json
import sys
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import takewhile

from aiohttp import web

from tests.support.scripted_model import Answer, respond

TEMPLATE_TOKENS = 10


@dataclass
class Script:
    first_token_s: float = 0.0
    intake_s: float = 0.0
    """A pause after noting a request's arrival, so that work on one does not make the others arrive late."""
    prefill_tok_s: float = float("inf")
    decode_tok_s: float = 4000.0
    chunk_tokens: tuple = (1,)
    """The first chunk's size, then the later ones', round and round."""
    reasoning_tokens: int = 0
    reasoning_field: str = "reasoning"
    keep_alive: bool = False
    newline: str = "\n"
    continuous_usage: bool = False
    usage: bool = True
    cached_in_usage: bool = False
    tokenize: bool = True
    metrics: bool = True
    prefix_cache: bool = True
    acceptance: float | None = None
    context: int | None = 32768
    api: str = "/v1"
    api_key: str | None = None
    refuses: tuple = ()
    mishaps: dict = field(default_factory=dict)
    """By the number of a full-length request, from 1: cut, drop, short, http-500, error-event or hang."""
    faults: tuple = ()
    """See `scripted_model`, and this file."""


class Server:
    def __init__(self, script):
        self.script = script
        self.url = None
        self.requests = []
        self.counters = Counter()
        self._seen = []
        self._long_requests = 0

    def app(self):
        app = web.Application(middlewares=[self._authorize], client_max_size=2**28)
        app.router.add_get(f"{self.script.api}/models", self._models)
        app.router.add_post(f"{self.script.api}/chat/completions", self._chat)
        if self.script.tokenize:
            app.router.add_post("/tokenize", self._tokenize)
        if self.script.metrics:
            app.router.add_get("/metrics", self._metrics)
        return app

    @web.middleware
    async def _authorize(self, request, handler):
        key = self.script.api_key
        if key and request.headers.get("Authorization") != f"Bearer {key}":
            return _error(401, "Unauthorized")
        return await handler(request)

    async def _models(self, _):
        return web.json_response({"data": [{"id": "scripted", "max_model_len": self.script.context}]})

    async def _tokenize(self, request):
        return web.json_response({"count": TEMPLATE_TOKENS + len(_words(await request.json()))})

    async def _metrics(self, _):
        names = ["prefix_cache_queries", "prefix_cache_hits", "generation_tokens", "num_preemptions"]
        if self.script.acceptance is not None:
            names += [f"spec_decode_num_{name}" for name in ("drafts", "draft_tokens", "accepted_tokens")]
        lines = [
            f'vllm:{name}_total{{engine="{n}"}} {self.counters[name] / 2}' for name in names for n in (0, 1)
        ]
        return web.Response(text="\n".join(lines) + "\n")

    def _cached(self, words):
        if "always-cached" in self.script.faults:
            return TEMPLATE_TOKENS + len(words)
        if not self.script.prefix_cache:
            return 0
        shared = [sum(takewhile(bool, map(str.__eq__, words, seen))) for seen in self._seen]
        self._seen.append(words)
        return TEMPLATE_TOKENS + max(shared, default=0)

    def _count(self, prompt, cached, written):
        faults = self.script.faults
        self.counters.update(
            prefix_cache_queries=prompt,
            prefix_cache_hits=cached,
            generation_tokens=written * (3 if "other-traffic" in faults else 1),
            num_preemptions=int("preempts" in faults),
            spec_decode_num_drafts=100,
            spec_decode_num_draft_tokens=300,
            spec_decode_num_accepted_tokens=300 * (self.script.acceptance or 0),
        )

    def _forced(self, tokens):
        words = ["again " if "loops" in self.script.faults else f"{_noise(n):x} " for n in range(tokens)]
        thought = self.script.reasoning_tokens
        return Answer("".join(words[thought:]), "".join(words[:thought]), finish_reason="length")

    async def _chat(self, request):
        arrived = asyncio.get_running_loop().time()
        await asyncio.sleep(self.script.intake_s)
        body, script = await request.json(), self.script
        self.requests.append(body)
        if refused := [name for name in script.refuses if name in body]:
            return _error(400, f"Unrecognized request argument: {refused[0]}")
        words = _words(body)[-2048:] if "truncates" in script.faults else _words(body)
        prompt, limit = TEMPLATE_TOKENS + len(words), body.get("max_tokens") or body["max_completion_tokens"]
        if script.context and prompt + limit > script.context:
            return _error(400, f"This model's maximum context length is {script.context} tokens")
        mishap = None
        if limit > 8:
            self._long_requests += 1
            mishap = script.mishaps.get(self._long_requests)
        if mishap == "http-500" or "echoes-key" in script.faults:
            return _error(500, f"EngineCore died \x1b[31m{request.headers.get('Authorization', '')}")
        if mishap == "hang":
            await asyncio.sleep(3600)
        if "stream_options" in body:
            answer = self._forced(limit // 2 if mishap == "short" else limit)
        else:
            answer = respond(body, script.faults)
        cached = self._cached(words)
        usage = {"prompt_tokens": prompt, "completion_tokens": len(answer.pieces())}
        if script.cached_in_usage:
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        self._count(prompt, cached, usage["completion_tokens"])
        if not body.get("stream") or "ignores-stream" in script.faults:
            choice = {"message": answer.message(), "finish_reason": answer.finish_reason}
            return web.json_response({"choices": [choice], "usage": usage})
        first_at = arrived + script.first_token_s + (prompt - cached) / script.prefill_tok_s
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        await response.prepare(request)
        with suppress(ConnectionError):
            await self._stream(response, answer, usage, first_at, mishap, body.get("stream_options", {}))
            if mishap == "drop":
                request.transport.abort()
        return response

    def _chunks(self, answer):
        """Pairs of a delta and the tokens sent so far."""
        pieces, sizes, sent, number = answer.pieces(), self.script.chunk_tokens, 0, 0
        while sent < len(pieces):
            size = sizes[
                number if number < len(sizes) else 1 + (number - 1) % (len(sizes) - 1) if sizes[1:] else 0
            ]
            delta = {}
            for kind, text in pieces[sent : sent + size]:
                name = self.script.reasoning_field if kind == "reasoning" else kind
                delta[name] = delta.get(name, "") + text
            sent, number = min(sent + size, len(pieces)), number + 1
            yield delta, sent

    async def _stream(self, response, answer, usage, first_at, mishap, options):
        script, clock = self.script, asyncio.get_running_loop().time
        held = []

        async def send(event):
            line = event if isinstance(event, str) else f"data: {json.dumps(event)}"
            held.append((line + script.newline * 2).encode())
            if "buffers" not in script.faults or "[DONE]" in line:
                await response.write(b"".join(held))
                held.clear()

        await send({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        first_tokens = None
        for delta, sent in self._chunks(answer):
            if script.keep_alive:
                await send(": keep-alive")
            first_tokens = first_tokens or sent
            await asyncio.sleep(max(0, first_at + (sent - first_tokens) / script.decode_tok_s - clock()))
            event = {
                "id": "chatcmpl-0",
                "object": "chat.completion.chunk",
                "choices": [{"index": 0, "delta": delta}],
            }
            if script.continuous_usage and options.get("continuous_usage_stats"):
                event["usage"] = usage | {"completion_tokens": sent}
            await send(event)
            if sent * 2 >= usage["completion_tokens"]:
                if mishap in ("cut", "drop") or "cuts-stream" in script.faults:
                    return
                if mishap == "error-event":
                    await send({"error": {"message": "EngineCore died"}})
                    await send("data: [DONE]")
                    return
        for delta in answer.call_deltas():
            await send({"choices": [{"delta": delta}]})
        if "no-finish-reason" not in script.faults:
            await send({"choices": [{"delta": {}, "finish_reason": answer.finish_reason}]})
        if script.usage and options.get("include_usage"):
            await send({"choices": [], "usage": usage})
        await send("data: [DONE]")


def _noise(number):
    """Words of one to six digits in no order, so that the text neither repeats nor has an even length."""
    mixed = (number + 1) * 2654435761 % 2**32
    return mixed >> (8 + 4 * (mixed % 6))


def _words(body):
    return " ".join(message["content"] for message in body["messages"]).split()


def _error(status, message):
    return web.json_response({"error": {"message": message}}, status=status)


@contextmanager
def in_background(app):
    """Serve an application from a thread of its own, and yield its URL."""
    loop = asyncio.new_event_loop()
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def scripted_server(**script):
    server = Server(Script(**script))
    with in_background(server.app()) as server.url:
        yield server


if __name__ == "__main__":
    chosen = json.loads(sys.argv[1])
    chosen["mishaps"] = {int(number): mishap for number, mishap in chosen.get("mishaps", {}).items()}
    with scripted_server(**chosen) as running:
        print(running.url, flush=True)
        sys.stdin.read()
