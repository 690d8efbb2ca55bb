"""The keys of a foreign file: which it may have, their types, its `include`, and what we do not run."""

import os
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from sparkserve.base.entries import clip
from sparkserve.base.files import read_text
from sparkserve.base.findings import Finding, Refusal, error, nearest, refuse, warning
from sparkserve.base.paths import shipped
from sparkserve.base.yamlfile import Document, load_yaml
from sparkserve.recipes.as_typed import as_typed
from sparkserve.recipes.foreign.command import other_engine
from sparkserve.recipes.sources.store import find_in_source, split_reference

MAX_INCLUDES = 8

_MARKS = {"recipe_version", "sparkrun_version", "container", "command", "defaults", "runtime", "include"}
_VLLM_RUNTIMES = ("vllm", "vllm-distributed", "vllm-ray", "eugr-vllm")
# Notes for people, and matters that sparkserve settles in its own way.
_NOTES = (
    *("min_sparkrun_version", "runtime_version", "benchmark", "runtime_cache", "scheduler", "capabilities"),
    *("unsupported_capabilities", "stop_after_post", "include", "builder", "maintainer"),
)
_NOT_FOLLOWED = {
    "executor": "compose.yaml defines the container.",
    "executor_config": "Use -v for mounts, and compose.override.yaml for other container settings.",
    "builder_config": "Build the image first, and name it in `container`.",
    "runtime_config": "Put flags in `command` and variables in `env`.",
    "distribution_config": "The model, its drafter and the image go to every node.",
    "readiness": "A real completion decides; BOOT_TIMEOUT limits the wait.",
    "layout": "List the nodes in rank order with -n or CLUSTER_NODES.",
    "cluster_config": "Use HF_HOME, MODEL_PATH and -v.",
}
_OF_COMPOSE = {
    "volumes": "-v",
    "mounts": "-v",
    "ports": "-p",
    "environment": "Rename it to `env`.",
    "image": "Rename it to `container`.",
    "env_file": "Pass --config FILE, or move its lines to .env.",
    "shm_size": "Set it in compose.override.yaml.",
}
_REFUSED = {
    "pre_exec": ("needs-shell", "runs shell commands before the server", "Move them into a run.sh mod."),
    "post_exec": ("needs-shell", "runs shell commands in the container", "Run them after `run -d` returns."),
    "post_commands": ("host-hook", "runs commands on the host", "Run them yourself after `run -d` returns."),
    "containers": ("bad-recipe", "names an image for each host", "Name one for all in `container`."),
}


def _listed(value: Any) -> Any:
    if isinstance(value, list):
        return [item for item in value if item is not None]
    return [value] if isinstance(value, str) else value


def _mapped(value: Any) -> Any:
    """Read variables as a mapping. Compose's users also write variables as a list of NAME=value."""
    if isinstance(value, list) and all(isinstance(item, str) and "=" in item for item in value):
        return dict(item.split("=", 1) for item in value)
    return value


Texts = Annotated[list[str], BeforeValidator(_listed)]
Values = Annotated[dict[str, Any], BeforeValidator(_mapped)]


