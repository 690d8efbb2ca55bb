"""Start a launch on this machine: check the host, fetch what is missing, and replace an older start."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from sparkserve.container.order import Order
from sparkserve.container.prepare import weights_of
from sparkserve.container.weights.ensure import ensure_weights
from sparkserve.host import compose, native, servers
from sparkserve.host.doctor.checkup import before_start
from sparkserve.host.doctor.judge import Needs
from sparkserve.host.waiting import Started, await_supervisor
from sparkserve.image import docker
from sparkserve.image.build import ensure_image
from sparkserve.image.files import exclusive
from sparkserve.image.native import ensure_engine_venv
from sparkserve.plan.findings import Finding, Refusal, has_errors, refuse
from sparkserve.plan.launch import Launch, flag_value
from sparkserve.plan.paths import state_root

Say = Callable[[str], None]


def start(launch: Launch, *, want_native: bool, say: Say) -> Started:
    folder = state_root() / launch.name
    with exclusive(folder / "start.lock", f"starting {launch.name}"):
        old = servers.look_up(launch.name)
        if old.state and _is_same(old, launch, want_native):
            say(f"{launch.name} is already running with these settings.")
            return Started(folder, old.state.launch_id, fresh=False)

        in_container = not want_native and _may_use_container(launch, say)
        needs = needs_of(launch, container=in_container)
        # The older start still holds the port and the memory. It serves on while the new one is fetched.
        _check_host(launch, replace(needs, port=None, memory_share=None) if old.running else needs, say)
        image = _image(launch, say) if in_container else None
        runtime = image or ensure_engine_venv()
        download(launch, say)
        if old.running:
            say(f"Stopping the earlier start of {launch.name}.")
        if servers.stop(old) and old.running:
            _check_host(launch, replace(needs, container=image is not None), say)

        started = Started(folder, uuid.uuid4().hex, fresh=True)
        if isinstance(runtime, Path):
            process = native.start(launch, runtime, started.launch_id, folder)
            log = folder / native.ENTRYPOINT_LOG
            await_supervisor(started, lambda: None if process.poll() is None else log.read_text())
        else:
            compose.up(
                launch, launch.nodes[0], runtime, started.launch_id, compose.Site.local(launch.host_env)
            )
            await_supervisor(started, lambda: _last_words(launch.name))
        return started


def needs_of(launch: Launch, *, container: bool = True) -> Needs:
    gpu = launch.recipe.device == "gpu"
    share = flag_value(launch.nodes[0].argv, "--gpu-memory-utilization") if gpu else None
    memory_share = float(share) if share else None
    return Needs(gpu, container, port=launch.port, bind_address=launch.host, memory_share=memory_share)


def download(launch: Launch, say: Say) -> None:
    """The entrypoint would fetch the weights too, but here the user sees the progress."""
    model = launch.nodes[0].argv[2]
    if model.startswith("/") and not Path(model).is_dir():
        raise refuse(
            "model-path", f"{model} is not a folder", "Set MODEL_PATH to the folder with config.json."
        )
    for weights in weights_of(launch.recipe, launch.nodes[0].argv):
        ensure_weights(weights, launch.host_env, report=say)


def _is_same(old: servers.Server, launch: Launch, want_native: bool) -> bool:
    if not (old.running and old.state and old.record) or old.state.status in (
        "failed",
        "stopping",
        "stopped",
    ):
        return False
    head = launch.nodes[0]
    return old.record.identity == Order.of(launch, head).identity(head.env) and (
        old.mode == "native" or not want_native
    )


def _may_use_container(launch: Launch, say: Say) -> bool:
    if (problem := compose.why_no_container()) is not None:
        _fall_back(launch, problem, say)
    return problem is None


def _image(launch: Launch, say: Say) -> str | None:
    settings = launch.settings
    try:
        if launch.recipe.device == "gpu":
            return ensure_image("spark", settings.SPARK_BASE_IMAGE)
        return ensure_image("demo", settings.DEMO_BASE_IMAGE)
    except Refusal as refusal:
        if refusal.findings[0].code != "base-image-unavailable":
            raise
        _fall_back(launch, refusal.findings[0], say)
        return None


def _fall_back(launch: Launch, problem: Finding, say: Say) -> None:
    """A CPU recipe needs no container. For a GPU recipe, native mode is the user's own decision."""
    if launch.recipe.device == "gpu":
        raise Refusal(problem)
    say(f"Running natively, without a container: {problem.message}")


def _check_host(launch: Launch, needs: Needs, say: Say) -> None:
    findings: Sequence[Finding] = before_start(needs, launch.host_env)
    if has_errors(findings):
        raise Refusal(*findings)
    for finding in findings:
        say(str(finding))


def _last_words(name: str) -> str | None:
    for container in servers.containers(name):
        details = docker.inspect("container", container)
        if details and details["State"]["Status"] == "running" and not details["RestartCount"]:
            return None
        _, output, errors = docker.attempt("logs", "--tail=30", container)
        docker.attempt("rm", "--force", container)  # it never reached the supervisor, which prevents loops
        return output + errors
    return "The container is gone."
