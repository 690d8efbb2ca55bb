"""Checks the free memory for Compose's `memory` service, so that `docker compose up` exits with the error.

The supervisor makes the same check, but it holds after a refusal, so Compose would never hear of it. This
service is given no GPU, since how to pass one differs between hosts. It judges only a GB10's host.
"""

from pathlib import Path

from sparkserve.base.console import say
from sparkserve.base.findings import Refusal, os_error
from sparkserve.base.paths import state_root
from sparkserve.container.entry import settle_in, validate
from sparkserve.container.footprint import node_weights
from sparkserve.container.supervisor.admission import Supply, settled_verdict
from sparkserve.container.supervisor.job import Job
from sparkserve.container.supervisor.memory import host_memory
from sparkserve.protocol.state import is_supervised, read_state

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GB10 = "PCI_ID=10DE:2E12"


def _has_gb10() -> bool:
    return any(_GB10 in path.read_text().split() for path in _PCI_DEVICES.glob("*/uevent"))


def _check() -> str:
    settle_in()
    validation = validate(None)
    if (order := validation.order) is None or not validation.ok:
        raise Refusal(*validation.findings)
    if order.recipe.device != "gpu" or not order.supervision.memory_check:
        return f"{order.name}: memory is not checked"
    if not _has_gb10():
        return f"{order.name}: this host has no GB10, so the supervisor will ask the GPU for its memory"
    folder = state_root() / order.name
    state = read_state(folder) if is_supervised(folder) else None
    if state and state.status != "failed":
        return f"{order.name} is running already, and the memory that it holds is its own"
    job = Job(
        recipe=order.name,
        argv=order.argv,
        env={},
        state_dir=folder,
        tunables=order.supervision,
        memory_check="fit",
    )
    weights = node_weights(order, validation.env)
    settled_verdict(job, weights, lambda: Supply(*host_memory(), unified=True), early=True)
    if state:
        return f"{order.name}: memory is free, but the server is down. Run `docker compose restart vllm`"
    return f"{order.name}: enough memory is free"


def main() -> int:
    try:
        print(_check())
    except Refusal as refusal:
        say(str(refusal))
        return 1
    except OSError as problem:
        say(str(os_error(problem)))
        return 1
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
