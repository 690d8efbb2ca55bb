"""The steps of a start that only a cluster has. `host/start.py` puts them in order."""

import hashlib
import shlex
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from sparkserve.base.console import Say
from sparkserve.base.findings import Finding, Refusal, has_errors, refuse
from sparkserve.host import compose, servers
from sparkserve.host.cluster import ranks
from sparkserve.host.cluster.members import (
    ClusterRecord,
    Member,
    cluster_recipes,
    read_cluster_record,
    write_cluster_record,
)
from sparkserve.host.cluster.preflight import CheckedNode, ClusterCheck, check_nodes
from sparkserve.host.cluster.ssh import on_all
from sparkserve.host.cluster.sync.copy import Delivery, deliver
from sparkserve.host.cluster.sync.files import file_sets_for, flag_file_copies
from sparkserve.host.cluster.sync.image import StoredImage
from sparkserve.host.engine_image import build_options
from sparkserve.host.waiting import SUPERVISOR_PATIENCE
from sparkserve.image import tags
from sparkserve.image.build import find_image
from sparkserve.plan.launch import Launch, NodePlan, Plan
from sparkserve.plan.placement import uses_rdma
from sparkserve.plan.planner import make_plan
from sparkserve.plan.request import Request
from sparkserve.protocol.spec import NodeSpec
from sparkserve.protocol.state import HOLDS_WITHOUT_STATE

_RDMA_SERVICE = {"devices": ["/dev/infiniband:/dev/infiniband"]}
_LAYOUTS = {
    "pair": "a pair over RDMA",
    "switch": "a switch over RDMA",
    "mesh": "a mesh over RDMA",
    "ring": "a ring over RDMA",
    "sockets": "TCP sockets",
}


@dataclass(frozen=True)
class Cluster:
    """Nodes that have passed their checks, and the launch that is placed on them."""

    request: Request
    plan: Plan
    """With each node's own variables."""
    checkup: ClusterCheck
    image: StoredImage
    unplaced: Launch
    """The launch without those variables, which is what the checks judge."""

    @property
    def launch(self) -> Launch:
        return self.plan.accepted()

    @property
    def identity(self) -> str:
        """A hash that is equal for two starts of the same server."""
        nodes = (NodeSpec.of(self.launch, node).identity(node.env) for node in self.launch.nodes)
        return hashlib.sha256(" ".join([self.image.id, *nodes]).encode()).hexdigest()


@dataclass(frozen=True)
class FirstCheck:
    """What the nodes had before anything was fetched."""

    request: Request
    checkup: ClusterCheck
    image: StoredImage | None
    """None if the head had yet to build it."""


def check_first(request: Request, launch: Launch, say: Say, warn: Say) -> FirstCheck:
    """Check the nodes before anything is fetched, with the head's image if it has that already."""
    _stop_headless_ranks(launch, say)
    say(f"Checking {', '.join(node.address for node in launch.nodes)}.")
    built = _built_image(launch)
    return FirstCheck(request, check(request, launch, built, warn), built)


def check(
    request: Request, launch: Launch, image: StoredImage | None, warn: Say, *, memory: bool = True
) -> ClusterCheck:
    """Refuse if any node has an error, and otherwise say the warnings."""
    checkup = check_nodes(request, launch, image, memory=memory)
    if has_errors(checkup.findings):
        raise Refusal(*checkup.findings)
    for finding in checkup.findings:
        warn(str(finding))
    return checkup


def place(launch: Launch, first: FirstCheck, tag: str, warn: Say) -> Cluster:
    """Give each node its own variables. If the head has fetched anything, check the nodes for that first."""
    image, checkup, worker = StoredImage.here(tag), first.checkup, first.checkup.nodes[1]
    known = tuple(remote.parcel for remote in worker.stocks)
    if image != first.image or known != file_sets_for(launch, launch.nodes[1], worker.site):
        checkup = check(first.request, launch, image, warn)
    plan = make_plan(replace(first.request, node_env=checkup.topology.env))
    return Cluster(first.request, plan, checkup, image, launch)


def running_launch(cluster: Cluster) -> str | None:
    """Return the launch ID of this very server, if every one of its ranks runs already."""
    old = servers.look_up(cluster.launch.name)
    record = ranks.cluster_of(old)
    if not (record and record.identity == cluster.identity and old.running):
        return None
    all_run = all(
        rank.state and rank.state.alive and rank.state.status in ("starting", "ready", "restarting")
        for rank in ranks.look_at(old, record)
    )
    return record.launch_id if all_run else None


def supply(cluster: Cluster, say: Say) -> list[compose.Site]:
    """Copy what the workers lack and make every node's folders. Returns the nodes' sites, by rank."""
    launch, nodes = cluster.launch, cluster.checkup.nodes
    deliver(
        [Delivery(each.node, None if each.has_image else cluster.image, each.stocks) for each in nodes[1:]],
        say,
    )
    return on_all(lambda plan: _prepare_site(launch, plan, nodes[plan.rank]), launch.nodes)


