"""Errors and keep-alives, in the form that each API's clients read."""

import json
import math
from http import HTTPStatus
from typing import Any

from aiohttp import web

from sparkserve.base.findings import Refusal

_TYPES: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.FORBIDDEN: "permission_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "request_too_large",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
}


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.message, self.retry_after = status, code, message, retry_after

    @classmethod
    def of_start(cls, name: str, refusal: Refusal, retry_after: float) -> "ApiError":
        causes = [finding for finding in refusal.findings if finding.level == "error"] or refusal.findings
        told = " ".join(f"{each.message} [{each.code}]. Fix: {each.fix}" for each in causes[:3])
        message = f"{name} did not start: {told}"
        if retry_after:
            message += f" No request makes the gateway try again for {math.ceil(retry_after)} s."
        return cls(HTTPStatus.SERVICE_UNAVAILABLE, causes[0].code, message, retry_after=retry_after)

    def body(self) -> dict[str, Any]:
        """Return one object that is an error to OpenAI's clients and to Anthropic's."""
        usual = "api_error" if self.status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "type": "error",
            "error": {"type": kind, "message": self.message, "param": None, "code": self.code},
        }

    def response(self) -> web.Response:
        response = web.json_response(self.body(), status=self.status)
        if self.status == HTTPStatus.UNAUTHORIZED:
            response.headers["WWW-Authenticate"] = "Bearer"
        if self.retry_after is not None:
            response.headers["Retry-After"] = str(math.ceil(self.retry_after))
        if self.status == HTTPStatus.SERVICE_UNAVAILABLE:
            response.headers["X-Should-Retry"] = "false"  # both official clients heed it
        return response

    def event(self, path: str) -> bytes:
        """Return the error for a stream whose status line has been sent."""
        body = self.body()
        if path.startswith("/v1/responses"):
            body |= {"code": self.code, "message": self.message, "param": None, "sequence_number": 0}
        name = "event: error\n" if path.startswith(("/v1/messages", "/v1/responses")) else ""
        return f"{name}data: {json.dumps(body)}\n\n".encode()


def keep_alive(path: str, progress: str) -> bytes:
    """Return something for a waiting stream that no client takes for output."""
    comment = f": {json.dumps(progress)}\n"
    ping = 'event: ping\ndata: {"type": "ping"}\n' if path.startswith("/v1/messages") else ""
    return f"{comment}{ping}\n".encode()
