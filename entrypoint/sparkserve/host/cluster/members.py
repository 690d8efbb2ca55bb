"""`cluster.json`, beside the head's state: where the other ranks were started, until they are stopped."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from sparkserve.base.files import replacing
from sparkserve.base.findings import refuse
from sparkserve.base.paths import state_root
from sparkserve.host.cluster.ssh import Node

CLUSTER_FILE = "cluster.json"


class Member(BaseModel, frozen=True):
    """One worker of a cluster."""

    rank: int
    address: str
    state: Path
    """That node's folder for the state of all recipes."""
    stopped: bool = False

    @property
    def node(self) -> Node:
        return Node.parse(self.address)


class ClusterRecord(BaseModel, frozen=True):
    """Where a recipe's last start on several nodes put its ranks."""

    format: Literal[1] = 1
    launch_id: str
    identity: str
    """Equal for two starts of the same server."""
    head: str
    layout: str
    workers: tuple[Member, ...]
    strays: tuple[Member, ...] = ()
    """Ranks of earlier starts, on nodes that could not be reached to stop them."""

    @property
    def unstopped(self) -> list[Member]:
        return [member for member in (*self.workers, *self.strays) if not member.stopped]


def read_cluster_record(name: str) -> ClusterRecord | None:
    path = state_root() / name / CLUSTER_FILE
    try:
        return ClusterRecord.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError as invalid:
        raise refuse(
            "state-corrupt",
            f"{path} is damaged, so the workers of {name} are unknown: {invalid.errors()[0]['msg']}",
            "Delete it. Starting the recipe again on the same nodes replaces their ranks.",
        ) from None


def write_cluster_record(name: str, roster: ClusterRecord) -> None:
    """Save the record, readable by its owner alone: the identity is a hash over the secrets too."""
    with replacing(state_root() / name / CLUSTER_FILE) as scratch:
        scratch.touch(0o600)
        scratch.write_text(roster.model_dump_json(indent=1), encoding="utf-8")


def cluster_recipes() -> list[str]:
    """The recipes that have been started on several nodes."""
    return [path.parent.name for path in sorted(state_root().glob(f"*/{CLUSTER_FILE}"))]


# Earlier names.
Roster = ClusterRecord
read_roster = read_cluster_record
write_roster = write_cluster_record
rostered = cluster_recipes
ROSTER_FILE = CLUSTER_FILE
