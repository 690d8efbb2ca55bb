"""Build the image, or find that it is already there."""

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sparkserve import __version__
from sparkserve.base.console import say
from sparkserve.base.files import exclusive, link_or_copy
from sparkserve.base.findings import refuse
from sparkserve.base.paths import cache_root, project_root, shipped
from sparkserve.image import docker, tags
from sparkserve.image.fingerprint import STEPS, Fingerprint, fingerprint, lock_digest, project_files

_ASK_PLATFORM = "import platform, sys; print(platform.machine(), '%d.%d' % sys.version_info[:2])"


@dataclass(frozen=True)
class BuildOptions:
    target: str
    base: str | None = None
    lock: Path | None = None
    wheelhouse: Path | None = None
    find_links: Sequence[Path] = ()
    apt_snapshot: str | None = None
    """For the Spark image: a time, or `none`. Unset, the Dockerfile's."""
    name: str | None = None
    no_cache: bool = False

    @property
    def repository(self) -> str:
        return self.name or tags.repository(self.target)


def default_base(target: str) -> str:
    dockerfile = project_root() / "Dockerfile"
    argument = f"{target.upper()}_BASE_IMAGE"
    found = re.search(rf"(?m)^ARG {argument}=(\S+)", dockerfile.read_text(encoding="utf-8"))
    if not found:
        raise refuse(
            "dockerfile", f"{dockerfile} has no default for {argument}", "Restore it, or pass --base."
        )
    return found[1]


def _require_base(base: str, target: str) -> str:
    """Make sure that the base image is on this machine, and return its ID."""
    if not (details := docker.inspect("image", base)):
        say(f"Pulling {base}...")
        with docker.start("pull", "--", base, stdout=sys.stderr.fileno(), stderr=subprocess.PIPE) as pull:
            errors = pull.communicate()[1].decode(errors="replace").strip()
        if pull.returncode or not (details := docker.inspect("image", base)):
            script = shipped("scripts/make-base-image.sh")
            local = f" {script} makes one without a registry." if target == "demo" else ""
            raise refuse(
                "base-image-unavailable",
                f"the base image {base} is not on this machine and cannot be pulled: {errors}",
                f"Name another with {target.upper()}_BASE_IMAGE, or `sparkserve image import` a built "
                f"image.{local}",
            )
    return str(details["Id"])


@contextmanager
def _context(files: Mapping[str, Path]) -> Iterator[Path]:
    """Copy the files to build from.

    An edit during a long build then cannot end up under the wrong fingerprint.
    """
    scratch = cache_root() / "build"
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        for name, source in files.items():
            copy = Path(folder, "context", name)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)
        yield Path(folder, "context")


def _build(context: Path, stage: str, tag: str, options: BuildOptions, *arguments: str) -> None:
    command = ["build", f"--target={stage}", f"--tag={tag}", *arguments]
    command += ["--no-cache"] if options.no_cache else []
    with docker.start(*command, str(context), stdin=subprocess.DEVNULL, stdout=sys.stderr.fileno()) as build:
        if build.wait():
            fix = "The lines above say why. Docker needs its buildx plugin and about 25 GB free."
            if stage == "spark-system" and options.apt_snapshot != "none":
                fix += " If apt failed, Ubuntu's snapshot service may be down: put APT_SNAPSHOT=none in .env."
            raise refuse("build-failed", f"the stage {stage} of the Dockerfile did not build", fix)


def _build_engine(context: Path, tag: str, base: str, options: BuildOptions) -> None:
    from sparkserve.lock.indexes import sources_for
    from sparkserve.lock.lockfile import load_lock
    from sparkserve.lock.targets import target_for
    from sparkserve.lock.wheelhouse import default_wheelhouse, fetch

    lock = load_lock(options.lock or project_root() / "wheels.lock")
    sources = sources_for(lock.path, options.find_links)
    prefix, system = options.target.upper(), tag.replace(":engine-", ":system-")
    arguments = [f"--build-arg={prefix}_BASE_IMAGE={base}"]
    arguments += [f"--build-arg=APT_SNAPSHOT={options.apt_snapshot}"] if options.apt_snapshot else []
    _build(context, f"{options.target}-system", system, options, *arguments)
    wheels = context / STEPS / "wheels"
    try:
        answer = docker.run(*docker.LOOK_INSIDE, "--entrypoint=python3", system, "-c", _ASK_PLATFORM)
        fetched = fetch(
            lock, target_for(*answer.split()), options.wheelhouse or default_wheelhouse(), sources
        )
        wheels.mkdir()
        for wheel in fetched.wheels:
            link_or_copy(wheel, wheels / wheel.name)
        say(f"Installing {len(fetched.wheels)} wheels with the network off. This is the long step.")
        argument = f"--build-arg={prefix}_SYSTEM_IMAGE={system}"
        _build(context, f"{options.target}-engine", tag, options, "--network=none", argument)
        shutil.rmtree(wheels)
    finally:
        docker.attempt("image", "rm", "--no-prune", system)


