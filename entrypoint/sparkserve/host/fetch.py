"""Get what a launch needs onto this machine: its image or its venv, and its weights."""

from dataclasses import replace
from pathlib import Path

from sparkserve.base.console import Say, format_size
from sparkserve.base.findings import Finding, Refusal, has_errors, refuse
from sparkserve.engines.known import ENGINES
from sparkserve.host import compose
from sparkserve.host.checks import check_model_folder, check_weights_cache, needs_of
from sparkserve.host.doctor.checkup import before_start
from sparkserve.host.engine_image import examine
from sparkserve.host.engine_image import image_for as image_for
from sparkserve.image import docker
from sparkserve.image.venv import ensure_engine_venv
from sparkserve.plan.launch import Launch
from sparkserve.plan.planner import make_plan
from sparkserve.plan.request import Request
from sparkserve.weights.ensure import cached_snapshot, ensure_weights, why_left_out
from sparkserve.weights.needs import memory_budget, weights_of
from sparkserve.weights.source import Weights, is_offline


def prepare_engine(launch: Launch, *, want_native: bool, afresh: bool, say: Say) -> str:
    """Get the image, or native mode's venv, without starting anything. Returns its tag or its folder."""
    return str(runtime_for(launch, want_native=want_native, afresh=afresh, say=say))


def runtime_for(launch: Launch, *, want_native: bool, say: Say, afresh: bool = False) -> str | Path:
    """The image's tag, or native mode's venv, built if need be."""
    if not want_native and may_use_container(launch, say) and (tag := image_if_any(launch, say, afresh)):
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
        check_weights_cache(launch)
        findings = before_start(replace(needs_of(launch), port=None, memory_share=None), launch.host_env)
        if has_errors(findings):
            raise Refusal(*findings)
    if afresh:
        image_for(launch, say, afresh=True)
    return replace(request, image=examine(launch, say))


def download(launch: Launch, say: Say, *, afresh: bool = False) -> None:
    """Download the weights. The entrypoint would too, but here the user sees the progress."""
    check_model_folder(launch)
    if not launch.recipe.model.download:
        say(f"{launch.recipe.model.repo} is downloaded by the server itself, during its first boot.")
    for weights in weights_of(launch.recipe, launch.nodes[0].argv):
        if left_out := why_left_out(weights, launch.host_env, say):
            say(str(left_out))
            continue
        if weights.repo == launch.recipe.model.repo and weights.size is None:
            _check_fit(launch, weights, say)
        snapshot = ensure_weights(
            weights, launch.host_env, repair=afresh, rehash=afresh, refresh=afresh, report=say
        )
        for finding in snapshot.findings:
            say(str(finding))


def _check_fit(launch: Launch, weights: Weights, say: Say) -> None:
    """Refuse weights that the Hub's listing shows to be too large, for a recipe that gives no size."""
    env, nodes = launch.host_env, len(launch.nodes)
    budget = memory_budget(launch.recipe, launch.nodes[0].argv, nodes)
    if budget is None or is_offline(env) or cached_snapshot(weights, env):
        return
    from sparkserve.weights.hub import Hub  # a start from the cache does not pay for this import

    files = Hub(weights.repo, env, report=say).listing(weights.revision).without(weights.exclude).files
    shards = [entry for entry in files if entry.path.endswith(".safetensors") and "/" not in entry.path]
    # A Mistral checkpoint may hold its weights twice, and vLLM then loads only the consolidated files.
    size = sum(entry.size for entry in [e for e in shards if e.path.startswith("consolidated")] or shards)
    if size > budget:
        raise refuse(
            "weights-do-not-fit",
            f"{weights.repo} has {format_size(size)} of weights, and {ENGINES[launch.recipe.engine].title} "
            f"may use {format_size(budget)} on {nodes} {'nodes' if nodes > 1 else 'node'}",
            "Use more nodes (-n HEAD,WORKER), raise GPU_MEMORY_UTILIZATION, or choose smaller weights.",
        )


def may_use_container(launch: Launch, say: Say) -> bool:
    """Tell whether Docker is usable here. If it is not, refuse a launch that cannot do without."""
    if (problem := compose.why_no_container()) is not None:
        _fall_back(launch, problem, say)
    return problem is None


def image_if_any(launch: Launch, say: Say, afresh: bool = False) -> str | None:
    """Like `image_for`, but None where no base image can be had and native mode will do."""
    try:
        return image_for(launch, say, afresh=afresh)
    except Refusal as refusal:
        if refusal.findings[0].code != "base-image-unavailable":
            raise
        _fall_back(launch, refusal.findings[0], say)
        return None


def _fall_back(launch: Launch, problem: Finding, say: Say) -> None:
    """Say that a CPU recipe runs natively. Refuse a GPU recipe: there the user must choose that."""
    if launch.recipe.device == "gpu" or launch.recipe.needs_container or launch.container.need_container:
        raise Refusal(problem)
    say(f"Running natively, without a container: {problem.message}")
