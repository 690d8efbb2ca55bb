"""`sparkserve image`: build, verify, carry or choose the image."""

import argparse
import os
import re
from dataclasses import asdict
from pathlib import Path

from sparkserve.base.findings import Refusal, has_errors, warning
from sparkserve.base.paths import project_root, working_folder
from sparkserve.cli.lock import add_source_options, add_target_option, add_wheelhouse_option, report
from sparkserve.cli.output import say
from sparkserve.image import tags
from sparkserve.image.build import BuildOptions, build_image
from sparkserve.image.fingerprint import lock_digest
from sparkserve.lock.indexes import sources_for
from sparkserve.lock.lockfile import load_lock
from sparkserve.lock.targets import default_targets
from sparkserve.lock.wheelhouse import fetch
from sparkserve.settings.resolve import BASE_IMAGE_SETTING, base_image, read_entries, resolve_settings
from sparkserve.settings.rules import check_not_empty

_SNAPSHOT = "APT_SNAPSHOT"
_DEFAULT_IMAGE = "spark or demo for their latest image (default: spark if it has been built, else demo)"


def _snapshot(text: str) -> str:
    if not re.fullmatch(r"none|\d{8}T\d{6}Z", text):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a time like 20261224T000000Z nor none")
    return text


def _repository(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9]+([._/-][a-z0-9]+)*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a lower-case image name without a tag")
    return text


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    ours = project_root() / "wheels.lock"

    build = actions.add_parser("build", help="build the image unless it exists, and print its tag")
    build.add_argument("target", nargs="?", choices=tags.TARGET_NAMES, default="spark", help="default: spark")
    build.add_argument(
        "--base", metavar="IMAGE", help="default: SPARK_ or DEMO_BASE_IMAGE, else the Dockerfile's"
    )
    build.add_argument("--apt-snapshot", type=_snapshot, metavar="TIME", help="for spark: a time, or none")
    build.add_argument("--name", type=_repository, help="the image's name (default: sparkserve-TARGET)")
    build.add_argument("--no-cache", action="store_true", help="build every stage again")
    add_source_options(build)
    build.set_defaults(action=_build)

    verify = actions.add_parser("verify", help="name every file that was added, changed or lost")
    verify.add_argument("subject", nargs="?", metavar="CONTAINER|IMAGE", help=f"or {_DEFAULT_IMAGE}")
    verify.add_argument("--as-built", action="store_true", help="use the image's own lock and mods")
    add_wheelhouse_option(verify)
    verify.set_defaults(action=_verify)

    export = actions.add_parser(
        "export", help="write an image, or the lock's wheels, to one checksummed file"
    )
    export.add_argument("file", type=Path, metavar="FILE")
    what = export.add_mutually_exclusive_group()
    what.add_argument("--image", help=f"a tag, or {_DEFAULT_IMAGE}")
    what.add_argument("--wheels", action="store_true", help="export the lock's wheels instead of an image")
    add_target_option(export, "this machine's")
    add_source_options(export)
    export.set_defaults(action=_export)

    load = actions.add_parser(
        "import", help="check an exported file, then load its image or store its wheels"
    )
    load.add_argument("file", type=Path, metavar="FILE")
    add_wheelhouse_option(load)
    load.set_defaults(action=_import)

    rollback = actions.add_parser("rollback", help="run the previous image until the next `image build`")
    rollback.add_argument("target", nargs="?", metavar="spark|demo|NAME", help="default: as for verify")
    rollback.set_defaults(action=_rollback)

    use = actions.add_parser("use", help="run this image until the next `image build`")
    use.add_argument("image", metavar="IMAGE")
    use.set_defaults(action=_use)

    for action in (build, verify, export, rollback):
        action.add_argument("--lock", type=Path, default=ours, help="default: wheels.lock")
    for action in (build, verify, export, load, rollback, use):
        action.add_argument("--json", action="store_true", help="print the result as JSON")


