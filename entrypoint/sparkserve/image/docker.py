"""The `docker` command. Unlike the SDK, it builds with BuildKit and follows the user's Docker context."""

import json
import os
import subprocess
from dataclasses import dataclass
from typing import Any

from sparkserve.base.findings import Refusal, refuse

LOOK_INSIDE = (
    *("run", "--rm", "--user=0", "--network=none", "--log-driver=none"),
    "--env=NVIDIA_VISIBLE_DEVICES=void",  # NVIDIA's runtime then leaves the container alone
)


@dataclass(frozen=True)
class Subject:
    """A container or an image that the user named."""

    name: str
    image: str
    container: str | None
    running: bool


def start(*arguments: str, **options: Any) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(["docker", *arguments], env={**os.environ, "DOCKER_BUILDKIT": "1"}, **options)
    except FileNotFoundError:
        raise refuse(
            "docker-unavailable", "the docker command is not installed", "Install Docker Engine."
        ) from None


def attempt(*arguments: str) -> tuple[int, str, str]:
    with start(
        *arguments, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        output, errors = process.communicate()
    return process.returncode, output.decode(errors="replace"), errors.decode(errors="replace").strip()


def failure(command: str, errors: str) -> Refusal:
    status, _, cause = attempt("version")
    if status:
        fix = "Start Docker, and check that `docker version` works for your user."
        return refuse("docker-unavailable", f"no Docker engine answers: {cause}", fix)
    fix = "Remove that cause (`docker system df` shows the disk), then run the command again."
    return refuse("docker-failed", f"`docker {command}` failed: {errors[-1500:]}", fix)


def run(*arguments: str) -> str:
    status, output, errors = attempt(*arguments)
    if status:
        raise failure(arguments[0], errors)
    return output


def inspect(kind: str, name: str) -> dict[str, Any] | None:
    """None where the engine answers but has no such image or container."""
    status, output, errors = attempt(kind, "inspect", "--", name)
    if not status:
        details: dict[str, Any] = json.loads(output)[0]
        return details
    if any(words in errors.lower() for words in ("no such image", "no such container", "invalid reference")):
        return None
    raise failure(f"{kind} inspect", errors)


def labels(details: dict[str, Any]) -> dict[str, str]:
    return dict(details["Config"].get("Labels") or {})


def find_subject(name: str) -> Subject:
    if container := inspect("container", name):
        state = container["State"]
        running = state["Running"] and not state["Paused"] and not state["Restarting"]
        return Subject(name, container["Image"], container["Id"], running)
    if image := inspect("image", name):
        return Subject(name, image["Id"], None, running=False)
    fix = "`docker ps -a` and `docker images` list them; `sparkserve image build` makes ours."
    raise refuse("image-missing", f"there is no container or image named {name!r}", fix)
