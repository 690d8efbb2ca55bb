"""Start one node's container: `compose.yaml`, with an override that carries the plan."""

import hashlib
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from sparkserve.base.entries import redact, secrets_of
from sparkserve.base.findings import Finding, Refusal, error, warning
from sparkserve.base.paths import project_root, state_root, working_folder
from sparkserve.host.mounts import flag_files as flag_files
from sparkserve.host.mounts import model_folder, mounts, with_colons
from sparkserve.host.servers import RECIPE_LABEL
from sparkserve.image import docker
from sparkserve.image.tags import require_image
from sparkserve.plan.container_options import ContainerOptions
from sparkserve.plan.launch import Launch, NodePlan
from sparkserve.plan.planner import GENERAL_SETTINGS
from sparkserve.protocol import user
from sparkserve.protocol.other_image import LAYER_PYTHON
from sparkserve.protocol.spec import spec_environment
from sparkserve.settings.general import FLAG_SETTINGS
from sparkserve.weights.source import hf_home, hub_cache

OLDEST_COMPOSE = (2, 30)  # for `gpus` and `post_start`
COMPILE_VOLUME = "sparkserve-compile-cache"
NO_BUILDX = warning(
    "buildx-missing",
    "`docker buildx` is not installed, so no image can be built here",
    "Install the docker-buildx-plugin package.",
)

_SERVICES = {"gpu": "vllm", "cpu": "demo"}
_RUN_ONCE = ("run", "--rm", "--no-deps", "--no-TTY", "--interactive=false")


@dataclass(frozen=True)
class Site:
    """A machine's Docker engine, and whose folders its container uses."""

    user: str
    """UID:GID."""
    hf_home: Path
    hub_cache: Path
    state: Path
    docker_host: str | None = None
    """None for this machine's own."""
    service: Mapping[str, Any] = field(default_factory=dict)
    """More keys for the service, such as this machine's RDMA devices."""
    files: Mapping[Path, Path] = field(default_factory=dict)
    """Where this machine has its copies of the head's `flag_files`."""

    @classmethod
    def local(cls, env: Mapping[str, str]) -> "Site":
        site = cls(f"{os.getuid()}:{os.getgid()}", hf_home(env), hub_cache(env), state_root())
        site.state.mkdir(parents=True, exist_ok=True)  # Docker would make it for root
        for folder in (site.hf_home / "hub", site.hub_cache):
            with suppress(PermissionError):  # a launch that needs the cache has been refused by now
                folder.mkdir(parents=True, exist_ok=True)
        return site


def why_no_container() -> Finding | None:
    """Say why this machine cannot start a container. None when an engine answers and has its plugins."""
    if problem := docker.why_unavailable():
        return problem
    version = re.match(r"v?(\d+(\.\d+)+)", docker.attempt("compose", "version", "--short")[1])
    if problem := compose_problem(version[1] if version else None):
        return replace(problem, code="compose-too-old")  # only the doctor tells "missing" apart
    return replace(NO_BUILDX, level="error") if docker.attempt("buildx", "version")[0] else None


def compose_problem(version: str | None) -> Finding | None:
    """Say why a version of Compose will not do. None as the version means that it is not installed."""
    if version and tuple(map(int, version.split("."))) >= OLDEST_COMPOSE:
        return None
    found = f"is version {version}" if version else "is not installed"
    return error(
        "compose-too-old" if version else "compose-missing",
        f"`docker compose` {found}; {'.'.join(map(str, OLDEST_COMPOSE))} or newer is needed",
        "Install the current docker-compose-plugin package.",
    )


def project_name(recipe: str, state: Path) -> str:
    """Name the Compose project after the recipe and the state folder, so that two users' never clash."""
    return f"sparkserve-{recipe.lower().replace('.', '_')}-{hashlib.sha256(bytes(state)).hexdigest()[:6]}"


def up(launch: Launch, node: NodePlan, image: str, launch_id: str, site: Site) -> None:
    """Start a node's container in the background, in place of any that it had."""
    env = _compose_environment(launch, site)
    _create_compile_volume(launch, env)
    _run_or_refuse(
        launch,
        *_compose(project_name(launch.name, site.state)),
        *("up", "--detach", "--force-recreate", "--no-build", "--no-deps", _SERVICES[launch.recipe.device]),
        text=override(launch, node, image, launch_id, site),
        env=env,
    )


def attempt(launch: Launch, node: NodePlan, image: str, site: Site, *words: str) -> tuple[int, str, str]:
    """Run the entrypoint with these words in a container like the node's, beside any that serves.

    Returns its status, its output and its errors.
    """
    env, project = _compose_environment(launch, site), project_name(launch.name, site.state)
    _create_compile_volume(launch, env)
    command = [*_compose(project), *_RUN_ONCE, _SERVICES[launch.recipe.device]]
    return docker.attempt(*command, text=_for_once(launch, node, image, site, words), env=env)