def stop_on_workers(name: str, nodes: Sequence[CheckedNode]) -> None:
    """Stop a recipe's ranks on these nodes, whether or not its cluster record lists them."""
    workers = [each for each in nodes if not each.node.local]
    on_all(lambda each: ranks.stop_on(each.node, name, each.site.state), workers)


def start_ranks(
    cluster: Cluster, sites: Sequence[compose.Site], launch_id: str, start_head: Callable[[], None], say: Say
) -> None:
    """Start the head and the workers side by side. If one fails, stop them all."""
    launch, record = cluster.launch, _new_record(cluster, launch_id)

    def start_worker(member: Member) -> None:
        compose.up(launch, launch.nodes[member.rank], cluster.image.tag, launch_id, sites[member.rank])
        _await_worker(launch.name, launch_id, member)

    def start_rank(rank: int) -> None:
        try:
            if rank:
                start_worker(record.workers[rank - 1])
            else:
                start_head()
        except Refusal as refusal:
            label = cluster.checkup.nodes[rank].node.label
            # The other findings say where they arose.
            raise Refusal(
                *(label(found) if found.code == "compose-failed" else found for found in refusal.findings)
            ) from None

    say(f"Starting {len(launch.nodes)} ranks, joined by {_LAYOUTS[record.layout]}.")
    write_cluster_record(launch.name, record)  # first, so that `stop` finds the ranks in any case
    try:
        on_all(start_rank, range(len(launch.nodes)))
    except (Refusal, KeyboardInterrupt):
        say_as_warnings(ranks.stop_everywhere(launch.name)[1], say)
        raise


def _new_record(cluster: Cluster, launch_id: str) -> ClusterRecord:
    earlier = read_cluster_record(cluster.launch.name)
    return ClusterRecord(
        launch_id=launch_id,
        identity=cluster.identity,
        head=cluster.launch.nodes[0].address,
        layout=str(cluster.checkup.topology.layout),
        workers=tuple(
            Member(rank=rank, address=each.node.address, state=each.site.state)
            for rank, each in enumerate(cluster.checkup.nodes[1:], 1)
        ),
        strays=tuple(earlier.unstopped) if earlier else (),
    )


def _built_image(launch: Launch) -> StoredImage | None:
    """Our image, if the head has it already, so that the first report can compare it."""
    if launch.recipe.needs_container or compose.why_no_container():
        return None
    target = "spark" if launch.recipe.device == "gpu" else "demo"
    options = build_options(launch.settings, target)
    tag = tags.chosen(options.repository) or find_image(options)
    return StoredImage.here(tag) if tag else None


def _stop_headless_ranks(launch: Launch, say: Say) -> None:
    """Stop other recipes' ranks whose head has been removed: they would wait on these nodes for ever."""
    addresses = [node.address for node in launch.nodes]
    for name in cluster_recipes():
        # Another recipe that is just starting has its cluster record before its head.
        if name == launch.name or servers.is_starting(name) or servers.containers(name):
            continue
        if ranks.stop_workers(name, addresses)[0]:  # a node that does not answer fails the check next
            say(f"Stopped the ranks that were left of {name}.")


def _prepare_site(launch: Launch, plan: NodePlan, checked: CheckedNode) -> compose.Site:
    service = _RDMA_SERVICE if uses_rdma(launch) else {}
    if checked.node.local:
        return replace(compose.Site.local(launch.host_env), service=service)
    site = checked.site
    folders = [site.hf_home / "hub", site.hub_cache, site.state]
    for kept in launch.recipe.image.folders if launch.recipe.image else ():
        folders.append(site.hf_home / "sparkserve" / launch.name / kept.lstrip("/"))
    checked.node.run(shlex.join(["mkdir", "-p", *map(str, folders)]))  # Docker would make them for root
    return replace(site, service=service, files=flag_file_copies(launch, plan, site))


def _await_worker(name: str, launch_id: str, member: Member) -> None:
    """Wait until a worker's supervisor runs. From then on the head hears of whatever goes wrong there."""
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
        words, holds, _ = member.node.run(f"docker logs --tail=30 $({ids}) 2>&1").partition(
            HOLDS_WITHOUT_STATE
        )
        if first_run.split() != ["running", "0"] or holds or time.monotonic() > deadline:
            message = f"the entrypoint on {member.address} did not start the engine:\n{words.strip()}"
            raise refuse("entrypoint-failed", message, "Remove the cause above, then start again.")
        time.sleep(1)


def say_as_warnings(findings: Iterable[Finding], say: Say) -> None:
    for finding in findings:
        say(str(replace(finding, level="warning")))
