"""eugr's variables: the `CONTAINER_` keys of its `.env`, and what its launcher reads from the shell."""

from collections.abc import Mapping, Sequence

from sparkserve.base.entries import INHERITED, Entry, Source
from sparkserve.base.findings import Finding, error, warning
from sparkserve.settings.rules import HOST_VARIABLES

PREFIX = "CONTAINER_"
FILE_ONLY = ("CONTAINER_NAME", "LOCAL_IP", "COPY_HOSTS", "CLUSTER_LINKS")
"""Common enough names that a shell's would mean something else."""

LAUNCHERS_ENV = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
"""eugr's launcher sets it in every container, so its recipes' memory shares were measured with it."""

_RENAMED = {"VLLM_API_KEY": "API_KEY"}
_LAUNCHERS = {
    "VLLM_SPARK_EXTRA_DOCKER_ARGS": (
        error,
        "Use -v, -p and -e, or put the settings in compose.override.yaml.",
    ),
    "VLLM_SPARK_NOFILE_LIMIT": (warning, "The limit is 1048576; compose.override.yaml can change `ulimits`."),
    "VLLM_SPARK_EARLYOOM_ARGS": (warning, "Set MEMORY_GUARD_MIB; the supervisor guards the memory."),
}


def is_forwarded(entry: Entry) -> bool:
    """Whether it was written with the prefix, which makes it weaker than the recipe's own variable."""
    return entry.prefixed


def read_eugr_keys(
    entries: Sequence[Entry], inherited: Mapping[str, str]
) -> tuple[list[Entry], dict[str, str], list[Finding]]:
    """The entries and the inherited variables, with eugr's names turned into ours."""
    forwarded, plain, findings = [], [], []
    from_shell = [
        Entry(name, inherited[name], INHERITED, Source.SHELL)
        for name in _LAUNCHERS
        if inherited.get(name, "").strip()
    ]
    for entry in (*from_shell, *entries):
        name = entry.name.removeprefix(PREFIX)
        if entry.name in _LAUNCHERS:
            report, fix = _LAUNCHERS[entry.name]
            message = f"{entry.name} ({entry.origin}) is for eugr's launcher, and is not followed"
            findings.append(report("eugr-variable", message, f"Unset it. {fix}"))
        elif name == entry.name or entry.name in FILE_ONLY or not name:
            plain.append(entry)
        elif name in HOST_VARIABLES:
            fix = f"Set {name} to the host's folder, which is mounted into the container."
            findings.append(warning("eugr-variable", f"{entry} is not followed", fix))
        else:
            origin = f"{entry.origin}, as {entry.name}"
            forwarded.append(
                Entry(_RENAMED.get(name, name), entry.value, origin, entry.source, prefixed=True)
            )
    kept = {name: value for name, value in inherited.items() if name not in (*FILE_ONLY, *_LAUNCHERS)}
    return [*forwarded, *plain], kept, findings
