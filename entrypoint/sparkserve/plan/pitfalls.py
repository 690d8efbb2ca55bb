"""Flags that vLLM's parser accepts and that fail much later."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from sparkserve.base.entries import Entry, clip
from sparkserve.base.findings import Finding, error, warning
from sparkserve.base.paths import shipped
from sparkserve.flags.advice import FORK_ONLY, for_key, for_value, suggest
from sparkserve.flags.json_values import NEEDS_OBJECT, false_as_text, ignored_keys, missing_keys, wrong_keys
from sparkserve.flags.named_files import FILE_FLAGS, named_paths
from sparkserve.flags.table import FlagTable
from sparkserve.flags.words import Argument, FlagSource
from sparkserve.plan.arguments import Arguments
from sparkserve.plan.container_options import Volume
from sparkserve.plan.sizes import KVARN, NVFP4, PACKED_CACHES
from sparkserve.recipes.locations import check_model_folder
from sparkserve.recipes.mods import Mod, known_mods

_MOST = 10
"""Findings of one kind for one flag."""
_DEEPSEEK_V4 = r"deepseek.?v4"
_MINIMAX_M3 = r"minimax.?m3"
_BESIDE = re.compile(r"\w[\w./-]*\.(jinja2?|py)")
_CONTAINERS_OWN = ("/cache/", "/state/", "/opt/sparkserve/", "/opt/venv/", "/root/.cache/huggingface/")
_READ_PATHS = ("VLLM_LOGGING_CONFIG_PATH", "VLLM_TUNED_CONFIG_FOLDER", "TIKTOKEN_ENCODINGS_BASE")
_CACHE_VARIABLE = re.compile(r"VLLM_CACHE_ROOT|FLASHINFER_WORKSPACE_BASE|CUDA_CACHE_PATH|\w+_CACHE_DIR")
_PACKED_MOD, _PACKED_M3_MOD, _PACKED_BACKEND = "packed-kv", "minimax-m3-packed-kv", "PACKED_KV"
_PACKED_M3 = (
    f"Or run minimax-m3-nvfp4-2x or minimax-m3-kvarn-2x, whose mods add it ({shipped('docs/kv-caches.md')})."
)


@dataclass(frozen=True)
class Pitfall:
    flag: str
    value: str
    """A pattern that the whole value matches."""
    reason: str
    fix: str
    model: str = ""
    """A pattern found in the model's name or its parsers'."""
    key: str | None = None
    """Look at this key of the flag's JSON."""
    mended_by: str | None = None
    """A mod with which it works."""


# The first match for a flag is reported.
PITFALLS = (
    Pitfall(
        "--kv-cache-dtype",
        r"(?!fp8|auto).*",
        "DeepSeek V4 takes only an fp8 cache on a Spark",
        "Use fp8.",
        _DEEPSEEK_V4,
    ),
    Pitfall("--kv-cache-dtype", "nvfp4_ds_mla", "only forks accept it on a Spark", "Use fp8."),
    Pitfall(
        "--kv-cache-dtype",
        r"nvfp4.*|turboquant.*|kvarn.*",
        "stock vLLM lacks this cache for MiniMax-M3 on a Spark",
        f"Use fp8_e4m3. {_PACKED_M3}",
        _MINIMAX_M3,
        mended_by=_PACKED_M3_MOD,
    ),
    Pitfall(
        "--kv-cache-dtype",
        r"kvarn.*",
        "stock vLLM lacks the KVarN cache",
        f"Use fp8_e4m3, or add {_PACKED_MOD} to the recipe's `mods` ({shipped('docs/kv-caches.md')}).",
        mended_by=_PACKED_MOD,
    ),
    Pitfall(
        "--attention-config",
        r"nvfp4|kvarn.*",
        "stock vLLM lacks this indexer cache on a Spark",
        f"Set indexer_kv_dtype to fp8. {_PACKED_M3}",
        key="indexer_kv_dtype",
        mended_by=_PACKED_M3_MOD,
    ),
    Pitfall(
        "--moe-backend",
        "flashinfer_b12x",
        "it raises for this model's MXFP4 experts",
        "Use b12x for the native weights, or remove the flag, as our DeepSeek V4 recipes do.",
        f"{_DEEPSEEK_V4}|gpt.?oss|mxfp4",
    ),
    Pitfall(
        "--attention-backend",
        "b12x_mla_sparse",
        "that backend exists only in forks",
        "Remove the flag. DeepSeek V4 picks FLASHINFER_MLA_SPARSE_DSV4 by itself.",
    ),
    Pitfall(
        "--attention-backend", "b12x", "it lacks gpt-oss's head size of 64", "Use TRITON_ATTN.", "gpt.?oss"
    ),
    Pitfall(
        "--distributed-executor-backend",
        "ray",
        "Ray is not in the image",
        "Remove the flag. Several nodes run on vLLM's own executor.",
    ),
)

