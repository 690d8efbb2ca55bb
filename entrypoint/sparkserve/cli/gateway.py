"""`sparkserve gateway`: one address for several recipes, each started when a request names it."""

import argparse
import getpass
import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from sparkserve.base.entries import secrets_of
from sparkserve.base.findings import Refusal, has_errors, refuse, warning
from sparkserve.base.paths import working_folder
from sparkserve.cli.options import add_setting_option, add_settings_options, parse_seconds, request_from
from sparkserve.cli.output import print_findings, say
from sparkserve.flags.values import size
from sparkserve.gateway import background, record, server
from sparkserve.gateway.launcher import Launcher
from sparkserve.gateway.options import Options
from sparkserve.host.servers import list_servers
from sparkserve.plan.address import is_local
from sparkserve.plan.launch import Plan, local_url
from sparkserve.plan.planner import make_plan
from sparkserve.recipes.catalogue import catalogue, recipe_name
from sparkserve.settings.resolve import Resolved, read_entries, resolve_settings

_OF_THE_GATEWAY_ALONE = ("PORT", "BIND_ADDRESS")
_LEAST_MEMORY = 1 << 28


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "recipes",
        nargs="*",
        metavar="RECIPE",
        help="default: those that run, or have answered on this machine",
    )
    add_setting_option(parser, "PORT", "--port", metavar="N", meaning="the gateway's port")
    add_setting_option(
        parser, "BIND_ADDRESS", "--host", metavar="ADDRESS", meaning="other than loopback, it needs API_KEY"
    )
    parser.add_argument(
        "--idle", type=parse_seconds, metavar="TIME", help="stop a model after this long unused, such as 30m"
    )
    parser.add_argument(
        "--keep", action="append", default=[], metavar="RECIPE", help="start it now, and never stop it"
    )
    parser.add_argument(
        "--alias",
        action="append",
        default=[],
        type=_alias,
        metavar="PATTERN=RECIPE",
        help="answer for other model names, such as 'claude-*=qwen3-4b'",
    )
    parser.add_argument(
        "--memory",
        type=_memory,
        metavar="SIZE",
        help="what all models may take, such as 100G (default: all but HOST_RESERVE_GIB)",
    )
    parser.add_argument("--native", action="store_true", help="start the models without Docker")
    parser.add_argument("--solo", action="store_true", help="start the models on this machine alone")
    add_settings_options(parser)
    way = parser.add_mutually_exclusive_group()
    way.add_argument("-d", "--daemon", action="store_true", help="return once it listens")
    way.add_argument("--install", action="store_true", help="write a systemd user unit with these options")
    way.add_argument("--stop", action="store_true", help="end the gateway, and leave its models serving")


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    return parser.parse_intermixed_args(words)


def _alias(text: str) -> tuple[str, str]:
    pattern, _, recipe = (part.strip() for part in text.partition("="))
    if not (pattern and recipe):
        raise argparse.ArgumentTypeError("write PATTERN=RECIPE, such as 'claude-*=qwen3-4b'")
    return pattern, recipe


def _memory(text: str) -> int:
    try:
        if (amount := size(text.strip().removesuffix("B").removesuffix("i"))) >= _LEAST_MEMORY:
            return amount
    except ValueError:
        raise argparse.ArgumentTypeError("write a whole number and a unit, such as 100G") from None
    raise argparse.ArgumentTypeError("no model fits that; write a size such as 100G")


def execute(args: argparse.Namespace) -> int:
    if args.stop:
        say(
            "Stopped the gateway. Its models carry on." if record.stop_gateway() else "No gateway is running."
        )
        return 0
    resolved = _settings(args)
    options, launcher = _options(args, resolved), _launcher(args)
    if not (args.daemon or args.install):
        logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
        server.serve(options, launcher, partial(_print_address, options))
        return 0
    # What can be refused is refused here, where the user sees it.
    server.planned_models(options, launcher)
    words, env = _own_words(args, launcher), {entry.name: entry.value for entry in args.overrides}
    if args.install:
        _install(words, env, resolved)
        return 0
    record.refuse_a_second()
    server.listen(options).close()
    background.detach(words, env)
    _print_address(options)
    say(f"Its log is {record.log_file()}. `sparkserve gateway --stop` ends it.")
    return 0


def _settings(args: argparse.Namespace) -> Resolved:
    entries, findings = read_entries(working_folder(), args.config)
    resolved = resolve_settings([*entries, *args.overrides], os.environ)
    if has_errors(findings := [*findings, *resolved.findings]):
        raise Refusal(*findings)
    print_findings(findings)
    return resolved


