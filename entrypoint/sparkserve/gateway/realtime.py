"""Pass a WebSocket of vLLM's realtime API through, in both directions."""

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress

import aiohttp
from aiohttp import WSMsgType, web

from sparkserve.gateway.options import MAX_BODY_BYTES
from sparkserve.watch.endpoint import Endpoint

_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse
_LONGEST_UPDATE = 64 << 10


async def relay_socket(
    request: web.Request, endpoint: Endpoint, session: aiohttp.ClientSession
) -> web.WebSocketResponse:
    client = web.WebSocketResponse(max_msg_size=MAX_BODY_BYTES)
    async with session.ws_connect(endpoint.url + request.path, headers=endpoint.headers) as engine:
        await client.prepare(request)
        await asyncio.gather(
            _pump(client, engine, lambda text: _renamed(text, endpoint)), _pump(engine, client, str)
        )
    return client


async def _pump(source: _Socket, sink: _Socket, edit: Callable[[str], str]) -> None:
    with suppress(ConnectionResetError):  # the other side has left, which its own pump sees
        async for message in source:
            if message.type == WSMsgType.TEXT:
                await sink.send_str(edit(message.data))
            elif message.type == WSMsgType.BINARY:
                await sink.send_bytes(message.data)
    await sink.close()


def _renamed(text: str, endpoint: Endpoint) -> str:
    """Give a `session.update` the server's own name for the model. Anything else is vLLM's to judge."""
    if len(text) > _LONGEST_UPDATE or "session.update" not in text:
        return text
    try:
        event = json.loads(text)
    except (ValueError, RecursionError):
        return text
    if (
        not isinstance(event, dict)
        or event.get("type") != "session.update"
        or event.get("model") in endpoint.models
    ):
        return text
    return json.dumps(event | {"model": endpoint.models[0]})
