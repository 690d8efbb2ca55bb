"""All that a reader needs to repeat a measurement."""

import os
import platform
import shutil
import subprocess
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlsplit

import psutil

from sparkserve import __version__
from sparkserve.probe.client import Client
from sparkserve.probe.target import is_loopback

_DEPLOYMENT_KEYS = ("recipe", "image_fingerprint", "model_revision", "arguments", "environment")


def _output(*argv: str) -> list[str] | None:
    """Return a program's output, or None where it is missing or fails."""
    if not shutil.which(argv[0]):
        return None
    try:
        done = subprocess.run(
            argv,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=20,
            env=os.environ | {"LC_ALL": "C"},
        )
    except subprocess.TimeoutExpired:
        return None
    return done.stdout.splitlines() if done.returncode == 0 else None


def _hardware(url: str) -> dict[str, Any]:
    """Describe this machine, without any host name or serial number."""
    processors = [line.partition(":")[2].strip() for line in _output("lscpu") or () if "Model name:" in line]
    return {
        "role": "server and client" if is_loopback(url) else "client",
        "architecture": platform.machine(),
        "kernel": platform.release(),
        "cpu": " + ".join(processors) or None,
        "cores": psutil.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
        "gpus": _output("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"),
    }


def _hide_key(client: Client, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _hide_key(client, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_hide_key(client, item) for item in value]
    return client.hide_key(value) if isinstance(value, str) else value


async def describe(client: Client, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Describe the hardware and software that were measured.

    What is not known is None. The address is left out, because results are made to be posted.
    """
    target = client.target
    stack = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        **dict.fromkeys(_DEPLOYMENT_KEYS),
        **target.deployment,
        "model": client.model,
        "model_source": client.model_source,
        "context_tokens": client.context_tokens,
        "connection": "loopback"
        if is_loopback(target.url)
        else f"{urlsplit(target.url).scheme} over a network",
        "versions": {
            "server": await client.version(),
            "sparkserve": __version__,
            **target.deployment.get("versions", {}),
        },
        "hardware": _hardware(target.url),
        "settings": settings,
    }
    return {name: _hide_key(client, value) for name, value in stack.items()}


def flatten(stack: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return one entry for each fact, under a dotted name.

    Each of the server's flags is a fact of its own.
    """
    flat: dict[str, Any] = {}
    for name, value in stack.items():
        if name == "arguments" and isinstance(value, list):
            value = _by_flag([str(word) for word in value])
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{name}.")
        elif value is not None:
            flat[prefix + name] = value
    return flat


def _by_flag(argv: list[str]) -> dict[str, Any]:
    words: dict[str, list[str]] = {}
    current = words.setdefault("command", [])
    for word in argv:
        if word.startswith("--"):
            flag, _, value = word.partition("=")
            current = words.setdefault(flag, [])
            current += [value] if value else []
        else:
            current.append(word)
    return {flag: " ".join(values) or True for flag, values in words.items()}
