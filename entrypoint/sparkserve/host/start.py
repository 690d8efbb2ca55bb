"""Start a launch, on one node or several: check everything, fetch, then stop and start.

One node is a head without workers. The steps that only a cluster has are in `cluster/steps.py`. `control.py`
makes a transaction of these steps.
"""

import uuid
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from sparkserve.base.console import Say
from sparkserve.base.entries import Entry, secrets_of
from sparkserve.base.findings import Refusal, refuse, warning
from sparkserve.base.paths import run_command, state_root, working_folder
from sparkserve.base.trace import hide
from sparkserve.host import (
    checkpoint,
    checks,
    claim,
    compose,
    entry_check,
    fetch,
    history,
    native,
    native_processes,
    servers,
)
from sparkserve.host.cluster import ranks
from sparkserve.host.cluster import steps as cluster_steps
from sparkserve.host.cluster.steps import Cluster, FirstCheck
from sparkserve.host.cluster.sync.image import StoredImage
from sparkserve.host.difference import differences, differences_from_record
from sparkserve.host.doctor.judge import Needs
from sparkserve.host.history import History, StoredLaunch
from sparkserve.host.waiting import Started, await_supervisor, last_words
from sparkserve.image import docker
from sparkserve.image.venv import ensure_engine_venv
from sparkserve.models.checks import check_before_download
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


@dataclass(frozen=True)
class Staged:
    """A launch for which nothing is left to do but to replace the earlier start."""

    prepared: Prepared
    sites: list[compose.Site]
    launch_id: str
    earlier: StoredLaunch | None
    """What to bring back if this one fails."""


def start_launch(
    launch: Launch, request: Request | None, *, want_native: bool, say: Say
) -> tuple[Prepared | None, Started]:
    """Start `launch` in place of its recipe's earlier start, and return once every supervisor runs.

    Only several nodes need `request`. Nothing is prepared where one node runs this very launch already.
    """
    warn = cache(say)  # the checks run more than once, and each warning is said once
    with claim.starting(launch.name):
        prepared, running = prepare(launch, request, want_native, say, warn)
        if running:
            return prepared, running
        assert prepared is not None
        return prepared, replace_earlier(stage(prepared, say), say, warn)


def prepare(
    launch: Launch, request: Request | None, want_native: bool, say: Say, warn: Say
) -> tuple[Prepared | None, Started | None]:
    """Check a launch and fetch what it needs. Also returns its start, if this very launch runs already."""
    _hide_secrets(launch)
    _check_mode(launch, want_native)
    if launch_id := _running_alone(launch, want_native):
        return None, _leave_running(launch, launch_id, say)
    in_container, first_check = _check(launch, request, want_native, say, warn)
    check_before_download(launch, warn)
    prepared = _fetch(launch, in_container, first_check, say, warn)
    # A cluster can be compared only now that its image and its links are known.
    if prepared.cluster and (launch_id := cluster_steps.running_launch(prepared.cluster)):
        return prepared, _leave_running(launch, launch_id, say)
    return prepared, None


def prepare_stored(stored: StoredLaunch, say: Say, warn: Say) -> Prepared:
    """Check a stored launch as a new one would be, but on the image or the venv that it had.

    The free memory is left to the supervisor, which waits for what a failed engine is still giving back.
    """
    launch, runtime = history.revived(stored.launch), stored.runtime
    _hide_secrets(launch)
    if not (
        (runtime / "bin/python").exists() if isinstance(runtime, Path) else docker.inspect("image", runtime)
    ):
        message = f"that launch of {launch.name} ran on {runtime}, which has been removed"
        raise refuse("no-earlier-launch", message, f"Start the recipe with {run_command()}.")
    _check_files(launch)
    fetch.download(launch, say)
    if stored.unplaced is None:
        needs = checks.needs_of(launch, container=isinstance(runtime, str))
        _check_beside_earlier(launch, replace(needs, memory_share=None), warn)
        return Prepared(launch, runtime, None)
    request = Request(launch.name, None, [Entry(name, value, "-e") for name, value in stored.given.items()])
    unplaced, image = history.revived(stored.unplaced), StoredImage.here(str(runtime))
    checkup = cluster_steps.check(request, unplaced, image, warn, memory=False)
    return Prepared(
        launch, runtime, Cluster(request, Plan(launch.name, launch, ()), checkup, image, unplaced)
    )


