"""`sparkserve doctor`: check this host."""

import argparse
from collections.abc import Iterator
from dataclasses import replace

from sparkserve.base.console import format_size
from sparkserve.base.findings import has_errors
from sparkserve.cli.options import add_setting_option, add_settings_options, request_from
from sparkserve.cli.output import print_findings, print_json, say
from sparkserve.host.doctor.checkup import full_checkup
from sparkserve.host.doctor.drop_caches import drop_caches
from sparkserve.host.doctor.facts import Docker, HostFacts, Load
from sparkserve.host.doctor.judge import Needs
from sparkserve.settings.resolve import resolve_settings
from sparkserve.settings.rules import check_folders
from sparkserve.weights.pagecache import release_pages
from sparkserve.weights.source import hub_cache


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the facts and findings as JSON")
    parser.add_argument("--no-load", action="store_true", help="skip the clock check, which loads the GPU")
    parser.add_argument(
        "--release-weights",
        action="store_true",
        help="first release the page cache that cached models hold; needs no privileges",
    )
    parser.add_argument(
        "--drop-caches", action="store_true", help="first drop the whole page cache, with sudo"
    )
    add_setting_option(parser, "PORT", "--port", metavar="N")
    add_settings_options(parser)


def execute(args: argparse.Namespace) -> int:
    request = request_from(args, None, reach="cache")
    resolved = resolve_settings(request.entries, request.inherited)
    settings, env = resolved.settings, resolved.host_env
    if args.release_weights:
        covered = sum(map(release_pages, hub_cache(env).glob("models--*/snapshots")))
        say(f"Released the page cache of {format_size(covered)} of cached models.")
    if args.drop_caches:
        drop_caches()
        say("Dropped the page cache.")
    needs = Needs(port=settings.PORT, bind_address=settings.BIND_ADDRESS)
    checkup = full_checkup(env, needs, load=not args.no_load)
    of_settings = (*request.findings, *resolved.findings, *check_folders(resolved.entries.values()))
    checkup = replace(checkup, findings=(*of_settings, *checkup.findings))
    if args.json:
        print_json(checkup.as_json())
    else:
        for topic, text in _summary(checkup.facts):
            print(f"{topic:<8} {text}", flush=True)
        print_findings(checkup.findings)
        if not checkup.findings:
            say("No problems found.")
    return int(has_errors(checkup.findings))


def _summary(facts: HostFacts) -> Iterator[tuple[str, str]]:
    system = facts.system
    dgx = system.dgx_version and f"DGX OS {system.dgx_version}"
    cores = f"{system.cores} cores" if system.cores else None
    parts = (system.dgx_name, dgx, system.os, f"{system.kernel_name} {system.kernel}", system.machine, cores)
    yield "System", ", ".join(filter(None, parts))
    for gpu in facts.gpus:
        size = "unified memory" if gpu.memory_total is None else format_size(gpu.memory_total)
        yield "GPU", f"{gpu.name}, compute capability {gpu.capability}, driver {gpu.driver}, {size}"
    if not facts.gpus:
        yield "GPU", "none"
    elif facts.load:
        yield "Clock", _clock(facts.load)
    if memory := facts.memory:
        available = f"{format_size(memory.available)} of {format_size(memory.total)} available"
        yield "Memory", f"{available}, {format_size(memory.cached)} in the page cache"
    if facts.docker:
        yield "Docker", _docker(facts.docker)
    for folder in facts.folders:
        yield (
            "Disk",
            f"{'unknown' if folder.free is None else format_size(folder.free)} free for {folder.path}",
        )


def _clock(load: Load) -> str:
    if not load.samples:
        return f"not checked: {load.problem}"
    best = max(load.samples, key=lambda sample: sample.megahertz)
    return f"{best.megahertz} MHz under load" + ("" if best.watts is None else f", {best.watts:.0f} W")


def _docker(docker: Docker) -> str:
    if docker.version is None:
        return "not answering" if docker.installed else "not installed"
    toolkit = "NVIDIA Container Toolkit" if docker.has_gpu_runtime else "no GPU runtime"
    return f"Engine {docker.version}, Compose {docker.compose or 'not installed'}, {toolkit}"
