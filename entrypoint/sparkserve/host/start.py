"""Start a launch, on one node or several: check everything, fetch, then stop and start.

One node is a head without workers. The steps that only a cluster has are in `cluster/steps.py`.
"""

import uuid
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from sparkserve.base.console import Say
from sparkserve.base.entries import secrets_of
from sparkserve.base.files import exclusive
from sparkserve.base.findings import refuse
from sparkserve.base.paths import state_root
from sparkserve.base.trace import hide
from sparkserve.host import checks, compose, fetch, native, servers
from sparkserve.host.cluster import ranks
from sparkserve.host.cluster import steps as cluster_steps
from sparkserve.host.cluster.steps import Cluster, FirstCheck
from sparkserve.host.waiting import Started, await_supervisor, last_words
from sparkserve.image.venv import ensure_engine_venv
from sparkserve.plan.launch import Launch, Plan
from sparkserve.plan.planner import make_plan
from sparkserve.plan.request import Request
from sparkserve.protocol.spec import NodeSpec


@dataclass(frozen=True)
class Prepared:
    """A launch that has passed its checks, with all that it needs on this machine."""

    launch: Launch
    runtime: str | Path
    """The image's tag, or native mode's venv."""
    cluster: Cluster | None
    """None on one node."""


def start_launch(
    launch: Launch, request: Request | None, *, want_native: bool, say: Say
) -> tuple[Prepared | None, Started]:
    """Start `launch` in place of its recipe's earlier start, and return once every supervisor runs.

    Only several nodes need `request`. Nothing is prepared where one node runs this very launch already.
    """
    hide(
        secret
        for env in (launch.host_env, *(node.env for node in launch.nodes))
        for secret in secrets_of(env)
    )
    _check_mode(launch, want_native)
    warn = cache(say)  # the checks run more than once, and each warning is said once
    with exclusive(state_root() / launch.name / servers.START_LOCK, f"starting {launch.name}"):
        if launch_id := _running_alone(launch, want_native):
            return None, _leave_running(launch, launch_id, say)

        in_container, first_check = _check(launch, request, want_native, say, warn)
        prepared = _fetch(launch, in_container, first_check, say, warn)
        # A cluster can be compared only now that its image and its links are known.
        if prepared.cluster and (launch_id := cluster_steps.running_launch(prepared.cluster)):
            return prepared, _leave_running(launch, launch_id, say)
        sites = _supply_nodes(prepared, say)

        # Up to here the earlier server has not been touched, and a refusal leaves it serving.
        if _stop_earlier(prepared, say):
            _check_again(prepared, warn)
        return prepared, _start_ranks(prepared, sites, say)


def start(request: Request, launch: Launch, *, want_native: bool, say: Say) -> tuple[Plan, Started]:
    """Like `start_launch`, but return the plan, which on a cluster has each node's own variables."""
    prepared, started = start_launch(launch, request, want_native=want_native, say=say)
    return prepared.cluster.plan if prepared and prepared.cluster else make_plan(request), started


def _check_mode(launch: Launch, want_native: bool) -> None:
    if want_native and len(launch.nodes) > 1:
        message = (
            f"--native serves on this machine alone, and {launch.name} is to use {len(launch.nodes)} nodes"
        )
        raise refuse("native-cluster", message, "Leave --native out. Every node needs Docker.")
    if want_native and launch.container.need_container:
        fix = "Leave --native out, or those options."
        raise refuse("needs-container", "-v, -p, --no-cache-dirs and the limits need a container", fix)


def _running_alone(launch: Launch, want_native: bool) -> str | None:
    """Return the launch ID of a server on one node that has just these settings, if one runs."""
    old, head = servers.look_up(launch.name), launch.nodes[0]
    if len(launch.nodes) > 1 or not (old.running and old.state and old.record):
        return None
    same = (
        old.state.status not in ("failed", "stopping", "stopped")
        and old.record.identity == NodeSpec.of(launch, head).identity(head.env)
        and (old.mode == "native" or not want_native)
    )
    return old.state.launch_id if same else None


def _leave_running(launch: Launch, launch_id: str, say: Say) -> Started:
    say(f"{launch.name} is already running with these settings.")
    return Started(state_root() / launch.name, launch_id, fresh=False)


