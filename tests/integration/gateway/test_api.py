"""What the gateway does with a request for a model that runs."""

import asyncio
import hashlib
import http.client
import json
import random
import resource

import aiohttp
import pytest
import requests

from sparkserve.gateway.api import OUTSIDE_V1
from sparkserve.gateway.options import MAX_BODY_BYTES, MAX_OPEN_REQUESTS
from tests.support.gateways import KEY, Gateway, running_as
from tests.support.serving import Cli
from tests.support.supervised import eventually


def code_of(reply):
    return reply.status_code, reply.json()["error"]["code"]


@pytest.mark.parametrize(
    ("asked", "server", "sent"),
    [
        ("left", "org/Left", "org/Left"),
        ("org/Right", "org/Right", "org/Right"),
        ("left-lora", "org/Left", "left-lora"),
        ("claude-haiku-4-5", "org/Right", "org/Right"),
    ],
)
def test_the_model_chooses_the_server(adopting, asked, server, sent):
    seen = adopting.chat(asked).json()
    assert (seen["server"], seen["body"]["model"]) == (server, sent)


def test_every_kind_of_route_is_passed_on_with_its_query_and_status(adopting):
    for path in ("/v1/messages?beta=true", "/v1/messages/count_tokens", "/v1/embeddings", *OUTSIDE_V1):
        assert adopting.chat("left", path).json()["path"] == path
    assert adopting.chat("left", status=422).status_code == 422
    assert code_of(adopting.chat("left", "/collective_rpc")) == (404, "no-route")


def test_only_listed_recipes_are_served(adopting):
    assert [model["id"] for model in adopting.request("GET", "/v1/models").json()["data"]] == [
        "left",
        "right",
    ]
    assert adopting.request("GET", "/v1/models/org/Left").json()["max_model_len"] == 32768
    for name in ("demo", "recipes/demo.yaml", "../demo", "--help"):
        assert code_of(adopting.chat(name)) == (404, "model_not_found")
    assert code_of(adopting.request("POST", "/gateway/models/demo/start")) == (404, "model_not_found")
    assert code_of(adopting.chat(None)) == (400, "no-model")


def test_one_key_in_either_header_guards_everything(adopting):
    routes = [("GET", "/v1/models"), ("POST", "/v1/messages"), ("POST", "/tokenize"), ("GET", "/nowhere")]
    routes += [
        ("GET", "/gateway/state"),
        ("GET", "/gateway/models/left/log"),
        ("POST", "/gateway/models/left/stop"),
    ]
    for method, path in routes:
        for headers in ({}, {"x-api-key": KEY[:-1]}, {"Authorization": KEY}, {"x-api-key": "\xe9"}):
            reply = requests.request(method, adopting.url + path, headers=headers, timeout=30)
            assert code_of(reply) == (401, "bad-api-key")
    headers = {"x-api-key": KEY, "anthropic-version": "2023-06-01"}
    reply = requests.post(f"{adopting.url}/v1/messages", json={"model": "left"}, headers=headers, timeout=30)
    assert reply.json()["headers"]["anthropic-version"] == "2023-06-01"
    assert "x-api-key" not in reply.json()["headers"]
    assert not any(KEY in word for word in adopting.process.cmdline())


def test_actions_refuse_other_origins_even_with_the_key(adopting):
    for headers in ({"Origin": "http://other.example"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}):
        reply = adopting.request("POST", "/gateway/models/left/stop", headers)
        assert code_of(reply) == (403, "foreign-origin")
    assert adopting.request("GET", "/gateway/state", {"Origin": adopting.url}).ok


def test_without_a_key_it_answers_only_on_loopback_and_to_no_site(adopting, tmp_path):
    cli = Cli(tmp_path)
    with running_as(cli.state, "left", adopting.url, ["left"]):
        open_to_all = Gateway(cli, "--host=0.0.0.0", key=None)
        assert "[open-gateway]" in cli.run("gateway", *open_to_all.words, status=1).stderr
        with Gateway(cli, key=None) as gateway:
            assert gateway.request("GET", "/v1/models").ok
            assert (
                code_of(gateway.request("GET", "/v1/models", {"Host": "other.example"}))[1] == "foreign-host"
            )
            reply = gateway.request("POST", "/v1/completions", {"Origin": "http://other.example"}, data="{}")
            assert code_of(reply) == (403, "foreign-origin")
            assert "[gateway-running]" in cli.run("gateway", "-d", *gateway.words, status=1).stderr


