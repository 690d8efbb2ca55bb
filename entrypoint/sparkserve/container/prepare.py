"""The work between an accepted plan and the first boot: weights, their checks and the kernel warm-up."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from sparkserve.container import user
from sparkserve.container.order import Order
from sparkserve.container.other_image import EUGRS_HF_HOME
from sparkserve.container.precompile import precompile
from sparkserve.container.warmup import warm_up
from sparkserve.container.weights.ensure import cached_snapshot, ensure_weights
from sparkserve.container.weights.pagecache import release_pages
from sparkserve.container.weights.preflight import check_checkpoint
from sparkserve.container.weights.source import Weights
from sparkserve.plan import recipe as recipes
from sparkserve.plan.findings import Finding, Refusal, has_errors
from sparkserve.plan.flags.table import locked_table
from sparkserve.plan.launch import flag_value, with_flag
from sparkserve.plan.mods import known_mods
from sparkserve.plan.pitfalls import provided

_MODEL, _DRAFTER = "SPARKSERVE_WEIGHTS", "SPARKSERVE_DRAFTER_WEIGHTS"
_REPOSITORY_FLAGS = ("--tokenizer", "--hf-config-path", "--spec-model")

Report = Callable[[str | Finding], None]


def _source(weights: recipes.Weights, revision: str | None = None) -> Weights:
    size = round(weights.size_gb * 1e9) if weights.size_gb else None
    return Weights(weights.repo, revision or weights.revision, size, tuple(weights.exclude))


def weights_of(recipe: recipes.Recipe, argv: Sequence[str] = ()) -> list[Weights]:
    """What must be downloaded. A planned `argv` may name a local folder or another revision for the model."""
    local = (argv[2] if argv else recipe.model.repo).startswith("/")
    wanted = (
        [] if local or not recipe.model.download else [_source(recipe.model, flag_value(argv, "--revision"))]
    )
    if recipe.drafter and recipe.drafter.download and not recipe.drafter.repo.startswith("/"):
        wanted.append(_source(recipe.drafter))
    return wanted


def needs_only_our_downloads(order: Order) -> bool:
    """False when a flag names a repository that the recipe does not, which vLLM must then fetch itself."""
    named = [order.argv[2], *(flag_value(order.argv, flag) for flag in _REPOSITORY_FLAGS)]
    draft = str(_json_flag(order.argv, "--speculative-config").get("model") or "")
    named.append(draft if "/" in draft else None)  # `ngram` and `mtp` are methods
    ours = {weights.repo for weights in weights_of(order.recipe, order.argv)}
    return "--lora-modules" not in order.argv and all(
        name in ours or name[0] == "/" for name in named if name
    )


def pinned(order: Order, env: Mapping[str, str]) -> list[str]:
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
        elif (speculation := _json_flag(argv, "--speculative-config")).get("model") == weights.repo:
            argv = with_flag(
                argv, "--speculative-config", json.dumps(speculation | {"revision": snapshot.commit})
            )
    return argv


def prepare(order: Order, env: Mapping[str, str], report: Report) -> tuple[dict[str, Path], str | None]:
    """Returns the weights' folders by the variables that name them, and the model's commit if it is known."""
    model, commit, folders = order.argv[2], None, {}
    if model.startswith("/"):
        folders[_MODEL] = Path(model.replace(EUGRS_HF_HOME, str(user.HF_HOME), user.in_our_container()))
    for weights in weights_of(order.recipe, order.argv):
        snapshot = ensure_weights(weights, env, report=report)
        _raise_or_report(snapshot.findings, report)
        if weights.repo == model:
            folders[_MODEL], commit = snapshot.folder, snapshot.commit
        else:
            folders[_DRAFTER] = snapshot.folder
            _raise_or_report(check_checkpoint(snapshot.folder), report)
    if (folder := folders.get(_MODEL)) and not folder.is_file():  # a file is one GGUF
        _raise_or_report(_check(order, folder), report)
        if order.recipe.device == "gpu":
            release_pages(folder)  # verifying has just filled the page cache, which competes with the GPU
    if order.recipe.device == "gpu":
        _raise_or_report(warm_up(order.recipe.warmup, env), report)
        if folder and folder.is_dir() and not order.recipe.image:
            _raise_or_report(precompile(order.argv, folder, env, report), report)
    return folders, commit


def _check(order: Order, folder: Path) -> list[Finding]:
    mods = [known_mods()[name] for name in order.recipe.mods]
    quantization = locked_table().spellings["--quantization"]
    known = [*quantization.names, *provided(mods, quantization.name)]
    return check_checkpoint(
        folder,
        quantizations=None if order.recipe.needs_container else known,
        quantization=flag_value(order.argv, quantization.name),
        hf_overrides=_json_flag(order.argv, "--hf-overrides"),
        budget=memory_budget(order.recipe, order.argv, len(order.nodes)),
        mods=mods,
    )


def memory_budget(recipe: recipes.Recipe, argv: Sequence[str], nodes: int) -> int | None:
    """The bytes of checkpoint that the nodes can take: their memory share, plus what mods leave on disk."""
    share = flag_value(argv, "--gpu-memory-utilization")
    # A patched vLLM may keep Engram tables on disk in its own way.
    unknown = recipe.needs_container and (nodes > 1 or "--engram-config" in argv)
    if recipe.device == "cpu" or share is None or unknown:
        return None
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    on_disk = sum(gb for mod, gb in recipe.model.on_disk_gb.items() if mod in recipe.mods)
    return round(float(share) * memory * nodes + on_disk * 1e9)


def _json_flag(argv: Sequence[str], name: str) -> dict[str, object]:
    text = flag_value(argv, name) or ""
    return dict(json.loads(text)) if text.lstrip().startswith("{") else {}


def _raise_or_report(findings: Sequence[Finding], report: Report) -> None:
    if has_errors(findings):
        raise Refusal(*findings)
    for finding in findings:
        report(finding)
