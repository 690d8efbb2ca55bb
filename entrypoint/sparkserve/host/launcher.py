"""Start a launch on this machine: check the host, fetch what is missing, and replace an older start."""

import os
import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sparkserve.base.console import format_size
from sparkserve.base.files import exclusive
from sparkserve.base.findings import Finding, Refusal, has_errors, refuse
from sparkserve.base.paths import state_root
from sparkserve.host import compose, native, servers
from sparkserve.host.doctor.checkup import before_start
from sparkserve.host.doctor.judge import Needs
from sparkserve.host.engine_image import Say as Say
from sparkserve.host.engine_image import examine
from sparkserve.host.engine_image import image_for as image_for
from sparkserve.host.mounts import model_folder
from sparkserve.host.waiting import Started, await_supervisor
from sparkserve.image import docker
from sparkserve.image.venv import ensure_engine_venv
from sparkserve.plan.launch import Launch, flag_value
from sparkserve.plan.planner import make_plan
from sparkserve.plan.request import Request
from sparkserve.protocol.spec import NodeSpec
from sparkserve.weights.ensure import cached_snapshot, ensure_weights
from sparkserve.weights.needs import memory_budget, weights_of
from sparkserve.weights.source import Weights, is_offline


def start(launch: Launch, *, want_native: bool, say: Say) -> Started:
    if want_native and launch.container.need_container:
        fix = "Leave --native out, or those options."
        raise refuse("needs-container", "-v, -p, --no-cache-dirs and the limits need a container", fix)
    folder = state_root() / launch.name
    with exclusive(folder / servers.START_LOCK, f"starting {launch.name}"):
        old = servers.look_up(launch.name)
        if old.state and _is_same(old, launch, want_native):
            say(f"{launch.name} is already running with these settings.")
            return Started(folder, old.state.launch_id, fresh=False)

        in_container = not want_native and _may_use_container(launch, say)
        needs = needs_of(launch, container=in_container)
        # The older start still holds the port and the memory. It serves on while the new one is fetched.
        check_host(launch, replace(needs, port=None, memory_share=None) if old.running else needs, say)
        image = _image(launch, say) if in_container else None
        runtime = image or ensure_engine_venv()
        download(launch, say)
        if old.running:
            say(f"Stopping the earlier start of {launch.name}.")
        if servers.stop(old) and old.running:
            check_host(launch, replace(needs, container=image is not None), say)

        started = Started(folder, uuid.uuid4().hex, fresh=True)
        if isinstance(runtime, Path):
            process = native.start(launch, runtime, started.launch_id, folder)
            log = folder / native.ENTRYPOINT_LOG
            await_supervisor(started, lambda: None if process.poll() is None else log.read_text())
        else:
            compose.up(
                launch, launch.nodes[0], runtime, started.launch_id, compose.Site.local(launch.host_env)
            )
            await_supervisor(started, lambda: last_words(launch.name))
        return started


def needs_of(launch: Launch, *, container: bool = True) -> Needs:
    gpu = launch.recipe.device == "gpu"
    share = flag_value(launch.nodes[0].argv, "--gpu-memory-utilization") if gpu else None
    memory_share = float(share) if share else None
    needs = Needs(gpu, container, port=launch.port, bind_address=launch.host, memory_share=memory_share)
    return replace(needs, other_image=launch.recipe.image is not None)


def prepare_engine(launch: Launch, *, want_native: bool, afresh: bool, say: Say) -> str:
    """Get the image, or native mode's venv, without starting anything. Returns its tag or its folder."""
    return str(runtime_for(launch, want_native=want_native, afresh=afresh, say=say))


def runtime_for(launch: Launch, *, want_native: bool, say: Say, afresh: bool = False) -> str | Path:
    """The image's tag, or native mode's venv, built if need be."""
    if not want_native and _may_use_container(launch, say) and (tag := _image(launch, say, afresh)):
        return tag
    return ensure_engine_venv()


def look_at_image(request: Request, launch: Launch, *, starting: bool, afresh: bool, say: Say) -> Request:
    """The request, with what this machine can tell about a recipe's own image, mods and wheels."""
    image = launch.recipe.image
    if problem := compose.why_no_container():
        request = replace(request, image="no-docker")
        if not make_plan(request).ok:
            raise Refusal(problem)
        return request
    if image and image.is_local_tag and not docker.inspect("image", image.name):
        return replace(request, image="absent")
    if starting:  # before a pull of many gigabytes
        findings = before_start(replace(needs_of(launch), port=None, memory_share=None), launch.host_env)
        if has_errors(findings):
            raise Refusal(*map(_with_cpu_hint, findings))
    if afresh:
        image_for(launch, say, afresh=True)
    return replace(request, image=examine(launch, say))


