"""Which of a commit's files are wanted: all that are not excluded, or only the shards of some tensors."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from sparkserve.base.findings import refuse
from sparkserve.weights.files import name_some
from sparkserve.weights.headers import INDEX_NAME, CheckpointError, read_index, shards_of
from sparkserve.weights.manifest import Manifest
from sparkserve.weights.source import Weights

_DESCRIPTION = ("config.json", INDEX_NAME)
_FIX = "Check the drafter's `repo`, `revision`, `tensors` and `exclude` in the recipe."


def description_of(manifest: Manifest) -> Manifest:
    """The small files that a part needs first, as the index chooses the rest."""
    return _only(manifest, _DESCRIPTION)


def wanted_files(manifest: Manifest, weights: Weights, snapshot: Path) -> Manifest:
    """Raises `Refusal` for a part that the snapshot's index does not give."""
    kept = manifest.without(weights.exclude)
    if not weights.tensors:
        return kept
    try:
        shards = shards_of(read_index(snapshot) or {}, weights.tensors)
    except CheckpointError as problem:
        raise refuse("checkpoint-damaged", str(problem), _FIX) from None
    if not shards:
        message = f"{manifest.repo} has no tensor in its index whose name begins with {weights.tensors!r}"
        raise refuse("no-weights", message, _FIX)
    return _only(kept, (*_DESCRIPTION, *shards))


def _only(manifest: Manifest, names: Collection[str]) -> Manifest:
    files = tuple(entry for entry in manifest.files if entry.path in names)
    if absent := set(names) - {entry.path for entry in files}:
        raise refuse("no-weights", f"{manifest.repo} lacks {name_some(absent)} at {manifest.commit}", _FIX)
    return replace(manifest, files=files)