def _check(
    launch: Launch, request: Request | None, want_native: bool, say: Say, warn: Say
) -> tuple[bool, FirstCheck | None]:
    """Check all but the port and the memory that an earlier start holds. No build or download comes first.

    Returns whether a container will be used, and what was found on the nodes of a cluster.
    """
    checks.check_model_folder(launch)
    if len(launch.nodes) > 1:
        if request is None:
            raise ValueError("a start on several nodes needs the request that its launch was planned from")
        return True, cluster_steps.check_first(request, launch, say, warn)
    in_container = not want_native and fetch.may_use_container(launch, say)
    needs, old = checks.needs_of(launch, container=in_container), servers.look_up(launch.name)
    checks.check_host(launch, checks.beside(old, needs) if old.running else needs, warn)
    return in_container, None


def _fetch(
    launch: Launch, in_container: bool, first_check: FirstCheck | None, say: Say, warn: Say
) -> Prepared:
    """Build the image or the venv and download the weights, on this machine."""
    if first_check:
        tag = fetch.image_for(launch, say)
        fetch.download(launch, say)
        cluster = cluster_steps.place(launch, first_check, tag, warn)
        return Prepared(cluster.launch, tag, cluster)
    runtime = (in_container and fetch.image_if_any(launch, say)) or ensure_engine_venv()
    fetch.download(launch, say)
    return Prepared(launch, runtime, None)


def _supply_nodes(prepared: Prepared, say: Say) -> list[compose.Site]:
    """Copy what the workers lack, and make the folders that each node's container mounts."""
    if prepared.cluster:
        return cluster_steps.supply(prepared.cluster, say)
    return [] if isinstance(prepared.runtime, Path) else [compose.Site.local(prepared.launch.host_env)]


def _stop_earlier(prepared: Prepared, say: Say) -> bool:
    """Stop the recipe's earlier start wherever it runs, and return whether there was one.

    Every rank must go: a new worker would join an old head, and hang.
    """
    name, cluster = prepared.launch.name, prepared.cluster
    occupied = [each for each in cluster.checkup.nodes if each.has_old_rank] if cluster else []
    if occupied:
        say(f"Stopping the earlier ranks of {name} on {', '.join(each.node.address for each in occupied)}.")
    elif servers.look_up(name).running:
        say(f"Stopping the earlier start of {name}.")
    stopped, problems = ranks.stop_everywhere(name)
    # These two refuse if they fail. A rank may be left only on a node that is no longer listed.
    servers.stop(servers.look_up(name))
    cluster_steps.stop_on_workers(name, occupied)
    cluster_steps.say_as_warnings(problems, say)
    return stopped or bool(occupied)


def _check_again(prepared: Prepared, warn: Say) -> None:
    """Check the ports and the memory, now that the earlier start has let go of them."""
    if cluster := prepared.cluster:
        cluster_steps.check(cluster.request, cluster.unplaced, cluster.image, warn)
    else:
        needs = checks.needs_of(prepared.launch, container=isinstance(prepared.runtime, str))
        checks.check_host(prepared.launch, needs, warn)


def _start_ranks(prepared: Prepared, sites: list[compose.Site], say: Say) -> Started:
    started = Started(state_root() / prepared.launch.name, uuid.uuid4().hex, fresh=True)
    start_head = partial(_start_head, prepared, sites, started)
    if prepared.cluster:
        cluster_steps.start_ranks(prepared.cluster, sites, started.launch_id, start_head, say)
    else:
        start_head()
    return started


def _start_head(prepared: Prepared, sites: list[compose.Site], started: Started) -> None:
    """Start rank 0 on this machine, and wait until its supervisor runs."""
    launch, runtime = prepared.launch, prepared.runtime
    if isinstance(runtime, Path):
        process = native.start(launch, runtime, started.launch_id, started.folder)
        log = started.folder / native.ENTRYPOINT_LOG
        await_supervisor(started, lambda: None if process.poll() is None else log.read_text())
    else:
        compose.up(launch, launch.nodes[0], runtime, started.launch_id, sites[0])
        await_supervisor(started, partial(last_words, launch.name))