@pytest.mark.parametrize("size", [100, 3_000_000])
def test_a_body_arrives_as_it_was_sent_but_for_the_name(adopting, size):
    inner = {
        "model": "right",
        "text": '"model": "right" \\ é \U0001f600' + "x" * size,
        "n": [1e-5, 10**30, None],
    }
    text = json.dumps(
        {"messages": [inner], "model": "left", "z": {"stream": True}}, indent=1, ensure_ascii=False
    )
    pieces = (text[at : at + 70_000].encode() for at in range(0, len(text), 70_000))
    seen = adopting.request("POST", "/v1/chat/completions", data=pieces).json()
    assert seen["body"] == {"messages": [inner], "model": "org/Left", "z": {"stream": True}}


@pytest.mark.parametrize(
    "data",
    [
        b"model=left",
        b"[]",
        b'{"model": 3}',
        b'{"model": "\xff"}',
        b'{"model": "left"',
        pytest.param(b'{"a":' + b"[" * 200_000, id="nested"),
    ],
)
def test_a_bad_body_is_refused_as_such(adopting, data):
    assert code_of(adopting.request("POST", "/v1/completions", data=data)) == (400, "bad-body")


def test_a_body_past_the_limit_is_refused_before_it_is_sent(adopting):
    connection = http.client.HTTPConnection("127.0.0.1", adopting.port, timeout=30)
    connection.request(
        "POST", "/v1/completions", headers={**adopting.headers, "Content-Length": MAX_BODY_BYTES + 1}
    )
    assert connection.getresponse().status == 413
    connection.close()
    unannounced = (b" " * 2**20 for _ in range(MAX_BODY_BYTES // 2**20 + 1))
    assert code_of(adopting.request("POST", "/v1/completions", data=unannounced)) == (413, "body-too-large")


def test_an_upload_is_passed_on(adopting):
    sound = random.Random(1).randbytes(700_000)
    form = {"files": {"file": ("a.wav", sound)}, "data": {"language": "en", "model": "right"}}
    seen = adopting.request("POST", "/v1/audio/transcriptions", **form).json()
    assert seen == [["org/Right"], "en", "a.wav", hashlib.sha256(sound).hexdigest()]
    broken = {"Content-Type": "multipart/form-data; boundary=x"}
    assert code_of(adopting.request("POST", "/v1/audio/transcriptions", broken, data="--y"))[1] == "bad-body"


def test_a_stored_response_is_found_on_whichever_server_has_it(adopting):
    assert adopting.request("GET", "/v1/responses/of-none").status_code == 404
    reply = adopting.request("POST", "/v1/responses/of-org%2FRight/cancel")
    assert reply.json() == {"server": "org/Right", "method": "POST"}


def test_the_answer_streams_and_a_disconnect_reaches_the_server(adopting):
    server = adopting.servers["right"]
    server.dropped.clear()
    with adopting.chat("right", stream=True, then="wait") as reply:
        assert b"From the right" in next(lines := reply.iter_lines(1)) and next(lines) == b""
        assert adopting.models()["right"]["in_flight"] == 1
    assert server.dropped.wait(30)
    adopting.wait_for("right", in_flight=0)


def test_a_stream_is_kept_alive_until_its_first_token(adopting):
    with adopting.chat("right", stream=True, queued=True) as reply:
        first = next(lines := reply.iter_lines(1))
        adopting.servers["right"].its_turn.set()
        assert first == b': "right: waiting for the first token"' and b"From the right" in b"".join(lines)


def test_a_server_that_dies_in_a_stream_gives_an_error_event(adopting):
    text = adopting.chat("right", "/v1/messages", stream=True, then="die").text
    assert "event: error\n" in text and "model-lost" in text and "[DONE]" not in text


def test_the_realtime_socket_is_passed_through(adopting):
    server = adopting.servers["left"]

    async def talk():
        async with (
            aiohttp.ClientSession(headers=adopting.headers) as session,
            session.ws_connect(f"{adopting.url}/v1/realtime?model=left") as socket,
        ):
            await socket.send_json({"type": "session.update", "model": "left"})
            return [await socket.receive_json(timeout=30) for _ in range(2)]

    assert asyncio.run(talk()) == [
        {"type": "session.created"},
        {"type": "session.update", "model": "org/Left"},
    ]
    assert server.dropped.wait(30)


def test_requests_past_the_limit_are_turned_away(adopting):
    async def crowd():
        body = {"model": "right", "stream": True, "then": "wait"}
        async with aiohttp.ClientSession(
            headers=adopting.headers, connector=aiohttp.TCPConnector(limit=0)
        ) as session:
            sent = (
                session.post(f"{adopting.url}/v1/completions", json=body)
                for _ in range(MAX_OPEN_REQUESTS + 3)
            )
            return [reply.status for reply in await asyncio.gather(*sent)]

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    statuses = asyncio.run(crowd())
    assert (statuses.count(200), statuses.count(429)) == (MAX_OPEN_REQUESTS, 3)
    eventually(lambda: adopting.chat("right").ok)
