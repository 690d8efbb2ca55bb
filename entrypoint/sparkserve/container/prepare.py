"""The work between an accepted plan and the first boot: weights, their checks and the kernel warm-up."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from sparkserve.container.order import Order
from sparkserve.container.warmup import warm_up
from sparkserve.container.weights.ensure import cached_snapshot, ensure_weights
from sparkserve.container.weights.pagecache import release_pages
from sparkserve.container.weights.preflight import check_checkpoint
from sparkserve.container.weights.source import Weights
from sparkserve.plan import recipe as recipes
from sparkserve.plan.findings import Finding, Refusal, has_errors
from sparkserve.plan.flags.table import locked_table
from sparkserve.plan.launch import flag_value
from sparkserve.plan.mods import known_mods
from sparkserve.plan.pitfalls import provided

Report = Callable[[str | Finding], None]


def _source(weights: recipes.Weights, revision: str | None = None) -> Weights:
    size = round(weights.size_gb * 1e9) if weights.size_gb else None
    return Weights(weights.repo, revision or weights.revision, size, tuple(weights.exclude))


def weights_of(recipe: recipes.Recipe, argv: Sequence[str] = ()) -> list[Weights]:
    """What must be downloaded. A planned `argv` may name a local folder or another revision for the model."""
    local = (argv[2] if argv else recipe.model.repo).startswith("/")
    wanted = [] if local else [_source(recipe.model, flag_value(argv, "--revision"))]
    if recipe.drafter and not recipe.drafter.repo.startswith("/"):
        wanted.append(_source(recipe.drafter))
    return wanted


def needs_only_our_downloads(order: Order) -> bool:
    """False when a flag names a repository that the recipe does not, which vLLM must then fetch itself."""
    named = [flag_value(order.argv, flag) for flag in ("--tokenizer", "--hf-config-path", "--spec-model")]
    named.append(str(_json_flag(order.argv, "--speculative-config").get("model") or ""))
    ours = {weights.repo for weights in weights_of(order.recipe, order.argv)}
    return "--lora-modules" not in order.argv and all(
        name in ours or name[0] == "/" for name in named if name
    )


def pinned(order: Order, env: Mapping[str, str]) -> list[str]:
    """The command, with each unpinned model held to the commit that its first download recorded.

    Before that download nothing is recorded, and vLLM finds the same commit under the cache's `refs/`.
    """
    argv = list(order.argv)
    for weights in weights_of(order.recipe, argv):
        if (snapshot := cached_snapshot(weights, env)) is None or snapshot.commit == weights.revision:
            continue
        if weights.repo == argv[2]:
            _set_value(argv, "--revision", snapshot.commit)
        elif (speculation := _json_flag(argv, "--speculative-config")).get("model") == weights.repo:
            _set_value(argv, "--speculative-config", json.dumps(speculation | {"revision": snapshot.commit}))
    return argv


def prepare(order: Order, env: Mapping[str, str], report: Report) -> tuple[Path, str | None]:
    """Returns the model's folder, and its commit if it came from the Hub."""
    folder, commit = Path(order.argv[2]), None
    for weights in weights_of(order.recipe, order.argv):
        snapshot = ensure_weights(weights, env, report=report)
        _raise_or_report(snapshot.findings, report)
        if weights.repo == order.argv[2]:
            folder, commit = snapshot.folder, snapshot.commit
        else:
            _raise_or_report(check_checkpoint(snapshot.folder), report)
    _raise_or_report(_check(order, folder), report)
    if order.recipe.device == "gpu":
        release_pages(folder)  # verifying has just filled the page cache, which competes with the GPU
        _raise_or_report(warm_up(order.recipe.warmup, env), report)
    return folder, commit


def _check(order: Order, folder: Path) -> list[Finding]:
    mods = [known_mods()[name] for name in order.recipe.mods]
    quantization = locked_table().spellings["--quantization"]
    return check_checkpoint(
        folder,
        quantizations=[*quantization.names, *provided(mods, quantization.name)],
        quantization=flag_value(order.argv, quantization.name),
        hf_overrides=_json_flag(order.argv, "--hf-overrides"),
        budget=_budget(order),
        mods=mods,
    )


def _budget(order: Order) -> int | None:
    """The bytes of checkpoint that the nodes can take: their memory share, plus what mods leave on disk."""
    share = flag_value(order.argv, "--gpu-memory-utilization")
    if order.recipe.device == "cpu" or share is None:
        return None
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    on_disk = sum(gb for mod, gb in order.recipe.model.on_disk_gb.items() if mod in order.recipe.mods)
    return round(float(share) * memory * len(order.nodes) + on_disk * 1e9)


def _json_flag(argv: Sequence[str], name: str) -> dict[str, object]:
    text = flag_value(argv, name) or ""
    return dict(json.loads(text)) if text.lstrip().startswith("{") else {}


def _set_value(argv: list[str], name: str, value: str) -> None:
    if name in argv:
        argv[argv.index(name) + 1] = value
    else:
        argv += [name, value]


def _raise_or_report(findings: Sequence[Finding], report: Report) -> None:
    if has_errors(findings):
        raise Refusal(*findings)
    for finding in findings:
        report(finding)
