"""The OpenAI and Anthropic routes: pass each request to the model that it names, and its answer back."""

import asyncio
import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from sparkserve.base.findings import Refusal
from sparkserve.gateway.body import Body, read_body
from sparkserve.gateway.errors import ApiError, keep_alive
from sparkserve.gateway.model import Model, model_named
from sparkserve.gateway.options import KEEP_ALIVE_SECONDS, MAX_OPEN_REQUESTS, Options
from sparkserve.gateway.pool import Pool
from sparkserve.gateway.realtime import relay_socket
from sparkserve.watch.endpoint import Endpoint

OUTSIDE_V1 = (
    *("/tokenize", "/detokenize", "/pooling", "/classify", "/score", "/rerank", "/generative_scoring"),
    *("/v2/rerank", "/v2/embed", "/cohere/v2/chat", "/inference/v1/generate", "/invocations"),
)
"""vLLM's other routes that run a model. Those that manage the engine stay on its own port."""

_OF_ONE_HOP = ("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect")
_NOT_SENT_ON = frozenset(
    {*_OF_ONE_HOP, "host", "authorization", "proxy-authorization", "x-api-key", "cookie", "origin"}
    | {"content-type", "content-length", "content-encoding", "accept-encoding"}
)
_NOT_SENT_BACK = frozenset({*_OF_ONE_HOP, "date", "server"})
_EVENTS = "text/event-stream"
_ERROR_BYTES = 16 << 10
_BEFORE_KEEP_ALIVES = 2.0
"""A start that is refused within these seconds can still be told by the status."""


class Api:
    def __init__(self, pool: Pool, options: Options, session: aiohttp.ClientSession) -> None:
        self._pool, self._options, self._session = pool, options, session
        self._open_requests = 0
        self._since = int(time.time())

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/models", self._list_models),
            web.get("/v1/models/{name:.+}", self._one_model),
            web.get("/v1/realtime", self._realtime),
            web.get("/v1/responses/{id}", self._stored_response),
            web.post("/v1/responses/{id}/cancel", self._stored_response),
            *(web.post(path, self._forward) for path in ("/v1/{route:.+}", *OUTSIDE_V1)),
        ]

    async def _list_models(self, _: web.Request) -> web.Response:
        data = [self._card(model) for model in self._pool.models.values()]
        ends = {"has_more": False, "first_id": data[0]["id"], "last_id": data[-1]["id"]}
        return web.json_response({"object": "list", "data": data, **ends})

    async def _one_model(self, request: web.Request) -> web.Response:
        return web.json_response(self._card(self._choose(request.match_info["name"])))

    def _card(self, model: Model) -> dict[str, Any]:
        """Describe a model with the fields of both APIs."""
        created_at = datetime.fromtimestamp(self._since, UTC).isoformat()
        return {
            "id": model.name,
            "object": "model",
            "created": self._since,
            "owned_by": "sparkserve",
            "type": "model",
            "display_name": model.name,
            "created_at": created_at,
            "root": model.recipe.model.repo,
            "max_model_len": model.listed().context,
            "status": model.status,
        }

    def _choose(self, wanted: str | None) -> Model:
        models = list(self._pool.models.values())
        if wanted and (model := model_named(wanted, models, self._options.aliases)):
            return model
        names = ", ".join(self._pool.models)
        if wanted:
            message = f"The model {wanted[:200]!r} is not listed here. This gateway serves: {names}."
            raise ApiError(HTTPStatus.NOT_FOUND, "model_not_found", message)
        if len(obvious := [model for model in models if model.endpoint] or models) == 1:
            return obvious[0]
        raise ApiError(HTTPStatus.BAD_REQUEST, "no-model", f"Set `model` to one of: {names}.")

    @contextmanager
    def _counted(self) -> Iterator[None]:
        if self._open_requests >= MAX_OPEN_REQUESTS:
            message = (
                f"The gateway has {MAX_OPEN_REQUESTS} open requests, which is its limit. Try again later."
            )
            raise ApiError(HTTPStatus.TOO_MANY_REQUESTS, "too-many-requests", message, retry_after=1)
        self._open_requests += 1
        try:
            yield
        finally:
            self._open_requests -= 1

    async def _forward(self, request: web.Request) -> web.StreamResponse:
        reply = web.StreamResponse()
        try:
            with self._counted(), ExitStack() as cleanup:
                body = await read_body(request, cleanup)
                wanted = body.model or request.query.get("model")
                await self._exchange(request, body, wanted, reply)
        except ApiError as problem:
            if not reply.prepared:
                raise
            if reply.content_type == _EVENTS:
                await reply.write(b"\n\n" + problem.event(request.path))
            elif request.transport:
                request.transport.abort()  # a clean end would pass for a whole answer
        return reply

    async def _exchange(
        self, request: web.Request, body: Body, wanted: str | None, reply: web.StreamResponse
    ) -> None:
        model = self._choose(wanted)
        for last_try in (False, True):
            with self._pool.lease(model) as grant:
                endpoint = await _granted(model, grant, request, reply if body.stream else None)
                data, headers = body.renamed(
                    wanted if wanted and wanted in endpoint.models else endpoint.models[0]
                )
                try:
                    answer = await self._send(request, endpoint, data, headers)
                except aiohttp.ClientError as problem:
                    if last_try:
                        raise _lost(model, problem) from None
                else:
                    async with answer:  # leaving early closes the connection, at which vLLM drops the request
                        return await _relay(model, answer, request, reply)
            await self._pool.lookout.refresh()  # it may have been stopped since the last look
        return None

    async def _send(
        self,
        request: web.Request,
        endpoint: Endpoint,
        data: Any = None,
        headers: dict[str, str] | None = None,
    ) -> aiohttp.ClientResponse:
        sent = _without(request.headers, _NOT_SENT_ON)
        sent.update({**endpoint.headers, **(headers or {}), "Accept-Encoding": "identity"})
        url = URL(endpoint.url + request.rel_url.raw_path_qs, encoded=True)
        return await self._session.request(
            request.method, url, data=data, headers=sent, allow_redirects=False
        )

    async def _stored_response(self, request: web.Request) -> web.StreamResponse:
        """Ask each model that runs: a response's ID does not say whose it is."""
        with self._counted():
            for model in self._pool.models.values():
                if not model.takes_requests:
                    continue
                with self._pool.lease(model) as grant:
                    try:
                        answer = await self._send(request, await grant)
                    except aiohttp.ClientError as problem:
                        raise _lost(model, problem) from None
                    async with answer:
                        if answer.status != HTTPStatus.NOT_FOUND:
                            await _relay(model, answer, request, reply := web.StreamResponse())
                            return reply
        message = "No model that runs has a response with this ID. A model forgets them when it stops."
        raise ApiError(HTTPStatus.NOT_FOUND, "response_not_found", message)

    async def _realtime(self, request: web.Request) -> web.StreamResponse:
        model = self._choose(request.query.get("model"))
        with self._counted(), self._pool.lease(model) as grant:
            endpoint = await _granted(model, grant, request, None)
            try:
                return await relay_socket(request, endpoint, self._session)
            except aiohttp.ClientError as problem:
                raise _lost(model, problem) from None


