"""Checks of a checkpoint folder that take a moment here and would otherwise fail deep into a boot."""

import os
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from sparkserve.base.console import format_size
from sparkserve.base.findings import Finding, error, warning
from sparkserve.base.paths import project_root
from sparkserve.recipes.mods import Mod
from sparkserve.weights.files import (
    CONFIG_NAMES,
    absent_shards,
    is_document,
    is_weight,
    name_some,
)
from sparkserve.weights.headers import (
    INDEX_NAME,
    CheckpointError,
    TensorInfo,
    read_header,
    read_index,
    read_json,
)
from sparkserve.weights.quantization import check_quantization

_FETCH_AGAIN = "Run `sparkserve download RECIPE`, or for a MODEL_PATH folder copy the file again."


def check_checkpoint(
    folder: Path,
    *,
    quantizations: Collection[str] | None = None,
    quantization: str | None = None,
    hf_overrides: Mapping[str, Any] | None = None,
    budget: int | None = None,
    mods: Iterable[Mod] = (),
    part: str = "",
) -> list[Finding]:
    """Find what would keep vLLM from loading the checkpoint. Of the weights it reads headers only.

    `quantizations` are the methods that the engine and its mods know, and `quantization` is the value of
    `--quantization`. `budget` is the memory, in bytes over all nodes, that vLLM may use, plus whatever a
    mod keeps on disk. With `part`, only the tensors whose names begin so must be there.
    """
    if unusable := _folder_problem(folder):
        return [unusable]
    names = sorted(os.listdir(folder))
    tensors, damage = _read_shards(folder, names, part)
    findings = [*_dangling_links(folder, names), *damage]
    try:
        config = read_json(folder / next(name for name in CONFIG_NAMES if name in names))
        findings += check_quantization(folder, config, quantizations, quantization, hf_overrides or {})
    except CheckpointError as problem:
        findings.append(_damaged(problem))
    if budget is not None:
        findings += _fit(folder, tensors, budget)
    # A mod would only trip over the same damage.
    if not any(finding.code == "checkpoint-damaged" for finding in findings):
        findings += [finding for mod in mods for finding in _mod_findings(mod, folder)]
    return list(dict.fromkeys(findings))


def _folder_problem(folder: Path) -> Finding | None:
    fix = "Set MODEL_PATH to the folder that holds config.json and the weights."
    if not os.path.isdir(folder):
        state = "is not a folder" if os.path.exists(folder) else "does not exist"
        return error("checkpoint-missing", f"{folder} {state}", fix)
    if not os.access(folder, os.R_OK | os.X_OK):
        return error(
            "checkpoint-missing", f"{folder} may not be read by this user", "Correct its permissions."
        )
    if any(os.path.lexists(folder / name) for name in CONFIG_NAMES):
        return None
    if inner := sorted([*folder.glob("*/config.json"), *folder.glob("snapshots/*/config.json")]):
        fix = f"Did you mean MODEL_PATH={inner[0].parent}?"
    return error("checkpoint-missing", f"{folder} has no config.json", fix)


def _damaged(problem: CheckpointError) -> Finding:
    fix = _FETCH_AGAIN
    if problem.path.is_symlink() and not problem.path.exists():
        fix += (
            " A container cannot follow a link that leaves the mounted folder; `cp -rL` copies without links."
        )
    return error("checkpoint-damaged", str(problem), fix)


def _dangling_links(folder: Path, names: Iterable[str]) -> list[Finding]:
    links = [folder / name for name in names if not is_document(name) and not os.path.exists(folder / name)]
    return [_damaged(CheckpointError.unreadable(link, FileNotFoundError())) for link in links]


def _read_shards(
    folder: Path, names: Collection[str], part: str
) -> tuple[dict[str, TensorInfo], list[Finding]]:
    try:
        index = {name: shard for name, shard in (read_index(folder) or {}).items() if name.startswith(part)}
    except CheckpointError as problem:
        return {}, [_damaged(problem)]
    present = [name for name in names if name.endswith(".safetensors")]
    shards = sorted(set(index.values())) if index else [*present, *absent_shards(present)]
    if not shards and not any(map(is_weight, names)):
        return {}, [error("checkpoint-damaged", f"{folder} holds no weight files", _FETCH_AGAIN)]

    findings = []
    if absent := [name for name in shards if not os.path.lexists(folder / name)]:
        message = f"{folder} lacks {len(absent)} of its {len(shards)} shards: {name_some(absent)}"
        findings.append(error("checkpoint-damaged", message, _FETCH_AGAIN))
    tensors: dict[str, TensorInfo] = {}
    for name in sorted(set(shards) - set(absent)):
        try:
            tensors |= read_header(folder / name)
        except CheckpointError as problem:
            findings.append(_damaged(problem))
    if index and not findings and (unfound := index.keys() - tensors.keys()):
        message = f"{folder / INDEX_NAME} names tensors that no shard holds: {name_some(unfound)}"
        findings.append(warning("index-stale", message, "Check that all the files come from one revision."))
    return tensors, findings


def _fit(folder: Path, tensors: Mapping[str, TensorInfo], budget: int) -> list[Finding]:
    # A Mistral checkpoint may hold its weights twice; vLLM then loads only the consolidated files.
    consolidated = {name: info for name, info in tensors.items() if info.path.name.startswith("consolidated")}
    size = sum(info.size for info in (consolidated or tensors).values())
    if size <= budget:
        return []
    return [
        error(
            "weights-too-large",
            f"The weights in {folder} take {format_size(size)}, "
            f"but the engine may use only {format_size(budget)}",
            "Raise GPU_MEMORY_UTILIZATION, use more nodes, or choose a smaller quantization of the model.",
        )
    ]


def _mod_findings(mod: Mod, folder: Path) -> list[Finding]:
    if mod.checkpoint_check is None:
        return []
    # The mods are installed only where vLLM is. The host finds them among the project's files.
    if find_spec("sparkserve_mods") is None:
        sys.path.append(str(project_root() / "mods"))
    check: Callable[[Path], list[str]] = resolve_name(mod.checkpoint_check)
    try:
        problems = check(folder)
    except CheckpointError as problem:
        return [_damaged(problem)]
    fix = f"Use the checkpoint that the recipe names, or take `{mod.name}` out of the recipe's mods."
    return [
        error("mod-checkpoint", f"The mod {mod.name} cannot load {folder}: {text}", fix) for text in problems
    ]
