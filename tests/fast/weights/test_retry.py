"""The real policy for the Hub, with a clock of our own."""

import threading
from pathlib import Path

import httpx2
import pytest

from sparkserve.weights import retry, xet

REFUSED = httpx2.ConnectError("Connection refused")


def answered(status, **headers):
    request = httpx2.Request("GET", "http://127.0.0.1/")
    return httpx2.HTTPStatusError("", request=request, response=httpx2.Response(status, headers=headers))


@pytest.fixture
def pauses(monkeypatch):
    """Runs a call that always fails, and returns the pauses until the policy gave up."""
    slept = []
    monkeypatch.setattr(retry.time, "sleep", slept.append)

    def run(problem, reached=lambda tries: 0):
        def call():
            raise problem

        with pytest.raises(type(problem)):
            retry.retrying(call, retry.POLICY, lambda _: None, lambda: reached(len(slept)))
        return slept

    return run


@pytest.mark.parametrize(
    "problem",
    [REFUSED, httpx2.ReadTimeout(""), httpx2.RemoteProtocolError(""), *map(answered, (429, 500, 503))],
)
def test_a_passing_fault_gets_growing_pauses_for_ten_minutes(pauses, problem):
    slept = pauses(problem)
    assert slept == sorted(slept) and slept[:6] == [0, 2, 4, 8, 16, 30] and sum(slept) >= 600


@pytest.mark.parametrize("problem", [*map(answered, (401, 404)), httpx2.UnsupportedProtocol(""), OSError()])
def test_a_lasting_fault_gets_no_second_try(pauses, problem):
    assert pauses(problem) == []


def test_progress_starts_the_policy_anew(pauses):
    slept = pauses(REFUSED, reached=lambda tries: int(tries >= 20))
    assert slept[19:22] == [30, 0, 2] and sum(slept[20:]) >= 600


@pytest.mark.parametrize(("asked", "first"), [("7", 7), ("86400", 300), ("soon", 0)])
def test_the_hub_may_ask_for_a_longer_pause(pauses, asked, first):
    assert pauses(answered(429, **{"Retry-After": asked}))[0] == first


def test_a_xet_transfer_that_stands_still_is_given_up_for_another_try(tmp_path, monkeypatch):
    monkeypatch.setattr(xet, "STALL_SECONDS", 0.05)
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    over = threading.Event()
    with pytest.raises(retry.Interrupted, match="no byte arrived") as caught:
        xet.fetch_whole(lambda **_: over.wait(), Path(tmp_path, "file"), lambda _: None)
    over.set()
    assert retry.may_pass(caught.value) and not list(tmp_path.iterdir())
