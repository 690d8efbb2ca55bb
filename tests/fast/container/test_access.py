import asyncio

import pytest

from sparkserve.container.access import RequireApiKey


@pytest.fixture
def ask(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "the-key")

    async def app(scope, receive, send):
        await send({"type": "reached"})

    def first_message(path, headers=(), **scope):
        sent = []

        async def send(message):
            sent.append(message)

        scope = {"type": "http", "method": "POST", "path": path, "headers": list(headers), **scope}
        asyncio.run(RequireApiKey(app)(scope, None, send))
        return sent[0].get("status", sent[0]["type"])

    return first_message


@pytest.mark.parametrize(
    "path", ["/invocations", "/generative_scoring", "/health_generate", "/health/../v1/models", "/docs", "/"]
)
def test_a_route_needs_the_key(ask, path):
    assert ask(path) == 401
    assert ask(path, [(b"authorization", b"bearer the-key")]) == "reached"


@pytest.mark.parametrize(
    "value", [b"", b"Bearer", b"Bearer the-ke", b"Bearer \xff", b"Basic the-key", b"the-key"]
)
def test_a_wrong_key_is_refused(ask, value):
    assert ask("/invocations", [(b"authorization", value)]) == 401


def test_health_ping_and_preflights_are_open(ask):
    assert ask("/health") == ask("/ping") == ask("/api/health", root_path="/api") == "reached"
    preflight = [(b"origin", b"http://localhost"), (b"access-control-request-method", b"POST")]
    assert ask("/v1/models", preflight, method="OPTIONS") == "reached"
    assert ask("/v1/models", preflight) == ask("/metrics", method="OPTIONS") == 401


def test_a_websocket_needs_the_key(ask):
    assert ask("/v1/realtime", type="websocket", method=None) == "websocket.close"


def test_it_will_not_start_without_a_key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", " ")
    with pytest.raises(RuntimeError, match="API_KEY"):
        RequireApiKey(None)
