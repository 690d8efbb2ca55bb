"""Settings that point other programs at a server, each in that program's own format."""

import json
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import yaml

from sparkserve.gateway.record import ListedModel

KEY_VARIABLE = "SPARKSERVE_API_KEY"
"""The settings name this variable, and never hold the key."""
_NO_KEY = "none"
"""For a client that insists on one."""
_BOOT_MS = 1_800_000
"""How long a client should wait for a model that the gateway must start."""
_LONGEST_ANSWER = 32_000


@dataclass(frozen=True)
class Connection:
    url: str
    """Without `/v1`."""
    is_loopback: bool
    has_key: bool
    models: Sequence[ListedModel]
    """The first is the one to use."""

    @property
    def model(self) -> ListedModel:
        return self.models[0]

    @property
    def shell_key(self) -> str:
        return f'"${KEY_VARIABLE}"' if self.has_key else _NO_KEY


@dataclass(frozen=True)
class Client:
    settings: Callable[[Connection], str]
    where: str
    """What to do with the settings."""
    is_agent: bool = False


def _output_tokens(context: int) -> int:
    """vLLM refuses a request whose prompt and `max_tokens` together pass the context."""
    return min(context // 4, _LONGEST_ANSWER)


def _open_webui(connection: Connection) -> str:
    # From a container's own network, the host's loopback is out of reach.
    network = "--network=host" if connection.is_loopback else "-p 8080:8080"
    lines = [
        f"docker run -d --name open-webui --restart always {network}",
        "-v open-webui:/app/backend/data",
        f"-e OPENAI_API_BASE_URL={shlex.quote(connection.url + '/v1')}",
        f"-e OPENAI_API_KEY={connection.shell_key}",
        "ghcr.io/open-webui/open-webui:main",
    ]
    return " \\\n  ".join(lines)


def _claude_code(connection: Connection) -> str:
    model = connection.model
    slots = ("MODEL", "DEFAULT_OPUS_MODEL", "DEFAULT_SONNET_MODEL", "DEFAULT_HAIKU_MODEL")
    values = {
        "ANTHROPIC_BASE_URL": shlex.quote(connection.url),
        "ANTHROPIC_AUTH_TOKEN": connection.shell_key,
        **{f"ANTHROPIC_{slot}": shlex.quote(model.name) for slot in slots},
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",  # it changes each prompt's start, which defeats the cache
        "API_TIMEOUT_MS": str(_BOOT_MS),
    }
    if model.context:
        values["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = str(model.context)
        values["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] = str(_output_tokens(model.context))
    return "\n".join(
        ["unset ANTHROPIC_API_KEY", *(f"export {name}={value}" for name, value in values.items())]
    )


def _codex(connection: Connection) -> str:
    def lines(values: dict[str, object]) -> list[str]:  # JSON's strings and numbers are TOML's too
        return [
            f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in values.items() if value
        ]

    model = connection.model
    top = lines({"model": model.name, "model_provider": "sparkserve", "model_context_window": model.context})
    provider = lines(
        {
            "name": "sparkserve",
            "base_url": f"{connection.url}/v1",
            "wire_api": "responses",
            "env_key": connection.has_key and KEY_VARIABLE,
            "stream_idle_timeout_ms": _BOOT_MS,  # Codex does not count keep-alives
        }
    )
    return "\n".join([*top, "", "[model_providers.sparkserve]", *provider])


def _opencode(connection: Connection) -> str:
    def entry(model: ListedModel) -> dict[str, object]:
        limit = (
            {"limit": {"context": model.context, "output": _output_tokens(model.context)}}
            if model.context
            else {}
        )
        return {"name": model.name, **limit}

    key = f"{{env:{KEY_VARIABLE}}}" if connection.has_key else _NO_KEY
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "sparkserve",
        "options": {"baseURL": f"{connection.url}/v1", "apiKey": key},
        "models": {model.name: entry(model) for model in connection.models if "chat" in model.capabilities},
    }
    schema = {"$schema": "https://opencode.ai/config.json"}
    return json.dumps(
        {**schema, "model": f"sparkserve/{connection.model.name}", "provider": {"sparkserve": provider}},
        indent=2,
    )


def _llama_swap(connection: Connection) -> str:
    peer = {
        "proxy": connection.url,
        **({"apiKey": f"${{env.{KEY_VARIABLE}}}"} if connection.has_key else {}),
        "models": [model.name for model in connection.models],
        "timeouts": {"responseHeader": _BOOT_MS // 1000},
    }
    return yaml.safe_dump({"peers": {"sparkserve": peer}}, sort_keys=False).rstrip()


def _python(connection: Connection) -> str:
    model = connection.model
    key = f'os.environ["{KEY_VARIABLE}"]' if connection.has_key else f'"{_NO_KEY}"'
    name = json.dumps(model.name, ensure_ascii=False)
    context = f"  # its context is {model.context:,} tokens" if model.context else ""
    if "chat" in model.capabilities:
        call = [
            'messages = [{"role": "user", "content": "Hello"}]',
            "reply = client.chat.completions.create(model=model, messages=messages, max_tokens=256)",
            "print(reply.choices[0].message.content)",
        ]
    elif "rerank" in model.capabilities:
        call = [
            'body = {"model": model, "query": "A greeting", "documents": ["Hello", "Rain"]}',
            'print(client.post("/rerank", body=body, cast_to=object))',
        ]
    elif "completion" in model.capabilities:
        call = ['print(client.completions.create(model=model, prompt="Once", max_tokens=64).choices[0].text)']
    else:
        call = ['print(client.embeddings.create(model=model, input="Hello").data[0].embedding)']
    imports = [*(["import os", ""] if connection.has_key else []), "from openai import OpenAI", ""]
    client = f'client = OpenAI(base_url="{connection.url}/v1", api_key={key})'
    return "\n".join([*imports, client, f"model = {name}{context}", *call])


CLIENTS = {
    "open-webui": Client(
        _open_webui,
        "Run this, then open port 8080. An Open WebUI that is set up already takes the URL and the key under "
        "Settings > Connections.",
    ),
    "claude-code": Client(
        _claude_code, "Paste this into the shell in which you run `claude`.", is_agent=True
    ),
    "codex": Client(_codex, "Put this at the top of ~/.codex/config.toml.", is_agent=True),
    "opencode": Client(
        _opencode,
        "Save this as opencode.json, or merge it into ~/.config/opencode/opencode.json.",
        is_agent=True,
    ),
    "llama-swap": Client(_llama_swap, "Add this to llama-swap's config.yaml."),
    "python": Client(_python, "Run this after `pip install openai`."),
}
