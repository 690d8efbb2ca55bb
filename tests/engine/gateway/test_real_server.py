"""The gateway in front of the real vLLM, with the official clients."""

import subprocess
import sys

import anthropic
import openai
import pytest
import requests

from sparkserve.gateway.api import OUTSIDE_V1
from tests.support.gateways import KEY, Gateway
from tests.support.serving import DEMO_MODEL, assert_chats
from tests.support.supervised import eventually

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
OF_THE_ENGINE = {"/ping", "/scale_elastic_ep", "/is_scaling_elastic_ep"}


@pytest.fixture(scope="module")
def gateway(demo_start):
    with Gateway(demo_start.cli, "demo", "--alias=claude-*=demo") as gateway:
        yield gateway


def test_both_official_clients_work_through_it(gateway):
    assert_chats(gateway.url, KEY, "demo")
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=KEY, max_retries=0) as client:
        assert [model.id for model in client.models.list()] == ["demo"]
        assert (
            "Paris"
            in client.responses.create(
                model="demo", input=QUESTION, max_output_tokens=16, temperature=0
            ).output_text
        )
        with pytest.raises(openai.NotFoundError, match="This gateway serves: demo"):
            client.completions.create(model="qwen3-4b", prompt="Hello")
    with anthropic.Anthropic(base_url=gateway.url, api_key=KEY, max_retries=0) as client:
        assert [model.display_name for model in client.models.list()] == ["demo"]
        assert client.messages.count_tokens(model="claude-haiku-4-5", messages=QUESTION).input_tokens > 7
        greedy = {"extra_body": {"temperature": 0}}
        with client.messages.stream(
            model="claude-haiku-4-5", messages=QUESTION, max_tokens=16, **greedy
        ) as stream:
            assert "Paris" in stream.get_final_text()


def test_every_route_that_runs_the_model_is_passed_on(demo_server):
    routes = requests.get(f"{demo_server}/openapi.json", timeout=60).json()["paths"]
    posted = {path for path, methods in routes.items() if "post" in methods}
    assert "/v1/messages" in posted
    assert {path for path in posted if not path.startswith("/v1/")} - OF_THE_ENGINE <= set(OUTSIDE_V1)


def test_top_sees_a_request_and_a_disconnect_ends_it(gateway):
    def figures():
        return gateway.cli.json("top")[0]["figures"]

    with gateway.chat("demo", stream=True, max_tokens=4000, ignore_eos=True):
        busy = eventually(lambda: (now := figures())["running"] and now["decode_tok_s"] and now)
    assert busy["kv_tokens"] > 4096 and 0 < busy["kv_use"] < 1 and busy["prefill_tok_s"] is not None
    assert 0 <= busy["cache_hit_rate"] <= 1
    eventually(lambda: not figures()["running"], 40)  # its 4,000 tokens would take minutes
    (entry,) = gateway.cli.json("status")
    assert (entry["model"], entry["memory"][0]["floor_bytes"]) == (DEMO_MODEL, 512 << 20)


def test_the_printed_python_runs(gateway):
    program = gateway.cli.run("connect", "python").stdout.replace("max_tokens=256", "max_tokens=8")
    assert "context is 4,096 tokens" in program
    env = gateway.cli.env | {"SPARKSERVE_API_KEY": KEY}
    assert subprocess.run(
        [sys.executable, "-c", program], env=env, capture_output=True, check=True
    ).stdout.strip()
