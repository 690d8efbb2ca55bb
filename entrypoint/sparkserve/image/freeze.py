"""Rescue a working environment: its installed packages as wheels, and a lock for them."""

import json
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from sparkserve.base.console import Advance, byte_progress
from sparkserve.base.files import sha256_of
from sparkserve.base.findings import Finding, refuse, warning
from sparkserve.base.paths import project_root
from sparkserve.image import docker, repack
from sparkserve.image.run_script import output_of, script
from sparkserve.image.verify import Difference
from sparkserve.lock.lockfile import FROZEN_TAG, Pin, read_text, render_lock
from sparkserve.lock.targets import Target, target_for


@dataclass
class Frozen:
    target: Target
    pins: list[Pin] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def _message(stream: IO[bytes]) -> dict[str, Any]:
    """Read the next message of `repack`'s output.

    Lines that are not ours come from a `.pth` file that prints.
    """
    said = b""
    for line in stream:
        if line.startswith(b'{"'):
            return dict(json.loads(line))
        said += line
    raise EOFError(said.decode(errors="replace") or "it ended early")


def _name_wheel(file: Path, release: dict[str, Any], target: Target) -> Pin:
    """Give a repacked wheel its name.

    The build tag keeps it apart from the original wheel and other frozen copies in one wheelhouse.
    """
    name = canonicalize_name(release["wheel"])
    try:
        version = str(Version(release["version"]))
        canonicalize_name(name, validate=True)
    except ValueError as problem:
        cause = "version" if isinstance(problem, InvalidVersion) else "name"
        message = f"{name!r} {release['version']!r} has a {cause} that pip does not accept"
        raise refuse(
            "wheel-metadata", message, "Correct its METADATA in the container, or uninstall it."
        ) from None
    digest = sha256_of(file)
    tag = f"cp{target.python.replace('.', '')}-none-linux_{target.machine}"
    wheel_name = f"{name.replace('-', '_')}-{version}-{FROZEN_TAG}{digest[:8]}-{tag}.whl"
    file.rename(file.with_name(wheel_name))
    return Pin(name, version, (digest,), wheel_names=(wheel_name,))


def receive(stream: IO[bytes], folder: Path, advance: Advance) -> Frozen:
    """Store the wheels in `repack`'s output."""
    first = _message(stream)
    frozen = Frozen(target_for(first["machine"], first["python"]))
    partial, release = folder / "wheel.part", None
    while True:
        message = _message(stream)
        if "bytes" in message:
            with partial.open("ab") as file:
                advance(file.write(stream.read(message["bytes"])))
        elif "kind" in message:
            frozen.differences.append(Difference(**message))
        elif "left_out" in message:
            text = f"left out {message['left_out']}: {message['why']}"
            frozen.findings.append(
                warning("freeze-left-out", text, "If it matters, install it from a wheel first.")
            )
        else:
            if release:
                frozen.pins.append(_name_wheel(partial, release, frozen.target))
            if "done" in message:
                return frozen
            release = message


def _wanted() -> set[str]:
    names = re.findall(r"(?m)^\w[\w.-]*", read_text(project_root() / "wheels.in"))
    return {str(canonicalize_name(name)) for name in names} - {"pip"}


def freeze(name: str, output: Path, python: str = "python3") -> Frozen:
    """Write `output/wheels.lock` and `output/wheels/`. The folder appears only when it is complete."""
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise refuse("output-exists", f"{output} already exists", "Name a new folder with --output.")
    subject = docker.find_subject(name)
    output.parent.mkdir(parents=True, exist_ok=True)
    fix = "Name the interpreter that has the packages with --python PATH."
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=f".{output.name}.") as scratch:
        wheels = Path(scratch, "frozen", "wheels")
        wheels.mkdir(parents=True)
        with (
            output_of(subject, python, *script(repack.__file__), fix=fix) as stream,
            byte_progress(f"Repacking the packages of {name}", None) as advance,
        ):
            frozen = receive(stream, wheels, advance)
        if not frozen.pins:
            raise refuse("freeze-empty", f"{python} in {name} has no installed packages", fix)
        comment = (
            "Made by `sparkserve lock freeze`. These wheels exist only in the folder beside it: keep both."
        )
        wheels.with_name("wheels.lock").write_text(render_lock(frozen.pins, [frozen.target], comment))
        wheels.parent.replace(output)
    if absent := sorted(_wanted() - {pin.name for pin in frozen.pins}):
        message = f"an image needs what wheels.in lists in order to serve; {name} lacks {', '.join(absent)}"
        frozen.findings.append(warning("freeze-incomplete", message, "Install them there and freeze again."))
    return frozen
