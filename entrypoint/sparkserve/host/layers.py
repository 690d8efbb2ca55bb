"""Cached image layers: a recipe's wheels and run.sh mods, and our entrypoint on another image.

Each is tagged with a hash of all that went into it, so it is built once and a restart builds nothing.
"""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from shlex import quote

from sparkserve.base.console import note
from sparkserve.base.files import exclusive, link_or_copy, sha256_of
from sparkserve.base.findings import Refusal, refuse
from sparkserve.base.paths import cache_root
from sparkserve.host import layer_wheels
from sparkserve.host.inspect_image import look_inside
from sparkserve.image import docker
from sparkserve.image.fingerprint import project_files
from sparkserve.image.finish import STAMP_NAME, write_mods_metadata, write_stamp
from sparkserve.image.tags import require_image
from sparkserve.protocol.other_image import ANY_FILE, LAYER, LAYER_PYTHON, VERSIONS_FILE
from sparkserve.recipes.schema import Recipe
from sparkserve.recipes.script_mods import SCRIPT, files_of, mod_name

REPOSITORY = "sparkserve-layer"
WORKSPACE = "/workspace"

_FAILED = "sparkserve: the mod {} failed with status "
_FAILURE = re.compile(_FAILED.format("(.+)") + r"(\d+)")

Fill = Callable[[Path], tuple[list[str], list[str]]]
"""Puts files into the build's folder, and returns the commands to run and the Dockerfile's last lines."""


def with_changes(base: str, recipe: Recipe, env: Mapping[str, str], *, afresh: bool = False) -> str:
    """`base` with the recipe's wheels and then its mods, which see `env`."""
    if not recipe.wheels and not recipe.script_mods:
        return base
    details, python = require_image(base), recipe.image_python
    mods = [Path(mod) for mod in recipe.script_mods]
    workspace = details["Config"]["WorkingDir"] or WORKSPACE

    def fill(folder: Path) -> tuple[list[str], list[str]]:
        commands = _install_wheels(base, recipe, python, folder) if recipe.wheels else []
        if mods:
            commands += [f"export {name}={quote(value)}" for name, value in env.items()]
            commands += [f"export WORKSPACE_DIR={quote(workspace)}", 'mkdir -p "$WORKSPACE_DIR"']
        for number, mod in enumerate(mods):
            commands += _apply_mod(mod, folder / f"mod{number}")
        return commands, [] if details["Config"]["WorkingDir"] else [f"WORKDIR {WORKSPACE}"]

    parts = [
        details["Id"],
        python,
        [wheel.model_dump() for wheel in recipe.wheels],
        dict(env) if mods else {},
    ]
    return _layer(
        "mods", base, [*parts, *([mod_name(str(mod)), *_contents(mod)] for mod in mods)], fill, afresh
    )


def with_entrypoint(base: str, python: str | None, *, afresh: bool = False, engine: str = "vllm") -> str:
    """Our code and its libraries get a venv of their own, so no package of the image is touched or used."""
    image_id = require_image(base)["Id"]
    files = project_files()

    def fill(folder: Path) -> tuple[list[str], list[str]]:
        inside, layer = look_inside(base, python, engine), folder / "layer"
        interpreter, target = inside.entrypoint_python()
        for name, source in files.items():
            (layer / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, layer / name)
        for wheel in layer_wheels.for_entrypoint(target):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(layer / "libraries")
        write_mods_metadata(layer / "mods")
        write_stamp(folder, f"{base} ({image_id[:19]})", "image-" + image_id.removeprefix("sha256:")[:12])
        (layer / VERSIONS_FILE).write_text(json.dumps(inside.versions))
        (folder / "layer.pth").write_text(f"{LAYER}/entrypoint\n{LAYER}/libraries\n")
        commands = [
            f"rm -rf {LAYER} && mkdir -p {LAYER} && cp -R /build/layer/. {LAYER} && cd {LAYER}",
            f"{quote(interpreter)} -I -m venv --without-pip venv",
            f"cp /build/layer.pth venv/lib/python{target.python}/site-packages/",
            f"cp /build/{STAMP_NAME} venv/",
            f"{LAYER_PYTHON} -I -m compileall -q entrypoint libraries",
            f"chmod -R a+rX {LAYER}",
        ]
        entrypoint = [LAYER_PYTHON, "-I", "-u", "-m", "sparkserve", "entrypoint"]
        return commands, [f"ENTRYPOINT {json.dumps(entrypoint)}"]

    parts = [image_id, python, *([name, sha256_of(path)] for name, path in sorted(files.items()))]
    return _layer("entry", base, parts, fill, afresh)


