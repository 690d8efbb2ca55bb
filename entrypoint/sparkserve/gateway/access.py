"""Who may use the gateway: the holder of its key, and never another site's page in a browser."""

import hmac
from http import HTTPStatus

from aiohttp import web

from sparkserve.gateway.errors import ApiError
from sparkserve.probe.target import is_loopback

ACTIONS = "/gateway/"
"""The page's own routes start with this."""


def check_access(request: web.Request, key: str | None) -> None:
    """Raise `ApiError` unless this request may go on."""
    # Without a key, a site could reach loopback through a name of its own that it points there.
    if key is None and not _names_loopback(request.host):
        message = "Without a key, the gateway answers only to localhost. Set API_KEY to use another name."
        raise ApiError(HTTPStatus.FORBIDDEN, "foreign-host", message)
    # Desktop clients send an origin too. With the key, they may use the API.
    if (key is None or request.path.startswith(ACTIONS)) and _is_from_another_site(request):
        message = (
            "This request comes from another site's page. Use the gateway's own, or a client with API_KEY."
        )
        raise ApiError(HTTPStatus.FORBIDDEN, "foreign-origin", message)
    if key is not None and not _has_key(request, key):
        message = "Send the API key in the header 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        raise ApiError(HTTPStatus.UNAUTHORIZED, "bad-api-key", message)


def _has_key(request: web.Request, key: str) -> bool:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    given = (token.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
    return any(hmac.compare_digest(each.encode(errors="replace"), key.encode()) for each in given)


def _names_loopback(host: str) -> bool:
    try:
        return is_loopback(f"http://{host}")
    except ValueError:
        return False


def _is_from_another_site(request: web.Request) -> bool:
    origin = request.headers.get("Origin")
    if request.headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none"):
        return True
    return origin is not None and origin not in (f"http://{request.host}", f"https://{request.host}")
