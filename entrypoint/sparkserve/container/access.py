"""Require the API key on every route but `/health` and `/ping`.

vLLM's own check covers a few path prefixes and leaves routes open that run the model, `/invocations` among
them. This ASGI middleware is loaded with `--middleware sparkserve.container.access.RequireApiKey`.
"""

import hmac
import os
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

_Message = MutableMapping[str, Any]
_Receive = Callable[[], Awaitable[_Message]]
_Send = Callable[[_Message], Awaitable[None]]
_App = Callable[[_Message, _Receive, _Send], Awaitable[None]]

OPEN_PATHS = frozenset({"/health", "/ping"})
_REFUSAL = (
    b'{"error": {"message": "Send the API key in the header \'Authorization: Bearer KEY\'.", '
    b'"type": "authentication_error", "param": null, "code": 401}}'
)
_POLICY_VIOLATION = 1008


class RequireApiKey:
    def __init__(self, app: _App) -> None:
        key = os.environ.get("VLLM_API_KEY", "")
        if not key.strip():
            raise RuntimeError("RequireApiKey needs a key in VLLM_API_KEY. Set API_KEY in .env.")
        self._app = app
        self._key = os.fsencode(key)

    async def __call__(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        if scope["type"] == "lifespan" or self._admits(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": _POLICY_VIOLATION})
        else:
            headers = [
                (b"content-type", b"application/json"),
                (b"content-length", b"%d" % len(_REFUSAL)),
                (b"www-authenticate", b"Bearer"),
            ]
            await send({"type": "http.response.start", "status": 401, "headers": headers})
            await send({"type": "http.response.body", "body": _REFUSAL})

    def _admits(self, scope: _Message) -> bool:
        headers = dict(scope["headers"])
        if scope["path"].removeprefix(scope.get("root_path", "")) in OPEN_PATHS:
            return True
        # A browser cannot put the key on a preflight. vLLM's CORS layer answers it before any route runs.
        if scope.get("method") == "OPTIONS" and {b"origin", b"access-control-request-method"} <= set(headers):
            return True
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(token, self._key)