def _install_wheels(base: str, recipe: Recipe, python: str | None, folder: Path) -> list[str]:
    """With this machine's pip, since many images have none."""
    inside, pip = look_inside(base, python, recipe.engine), find_spec("pip")
    assert pip and pip.origin  # one of our requirements
    shutil.copytree(
        Path(pip.origin).parent, folder / "installer/pip", ignore=shutil.ignore_patterns("__pycache__")
    )
    (folder / "wheels").mkdir()
    for wheel in layer_wheels.for_recipe(recipe.wheels, inside.target):
        link_or_copy(wheel, folder / "wheels" / wheel.name)
    options = "--no-deps --no-index --no-cache-dir --break-system-packages --root-user-action=ignore"
    return [f"{quote(inside.python)} /build/installer/pip --isolated install {options} /build/wheels/*.whl"]


def _apply_mod(mod: Path, copy: Path) -> list[str]:
    if mod.is_dir():
        shutil.copytree(mod, copy, symlinks=True, ignore=shutil.ignore_patterns(".git", "__pycache__"))
    else:
        _unpack(mod, copy)
    script = ((mod if mod.is_dir() else copy) / SCRIPT).read_bytes()
    (copy / SCRIPT).unlink()  # it may be a link
    (copy / SCRIPT).write_bytes(script.replace(b"\r\n", b"\n"))
    name = mod_name(str(mod))
    place, failed = quote(f"{WORKSPACE}/mods/{name}"), quote(_FAILED.format(name))
    return [
        f"echo {quote(f'Applying the mod {name}')}",
        f"mkdir -p {place} && cp -R /build/{copy.name}/. {place} && cd {place} && chmod +x {SCRIPT}",
        f'"$(command -v bash || echo sh)" -c ./{SCRIPT} || {{ echo {failed}$?; exit 1; }}',
    ]


def _unpack(source: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(source) as archive:
            for member in archive.infolist():
                path = archive.extract(member, folder)  # which keeps every name inside the folder
                if member.external_attr >> 16 & 0o100:
                    os.chmod(path, 0o755)
    except (zipfile.BadZipFile, NotImplementedError, RuntimeError) as problem:
        raise refuse(
            "bad-mod", f"cannot unpack {source}: {problem}", "Zip the mod again, without a password."
        ) from None


def _contents(mod: Path) -> Iterator[object]:
    for file in files_of(mod) if mod.is_dir() else [mod]:
        content = sha256_of(file) if file.is_file() else os.readlink(file) if file.is_symlink() else ""
        yield str(file.relative_to(mod)), content, os.access(file, os.X_OK)


def _layer(kind: str, base: str, parts: Iterable[object], fill: Fill, afresh: bool) -> str:
    name = f"{kind}-{hashlib.sha256(json.dumps(list(parts)).encode()).hexdigest()[:16]}"
    tag, scratch = f"{REPOSITORY}:{name}", cache_root() / "build"
    with exclusive(scratch / f"{name}.lock", f"building {tag}"):
        if afresh or not docker.inspect("image", tag):
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                note(f"Building {tag} on {base}...")
                commands, last = fill(Path(folder))
                # `set -e` would not stop at a command that is joined with &&.
                lines = ["umask 022", "chmod a+rx /root", *(f"{command} || exit" for command in commands)]
                Path(folder, "build.sh").write_text("\n".join(lines) + "\n")
                dockerfile = [
                    f"FROM {base}",
                    "USER root",
                    'RUN --mount=target=/build ["sh", "/build/build.sh"]',
                ]
                Path(folder, "Dockerfile").write_text(
                    "\n".join([*dockerfile, f"ENV {ANY_FILE}=1", *last]) + "\n"
                )
                # Mods download things, and expect the host's network as in eugr's container.
                options = [
                    f"--network={'host' if kind == 'mods' else 'none'}",
                    *(["--no-cache"] if afresh else []),
                ]
                _build(tag, folder, options)
    return tag


def _build(tag: str, folder: str, options: list[str]) -> None:
    failure: Refusal | None = None
    arguments = ("build", "--progress=plain", f"--tag={tag}", *options, folder)
    with docker.start(
        *arguments, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as build:
        assert build.stdout
        for line in (raw.decode(errors="replace") for raw in build.stdout):
            print(line, end="", file=sys.stderr, flush=True)
            if found := _FAILURE.search(line):
                fix = "Its output is above. It runs as root in an image build, without a GPU or the weights."
                failure = refuse("mod-failed", f"the mod {found[1]} failed with status {found[2]}", fix)
    if build.returncode:
        raise failure or refuse("build-failed", f"the layer {tag} did not build", "The lines above say why.")
