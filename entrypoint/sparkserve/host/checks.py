"""Check that this machine has what a launch needs."""

import errno
import os
import socket
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from sparkserve.base.console import Say
from sparkserve.base.findings import Finding, Refusal, error, has_errors, refuse
from sparkserve.base.paths import state_root
from sparkserve.host.doctor.checkup import before_start
from sparkserve.host.doctor.judge import Needs
from sparkserve.host.mounts import model_folder
from sparkserve.host.servers import Server, list_servers
from sparkserve.plan.launch import Launch, flag_value
from sparkserve.protocol.spec import spec_environment
from sparkserve.weights.ensure import check_cache
from sparkserve.weights.needs import weights_of

_ANY_ADDRESS = ("", "0.0.0.0", "::")
_LONGEST_VARIABLE = 32 * os.sysconf("SC_PAGE_SIZE")  # Linux's MAX_ARG_STRLEN
TRIAL_BYTES = 256 << 10  # the state file, its next version and a boot's log


def needs_of(launch: Launch, *, container: bool = True) -> Needs:
    """Say what a launch asks of its head, in the doctor's terms."""
    gpu = launch.recipe.device == "gpu"
    share = flag_value(launch.nodes[0].argv, "--gpu-memory-utilization") if gpu else None
    memory_share = float(share) if share else None
    needs = Needs(gpu, container, port=launch.port, bind_address=launch.host, memory_share=memory_share)
    return replace(needs, other_image=launch.recipe.image is not None)


def beside(old: Server, needs: Needs) -> Needs:
    """Leave out of `needs` what the earlier start holds until it is replaced: the memory, and its ports."""
    addresses = {old.state.bind_address if old.state else "", needs.bind_address}
    overlap = len(addresses) == 1 or not addresses.isdisjoint(_ANY_ADDRESS)
    held = needs.port is not None and old.may_hold(needs.port) and overlap
    return replace(needs, port=None if held else needs.port, memory_share=None)


def with_port_owner(findings: Iterable[Finding], launch: Launch) -> list[Finding]:
    """Name the recipe where the port that is in use is one of our own servers'."""

    def named(finding: Finding) -> Finding:
        for server in list_servers():
            if (
                server.name != launch.name
                and server.running
                and server.record
                and server.may_hold(launch.port)
            ):
                message = f"{finding.message.rpartition(' by ')[0]} by the recipe {server.name}"
                return replace(
                    finding,
                    message=message,
                    fix=f"`sparkserve stop {server.name}` frees it. Or pass another --port.",
                )
        return finding

    return [named(finding) if finding.code == "port-in-use" else finding for finding in findings]


def check_host(launch: Launch, needs: Needs, say: Say) -> None:
    """Refuse if the doctor finds an error on this machine, and otherwise say its warnings."""
    findings = with_port_owner(before_start(needs, launch.host_env), launch)
    if has_errors(findings):
        raise Refusal(*findings)
    for finding in findings:
        say(str(finding))


def check_model_folder(launch: Launch) -> None:
    """Refuse a launch whose model is to come from a folder that does not exist."""
    if (folder := model_folder(launch)) and not os.path.exists(folder):
        fix = "Set MODEL_PATH to the folder with config.json, or mount it there with -v."
        raise refuse("model-path", f"{folder} is not a folder", fix)


def check_weights_cache(launch: Launch) -> None:
    """Refuse a cache that this user cannot read the weights from, or fetch them into."""
    check_cache(weights_of(launch.recipe, launch.nodes[0].argv), launch.host_env)


def check_can_be_passed(launch: Launch) -> None:
    """Refuse variables that Linux cannot give to a process."""
    for node in launch.nodes:
        env = spec_environment(launch, node, "0" * 32)
        sizes = {name: len(os.fsencode(f"{name}={value}")) + 1 for name, value in env.items()}
        largest = max(sizes, key=sizes.__getitem__)
        # The spec's command is passed once more, as vLLM's arguments.
        total = sum(sizes.values()) + sum(len(os.fsencode(word)) + 1 for word in node.argv)
        if sizes[largest] > _LONGEST_VARIABLE or total > os.sysconf("SC_ARG_MAX"):
            message = (
                f"{largest} has {sizes[largest]:,} bytes, and all variables {total:,}. A process may have "
                f"{_LONGEST_VARIABLE:,} in one, and {os.sysconf('SC_ARG_MAX'):,} in all"
            )
            raise refuse("bad-variable", message, "Shorten it, or move the text into a file.")
        if name := next((name for name, value in env.items() if "\0" in value), None):
            fix = "Remove it. In YAML's double quotes, write a backslash twice."
            raise refuse("bad-variable", f"{name} holds a NUL character, which no process can be given", fix)


def check_address(launch: Launch) -> None:
    """Refuse an address to listen on that this machine does not have, or a port that is kept for root."""
    # Docker's own process listens on a published port.
    port = launch.port if launch.port < socket.IPPORT_RESERVED and not launch.container.ports else 0
    try:
        with socket.socket(socket.AF_INET6 if ":" in launch.host else socket.AF_INET) as trial:
            trial.bind((launch.host, port))
    except PermissionError:
        raise refuse(
            "cannot-listen", f"this user may not listen on port {port}", "Set PORT above 1023."
        ) from None
    except OSError as problem:
        if problem.errno == errno.EADDRINUSE:
            return  # the doctor names its owner
        if problem.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
            raise
        fix = "Set BIND_ADDRESS to one that `ip address` lists, or to 0.0.0.0 for all of them."
        raise refuse("no-such-address", f"this machine has no address {launch.host}", fix) from None


def check_state_folder(name: str) -> None:
    """Refuse a state folder that could not take the new supervisor's files."""
    folder = state_root() / name
    try:
        with tempfile.TemporaryFile(dir=folder) as trial:
            trial.write(os.urandom(TRIAL_BYTES))
            trial.flush()
    except OSError as problem:
        raise Refusal(unwritable_state(folder, str(problem.strerror))) from None


def unwritable_state(folder: Path, cause: str) -> Finding:
    fix = "Free some space on that disk, make the folder yours, or set SPARKSERVE_STATE to another."
    return error("state-unwritable", f"cannot write to {folder}: {cause}", fix)