def _options(args: argparse.Namespace, resolved: Resolved) -> Options:
    address, port = resolved.settings.BIND_ADDRESS, resolved.settings.PORT
    if resolved.api_key is None and not is_local(address):
        message = f"the gateway would listen on {address} with no key, so anyone could start and stop models"
        raise refuse("open-gateway", message, "Set API_KEY in .env, or pass --host 127.0.0.1.")
    recipes = _by_name(args.recipes) if args.recipes else _seen_here()
    for reference in args.keep:
        recipes[recipe_name(reference)] = recipes.get(recipe_name(reference)) or reference
    for _, reference in args.alias:
        recipes.setdefault(recipe_name(reference), reference)
    if not recipes:
        fix = "Name them, as in `sparkserve gateway qwen3-4b gpt-oss-120b`. `sparkserve list` has more."
        raise refuse(
            "no-recipes", "the gateway has no recipe to serve: none has answered on this machine", fix
        )
    return Options(
        address,
        port,
        resolved.api_key,
        recipes,
        kept=frozenset(map(recipe_name, args.keep)),
        aliases=tuple((pattern, recipe_name(recipe)) for pattern, recipe in args.alias),
        idle_seconds=args.idle,
        memory_bytes=args.memory,
        reserve_bytes=round(resolved.supervision.host_reserve_gib * 2**30),
    )


def _by_name(references: list[str]) -> dict[str, str | None]:
    recipes: dict[str, str | None] = {}
    for reference in references:
        if (other := recipes.setdefault(name := recipe_name(reference), reference)) != reference:
            raise refuse(
                "same-name", f"{other} and {reference} are both named {name}", "List one, or rename a file."
            )
    return recipes


def _seen_here() -> dict[str, str | None]:
    """List what runs, and the catalogue's recipes that have answered before."""
    known = catalogue(working_folder())
    return {
        each.name: each.name if each.name in known else None
        for each in list_servers()
        if each.state and each.record and each.state.rank == 0
        if each.running or (each.name in known and each.state.last_times)
    }


def _launcher(args: argparse.Namespace) -> Launcher:
    overrides = [entry for entry in args.overrides if entry.name not in _OF_THE_GATEWAY_ALONE]
    words = [f"--config={args.config.absolute()}"] if args.config else []
    words += [flag for flag, given in (("--native", args.native), ("--solo", args.solo)) if given]

    def plan(reference: str) -> Plan:
        request = request_from(argparse.Namespace(config=args.config, overrides=overrides), reference)
        return make_plan(replace(request, solo=args.solo, image="no-docker" if args.native else "unseen"))

    return Launcher(
        plan, [*words, *(f"-e{entry.name}" for entry in overrides)], {e.name: e.value for e in overrides}
    )


def _own_words(args: argparse.Namespace, launcher: Launcher) -> list[str]:
    """Return the words that start this gateway in the foreground. Each `-e` has its value in the shell."""
    words = [*args.recipes, *launcher.words]
    words += [f"-e{entry.name}" for entry in args.overrides if entry.name in _OF_THE_GATEWAY_ALONE]
    words += [f"--keep={recipe}" for recipe in args.keep]
    words += [f"--alias={pattern}={recipe}" for pattern, recipe in args.alias]
    return words + [f"--{name}={value}" for name in ("idle", "memory") if (value := getattr(args, name))]


def _install(words: list[str], env: Mapping[str, str], resolved: Resolved) -> None:
    # A unit has no shell, so a key that only the shell has would be lost, and the gateway left open.
    variables = {
        name: entry.value
        for name, entry in resolved.given.items()
        if os.environ.get(name) == entry.value and (name in resolved.names or name == "VLLM_API_KEY")
    } | dict(env)
    path = background.install_unit(words, variables)
    say(f"Wrote {path}. These start it now, and at each boot:")
    print("systemctl --user daemon-reload")
    print(f"systemctl --user enable --now {background.UNIT}")
    print(f"sudo loginctl enable-linger {getpass.getuser()}")
    if any(secrets_of(variables)):
        fix = "Put it in .env instead, and install again."
        print_findings([warning("secret-in-unit", "the unit holds a secret, readable by you alone", fix)])


def _print_address(options: Options) -> None:
    url = local_url(options.address, options.port)
    print(f"The gateway serves {', '.join(options.recipes)} at {url}/v1\nIts page is at {url}/", flush=True)