def run(launch: Launch, image: str, *words: str) -> int:
    """Run the entrypoint with these words in a container of its own, with its output on standard error."""
    site = Site.local(launch.host_env)
    env, project = _compose_environment(launch, site), f"{project_name(launch.name, site.state)}-once"
    _create_compile_volume(launch, env)
    document = _for_once(launch, launch.nodes[0], image, site, words)
    command = [*_compose(project), *_RUN_ONCE, f"--name={project}", _SERVICES[launch.recipe.device]]
    with docker.start(*command, env=env, stdin=subprocess.PIPE, stdout=sys.stderr) as process:
        try:
            process.communicate(document.encode())
        finally:
            docker.attempt("stop", project)  # still there only after an interruption
            process.kill()
    return process.returncode


def _for_once(launch: Launch, node: NodePlan, image: str, site: Site, words: Sequence[str]) -> str:
    # Without the recipe's label, `stop` and `status` do not take this container for its server.
    once = {"command": list(words), "restart": "no", "labels": _Reset(), "container_name": _Reset()}
    return override(launch, node, image, "", replace(site, service={**site.service, **once}))


def _compose(project: str) -> list[str]:
    """The start of a Compose command that reads an override from standard input."""
    files = [project_root() / "compose.yaml", *working_folder().glob("compose.override.y*ml"), "-"]
    options = ["--progress=quiet", f"--env-file={os.devnull}", f"--project-name={project}"]
    return ["compose", *options, *(f"--file={file}" for file in files)]


def _create_compile_volume(launch: Launch, env: Mapping[str, str]) -> None:
    # Labelled as plain `docker compose up` would make it, so that both ways share one compile cache.
    labels = (
        "--label=com.docker.compose.project=sparkserve",
        "--label=com.docker.compose.volume=compile-cache",
    )
    _run_or_refuse(launch, "volume", "create", *labels, COMPILE_VOLUME, env=env)


def _run_or_refuse(launch: Launch, *arguments: str, env: Mapping[str, str], text: str = "") -> None:
    status, _, errors = docker.attempt(*arguments, text=text, env=env)
    if status:
        raise Refusal(failure(launch, errors))


def failure(launch: Launch, errors: str) -> Finding:
    """Report what Compose said, without the launch's secrets."""
    secrets = {secret for node in launch.nodes for secret in secrets_of(node.env)}
    return error(
        "compose-failed",
        f"Compose could not start {launch.name}: {redact(errors, secrets)}",
        "`sparkserve doctor` checks Docker and its GPU runtime.",
    )


class _Reset:
    """Compose's `!reset`: take the key out of the base file."""


class _Dumper(yaml.SafeDumper):
    pass


_Dumper.add_representer(_Reset, lambda dumper, _: dumper.represent_scalar("!reset", "null"))
# Compose would expand a `$` in the user's text.
_Dumper.add_representer(
    str,
    lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text.replace("$", "$$"), style='"'),
)


def override(launch: Launch, node: NodePlan, image: str, launch_id: str, site: Site) -> str:
    """Write the plan as a Compose override. It goes to standard input, so no file holds its secrets."""
    # A mod leaves its files in the image's working folder, and a flag names them from there.
    workdir = (require_image(image)["Config"]["WorkingDir"] if launch.recipe.needs_container else "") or str(
        user.PROJECT
    )
    service: dict[str, Any] = {
        # The launcher has built the image and checked the settings already.
        **{key: _Reset() for key in ("build", "depends_on", "post_start", "env_file")},
        "image": image,
        "pull_policy": "never",
        "command": ["--hold"],
        "restart": "unless-stopped",
        "labels": {RECIPE_LABEL: launch.name},
        "environment": {user.USER_VARIABLE: site.user, **spec_environment(launch, node, launch_id)},
        "working_dir": workdir,
        "volumes": [
            *with_colons(site.hf_home, site.hub_cache, site.state),
            *mounts(launch, node, workdir, site.hf_home, site.files, local=site.docker_host is None),
        ],
        **_container_options(launch.container),
        **site.service,
    }
    if launch.recipe.image:
        service["healthcheck"] = {"test": ["CMD", LAYER_PYTHON, "-I", "-m", "sparkserve.container.health"]}
    document = {
        "services": {_SERVICES[launch.recipe.device]: service},
        "volumes": {"compile-cache": {"external": True}},
    }
    return yaml.dump(document, Dumper=_Dumper, width=2**30, allow_unicode=True)


def _container_options(options: ContainerOptions) -> dict[str, Any]:
    keys: dict[str, Any] = dict(options.limits)
    if options.name:
        keys["container_name"] = options.name
    if options.ports:
        keys["network_mode"] = "bridge"
        keys["ports"] = [
            {"host_ip": port.address, "published": str(port.outer), "target": port.inner}
            for port in options.ports
        ]
    return keys


def _compose_environment(launch: Launch, site: Site) -> dict[str, str]:
    """The values that `compose.yaml` interpolates. The plan has taken all it wants from the shell."""
    planned = GENERAL_SETTINGS | FLAG_SETTINGS.keys()
    env = {name: value for name, value in os.environ.items() if name not in planned}
    env.update(HF_HOME=str(site.hf_home), HF_HUB_CACHE=str(site.hub_cache), SPARKSERVE_STATE=str(site.state))
    if model := model_folder(launch):
        env["MODEL_PATH"] = model
    if site.docker_host:
        env["DOCKER_HOST"] = site.docker_host
    return env
