"""Start a launch on several nodes: check them all, copy what they lack, replace old ranks, start new ones."""

import hashlib
import shlex
import time
import uuid
from collections.abc import Iterable
from dataclasses import replace

from sparkserve.base.files import exclusive
from sparkserve.base.findings import Finding, Refusal, has_errors, refuse
from sparkserve.base.paths import state_root
from sparkserve.host import compose, launcher, servers
from sparkserve.host.cluster import ranks
from sparkserve.host.cluster.members import (
    ClusterRecord,
    Member,
    read_cluster_record,
    rostered,
    write_cluster_record,
)
from sparkserve.host.cluster.preflight import Checkup, Examined, check_nodes
from sparkserve.host.cluster.ssh import on_all
from sparkserve.host.cluster.sync.copy import Delivery, deliver
from sparkserve.host.cluster.sync.files import flag_file_copies, parcels_for
from sparkserve.host.cluster.sync.image import Image
from sparkserve.host.launcher import Say
from sparkserve.host.waiting import SUPERVISOR_PATIENCE, Started, await_supervisor
from sparkserve.image import tags
from sparkserve.image.build import BuildOptions, find_image
from sparkserve.plan.launch import Launch, NodePlan, Plan
from sparkserve.plan.placement import uses_rdma
from sparkserve.plan.planner import make_plan
from sparkserve.plan.request import Request
from sparkserve.protocol.spec import NodeSpec

_RDMA_SERVICE = {"devices": ["/dev/infiniband:/dev/infiniband"]}
_LAYOUTS = {
    "pair": "a pair over RDMA",
    "switch": "a switch over RDMA",
    "mesh": "a mesh over RDMA",
    "ring": "a ring over RDMA",
    "sockets": "TCP sockets",
}


class _Checker:
    """Checks the nodes as often as needed, and says each warning once."""

    def __init__(self, request: Request, launch: Launch, say: Say) -> None:
        self._request, self._launch, self._say = request, launch, say
        self._said: set[tuple[str, str]] = set()

    def __call__(self, image: Image | None) -> Checkup:
        checkup = check_nodes(self._request, self._launch, image)
        if has_errors(checkup.findings):
            raise Refusal(*checkup.findings)
        for finding in checkup.findings:
            if (key := (finding.code, finding.message)) not in self._said:
                self._said.add(key)
                self._say(str(finding))
        return checkup


def start(request: Request, launch: Launch, *, want_native: bool, say: Say) -> tuple[Plan, Started]:
    """Returns the plan with each node's own variables, once every rank's supervisor runs."""
    if want_native:
        message = (
            f"--native serves on this machine alone, and {launch.name} is to use {len(launch.nodes)} nodes"
        )
        raise refuse("native-cluster", message, "Leave --native out. Every node needs Docker.")
    folder = state_root() / launch.name
    with exclusive(folder / servers.START_LOCK, f"starting {launch.name}"):
        _stop_headless_ranks(launch, say)
        check = _Checker(request, launch, say)
        say(f"Checking {', '.join(node.address for node in launch.nodes)}.")
        checkup, image = _fetch(launch, check, say)

        plan = make_plan(replace(request, node_env=checkup.topology.env))
        launch = plan.accepted()
        identity, old = _identity(launch, image), servers.look_up(launch.name)
        if (roster := ranks.cluster_of(old)) and roster.identity == identity and _runs(old, roster):
            say(f"{launch.name} is already running with these settings.")
            return plan, Started(folder, roster.launch_id, fresh=False)

        workers = checkup.nodes[1:]
        deliver(
            [Delivery(each.node, None if each.has_image else image, each.stocks) for each in workers], say
        )
        if _stop_old_ranks(launch.name, checkup, say):
            check(image)  # now the ports and the memory count
        earlier = read_cluster_record(launch.name)
        roster = ClusterRecord(
            launch_id=uuid.uuid4().hex,
            identity=identity,
            head=launch.nodes[0].address,
            layout=str(checkup.topology.layout),
            workers=tuple(
                Member(rank=rank, address=each.node.address, state=each.site.state)
                for rank, each in enumerate(workers, 1)
            ),
            strays=tuple(earlier.unstopped) if earlier else (),
        )
        say(f"Starting {len(launch.nodes)} ranks, joined by {_LAYOUTS[roster.layout]}.")
        write_cluster_record(launch.name, roster)  # first, so that `stop` finds the ranks in any case
        _start_ranks(launch, image, roster, checkup, say)
        return plan, Started(folder, roster.launch_id, fresh=True)


def _fetch(launch: Launch, check: _Checker, say: Say) -> tuple[Checkup, Image]:
    """No build and no download begins before every node has passed."""
    built = _built_image(launch)
    checkup = check(built)
    image = Image.here(launcher.image_for(launch, say))
    launcher.download(launch, say)
    worker = checkup.nodes[1]
    known = tuple(stock.parcel for stock in worker.stocks)
    if image != built or known != parcels_for(launch, launch.nodes[1], worker.site):
        checkup = check(image)
    return checkup, image