# With one of these, a plugin may add names that no table can list.
_PLUGIN_FLAGS = {
    "--tool-call-parser": "--tool-parser-plugin",
    "--reasoning-parser": "--reasoning-parser-plugin",
}


def check_pitfalls(arguments: Arguments, mods: Sequence[Mod]) -> Iterator[Finding]:
    report = error if arguments.table.exact else warning
    model, mod_names = _model_words(arguments), {mod.name for mod in mods}
    pitfalls = [known for known in PITFALLS if known.mended_by not in mod_names]
    for name, argument in arguments.flags.items():
        value = arguments.value(name)
        pitfall = next(
            (known for known in pitfalls if known.flag == name and _applies(known, value, model)), None
        )
        if pitfall and _may_be_ours(arguments):
            message = f"{argument} fails in vLLM {arguments.table.vllm}: {pitfall.reason} ({argument.origin})"
            yield report("fails-on-spark", message, pitfall.fix)
        elif _PLUGIN_FLAGS.get(name) not in arguments.flags:
            for code, reason, fix in islice(_unknown_names(argument, value, mods, arguments.table), _MOST):
                yield report(code, f"{argument} {reason} ({argument.origin})", fix)
        for reason, fix in islice(false_as_text(argument.flag, value), _MOST):
            yield warning("text-for-switch", f"{argument} {reason} ({argument.origin})", fix)
        for reason, fix in islice(ignored_keys(argument.flag, value), _MOST):
            yield warning("unknown-json-key", f"{argument} {reason} ({argument.origin})", fix)
    for reason, fix in (*_bad_pairs(arguments), *_bad_packed_cache(arguments, mod_names)):
        yield report("flag-conflict", reason, fix)
    yield from _missing_files(arguments)


def is_deepseek_v4(arguments: Arguments) -> bool:
    return re.search(_DEEPSEEK_V4, _model_words(arguments), re.IGNORECASE) is not None


def _model_words(arguments: Arguments) -> str:
    """The model's name and its parsers', which tell its family."""
    parsers = [arguments.value(name) for name in ("--tokenizer-mode", *_PLUGIN_FLAGS)]
    return " ".join(map(str, [arguments.loaded.recipe.model.repo, *parsers]))


def _may_be_ours(arguments: Arguments) -> bool:
    """Whether the locked vLLM, whose pitfalls these are, may run it. A local tag can fall back to ours."""
    image = arguments.loaded.recipe.image
    return image is None or (arguments.table.locked and image.is_local_tag)


def _missing_files(arguments: Arguments) -> Iterator[Finding]:
    """Warn of a file that a foreign recipe names, and that its skipped mods may have supplied."""
    if arguments.loaded.recipe.needs_container or not arguments.loaded.foreign:
        return
    for name in ("--chat-template", *_PLUGIN_FLAGS.values()):
        file = arguments.value(name)
        if (
            isinstance(file, str)
            and _BESIDE.fullmatch(file)
            and arguments.flags[name].source is FlagSource.RECIPE
            and not os.path.isfile(arguments.folder / file)
        ):
            argument = arguments.flags[name]
            message = f"{argument} ({argument.origin}) names a file that is not in {arguments.folder}"
            yield warning("missing-file", message, "Copy it there, or remove the flag.")


