"""Say how a launch differs from the one that it replaces, without showing a secret."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from sparkserve.base.entries import clip, redact, secrets_of, shown
from sparkserve.plan.launch import Launch
from sparkserve.protocol.record import Record
from sparkserve.settings.general import setting_fields


def differences(old: Launch, old_runtime: str | Path, new: Launch, new_runtime: str | Path) -> list[str]:
    """Write one line for each flag, variable or option that changes."""
    secrets = secrets_of(old.nodes[0].env) | secrets_of(new.nodes[0].env)
    return [redact(line, secrets) for line in _lines(_parts(old, old_runtime), _parts(new, new_runtime))]


def differences_from_record(old: Record, new: Launch) -> list[str]:
    """Compare the flags alone, for a server of which only its record is known."""
    return _lines(_flags(old.argv), _flags(new.nodes[0].as_json()["argv"]))


def _lines(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    lines = []
    for name in {**old, **new}:
        before, after = (clip(shown(name, side[name])) if name in side else "not set" for side in (old, new))
        if old.get(name) != new.get(name):
            lines.append(f"{name}: changed" if before == after else f"{name}: {before} -> {after}")
    return lines


def _parts(launch: Launch, runtime: str | Path) -> dict[str, str]:
    head, options = launch.nodes[0], launch.container
    variables = {("API_KEY" if name == "VLLM_API_KEY" else name): value for name, value in head.env.items()}
    supervision = zip(
        setting_fields(type(launch.supervision)), dict(launch.supervision).values(), strict=True
    )
    return {
        **_flags(head.argv),
        **variables,
        **{name: str(value) for name, value in supervision if value is not None},
        "nodes": ", ".join(node.address for node in launch.nodes),
        "engine": f"native, {runtime.name}" if isinstance(runtime, Path) else runtime,
        **{f"mount at {volume.target}": volume.source for volume in options.volumes},
        **{f"published port {port.outer}": str(port.inner) for port in options.ports},
        **{name: str(limit) for name, limit in options.limits.items()},
    }


def _flags(argv: Sequence[str]) -> dict[str, str]:
    """Split a planned command, in which each flag stands once and by its full name."""
    values: list[str] = []
    flags = {"model": values}
    for word in argv[2:]:
        if word.startswith("--"):
            name, _, value = word.partition("=")
            values = flags[name] = [value] if value else []
        else:
            values.append(word)
    return {name: " ".join(values) or "set" for name, values in flags.items()}
