"""Run the entrypoint's own checks where a launch is to run, while the earlier server still does.

In a container that also tries Compose's files, the mounts, the limits and the GPU runtime.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sparkserve.base.findings import Finding, Refusal, error, refuse
from sparkserve.host import compose, native, servers
from sparkserve.host.cluster.ssh import on_all
from sparkserve.image import docker
from sparkserve.plan.launch import Launch, NodePlan
from sparkserve.protocol.state import parse_findings

_CHECK = ("--check", "--json")


def natively(launch: Launch, venv: Path) -> None:
    """Refuse a launch that the entrypoint in this venv would refuse."""
    status, output, errors = native.attempt(launch, venv, *_CHECK)
    if status:
        message = f"the entrypoint cannot run in {venv}:\n{errors.strip()}"
        broken = error("entrypoint-failed", message, "Remove the cause above, then start again.")
        raise Refusal(*_errors_in(output) or [broken])


def in_containers(launch: Launch, image: str, sites: Sequence[compose.Site]) -> None:
    """Refuse a launch whose container would not start, or whose entrypoint would refuse, on any node."""

    def check_on(node: NodePlan) -> None:
        status, output, errors = compose.attempt(launch, node, image, sites[node.rank], *_CHECK)
        if status:
            where = f"{node.address}: " if len(sites) > 1 else ""
            found = _errors_in(output) or [compose.failure(launch, errors)]
            raise Refusal(*(replace(each, message=where + each.message) for each in found))

    _check_name(launch)
    on_all(check_on, launch.nodes)


def _check_name(launch: Launch) -> None:
    holder = docker.inspect("container", name) if (name := launch.container.name) else None
    if holder and holder["Id"] not in servers.containers(launch.name):
        fix = "Remove that container, or choose another CONTAINER_NAME."
        raise refuse("name-in-use", f"another container is called {name}", fix)


def _errors_in(output: str) -> list[Finding]:
    """Read the entrypoint's verdict. There is none if it never ran."""
    try:
        findings = parse_findings(json.loads(output)["findings"])
    except ValueError:
        return []
    return [finding for finding in findings if finding.level == "error"]