async def _granted(
    model: Model, grant: asyncio.Future[Endpoint], request: web.Request, stream: web.StreamResponse | None
) -> Endpoint:
    """Wait for the model. Meanwhile, a `stream` is begun and kept alive."""
    pause = _BEFORE_KEEP_ALIVES
    while stream is not None and not grant.done() and (await asyncio.wait([grant], timeout=pause))[1]:
        if not stream.prepared:
            stream.headers.update(
                {"Content-Type": _EVENTS, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            )
            await stream.prepare(request)
        await stream.write(keep_alive(request.path, f"{model.name}: {model.progress}"))
        pause = KEEP_ALIVE_SECONDS
    try:
        return await grant
    except Refusal as refusal:
        raise ApiError.of_start(
            model.name, refusal, model.failure.seconds_left if model.failure else 0
        ) from None


async def _relay(
    model: Model, answer: aiohttp.ClientResponse, request: web.Request, reply: web.StreamResponse
) -> None:
    try:
        if not reply.prepared:
            reply.set_status(answer.status)
            reply.headers.extend(_without(answer.headers, _NOT_SENT_BACK))
            reply.headers.popall("Access-Control-Allow-Origin", None)
            await reply.prepare(request)
        elif answer.content_type != _EVENTS:
            raise _as_error(answer.status, await answer.content.read(_ERROR_BYTES))
        if answer.content_type == _EVENTS:
            await reply.write(await _first_events(model, answer, request, reply))
        while chunk := await answer.content.readany():
            await reply.write(chunk)
    except aiohttp.ClientConnectionResetError:
        return  # the client has left
    except aiohttp.ClientError as problem:
        raise _lost(model, problem) from None


async def _first_events(
    model: Model, answer: aiohttp.ClientResponse, request: web.Request, reply: web.StreamResponse
) -> bytes:
    """Wait for a stream's first bytes, and keep the client alive through the engine's queue and prefill."""
    while True:
        try:
            async with asyncio.timeout(KEEP_ALIVE_SECONDS) as patience:
                return await answer.content.readany()
        except TimeoutError:
            if not patience.expired():
                raise
        await reply.write(keep_alive(request.path, f"{model.name}: waiting for the first token"))


def _as_error(status: int, data: bytes) -> ApiError:
    """Turn the model's own refusal into ours, for a stream that has begun."""
    text = data.decode(errors="replace")
    try:
        text = str(json.loads(text)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        text = f"The model answered HTTP {status}, and not with a stream: {text}"
    return ApiError(status, f"http-{status}", text)


def _lost(model: Model, problem: aiohttp.ClientError) -> ApiError:
    message = f"The connection to {model.name} failed: {problem}. `sparkserve logs {model.name}` may say why."
    return ApiError(HTTPStatus.BAD_GATEWAY, "model-lost", message)


def _without(headers: CIMultiDictProxy[str], names: frozenset[str]) -> CIMultiDict[str]:
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in names)
