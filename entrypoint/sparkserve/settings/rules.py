"""The rules for variables, and the engine's environment that follows from them."""

import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from sparkserve.base.entries import INHERITED, Entry, Source
from sparkserve.base.findings import Finding, error, warning
from sparkserve.flags.table import FlagTable
from sparkserve.settings.envfile import written_out
from sparkserve.settings.foreign_names import is_foreign_name
from sparkserve.settings.guesses import (
    as_flag,
    for_unread_variable,
    for_unsuited_value,
    meant_setting,
    suits_variable,
)

ARCH_VARIABLE = "CUTE_DSL_ARCH"
ARCH = "sm_121a"

# The engine or one of its libraries reads these, and takes an empty one as a value.
ENGINE_PREFIXES = (
    *("VLLM_", "CUTE_", "NCCL_", "HF_", "CUDA_", "GLOO_", "TORCH_", "TORCHINDUCTOR_", "PYTORCH_", "TRITON_"),
    *("FLASHINFER_", "TRANSFORMERS_", "HUGGINGFACE_", "DG_", "B12X_", "TILELANG_", "OMP_", "SPARKSERVE_"),
    "SGLANG_",
)
# A shell's other variables describe the host (CUDA_HOME, say), and would be wrong inside a container.
_FORWARDED_PREFIXES = (
    "VLLM_",
    "SGLANG_",
    "NCCL_",
    "GLOO_",
    "CUTE_DSL_ARCH",
    "HF_HUB_",
    "HF_XET_HIGH",
    "HF_ENDPOINT",
)
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy")
# Read on the host, to decide what to mount and where to connect.
_SHELL_ONLY = ("XDG_CACHE_HOME", "SPARKSERVE_HOME", "SPARKSERVE_STATE", "SPARKSERVE_CONFIG")
HOST_VARIABLES = frozenset(("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", *_SHELL_ONLY))
_BUILD_VARIABLES = ("DEMO_ENGINE_IMAGE", "SPARK_ENGINE_IMAGE", "APT_SNAPSHOT", "SPARKSERVE_USER")
_HOST_PREFIXES = ("COMPOSE_", "DOCKER_", "BUILDKIT_", "PIP_", "UV_", *_BUILD_VARIABLES)
_OTHER_READERS = (
    *("LD_", "PYTHON", "NVIDIA_", "UCX_", "RAY_", "OTEL_", "AWS_", "MKL_", "OPENBLAS_", "TOKENIZERS_"),
    *("SAFETENSORS_", "TIKTOKEN_", "CUBLAS", "CUDNN_", "NVSHMEM_", "LC_", "REQUESTS_", "MALLOC_", "RUST_"),
    *("SSL_", "TZ", "LANG", "PATH", "MAX_JOBS", "NVCC_", "DO_NOT_TRACK", "HUGGING_FACE_HUB_TOKEN"),
    "TP_SOCKET_IFNAME",
)
_THE_USERS = (Source.ENV_FILE, Source.OVERRIDE)
_MOST_GUESSES = 100
# Compose takes these from the shell first, for the container's label and mounts. Each is given with the
# variable in which the container learns what Compose took.
_INTERPOLATED = {
    "RECIPE": "RECIPE",
    "MODEL_PATH": "MODEL_PATH",
    "HF_HOME": "HOST_HF_HOME",
    "HF_HUB_CACHE": "HOST_HUB_CACHE",
}
_INSTEAD = {
    "VLLM_API_KEY": "API_KEY",
    "SPARKSERVE_MODS": "the recipe's `mods` list",
}