def _base_identity(base: str, local_id: str | None, options: BuildOptions) -> str:
    """Return what identifies the base image.

    A digest names the same base everywhere. A tag does not, so the image behind it counts.
    """
    identity = base if "@sha256:" in base or local_id is None else local_id
    return f"{identity} apt={options.apt_snapshot}" if options.apt_snapshot else identity


def _sources_label(base: str, options: BuildOptions, files: Mapping[str, Path]) -> str:
    return f"sparkserve.sources={fingerprint(options.target, _base_identity(base, None, options), files)}"


def _labels(name: Fingerprint, base: str, options: BuildOptions, files: Mapping[str, Path]) -> list[str]:
    reference, _, digest = base.partition("@")
    values = {
        "org.opencontainers.image.title": f"sparkserve {options.target}",
        "org.opencontainers.image.description": "vLLM from hash-locked wheels, with sparkserve's entrypoint",
        "org.opencontainers.image.version": __version__,
        "org.opencontainers.image.revision": str(name),
        "org.opencontainers.image.base.name": reference,
        **({"org.opencontainers.image.base.digest": digest} if digest else {}),
        tags.ENGINE_LABEL: _engine_tag(name, options),
        tags.FINGERPRINT_LABEL: str(name),
        tags.LOCK_LABEL: lock_digest(files["wheels.lock"]),
    }
    pairs = [*(f"{key}={value}" for key, value in values.items()), _sources_label(base, options, files)]
    return [f"--label={pair}" for pair in pairs]


def find_image(options: BuildOptions) -> str | None:
    """The tag of the image for the project as it stands, if this machine has it."""
    base, files = options.base or default_base(options.target), project_files(options.lock)
    details = None if "@sha256:" in base else docker.inspect("image", base)
    name = fingerprint(
        options.target, _base_identity(base, details["Id"] if details else None, options), files
    )
    if docker.inspect("image", tag := f"{options.repository}:{name}"):
        return tag
    if details:
        return None
    # An imported image whose base never came along.
    listed = docker.list_tags(options.repository, _sources_label(base, options, files))
    return next(filter(tags.is_fingerprinted, listed), None)


def _engine_tag(name: Fingerprint, options: BuildOptions) -> str:
    return f"{options.repository}:engine-{name.engine}"


def _build_all(options: BuildOptions) -> str:
    base = options.base or default_base(options.target)
    local_id = None if "@sha256:" in base else _require_base(base, options.target)
    identity = _base_identity(base, local_id, options)
    sources = project_files(options.lock)
    with _context(sources) as context:
        files = {name: context / name for name in sources}
        name = fingerprint(options.target, identity, files)
        engine, tag = _engine_tag(name, options), f"{options.repository}:{name}"
        if options.no_cache or not docker.inspect("image", engine):
            _require_base(base, options.target)
            _build_engine(context, engine, base, options)
        say(f"Building {tag}...")
        arguments = [
            f"--build-arg={options.target.upper()}_ENGINE_IMAGE={engine}",
            f"--build-arg=BASE_ID={identity}",
        ]
        arguments += ["--network=none", *_labels(name, base, options, files)]
        _build(context, options.target, tag, options, *arguments)
    return tag


def build_image(options: BuildOptions) -> str:
    """The tag of the image for the project as it stands, built if need be."""
    tag = None if options.no_cache else find_image(options)
    if tag is None:
        guard = cache_root() / "build" / f"{options.repository.replace('/', '_')}.lock"
        with exclusive(guard, f"building {options.repository}"):
            tag = (None if options.no_cache else find_image(options)) or _build_all(options)
    tags.make_latest(tag)
    return tag


def ensure_image(target: str, base: str | None = None, apt_snapshot: str | None = None) -> str:
    """The tag of the image to run: the one chosen with `sparkserve image use`, or else the project's own."""
    options = BuildOptions(target, base, apt_snapshot=apt_snapshot)
    if chosen := tags.chosen(options.repository):
        say(f"Using {chosen}, as chosen. `sparkserve image build {target}` returns to the project's own.")
        return chosen
    return build_image(options)


def engine_image(target: str, base: str | None = None) -> str | None:
    """The installed wheels, if this machine has them, for the build argument DEMO_ or SPARK_ENGINE_IMAGE."""
    options, base = BuildOptions(target), base or default_base(target)
    details = docker.inspect("image", base)
    name = fingerprint(
        target, _base_identity(base, details["Id"] if details else None, options), project_files()
    )
    return tag if docker.inspect("image", tag := _engine_tag(name, options)) else None