def download(launch: Launch, say: Say, *, afresh: bool = False) -> None:
    """The entrypoint would fetch the weights too, but here the user sees the progress."""
    if (folder := model_folder(launch)) and not os.path.exists(folder):
        fix = "Set MODEL_PATH to the folder with config.json, or mount it there with -v."
        raise refuse("model-path", f"{folder} is not a folder", fix)
    if not launch.recipe.model.download:
        say(f"{launch.recipe.model.repo} is downloaded by the server itself, during its first boot.")
    for weights in weights_of(launch.recipe, launch.nodes[0].argv):
        if weights.repo == launch.recipe.model.repo and weights.size is None:
            _check_fit(launch, weights)
        snapshot = ensure_weights(
            weights, launch.host_env, repair=afresh, rehash=afresh, refresh=afresh, report=say
        )
        for finding in snapshot.findings:
            say(str(finding))


def _check_fit(launch: Launch, weights: Weights) -> None:
    """A recipe that gives no size is judged by the Hub's listing, before the download and not after it."""
    env, nodes = launch.host_env, len(launch.nodes)
    budget = memory_budget(launch.recipe, launch.nodes[0].argv, nodes)
    if budget is None or is_offline(env) or cached_snapshot(weights, env):
        return
    from sparkserve.weights.hub import Hub  # a start from the cache does not pay for this import

    files = Hub(weights.repo, env).listing(weights.revision).without(weights.exclude).files
    shards = [entry for entry in files if entry.path.endswith(".safetensors") and "/" not in entry.path]
    # A Mistral checkpoint may hold its weights twice, and vLLM then loads only the consolidated files.
    size = sum(entry.size for entry in [e for e in shards if e.path.startswith("consolidated")] or shards)
    if size > budget:
        raise refuse(
            "weights-do-not-fit",
            f"{weights.repo} has {format_size(size)} of weights, and vLLM may use {format_size(budget)} "
            f"on {nodes} node{'s' * (nodes > 1)}",
            "Use more nodes (-n HEAD,WORKER), raise GPU_MEMORY_UTILIZATION, or choose smaller weights.",
        )


def _is_same(old: servers.Server, launch: Launch, want_native: bool) -> bool:
    if not (old.running and old.state and old.record) or old.state.status in (
        "failed",
        "stopping",
        "stopped",
    ):
        return False
    head = launch.nodes[0]
    return old.record.identity == NodeSpec.of(launch, head).identity(head.env) and (
        old.mode == "native" or not want_native
    )


def _may_use_container(launch: Launch, say: Say) -> bool:
    if (problem := compose.why_no_container()) is not None:
        _fall_back(launch, problem, say)
    return problem is None


def _image(launch: Launch, say: Say, afresh: bool = False) -> str | None:
    try:
        return image_for(launch, say, afresh=afresh)
    except Refusal as refusal:
        if refusal.findings[0].code != "base-image-unavailable":
            raise
        _fall_back(launch, refusal.findings[0], say)
        return None


def _fall_back(launch: Launch, problem: Finding, say: Say) -> None:
    """A CPU recipe needs no container. For a GPU recipe, native mode is the user's own decision."""
    if launch.recipe.device == "gpu" or launch.recipe.needs_container or launch.container.need_container:
        raise Refusal(problem)
    say(f"Running natively, without a container: {problem.message}")


def check_host(launch: Launch, needs: Needs, say: Say) -> None:
    findings: Sequence[Finding] = before_start(needs, launch.host_env)
    if has_errors(findings):
        raise Refusal(*map(_with_cpu_hint, findings))
    for finding in findings:
        say(str(finding))


def _with_cpu_hint(finding: Finding) -> Finding:
    hint = " So does a small model's recipe with --cpu." * (finding.code == "no-gpu" and "CPU" in finding.fix)
    return replace(finding, fix=finding.fix + hint)


def last_words(name: str) -> str | None:
    for container in servers.containers(name):
        details = docker.inspect("container", container)
        if details and details["State"]["Status"] == "running" and not details["RestartCount"]:
            return None
        _, output, errors = docker.attempt("logs", "--tail=30", container)
        docker.attempt("rm", "--force", container)  # it never reached the supervisor, which prevents loops
        return output + errors
    return "The container is gone."
