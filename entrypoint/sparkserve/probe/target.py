"""The server to probe, and what is known about it before the first request."""

import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from sparkserve.base.findings import refuse

_EXAMPLE = "Write it like --url http://127.0.0.1:8000, with or without /v1."


@dataclass(frozen=True)
class Target:
    url: str
    """As `server_url` returns it."""
    api_key: str | None = field(default=None, repr=False)
    model: str | None = None
    """None means the first that the server lists."""
    timeout_s: float | None = None
    """For one request. None means a limit that grows with the request."""
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    capabilities: frozenset[str] | None = None
    """None means that nobody has said what the model can do."""
    deployment: Mapping[str, Any] = field(default_factory=dict)
    """How the server was started, where sparkserve started it. Free of secrets."""

    def __post_init__(self) -> None:
        if self.api_key and not (self.api_key.isascii() and self.api_key.isprintable()):
            raise refuse(
                "bad-api-key",
                "API_KEY holds a line break or a character that an HTTP header cannot carry",
                "Set API_KEY to the key alone.",
            )


def server_url(text: str) -> str:
    """The address without `/v1` or a route, from any of the forms that people paste."""
    text = text.strip().strip("'\"")
    if any(mark in text for mark in "@?#"):
        raise refuse(
            "bad-url",
            "the URL holds a user name, a password, a query or a fragment",
            f"{_EXAMPLE} Put a key in the API_KEY variable.",
        )
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        valid = parts.scheme in ("http", "https") and parts.port != 0
        valid = valid and bool((parts.hostname or "").encode("idna"))
    except ValueError:
        valid = False
    if not valid or " " in text or not text.isprintable():
        raise refuse("bad-url", f"{text[:200]!r} is not an HTTP address", _EXAMPLE)
    path = parts.path.rstrip("/")
    for suffix in ("/chat/completions", "/completions", "/models", "/v1"):
        path = path.removesuffix(suffix)
    return f"{parts.scheme}://{parts.netloc}{path}"


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