def _built_image(launch: Launch) -> Image | None:
    """Our image, if the head has it already, so that the first report can compare it."""
    if launch.recipe.needs_container or compose.why_no_container():
        return None
    if launch.recipe.device == "gpu":
        options = BuildOptions("spark", launch.settings.SPARK_BASE_IMAGE)
    else:
        options = BuildOptions("demo", launch.settings.DEMO_BASE_IMAGE)
    tag = tags.chosen(options.repository) or find_image(options)
    return Image.here(tag) if tag else None


def _identity(launch: Launch, image: Image) -> str:
    parts = [image.id, *(NodeSpec.of(launch, node).identity(node.env) for node in launch.nodes)]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


def _runs(server: servers.Server, roster: ClusterRecord) -> bool:
    return server.running and all(
        rank.state and rank.state.alive and rank.state.status in ("starting", "ready", "restarting")
        for rank in ranks.look_at(server, roster)
    )


def _stop_headless_ranks(launch: Launch, say: Say) -> None:
    """A rank whose head has been removed would wait on these nodes for ever."""
    addresses = [node.address for node in launch.nodes]
    for name in rostered():
        # Another recipe that is just starting has its roster before its head.
        if name == launch.name or servers.is_starting(name) or servers.containers(name):
            continue
        if ranks.stop_workers(name, addresses)[0]:  # a node that does not answer fails the check next
            say(f"Stopped the ranks that were left of {name}.")


def _stop_old_ranks(name: str, checkup: Checkup, say: Say) -> bool:
    """A new worker would join an old head, and hang."""
    occupied = [each for each in checkup.nodes if each.has_old_rank]
    if occupied:
        say(f"Stopping the earlier ranks of {name} on {', '.join(each.node.address for each in occupied)}.")
    stopped, problems = ranks.stop_everywhere(name)
    # Those that the roster did not know. Only on a node that is no longer listed may a rank be left.
    servers.stop(servers.look_up(name))
    workers = [each for each in occupied if not each.node.local]
    on_all(lambda each: ranks.stop_on(each.node, name, each.site.state), workers)
    _warn(problems, say)
    return stopped or bool(occupied)


def _start_ranks(launch: Launch, image: Image, roster: ClusterRecord, checkup: Checkup, say: Say) -> None:
    """All of them or none."""

    def start_rank(plan: NodePlan) -> None:
        examined = checkup.nodes[plan.rank]
        site = _prepare_site(launch, plan, examined)
        try:
            compose.up(launch, plan, image.tag, roster.launch_id, site)
        except Refusal as refusal:
            raise Refusal(*map(examined.node.label, refusal.findings)) from None
        if plan.rank:
            _await_worker(launch.name, roster.launch_id, roster.workers[plan.rank - 1])
        else:
            started = Started(state_root() / launch.name, roster.launch_id, fresh=True)
            await_supervisor(started, lambda: launcher.last_words(launch.name))

    try:
        on_all(start_rank, launch.nodes)
    except (Refusal, KeyboardInterrupt):
        _warn(ranks.stop_everywhere(launch.name)[1], say)
        raise


def _prepare_site(launch: Launch, plan: NodePlan, examined: Examined) -> compose.Site:
    service = _RDMA_SERVICE if uses_rdma(launch) else {}
    if examined.node.local:
        return replace(compose.Site.local(launch.host_env), service=service)
    site = examined.site
    folders = [site.hf_home / "hub", site.hub_cache, site.state]
    for kept in launch.recipe.image.folders if launch.recipe.image else ():
        folders.append(site.hf_home / "sparkserve" / launch.name / kept.lstrip("/"))
    examined.node.run(shlex.join(["mkdir", "-p", *map(str, folders)]))  # Docker would make them for root
    return replace(site, service=service, files=flag_file_copies(launch, plan, site))


def _await_worker(name: str, launch_id: str, member: Member) -> None:
    """Until its supervisor is at work. From then on the head hears of whatever goes wrong there."""
    deadline = time.monotonic() + SUPERVISOR_PATIENCE
    ids = ranks.list_containers(name, member.state)
    while True:
        state = ranks.peek(name, launch_id, member)
        if state and state.status == "failed":
            raise Refusal(*(ranks.blame(member.rank, finding) for finding in state.findings))
        if state and state.alive and (state.phase or state.status != "starting"):
            return
        first_run = member.node.run(
            f"docker inspect --format '{{{{.State.Status}}}} {{{{.RestartCount}}}}' $({ids})"
        )
        if first_run.split() != ["running", "0"] or time.monotonic() > deadline:
            words = member.node.run(f"docker logs --tail=30 $({ids}) 2>&1").strip()
            message = f"the entrypoint on {member.address} did not get as far as starting vLLM:\n{words}"
            raise refuse("entrypoint-failed", message, "Remove the cause above, then start again.")
        time.sleep(1)


def _warn(findings: Iterable[Finding], say: Say) -> None:
    for finding in findings:
        say(str(replace(finding, level="warning")))