class Override(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    when: dict[str, Any]
    defaults: Values = {}
    env: Values = {}
    container: str | None = None


class Keys(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, defer_build=True)

    recipe_version: str | None = None
    sparkrun_version: str | None = None
    name: Any = None
    description: Any = None
    model: str | None = None
    model_revision: str | None = None
    runtime: str | None = None
    container: str | None = None
    pull_image: bool = False
    build_args: Texts = []
    command: str | None = None
    defaults: Values = {}
    env: Values = {}
    mods: Texts = []
    cluster_only: bool = False
    solo_only: bool = False
    mode: str = "auto"
    min_nodes: int = Field(1, ge=1, le=64)
    max_nodes: int | None = Field(None, ge=1)
    metadata: dict[Any, Any] = {}
    overrides: list[Override] = []

    @property
    def is_eugr(self) -> bool:
        return (self.recipe_version or self.sparkrun_version) in ("1", "1.0")

    @property
    def fewest_nodes(self) -> int:
        return max(self.min_nodes, 2 if self.cluster_only or self.mode == "cluster" else 1)

    @property
    def most_nodes(self) -> int | None:
        return 1 if self.solo_only or self.mode == "solo" else self.max_nodes


def is_foreign(data: Mapping[Any, Any]) -> bool:
    bare = isinstance(data.get("model"), str) and not data.keys() & {"args", "settings"}
    return not data.keys() & {"format", "extends"} and (bare or bool(_MARKS & data.keys()))


def with_includes(document: Document, path: Path, depth: int = 0, folder: Path | None = None) -> Document:
    """The file laid over the one that it includes: a sibling, or `@SOURCE/NAME`."""
    if (name := document.data.get("include")) is None:
        return document
    where = document.where("include")
    scoped = split_reference(name) if isinstance(name, str) else None
    if not isinstance(name, str) or ("/" in name and not scoped) or depth >= MAX_INCLUDES:
        raise refuse(
            "bad-include",
            f"cannot include {clip(repr(name), 80)} ({where})",
            f"Name a recipe in the same folder, or @SOURCE/NAME. {MAX_INCLUDES} levels is the limit.",
        )
    candidates = [path.parent / f"{name}{suffix}" for suffix in (".yaml", ".yml", "")]
    source = next(filter(os.path.isfile, candidates), candidates[0])
    try:
        source = find_in_source(*scoped, folder) if scoped else source
    except Refusal as refusal:
        [why] = refusal.findings
        raise refuse(
            "bad-include", f"cannot include {clip(name, 80)} ({where}): {why.message}", why.fix
        ) from None
    base = load_yaml(read_text(source, f"{source.name} (included in {where})"), source.name)
    base = as_typed(base)
    if not isinstance(base.data, dict):
        raise refuse("bad-include", f"{source} is not a recipe ({where})", "Include a recipe file.")
    below = with_includes(base, source, depth + 1, folder).data
    data = _merge(below, document.data, 0)
    if all(isinstance(side.get("overrides"), list) for side in (below, document.data)):
        data["overrides"] = below["overrides"] + document.data["overrides"]
    return replace(document, data=data)


def _merge(below: Mapping[Any, Any], above: Mapping[Any, Any], level: int) -> dict[Any, Any]:
    """Lay one mapping over another.

    Null deletes. `level` is -1 inside `defaults` and `env`, whose entries are replaced whole.
    """
    merged = dict(below)
    for key, value in above.items():
        if value is None:
            merged.pop(key, None)
        elif level >= 0 and isinstance(value, dict) and isinstance(below.get(key), dict):
            merged[key] = _merge(below[key], value, -1 if not level and key in ("defaults", "env") else 1)
        else:
            merged[key] = value
    return merged


def read_keys(document: Document) -> tuple[Keys, list[Finding]]:
    data = {key: value for key, value in document.data.items() if value not in (None, "", [], {})}
    findings = list(_review(data, document))
    try:
        return Keys.model_validate({key: data[key] for key in Keys.model_fields if key in data}), findings
    except ValidationError as invalid:
        for problem in invalid.errors():
            key, where = clip(".".join(map(str, problem["loc"]))), document.where(*problem["loc"])
            fix = f"Correct it; {shipped('docs/moving-from-eugr.md')} lists the keys."
            findings.append(error("bad-recipe", f"{key} ({where}): {problem['msg']}", fix))
        raise Refusal(*findings) from None


def _compose_fix(key: str, value: Any) -> str:
    """What does here what a key of Compose's would: the option to pass, or a sentence."""
    instead = _OF_COMPOSE[key]
    if not instead.startswith("-"):
        return instead
    items = [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]
    options = " ".join(f"{instead} {shlex.quote(item)}" for item in items or ["HOST:CONTAINER"])
    return f"Pass {clip(options, 400)} to `run`" + (
        ", or set MODEL_PATH for a model." if instead == "-v" else "."
    )


def _review(data: Mapping[Any, Any], document: Document) -> Iterator[Finding]:
    for twice in document.duplicates:
        key, lines = clip(".".join(map(str, twice.path))), f"lines {twice.first_line} and {twice.line}"
        message = f"{key} is given twice, and the later one counts ({document.label}, {lines})"
        yield warning("duplicate-key", message, "Delete one of the two.")
    if str(runtime := data.get("runtime", "vllm")) not in (*_VLLM_RUNTIMES, "sglang"):
        yield other_engine(str(runtime), document.where("runtime"))
    for key, value in data.items():
        where = document.where(key)
        if key in _REFUSED and value:
            code, reason, fix = _REFUSED[key]
            yield error(code, f"{key} {reason} ({where})", f"Delete the key. {fix}")
        elif key in _NOT_FOLLOWED and value:
            parts = f" ({clip(', '.join(map(str, value)), 80)})" if isinstance(value, dict) else ""
            yield warning(
                "key-not-followed", f"{key}{parts} has no effect here ({where})", _NOT_FOLLOWED[key]
            )
        elif key in _OF_COMPOSE:
            yield warning("key-not-followed", f"{key} has no effect here ({where})", _compose_fix(key, value))
        elif key not in (known := (*Keys.model_fields, *_NOTES, *_NOT_FOLLOWED, *_REFUSED)):
            guess = nearest(str(key), known, 0.75)
            message = f"{clip(str(key), 80)} is not a key of eugr's or sparkrun's, and is ignored ({where})"
            yield warning("unknown-key", message, f"Did you mean {guess}?" if guess else "Remove it.")