def stage(prepared: Prepared, say: Say) -> Staged:
    """Do the last that can be done beside the earlier server, and say what is about to change."""
    launch, old = prepared.launch, servers.look_up(prepared.launch.name)
    checkpoint.check_downloads(launch)
    sites = _supply_nodes(prepared, say)
    if isinstance(prepared.runtime, str):
        checkpoint.check_links(launch)
        if old.running:
            entry_check.in_containers(launch, prepared.runtime, sites)
    elif old.running:
        entry_check.natively(launch, prepared.runtime)
    try:
        known = history.read_history(launch.name)
    except Refusal as refusal:
        say(str(warning("state-corrupt", refusal.findings[0].message, "Nothing: it is being replaced.")))
        known = History()
    attempt = _for_keeping(prepared)
    history.note_attempt(known, attempt)
    return Staged(prepared, sites, attempt.launch_id, _announce_change(old, known, prepared, say))


def replace_earlier(staged: Staged, say: Say, warn: Say) -> Started:
    """Stop the earlier start and begin this one. Returns once every supervisor runs."""
    if _stop_earlier(staged.prepared, say):
        _check_again(staged.prepared, warn)
    return _start_ranks(staged.prepared, staged.sites, staged.launch_id, say)


def start(request: Request, launch: Launch, *, want_native: bool, say: Say) -> tuple[Plan, Started]:
    """Like `start_launch`, but return the plan, which on a cluster has each node's own variables."""
    prepared, started = start_launch(launch, request, want_native=want_native, say=say)
    return prepared.cluster.plan if prepared and prepared.cluster else make_plan(request), started


def _hide_secrets(launch: Launch) -> None:
    envs = (launch.host_env, *(node.env for node in launch.nodes))
    hide(secret for env in envs for secret in secrets_of(env))


def _for_keeping(prepared: Prepared) -> StoredLaunch:
    runtime, cluster = prepared.runtime, prepared.cluster
    return StoredLaunch(
        launch_id=uuid.uuid4().hex,
        launch=history.for_keeping(prepared.launch),
        image=runtime if isinstance(runtime, str) else None,
        venv=runtime if isinstance(runtime, Path) else None,
        folder=working_folder(),
        unplaced=history.for_keeping(cluster.unplaced) if cluster else None,
        given={entry.name: entry.value for entry in cluster.request.entries} if cluster else {},
    )


def _announce_change(old: servers.Server, known: History, new: Prepared, say: Say) -> StoredLaunch | None:
    """Say how the new launch differs from a server that works, and return what could take its place again."""
    if not (old.running and old.state) or old.state.status in ("failed", "stopping", "stopped"):
        return None
    if running := known.with_id(old.state.launch_id):
        lines = differences(running.launch, running.runtime, new.launch, new.runtime)
    else:
        lines = differences_from_record(old.record, new.launch) if old.record else []
    if lines:
        say("\n  ".join([f"This changes {old.name}:", *lines]))
    if running:
        return next(iter(known.good), None)
    message = f"the launcher has no copy of how {old.name} was started, so it cannot undo this change"
    say(str(warning("no-way-back", message, "If the new boot fails, start it as you did before.")))
    return None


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
    _check_files(launch)
    if len(launch.nodes) > 1:
        if request is None:
            raise ValueError("a start on several nodes needs the request that its launch was planned from")
        return True, cluster_steps.check_first(request, launch, say, warn)
    in_container = not want_native and fetch.may_use_container(launch, say)
    _check_beside_earlier(launch, checks.needs_of(launch, container=in_container), warn)
    return in_container, None


def _check_files(launch: Launch) -> None:
    checks.check_model_folder(launch)
    checkpoint.check_local_model(launch)
    checks.check_weights_cache(launch)
    checks.check_can_be_passed(launch)
    checks.check_address(launch)
    checks.check_state_folder(launch.name)


def _check_beside_earlier(launch: Launch, needs: Needs, warn: Say) -> None:
    old = servers.look_up(launch.name)
    holds = old.running or launch.name in native_processes.by_recipe()
    checks.check_host(launch, checks.beside(old, needs) if holds else needs, warn)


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


def _start_ranks(prepared: Prepared, sites: list[compose.Site], launch_id: str, say: Say) -> Started:
    started = Started(state_root() / prepared.launch.name, launch_id, fresh=True)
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
