"""An HTTP client for any OpenAI-compatible server.

It follows no redirect and uses no proxy, so the key goes to the given address only and the times are the
server's own.
"""

import json
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import aiohttp
from pydantic import BaseModel, ValidationError

from sparkserve import __version__
from sparkserve.base.entries import REDACTED
from sparkserve.base.findings import refuse
from sparkserve.probe.reply import Reply, error_message
from sparkserve.probe.target import Target
from sparkserve.probe.text import excerpt

MAX_BODY_BYTES = 64 * 2**20
_LOOKUP_TIMEOUT_S = 30.0
_TRANSPORT_ERRORS = (aiohttp.ClientError, TimeoutError)


class _TooLarge(aiohttp.ClientError):
    pass


class _Model(BaseModel):
    id: str
    root: str | None = None
    max_model_len: int | None = None


class _Models(BaseModel):
    data: list[_Model]


class _Count(BaseModel):
    count: int


class _Version(BaseModel):
    version: str


def user(text: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": text}]


async def _read(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    size = 0
    async for data in response.content.iter_any():
        size += len(data)
        if size > MAX_BODY_BYTES:
            raise _TooLarge(f"the answer is larger than {MAX_BODY_BYTES >> 20} MiB")
        yield data


async def _body(response: aiohttp.ClientResponse) -> bytes:
    return b"".join([data async for data in _read(response)])


async def _start_clock(_session: aiohttp.ClientSession, context: SimpleNamespace, _event: object) -> None:
    """Start the clock when the request leaves, so that connecting and the other streams' set-up stay out."""
    if context.trace_request_ctx:
        context.trace_request_ctx["reply"].sent_at = perf_counter()


class Client:
    def __init__(self, target: Target, session: aiohttp.ClientSession) -> None:
        self.target = target
        self.model = target.model or ""
        self.model_source: str | None = None
        self.context_tokens: int | None = None
        self._session = session
        self._api = f"{target.url}/v1"

    def hide_key(self, text: str) -> str:
        return text.replace(self.target.api_key, REDACTED) if self.target.api_key else text

    def quote(self, text: str, limit: int = 160) -> str:
        """The server's words, made safe to print."""
        return excerpt(self.hide_key(text), limit)

    @property
    def api(self) -> str:
        """The address under which the server has its OpenAI routes."""
        return self._api

    async def complete(self, body: Mapping[str, Any]) -> bytes:
        """Send one plain completion request and return the answer, or refuse."""
        limit = 120 + len(json.dumps(body)) / 40
        fix = "Read the server's log. For a slow server, raise --timeout."
        try:
            status, data = await self._fetch(f"{self._api}/completions", {"model": self.model, **body}, limit)
        except _TRANSPORT_ERRORS as problem:
            message = f"a completion failed: {self.quote(str(problem)) or 'timed out'}"
            raise refuse("request-failed", message, fix) from None
        if status != 200:
            message = f"a completion failed: HTTP {status}: {self.quote(error_message(data), 400)}"
            refused = (
                "The server must offer /v1/completions with these options, and the text must fit its context."
            )
            raise refuse("request-failed", message, refused if status < 500 else fix)
        return data

    async def post(self, route: str, body: Mapping[str, Any]) -> bytes:
        """Send one short request to a route under the API and return the answer, or refuse."""
        request = {"model": self.model, **body, **self.target.extra_body}
        try:
            status, data = await self._fetch(f"{self._api}/{route}", request, 120)
        except _TRANSPORT_ERRORS as problem:
            seen = f"no answer: {self.quote(str(problem)) or 'timed out'}"
        else:
            if status == 200:
                return data
            seen = f"HTTP {status}: {self.quote(error_message(data), 400)}"
        raise refuse("request-failed", seen, "Read the server's log.")

    async def _fetch(
        self, url: str, body: object = None, limit: float = _LOOKUP_TIMEOUT_S
    ) -> tuple[int, bytes]:
        async with self._session.request(
            "GET" if body is None else "POST",
            url,
            json=body,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(total=self.target.timeout_s or limit),
        ) as response:
            return response.status, await _body(response)

    async def optional(self, path: str, body: object = None) -> bytes | None:
        """The body of a route that not every server has, or None."""
        try:
            status, data = await self._fetch(self.target.url + path, body)
        except _TRANSPORT_ERRORS:
            return None
        return data if status == 200 else None

    async def has_route(self, route: str) -> bool:
        """Whether the API has this route for POST. A GET of such a route gets 405, and runs nothing."""
        try:
            return (await self._fetch(f"{self._api}/{route}"))[0] == 405
        except _TRANSPORT_ERRORS:
            return False  # the first real request meets the same fault, and reports it

    async def version(self) -> str | None:
        try:
            return _Version.model_validate_json(await self.optional("/version") or b"").version
        except ValidationError:
            return None

    async def tokenize(self, text: str) -> int | None:
        """The size of `text` as a chat prompt, where the server can count without running the model."""
        body = {"model": self.model, "messages": user(text), **self.target.extra_body}
        try:
            return _Count.model_validate_json(await self.optional("/tokenize", body) or b"").count
        except ValidationError:
            return None

    async def _list_models(self) -> list[_Model]:
        url = self.target.url
        for api in (self._api, url):
            try:
                status, data = await self._fetch(f"{api}/models")
            except _TRANSPORT_ERRORS as problem:
                raise refuse(
                    "unreachable",
                    f"no answer from {url}: {self.quote(str(problem)) or 'timed out'}",
                    "Check the address and the port. A server that is still loading does not answer yet.",
                ) from None
            if status in (401, 403):
                found = "refused the key in API_KEY" if self.target.api_key else "wants a key"
                raise refuse(
                    "unauthorized", f"{url} {found} (HTTP {status})", "Set API_KEY to the server's key."
                )
            if status >= 500 and status != 501:
                raise refuse(
                    "server-error",
                    f"{api}/models answered HTTP {status}: {self.quote(error_message(data))}",
                    "Wait until the server is ready, or read its log.",
                )
            try:
                models = _Models.model_validate_json(data).data
            except ValidationError:
                continue
            self._api = api
            return models
        return []

    async def discover(self) -> None:
        models = await self._list_models()
        if not models:
            if self.model:
                return
            raise refuse(
                "no-models",
                f"{self.target.url}/v1/models lists no model",
                "Check that the URL is that of an OpenAI-compatible server, or name the model with --model.",
            )
        chosen = next((model for model in models if self.model in ("", model.id)), None)
        if chosen is None:
            raise refuse(
                "unknown-model",
                f"the server has no model {self.model!r}",
                f"Give --model one of: {self.quote(', '.join(model.id for model in models), 400)}",
            )
        self.model, self.model_source, self.context_tokens = chosen.id, chosen.root, chosen.max_model_len

    async def chat(
        self, body: Mapping[str, Any], *, sharing: int = 1, watch: Callable[[Reply], None] | None = None
    ) -> Reply:
        """Send one request. Whatever goes wrong is in the reply's `error`.

        `sharing` is the number of requests in flight, and `watch` gets the reply before it fills.
        """
        request = {"model": self.model, **body, **self.target.extra_body}
        data = json.dumps(request).encode()
        output = body.get("max_tokens") or body.get("max_completion_tokens") or 0
        # Enough for a server that reads about 10 tokens a second and writes 2.
        limit = self.target.timeout_s or 120 + sharing * (len(data) / 40 + output / 2)
        reply = Reply()
        if watch:
            watch(reply)
        try:
            await self._exchange(data, limit, reply)
        except TimeoutError:
            reply.error, reply.lost = f"no complete answer in {limit:g} s", True
        except _TooLarge as problem:
            reply.error = str(problem)
        except aiohttp.ClientError as problem:
            reply.lost = isinstance(problem, aiohttp.ClientConnectorError)
            if reply.streamed:
                reply.error = f"the stream was cut short after {len(reply.chunks)} chunks"
            else:
                reply.error = f"the connection failed: {problem}"
        if reply.error:
            reply.error = self.quote(reply.error, 400)
        return reply

    async def _exchange(self, data: bytes, limit: float, reply: Reply) -> None:
        async with self._session.post(
            f"{self._api}/chat/completions",
            data=data,
            headers={"Content-Type": "application/json"},
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(total=limit),
            trace_request_ctx={"reply": reply},
        ) as response:
            reply.status = response.status
            if response.status != 200:
                reply.error = f"HTTP {response.status}: {error_message(await _body(response))}"
                return
            reply.streamed = response.content_type == "text/event-stream"
            if reply.streamed:
                async for piece in _read(response):
                    reply.feed(piece, perf_counter())
                    if reply.ended:
                        break
            else:
                reply.take(await _body(response), perf_counter())
            reply.close(perf_counter())


@asynccontextmanager
async def connect(target: Target) -> AsyncIterator[Client]:
    headers = {"User-Agent": f"sparkserve/{__version__}", "Accept-Encoding": "identity"}
    if target.api_key:
        headers["Authorization"] = f"Bearer {target.api_key}"
    trace = aiohttp.TraceConfig()
    trace.on_request_headers_sent.append(_start_clock)
    # A kept connection can be closed by the server just as it is reused, which would count as a failure.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, headers=headers, trace_configs=[trace]) as session:
        client = Client(target, session)
        await client.discover()
        yield client
