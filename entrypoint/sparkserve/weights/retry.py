"""The one rule for trying a call to the Hub again."""

import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import TypeVar

import httpx2
from urllib3.exceptions import InvalidHeader, MaxRetryError
from urllib3.util import Retry

from sparkserve.base.console import Say

POLICY = Retry(total=25, backoff_factor=1, backoff_max=30)
"""Pauses of 0, 2, 4, 8 and 16 s, and then twenty of 30 s: ten and a half minutes."""
ONCE = Retry(total=0)
"""For what a start can do without."""

_LONGEST_REQUESTED_PAUSE = 300
_Result = TypeVar("_Result")


class Interrupted(Exception):
    """A transfer ended early, or stood still."""


def describe(problem: Exception) -> str:
    if (response := _response(problem)) is not None:
        return f"HTTP {response.status_code}"
    return f"{type(problem).__name__}: {problem}".partition("\n")[0]


def _response(problem: Exception) -> httpx2.Response | None:
    return getattr(problem, "response", None)


def may_pass(problem: Exception) -> bool:
    """Whether the same call could succeed later."""
    if (response := _response(problem)) is not None:
        busy = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
        return response.is_server_error or response.status_code in busy
    if isinstance(problem, (httpx2.UnsupportedProtocol, httpx2.LocalProtocolError)):
        return False
    return isinstance(problem, (httpx2.TransportError, Interrupted))


def retrying(call: Callable[[], _Result], policy: Retry, report: Say, reached: Callable[[], int]) -> _Result:
    """Call until it succeeds or the policy is spent. It starts anew whenever `reached` sets a record."""
    retry, record = policy, reached()
    while True:
        try:
            return call()
        except Exception as problem:
            if not may_pass(problem):
                raise
            if (now := reached()) > record:
                retry, record = policy, now
            try:
                retry = retry.increment(error=problem)
            except MaxRetryError:
                raise problem from None
            pause = max(retry.get_backoff_time(), _requested_pause(problem, retry))
            when = f" in {pause:g} s" if pause else ""
            report(f"The Hub did not deliver ({describe(problem)}). Trying again{when}.")
        time.sleep(pause)


def _requested_pause(problem: Exception, retry: Retry) -> float:
    if (response := _response(problem)) is not None and (asked := response.headers.get("Retry-After")):
        with suppress(InvalidHeader):
            return min(retry.parse_retry_after(asked), _LONGEST_REQUESTED_PAUSE)
    return 0