def check_paths(
    arguments: Arguments, model_path: str | None, volumes: Sequence[Volume], *, contained: bool = False
) -> Iterator[Finding]:
    """Refuse each named path that neither this machine nor a mount has, unless an image or a mod may.

    `contained` says that vLLM may run in a container which is yet to be made.
    """
    loaded = arguments.loaded
    more_mounts = contained and any(arguments.folder.glob("compose.override.y*ml"))

    def on_host(path: str) -> Path | None:
        """None where the host cannot look: in a Docker volume, or in a folder of the container's own."""
        for volume in (*volumes, Volume(str(arguments.folder.absolute()), "/project")):
            if volume.holds(path):
                found = Path(volume.source, os.path.relpath(path, volume.target))
                return found if found.is_absolute() else None
        return None if path.startswith(_CONTAINERS_OWN) else arguments.folder / path

    if model_path:
        yield from check_model_folder(Path(model_path), f"MODEL_PATH={clip(model_path)}", "MODEL_PATH=")
    if loaded.recipe.needs_container:
        return
    repo = loaded.recipe.model.repo
    if not model_path and repo.startswith("/") and not more_mounts and (folder := on_host(repo)):
        named = f"{clip(repo)} ({loaded.document.where('model', 'repo')})"
        yield from check_model_folder(folder, named, "model: " if loaded.foreign else "repo: ")
    for argument in arguments.flags.values():
        of_skipped_mod = loaded.foreign and argument.source is FlagSource.RECIPE
        for path in named_paths(argument):
            if (of_skipped_mod and _BESIDE.fullmatch(path)) or not (found := on_host(path)):
                continue
            named = f"{argument} ({argument.origin}) names {clip(str(found))}"
            if not os.path.exists(found):
                fix = f"Correct the path. A relative one starts in {arguments.folder}; mount others with -v."
                fix = (
                    "Write the full path: no ~ or $ is expanded there."
                    if path.startswith(("~", "$"))
                    else fix
                )
                yield (warning if more_mounts else error)(
                    "missing-file", f"{named}, which does not exist", fix
                )
            elif argument.name in FILE_FLAGS:
                if found.is_dir():
                    yield error("missing-file", f"{named}, which is a folder", "Name the file in it.")
            elif contained and not more_mounts and not _is_mounted(path, model_path or repo, volumes):
                full = os.path.abspath(found)
                fix = f"Name it by its full path and pass -v {full}:{full}:ro, or use --native."
                yield warning("unmounted-path", f"{named}, which a container does not see", fix)


def check_variable_paths(
    entries: Iterable[Entry], volumes: Sequence[Volume], *, contained: bool
) -> Iterator[Finding]:
    """Warn of each of the user's variables that names a path which the engine will not find, or not keep."""
    for entry in entries:
        path, is_cache = entry.value.strip(), bool(_CACHE_VARIABLE.fullmatch(entry.name))
        if not (is_cache or entry.name in _READ_PATHS) or not path.startswith("/"):
            continue
        if path.startswith((*_CONTAINERS_OWN, "/project/")) or any(each.holds(path) for each in volumes):
            continue
        if not (is_cache or os.path.exists(path)):
            yield warning("missing-file", f"{entry} does not exist here", "Correct it, or mount it with -v.")
        elif contained:
            other = "remove it: the compile caches are kept already" if is_cache else "use --native"
            message = f"{entry} names a path that a container does not see"
            yield warning("unmounted-path", message, f"Pass -v {clip(path)}:{clip(path)}, or {other}.")


def _is_mounted(path: str, model: str, volumes: Sequence[Volume]) -> bool:
    with_model = model.startswith("/") and Path(path).is_relative_to(model)
    return with_model or any(volume.holds(path) for volume in volumes)


def _applies(pitfall: Pitfall, value: Any, model: str) -> bool:
    if pitfall.key is not None:
        value = value.get(pitfall.key) if isinstance(value, dict) else None
    return (
        isinstance(value, str)
        and re.fullmatch(pitfall.value, value, re.IGNORECASE) is not None
        and re.search(pitfall.model, model, re.IGNORECASE) is not None
    )


def provided(mods: Sequence[Mod], flag: str) -> list[str]:
    return [name for mod in mods for name in mod.provides.get(flag[2:], ())]


def _unknown_names(
    argument: Argument, value: Any, mods: Sequence[Mod], table: FlagTable
) -> Iterator[tuple[str, str, str]]:
    flag = argument.flag
    if isinstance(value, Mapping):
        moe = table.spellings.get("--moe-backend")
        backends = [*moe.names, *provided(mods, moe.name)] if moe and moe.names else []
        for reason, fix in wrong_keys(flag, value, provided(mods, flag.name), backends):
            yield "bad-json-value", reason, fix
    if flag.names and isinstance(value, str):
        known = [*flag.names, *provided(mods, flag.name)]
        if value.lower() in {name.lower() for name in known} and (value in known or flag.name in _ANY_CASE):
            return
        suppliers = [mod.name for mod in known_mods().values() if value in provided([mod], flag.name)]
        fix = (
            f"Add {suppliers[0]} to the recipe's `mods`."
            if suppliers
            else for_value(flag.name, value) or suggest(value, known)
        )
        yield "bad-choice", "names nothing that vLLM knows", fix
    elif flag.later_keys and isinstance(value, Mapping):
        for key in sorted(key for key in value if key.replace("-", "_") not in flag.later_keys):
            fix = FORK_ONLY[key] if table.exact and key in FORK_ONLY else for_key(key, flag.later_keys)
            yield "unknown-json-key", f"has the unknown key {key!r}", fix
    elif ((flag.later_keys or flag.name in NEEDS_OBJECT) and not isinstance(value, Mapping | None)) or (
        flag.type == "json-or-text" and isinstance(value, str) and value.lstrip().startswith("{")
    ):
        yield "bad-json", "is not a JSON object", """Write it like '{"key": "value"}'."""


