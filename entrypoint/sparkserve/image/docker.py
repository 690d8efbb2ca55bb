"""Everything that sparkserve asks of Docker.

The SDK inspects and lists, so that a status code tells what is absent. The `docker` command does the rest:
only it has BuildKit and Compose.
"""

import os
import subprocess
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, TypeVar

from sparkserve.base.findings import Finding, Refusal, error, refuse
from sparkserve.base.trace import show_command

if TYPE_CHECKING:
    from docker import APIClient

_Answer = TypeVar("_Answer")
_VERSION_SECONDS = 20
_ASK_ENDPOINT = ("context", "inspect", "--format={{.Endpoints.docker.Host}}")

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
    """Start a `docker` command. `options` go to Popen."""
    env = options.pop("env", None)
    variables = {**(os.environ if env is None else env), "DOCKER_BUILDKIT": "1"}
    engine = ["env", f"DOCKER_HOST={host}"] if (host := variables.get("DOCKER_HOST")) else []
    show_command([*engine, "docker", *arguments])
    try:
        return subprocess.Popen(["docker", *arguments], env=variables, **options)
    except FileNotFoundError:
        raise Refusal(_unavailable(_NOT_INSTALLED)) from None


def attempt(
    *arguments: str, text: str = "", env: Mapping[str, str] | None = None, timeout: float | None = None
) -> tuple[int, str, str]:
    """Run a `docker` command with `text` as its input. Returns its status, its output and its errors."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with start(*arguments, env=env, **pipes) as process:
        try:
            output, errors = process.communicate(text.encode(), timeout)
        except BaseException:
            process.kill()
            raise
    return process.returncode, output.decode(errors="replace"), errors.decode(errors="replace").strip()


def run(*arguments: str) -> str:
    """Run a `docker` command that must succeed, and return its output."""
    status, output, errors = attempt(*arguments)
    if status:
        raise failure(arguments[0], errors)
    return output


_NOT_INSTALLED = error(
    "docker-missing", "Docker is not installed", "Install Docker Engine, or run with --native."
)


def engine_problem(*, installed: bool, complaint: str | None, denied: bool) -> Finding | None:
    """Say why Docker cannot be used on a machine. `denied` means that its socket is closed to the user."""
    if not installed:
        return _NOT_INSTALLED
    if not complaint:
        return None
    message = f"no Docker engine answers: {complaint}"
    if denied:
        return error("docker-denied", message, 'Run `sudo usermod -aG docker "$USER"`, then log in again.')
    fix = "Start it with `sudo systemctl start docker`, and check DOCKER_HOST if that is set."
    return error("docker-down", message, fix)


def why_unavailable() -> Finding | None:
    """Ask this machine's engine for its version. Returns None if it answers."""
    try:
        status, _, errors = attempt("version", "--format={{.Server.Version}}", timeout=_VERSION_SECONDS)
        complaint = (errors or f"exit status {status}") if status else None
    except Refusal as not_installed:
        return not_installed.findings[0]
    except subprocess.TimeoutExpired:
        complaint = f"`docker version` gave no answer in {_VERSION_SECONDS} s"
    problem = engine_problem(installed=True, complaint=complaint, denied=bool(complaint) and _is_denied())
    return _unavailable(problem) if problem else None


def _is_denied() -> bool:
    """Tell whether the engine's socket is closed to this user. The command exits 1 for every cause."""
    try:
        endpoint = attempt(*_ASK_ENDPOINT, timeout=_VERSION_SECONDS)[1].strip().removeprefix("unix://")
    except subprocess.TimeoutExpired:
        return False
    return os.path.exists(endpoint) and not os.access(endpoint, os.W_OK)


def _unavailable(problem: Finding) -> Finding:
    """Give a problem the one code that commands report. Only the doctor's codes tell the causes apart."""
    return replace(problem, code="docker-unavailable")


def failure(command: str, errors: str) -> Refusal:
    """Explain a failed command: by the engine's absence if that is the cause, or else by its own errors."""
    if problem := why_unavailable():
        return Refusal(problem)
    fix = "Remove that cause (`docker system df` shows the disk), then run the command again."
    return refuse("docker-failed", f"`docker {command}` failed: {errors[-1500:]}", fix)


def inspect(kind: str, name: str) -> dict[str, Any] | None:
    """Return the details of an "image" or a "container", or None if the engine has none of that name."""
    name = name.removeprefix("/") if kind == "container" else name  # as the engine itself prints it
    if {"", ".", ".."} & set(name.split("/")):  # in a URL, these would ask for something else
        return None

    def ask(client: "APIClient") -> dict[str, Any] | None:
        from docker.errors import APIError

        try:
            return dict(getattr(client, f"inspect_{kind}")(name))
        except APIError as answer:
            if answer.status_code in (HTTPStatus.NOT_FOUND, HTTPStatus.BAD_REQUEST):  # or no valid name
                return None
            raise

    return _ask(f"{kind} inspect", name, ask)


def list_containers(label: str) -> list[str]:
    """Return the IDs of the containers, running or not, that have a label: `NAME` or `NAME=value`."""
    found = _ask("ps", f"label={label}", lambda client: client.containers(all=True, filters={"label": label}))
    return [container["Id"] for container in found]


def list_tags(repository: str, label: str) -> list[str]:
    """Return a repository's tags, newest image first, of the images that have a label."""
    found = _ask(
        "image ls", f"label={label}", lambda client: client.images(repository, filters={"label": label})
    )
    newest_first = sorted(found, key=lambda image: -image["Created"])
    tags = [tag for image in newest_first for tag in image.get("RepoTags") or ()]
    return [tag for tag in tags if tag.rpartition(":")[0] == repository]


def list_images(repository: str) -> list[dict[str, Any]]:
    """Return the details of each image that has a tag in a repository."""
    ids = _ask("image ls", repository, lambda client: client.images(repository, quiet=True))
    return [details for each in dict.fromkeys(ids) if (details := inspect("image", each))]


def images_in_containers() -> set[str]:
    """Return the IDs of the images that any container has, running or not."""
    return {each["ImageID"] for each in _ask("ps", "--all", lambda client: client.containers(all=True))}


def _ask(command: str, subject: str, question: "Callable[[APIClient], _Answer]") -> _Answer:
    """Put a question to the engine through the SDK. `command` is the `docker` command that asks the same."""
    from docker.errors import DockerException  # a dry run does not pay for these imports
    from requests import RequestException

    from sparkserve.image.docker_api import connect

    show_command(["docker-sdk", *command.split(), subject])
    try:
        with connect(start) as client:
            return question(client)
    except (DockerException, RequestException) as problem:
        raise failure(command, str(problem)) from None


def labels(details: dict[str, Any]) -> dict[str, str]:
    return dict(details["Config"].get("Labels") or {})


def find_subject(name: str) -> Subject:
    """Look a name up as a container, then as an image."""
    if container := inspect("container", name):
        state = container["State"]
        running = state["Running"] and not state["Paused"] and not state["Restarting"]
        return Subject(name, container["Image"], container["Id"], running)
    if image := inspect("image", name):
        return Subject(name, image["Id"], None, running=False)
    fix = "`docker ps -a` and `docker images` list them; `sparkserve image build` makes ours."
    raise refuse("image-missing", f"there is no container or image named {name!r}", fix)