def _configured_base(target: str) -> str | None:
    """The base that `run` would build on. Other settings have no bearing on a build, and are not judged."""
    name = BASE_IMAGE_SETTING[target]
    shell = {key: os.environ[key] for key in (name, "ALLOW_EMPTY_ENV") if key in os.environ}
    resolved = resolve_settings(read_entries(working_folder())[0], shell)
    if (entry := resolved.entries.get(name)) is None:
        return None
    if empty := list(check_not_empty([entry], resolved.settings.ALLOW_EMPTY_ENV)):
        raise Refusal(*empty)
    if shell.get(name, entry.value) != entry.value:
        message = f"{entry} is used, and not the shell's {name}"
        say(str(warning("shadowed-env", message, "Edit that line, or pass --base IMAGE.")))
    return base_image(resolved.settings, target)


def _configured_snapshot(target: str) -> str | None:
    """The snapshot of Ubuntu's archive that `run` would build from."""
    if target != "spark":
        return None
    entries = [entry for entry in read_entries(working_folder())[0] if entry.name == _SNAPSHOT]
    resolved = resolve_settings(entries, {name: os.environ[name] for name in os.environ.keys() & {_SNAPSHOT}})
    if has_errors(resolved.findings):
        raise Refusal(*resolved.findings)
    return resolved.settings.APT_SNAPSHOT


def _build(args: argparse.Namespace) -> int:
    load_lock(args.lock)
    options = BuildOptions(
        target=args.target,
        base=args.base or _configured_base(args.target),
        lock=args.lock,
        wheelhouse=args.wheelhouse,
        find_links=args.find_links,
        apt_snapshot=args.apt_snapshot or _configured_snapshot(args.target),
        name=args.name,
        no_cache=args.no_cache,
    )
    tag = build_image(options)
    tags.release(options.repository)
    if not args.name and (
        args.apt_snapshot or args.base or args.lock.resolve() != project_root() / "wheels.lock"
    ):
        say(f"To make `sparkserve run` start this image: sparkserve image use {tag}")
    return report(args, {"image": tag}, [tag], [])


def _verify(args: argparse.Namespace) -> int:
    from sparkserve.image.verify import verify

    lock = None if args.as_built else load_lock(args.lock).path
    verdict = verify(tags.expand(args.subject), lock, args.wheelhouse)
    summary = f"{verdict.subject}: {verdict.files:,} files of {verdict.wheels} wheels and ours, as built"
    return report(args, asdict(verdict), [*map(str, verdict.differences)] or [summary], verdict.findings)


def _export(args: argparse.Namespace) -> int:
    from sparkserve.image.transfer import export_image, export_wheels

    if not args.wheels:
        images = export_image(tags.expand(args.image), args.file)
        return report(args, {"file": str(args.file), "images": images}, [f"{args.file}: {images[0]}"], [])
    lock, sources = load_lock(args.lock), sources_for(args.lock, args.find_links)
    targets = args.targets or default_targets(lock.targets)
    wheels = sorted(
        {wheel for target in targets for wheel in fetch(lock, target, args.wheelhouse, sources).wheels}
    )
    export_wheels(wheels, args.file)
    result: dict[str, object] = {"file": str(args.file), "wheels": [wheel.name for wheel in wheels]}
    return report(args, result, [f"{args.file}: {len(wheels)} wheels for {', '.join(map(str, targets))}"], [])


def _import(args: argparse.Namespace) -> int:
    from sparkserve.image.transfer import import_archive

    imported = import_archive(args.file, args.wheelhouse)
    if imported.images:
        say(f"A checkout of the same commit finds it. Otherwise: sparkserve image use {imported.images[0]}")
    lines = imported.images[:1] or [f"{args.wheelhouse}: {len(imported.wheels)} wheels"]
    return report(args, asdict(imported), lines, [])


def _announce(args: argparse.Namespace, tag: str) -> int:
    say("The next start runs this image. `sparkserve image build` returns to the project's own.")
    return report(args, {"image": tag}, [tag], [])


def _rollback(args: argparse.Namespace) -> int:
    name = tags.expand(args.target).partition(":")[0]
    return _announce(args, tags.roll_back(name, lock_digest(args.lock)))


def _use(args: argparse.Namespace) -> int:
    return _announce(args, tags.use(args.image))


def execute(args: argparse.Namespace) -> int:
    return int(args.action(args))