_SPECULATION = {"--spec-method": "method", "--spec-model": "model", "--spec-tokens": "num_speculative_tokens"}
_ANY_CASE = ("--attention-backend", "--load-format", "--tokenizer-mode")


def _bad_pairs(arguments: Arguments) -> Iterator[tuple[str, str]]:
    value = arguments.value
    for flag, needed in (
        ("--enable-auto-tool-choice", "--tool-call-parser"),
        ("--enable-log-outputs", "--enable-log-requests"),
    ):
        if value(flag) and not value(needed):
            yield (
                f"{flag} needs {needed} ({arguments.flags[flag].origin})",
                f"Add {needed}, or remove {flag}.",
            )
    seqs, tokens = value("--max-num-seqs"), value("--max-num-batched-tokens")
    if isinstance(seqs, int) and isinstance(tokens, int) and 0 < tokens < seqs:
        reason = f"--max-num-batched-tokens {tokens} is less than --max-num-seqs {seqs}"
        yield reason, f"Write MAX_NUM_BATCHED_TOKENS={seqs}"
    if not _may_be_ours(arguments):
        return
    argument, speculation = arguments.flags.get("--speculative-config"), value("--speculative-config")
    if argument and isinstance(speculation, Mapping) and speculation.keys() <= {*argument.flag.later_keys}:
        short = {key: value(flag) for flag, key in _SPECULATION.items() if flag in arguments.flags}
        for reason, fix in missing_keys({**speculation, **short}):
            yield f"{argument} {reason} ({argument.origin})", fix
    if str(value("--attention-backend")).lower() == "b12x" and str(value("--kv-cache-dtype")).startswith(
        "nvfp4"
    ):
        yield "--attention-backend b12x cannot read an nvfp4 cache", "Use --kv-cache-dtype fp8."
    if value("--moe-backend") == "b12x" and value("--enable-expert-parallel"):
        yield "--moe-backend b12x has no expert parallelism", "Remove --enable-expert-parallel."


def _bad_packed_cache(arguments: Arguments, mods: set[str]) -> Iterator[tuple[str, str]]:
    """The packed caches, their attention back end and MiniMax-M3's nvfp4 indexer go together."""
    if _PACKED_MOD not in mods:
        return
    cache, attention = arguments.value("--kv-cache-dtype") or "auto", arguments.value("--attention-config")
    attention = attention if isinstance(attention, Mapping) else {}
    backend = str(arguments.value("--attention-backend") or attention.get("backend")).upper()
    index = attention.get("indexer_kv_dtype", "auto")
    if backend == _PACKED_BACKEND and cache not in PACKED_CACHES:
        fix = f"Set --kv-cache-dtype to {' or '.join(PACKED_CACHES)}, or use another --attention-backend."
        yield f"--attention-backend {backend} cannot read a cache in {clip(str(cache))}", fix
    elif backend != _PACKED_BACKEND and (cache == KVARN or (cache == NVFP4 and _PACKED_M3_MOD in mods)):
        yield (
            f"--kv-cache-dtype {cache} needs its own attention",
            f"Set --attention-backend {_PACKED_BACKEND}.",
        )
    elif _PACKED_M3_MOD in mods and (cache in PACKED_CACHES) != (index == NVFP4):
        fix = f"Set indexer_kv_dtype to {NVFP4 if cache in PACKED_CACHES else 'fp8'} in --attention-config."
        yield f"a cache in {clip(str(cache))} cannot have an indexer in {clip(str(index))}", fix


# Earlier names.
def advise(finding: Finding) -> Finding:
    """Give a caller's own finding the advice on forks that the planner's findings are made with."""
    if finding.level == "error" and finding.code in ("unknown-flag", "unknown-json-key"):
        for word, fix in FORK_ONLY.items():
            if (word if word.startswith("--") else repr(word)) in finding.message:
                return replace(finding, fix=fix)
    return finding