def choose_entries(
    entries: Sequence[Entry], inherited: Mapping[str, str], settings: Collection[str]
) -> tuple[dict[str, Entry], list[Finding]]:
    """The winning entry of each name: the command line over `.env` over the inherited variables."""
    chosen = {
        name: Entry(name, value, INHERITED, Source.SHELL)
        for name, value in inherited.items()
        if name in settings or name.startswith(ENGINE_PREFIXES) or (name in _PROXIES and value)
    }
    findings = []
    for entry in entries:
        shadowed = chosen.get(entry.name)
        surprising = entry.name in settings and entry.source is Source.ENV_FILE
        if surprising and shadowed and shadowed.inherited and shadowed.value != entry.value:
            message = f"{entry} is used, and not {shadowed}"
            findings.append(
                warning(
                    "shadowed-env",
                    message,
                    f"Edit or delete that line. `sparkserve run` also takes -e {entry.name}=VALUE.",
                )
            )
        chosen[entry.name] = entry
    return chosen, findings


def check_not_empty(entries: Iterable[Entry], allowed: str | None) -> Iterator[Finding]:
    """Refuse each empty or blank value. `allowed` is the value of ALLOW_EMPTY_ENV."""
    deliberate = {name.strip() for name in (allowed or "").split(",")}
    for entry in entries:
        if not entry.blank or entry.name == ARCH_VARIABLE or entry.name in deliberate:
            continue
        remove = f"run `unset {entry.name}`" if entry.inherited else "remove it"
        fix = f"Give {entry.name} a value or {remove}. If empty is meant, set ALLOW_EMPTY_ENV={entry.name}"
        yield error("empty-env", f"{entry.name} is empty ({entry.origin})", fix)


def check_arch(entry: Entry | None) -> Iterator[Finding]:
    """Refuse a CUTE_DSL_ARCH that is missing, or is not a Spark's."""
    fix = f"Set {ARCH_VARIABLE}={ARCH}"
    if entry is None:
        yield error("wrong-arch", f"{ARCH_VARIABLE} is not set", fix)
    elif entry.blank:
        yield error("empty-env", f"{ARCH_VARIABLE} is empty ({entry.origin})", fix)
    elif entry.value != ARCH:
        yield error("wrong-arch", f"{entry} is not a DGX Spark's architecture", fix)


def check_shell_only(entries: Iterable[Entry]) -> Iterator[Finding]:
    """Refuse the folders' variables outside the shell: `status` and `stop` read no `.env`."""
    for entry in entries:
        if entry.name in _SHELL_ONLY and not entry.inherited:
            yield error("reserved-env", f"{entry} has no effect there", f"Export {entry.name} in your shell.")


def check_folders(entries: Iterable[Entry]) -> Iterator[Finding]:
    """Refuse a path that would put files somewhere else than was meant."""
    for entry in entries:
        if entry.inherited or entry.blank or entry.name in _SHELL_ONLY:
            continue
        if entry.name in HOST_VARIABLES:
            yield from _check_cache(entry)
        elif entry.name.startswith(ENGINE_PREFIXES) and re.match(r"\$\{?\w+\}?/", entry.value):
            fix = "Nothing is expanded. Delete the line, or write the full path as the engine sees it."
            yield error("bad-setting", f"{entry} names a folder with a $ in its name", fix)


def _check_cache(entry: Entry) -> Iterator[Finding]:
    folder = Path(os.path.expanduser(entry.value))
    if re.search(r"\$|%\w+%", entry.value):
        yield error("bad-setting", f"{entry} names a folder with a variable in its name", written_out(entry))
    elif not entry.value.startswith(("/", "~")):
        report = warning if entry.value.startswith(".") else error
        message = f"{entry} is relative, so its meaning changes with the current folder"
        yield report("bad-setting", message, f"Write {entry.name}={os.path.abspath(entry.value)}")
    elif not folder.is_absolute():
        yield error("bad-setting", f"{entry} names the home of an unknown user", "Write ~/ or the full path.")
    elif os.path.isfile(folder):
        yield error("bad-setting", f"{entry} is a file", "Name a folder.")
    elif entry.name == "HF_HOME" and _holds_models(folder) and not _holds_models(folder / "hub"):
        message = f"{entry} holds models itself, but they are looked for in its hub folder"
        yield warning("cache-level", message, f"Write HF_HUB_CACHE={entry.value}")
    elif entry.name != "HF_HOME" and _holds_models(folder / "hub") and not _holds_models(folder):
        message = f"{entry} is one level above the models"
        yield warning("cache-level", message, f"Write {entry.name}={entry.value.rstrip('/')}/hub")


