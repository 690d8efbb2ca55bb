"""The work between an accepted plan and the first boot: weights, their checks and the kernel warm-up."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from sparkserve.base.console import Notify, Say
from sparkserve.base.findings import Finding, Refusal, has_errors
from sparkserve.container.precompile import precompile
from sparkserve.container.warmup import warm_up
from sparkserve.plan.launch import flag_value, json_flag, with_flag
from sparkserve.plan.sizes import SPECULATION
from sparkserve.protocol import user
from sparkserve.protocol.other_image import EUGRS_HF_HOME
from sparkserve.protocol.spec import NodeSpec
from sparkserve.weights.as_launched import check_as_launched
from sparkserve.weights.ensure import cached_snapshot, ensure_weights, why_left_out
from sparkserve.weights.needs import memory_budget as memory_budget
from sparkserve.weights.needs import weights_of as weights_of
from sparkserve.weights.pagecache import release_pages
from sparkserve.weights.preflight import check_checkpoint

MODEL_VARIABLE, _DRAFTER = "SPARKSERVE_WEIGHTS", "SPARKSERVE_DRAFTER_WEIGHTS"
_REPOSITORY_FLAGS = ("--tokenizer", "--hf-config-path", "--spec-model")


def needs_only_our_downloads(order: NodeSpec) -> bool:
    """Whether vLLM can start offline. It cannot if a flag names a repository that the recipe does not."""
    named = [order.argv[2], *(flag_value(order.argv, flag) for flag in _REPOSITORY_FLAGS)]
    draft = str(json_flag(order.argv, SPECULATION).get("model") or "")
    named.append(draft if "/" in draft else None)  # `ngram` and `mtp` are methods
    ours = {weights.repo for weights in weights_of(order.recipe, order.argv)}
    return "--lora-modules" not in order.argv and all(
        name in ours or name[0] == "/" for name in named if name
    )


def without_absent_drafter(order: NodeSpec, env: Mapping[str, str], say: Say) -> NodeSpec:
    """The order, less its speculation if that needs an optional drafter which cannot be had."""
    for weights in weights_of(order.recipe, order.argv):
        if left_out := why_left_out(weights, env, say):
            say(str(left_out))
            at = order.argv.index(SPECULATION)
            return order.model_copy(update={"argv": (*order.argv[:at], *order.argv[at + 2 :])})
    return order


def pinned(order: NodeSpec, env: Mapping[str, str]) -> list[str]:
    """The command, with each unpinned model held to the commit that its first download recorded.

    Before that download nothing is recorded, and vLLM finds the same commit under the cache's `refs/`.
    """
    argv = list(order.argv)
    if "--served-model-name" not in argv:
        # Offline, vLLM swaps the repository for its folder, which would then label the metrics.
        argv += ["--served-model-name", argv[2]]
    for weights in weights_of(order.recipe, argv):
        if (snapshot := cached_snapshot(weights, env)) is None or snapshot.commit == weights.revision:
            continue
        if weights.repo == argv[2]:
            argv = with_flag(argv, "--revision", snapshot.commit)
        elif (speculation := json_flag(argv, SPECULATION)).get("model") == weights.repo:
            argv = with_flag(argv, SPECULATION, json.dumps(speculation | {"revision": snapshot.commit}))
    return argv


def prepare(order: NodeSpec, env: Mapping[str, str], report: Notify) -> tuple[dict[str, Path], str | None]:
    """Fetch and check the weights, and compile kernels.

    Returns the weights' folders by the variables that name them, and the model's commit if it is known.
    """
    model, commit, folders = order.argv[2], None, {}
    if model.startswith("/"):
        folders[MODEL_VARIABLE] = Path(
            model.replace(EUGRS_HF_HOME, str(user.HF_HOME), user.in_our_container())
        )
    for weights in weights_of(order.recipe, order.argv):
        snapshot = ensure_weights(weights, env, report=report)
        _raise_or_report(snapshot.findings, report)
        if weights.repo == model:
            folders[MODEL_VARIABLE], commit = snapshot.folder, snapshot.commit
        else:
            folders[_DRAFTER] = snapshot.folder
            _raise_or_report(check_checkpoint(snapshot.folder, part=weights.tensors), report)
    if (folder := folders.get(MODEL_VARIABLE)) and not folder.is_file():  # a file is one GGUF
        _raise_or_report(check_as_launched(folder, order.recipe, order.argv, len(order.nodes)), report)
        if order.recipe.device == "gpu":
            release_pages(folder)  # verifying has just filled the page cache, which competes with the GPU
    if order.recipe.device == "gpu":
        _raise_or_report(warm_up(order.recipe.warmup, env), report)
        if folder and folder.is_dir() and not order.recipe.image:
            offline = {"HF_HUB_OFFLINE": "1"} if needs_only_our_downloads(order) else {}  # for a drafter
            _raise_or_report(precompile(order.argv, folder, {**env, **offline}, report), report)
    return folders, commit


def _raise_or_report(findings: Sequence[Finding], report: Notify) -> None:
    if has_errors(findings):
        raise Refusal(*findings)
    for finding in findings:
        report(finding)


# Earlier names.
Report = Notify
