"""`sparkserve lock`: update, check, fetch or freeze."""

import argparse
from dataclasses import asdict, replace
from pathlib import Path

from sparkserve.base.findings import Finding, Refusal, has_errors
from sparkserve.base.paths import project_root, shipped
from sparkserve.cli.output import print_findings, print_json, say
from sparkserve.image import tags
from sparkserve.lock.indexes import sources_for
from sparkserve.lock.lockfile import load_lock, parse_lock
from sparkserve.lock.targets import TARGETS, Target, default_targets
from sparkserve.lock.wheelhouse import default_wheelhouse, fetch


def _target(name: str) -> Target:
    for target in TARGETS:
        if name == str(target):
            return target
    raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(map(str, TARGETS))}")


def add_source_options(parser: argparse.ArgumentParser) -> None:
    add_wheelhouse_option(parser)
    text = "also look for wheels in this folder (repeatable); indexes come from your pip settings"
    parser.add_argument("--find-links", type=Path, action="append", default=[], metavar="FOLDER", help=text)


def add_wheelhouse_option(parser: argparse.ArgumentParser) -> None:
    text = "the folder that keeps the wheels (default: %(default)s)"
    parser.add_argument("--wheelhouse", type=Path, default=default_wheelhouse(), metavar="FOLDER", help=text)


def add_target_option(parser: argparse.ArgumentParser, default: str) -> None:
    text = f"one of {', '.join(map(str, TARGETS))} (repeatable; default: {default})"
    parser.add_argument(
        "--target", type=_target, action="append", dest="targets", metavar="TARGET", help=text
    )


def report(
    args: argparse.Namespace, result: dict[str, object], lines: list[str], findings: list[Finding]
) -> int:
    if args.json:
        print_json({**result, "findings": [finding.as_json() for finding in findings]})
    elif lines:
        print("\n".join(lines), flush=True)
    print_findings(findings)
    return int(has_errors(findings))


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    ours = project_root() / "wheels.lock"

    update = actions.add_parser("update", help="resolve the input file, and print what changed")
    update.add_argument(
        "packages", nargs="*", metavar="PACKAGE", help="move these to their newest allowed version"
    )
    update.add_argument("--all", action="store_true", help="move every package to its newest allowed version")
    update.add_argument("--lock", type=Path, default=ours, help="the lock to write (default: wheels.lock)")
    update.add_argument("--input", type=Path, metavar="FILE", help="default: the lock's name, ending in .in")
    update.add_argument("--dry-run", action="store_true", help="print the changes and write nothing")
    update.set_defaults(action=_update)

    check = actions.add_parser("check", help="find gaps, mismatches and clashing files in a hashed lock")
    add_target_option(check, "all that the lock is for")
    check.set_defaults(action=_check)

    get = actions.add_parser("fetch", help="fill the wheelhouse")
    add_target_option(get, "this machine's")
    get.add_argument(
        "--repair", action="store_true", help="set aside files with a wrong hash and fetch them again"
    )
    get.set_defaults(action=_fetch)

    freeze = actions.add_parser("freeze", help="repack a container's or image's packages, and lock them")
    freeze.add_argument("subject", metavar="CONTAINER|IMAGE")
    freeze.add_argument(
        "-o", "--output", type=Path, default=Path("frozen"), metavar="FOLDER", help="default: frozen"
    )
    freeze.add_argument(
        "--python", default="python3", metavar="PATH", help="the interpreter there (default: python3)"
    )
    freeze.set_defaults(action=_freeze)

    for action in (check, get):
        action.add_argument(
            "lock", nargs="?", type=Path, default=ours, metavar="LOCK", help="default: wheels.lock"
        )
    for action in (update, check, get):
        add_source_options(action)
    for action in (update, check, get, freeze):
        action.add_argument("--json", action="store_true", help="print the result as JSON")


def _update(args: argparse.Namespace) -> int:
    from sparkserve.lock.update import update_lock

    sources = sources_for(args.lock, args.find_links)
    input_file = args.input or args.lock.with_suffix(".in")
    changes, findings = update_lock(args.lock, input_file, sources, args.packages, args.all, args.dry_run)
    result: dict[str, object] = {"changes": [asdict(change) for change in changes]}
    status = report(args, result, [*map(str, changes)] or ["Nothing changed."], findings)
    if status:
        say(f"{args.lock} was left as it was.")
    elif changes and not args.dry_run:
        say(f"Wrote {args.lock}.")
        if args.lock.resolve() == project_root() / "wheels.lock":
            _keep_images()
            if any(change.name == "vllm" for change in changes):
                say(
                    f"vLLM has moved. The flag table and the mods must follow: {shipped('docs/upgrading.md')}"
                )
    return status


def _keep_images() -> None:
    try:
        for name in map(tags.repository, tags.TARGET_NAMES):
            tags.keep_composed(name)
            if kept := tags.lasting_name(f"{name}:latest"):
                say(f"{kept} is kept: `sparkserve image rollback {name}` returns to it.")
    except Refusal as refusal:  # the lock is written, and updating it needs no Docker
        say(f"No image was set aside for a rollback: {refusal.findings[0].message}")


def _check(args: argparse.Namespace) -> int:
    from sparkserve.lock.check import allowed_clashes, check_lock

    lock, findings = parse_lock(args.lock)
    lock = replace(lock, targets=tuple(dict.fromkeys(args.targets or lock.targets)))
    targets = [str(target) for target in lock.targets]
    if lock.pins:
        say(f"Reading the wheels of {len(lock.pins)} entries...")
        sources = sources_for(args.lock, args.find_links).with_folder(args.wheelhouse)
        findings += check_lock(lock, sources, allowed_clashes(args.lock))
    lines = (
        []
        if has_errors(findings)
        else [f"{args.lock}: {len(lock.pins)} entries, no error for {', '.join(targets)}"]
    )
    return report(
        args, {"lock": str(args.lock), "entries": len(lock.pins), "targets": targets}, lines, findings
    )


def _fetch(args: argparse.Namespace) -> int:
    lock, sources = load_lock(args.lock), sources_for(args.lock, args.find_links)
    targets = args.targets or default_targets(lock.targets)
    results = {str(target): fetch(lock, target, args.wheelhouse, sources, args.repair) for target in targets}
    counts = {target: {"wheels": len(done.wheels), "added": done.added} for target, done in results.items()}
    lines = [
        f"{args.wheelhouse}: {n['wheels']} wheels for {target}, {n['added']} new"
        for target, n in counts.items()
    ]
    return report(args, {"wheelhouse": str(args.wheelhouse), "targets": counts}, lines, [])


def _freeze(args: argparse.Namespace) -> int:
    from sparkserve.image.freeze import freeze

    frozen, lock = freeze(args.subject, args.output.absolute(), args.python), args.output / "wheels.lock"
    result: dict[str, object] = {
        "lock": str(lock),
        "target": str(frozen.target),
        "wheels": len(frozen.pins),
        "differences": [asdict(difference) for difference in frozen.differences],
    }
    summary = f"{lock}: {len(frozen.pins)} wheels for {frozen.target}"
    summary += f"; {len(frozen.differences)} files differ from their RECORD"
    status = report(args, result, [*map(str, frozen.differences), summary], frozen.findings)
    say(f"Build an image from it with `sparkserve image build --lock {lock}`.")
    return status


def execute(args: argparse.Namespace) -> int:
    return int(args.action(args))