def _holds_models(folder: Path) -> bool:
    return any(glob.iglob(f"{glob.escape(str(folder))}/models--*"))


def check_under_compose(entries: Iterable[Entry], inherited: Mapping[str, str]) -> Iterator[Finding]:
    """Refuse a name that Compose has taken from the shell, where sparkserve would take it from `.env`."""
    for entry in entries:
        used = inherited.get(_INTERPOLATED.get(entry.name, ""), entry.value)
        if not entry.blank and used.rstrip("/") != entry.value.rstrip("/"):
            theirs = Entry(entry.name, used, "the shell")
            message = f"Compose has used {theirs}, which differs from {entry}"
            yield error("env-conflict", message, f"Run `unset {entry.name}`, or delete that line of .env.")


def has_known_reader(name: str, table: FlagTable) -> bool:
    """Whether vLLM, one of its libraries or the system may read a variable of this name."""
    prefixed = name.startswith((*ENGINE_PREFIXES, *_OTHER_READERS))
    return prefixed or name in table.variables or name.upper().endswith("_PROXY")


def is_for_engine(entry: Entry) -> bool:
    """Whether a variable, an entry that is not a setting, goes to vLLM's environment."""
    if entry.name in HOST_VARIABLES or entry.name.startswith(_HOST_PREFIXES):
        return False
    return not entry.inherited or entry.name.startswith(_FORWARDED_PREFIXES) or entry.name in _PROXIES


def check_engine_variables(
    entries: Iterable[Entry], table: FlagTable, of_mods: Collection[str]
) -> Iterator[Finding]:
    report = error if table.exact else warning
    guesses = iter(range(_MOST_GUESSES))
    for entry in entries:
        name = entry.name
        if name in _INSTEAD:
            yield error(
                "reserved-env", f"{entry} is sparkserve's to set", f"Remove it and use {_INSTEAD[name]}."
            )
        elif name in table.removed_variables:
            yield report("removed-env", f"{table.release} stops on {entry}", table.removed_variables[name])
        elif name == "VLLM_USE_V2_MODEL_RUNNER" and table.locked and name not in table.variables:
            if entry.value != "1":
                yield report(
                    "removed-env", f"{table.release} stops on {entry}", "Remove it; one runner is left."
                )
        elif not (entry.blank or suits_variable(name, entry.value, table)):
            wanted = "one of some names" if name in table.variable_choices else "a whole number"
            message = f"{table.release} stops on {entry}: it reads {wanted} there"
            yield report("bad-setting", message, for_unsuited_value(entry, table))
        elif name.startswith("VLLM_") and name not in table.variables and name not in of_mods:
            if is_foreign_name(name) and entry.source in _THE_USERS and not entry.prefixed:
                continue  # reported with the setting that it stands for
            fix = for_unread_variable(entry, table, guess=next(guesses, None) is not None)
            yield warning("unknown-env", f"{table.release} does not read {entry}", fix)


def check_spelling(entry: Entry, settings: Collection[str], table: FlagTable) -> Finding | None:
    """Warn of a variable whose name is a setting's misspelt, or a flag's."""
    name = entry.name.upper()
    if entry.inherited or entry.name in table.variables:
        return None
    guess = meant_setting(entry, settings, table, 0.9 if name.startswith(ENGINE_PREFIXES) else 0.8)
    fix = f"Did you mean {guess}?" if guess else not name.startswith("VLLM_") and as_flag(entry, table)
    return warning("misspelt-setting", f"{entry} is not a setting", fix) if fix else None
