"""Each client's settings, read as that client would read them."""

import json
import shlex
import subprocess
import tomllib

import pytest
import yaml

from sparkserve.gateway.clients import CLIENTS, Connection
from sparkserve.gateway.record import ListedModel

NAME = 'org/it\'s "a" $(model) \U0001f600'
MODELS = [
    ListedModel(name=NAME, context=65536, capabilities=("chat", "tools")),
    ListedModel(name="embedder", context=None, capabilities=("embedding",)),
]
URL = "http://spark:8000"


def settings(client, *, has_key=True, is_loopback=False):
    return CLIENTS[client].settings(Connection(URL, is_loopback, has_key, MODELS))


def test_claude_code():
    script = settings("claude-code") + "\nenv -0"
    env = {"SPARKSERVE_API_KEY": "a key", "ANTHROPIC_API_KEY": "older"}
    printed = subprocess.run(["sh", "-c", script], env=env, capture_output=True, text=True, check=True).stdout
    variables = dict(line.split("=", 1) for line in printed.split("\0") if line)
    assert (variables["ANTHROPIC_BASE_URL"], variables["ANTHROPIC_AUTH_TOKEN"]) == (URL, "a key")
    assert variables["ANTHROPIC_MODEL"] == variables["ANTHROPIC_DEFAULT_HAIKU_MODEL"] == NAME
    assert (variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"], variables["CLAUDE_CODE_MAX_OUTPUT_TOKENS"]) == (
        "65536",
        "16384",
    )
    assert "ANTHROPIC_API_KEY" not in variables


@pytest.mark.parametrize("has_key", [True, False])
def test_codex(has_key):
    config = tomllib.loads(settings("codex", has_key=has_key))
    provider = config["model_providers"][config["model_provider"]]
    assert (config["model"], config["model_context_window"]) == (NAME, 65536)
    assert (provider["base_url"], provider["wire_api"]) == (f"{URL}/v1", "responses")
    assert provider.get("env_key") == ("SPARKSERVE_API_KEY" if has_key else None)


def test_opencode():
    provider = json.loads(settings("opencode"))["provider"]["sparkserve"]
    assert provider["options"] == {"baseURL": f"{URL}/v1", "apiKey": "{env:SPARKSERVE_API_KEY}"}
    assert provider["models"] == {NAME: {"name": NAME, "limit": {"context": 65536, "output": 16384}}}


def test_llama_swap():
    peer = yaml.safe_load(settings("llama-swap"))["peers"]["sparkserve"]
    assert (peer["proxy"], peer["apiKey"], peer["models"]) == (
        URL,
        "${env.SPARKSERVE_API_KEY}",
        [NAME, "embedder"],
    )


@pytest.mark.parametrize("is_loopback", [True, False])
def test_open_webui_gets_the_hosts_network_only_to_reach_loopback(is_loopback):
    words = shlex.split(settings("open-webui", is_loopback=is_loopback))
    assert f"OPENAI_API_BASE_URL={URL}/v1" in words and ("--network=host" in words) == is_loopback
