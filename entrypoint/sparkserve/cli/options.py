"""The options that every command with a recipe shares, and the request that they make."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from sparkserve.base.console import Say
from sparkserve.base.entries import NAME, Entry, Source
from sparkserve.plan.request import Request, host_environment, read_request

if TYPE_CHECKING:
    from sparkserve.models.lookup import Reach

Options = argparse._ActionsContainer
"""A parser, or one group of its options."""


def add_config_option(parser: Options) -> None:
    parser.add_argument("--config", type=Path, metavar="ENV_FILE", help="read this file in place of .env")


def add_settings_options(parser: Options) -> None:
    add_config_option(parser)
    parser.add_argument(
        "-e",
        "--env",
        dest="overrides",
        action="append",
        default=[],
        type=parse_entry,
        metavar="NAME=VALUE",
        help="a setting or an engine variable, stronger than .env; NAME alone takes the shell's value",
    )


def add_setting_option(parser: Options, setting: str, *flags: str, metavar: str, meaning: str = "") -> None:
    """An option that is short for `-e SETTING=VALUE`."""
    parser.add_argument(
        *flags,
        dest="overrides",
        action="append",
        default=[],
        type=lambda value: Entry(setting, value, flags[0], Source.OPTION),
        metavar=metavar,
        help=f"{meaning} [{setting}]" if meaning else f"sets {setting}",
    )


def request_from(
    args: argparse.Namespace,
    reference: str | None,
    passthrough: Sequence[str] = (),
    *,
    reach: "Reach" = "cache-first",
    report: Say | None = None,
    before_lookup: Callable[[str], None] | None = None,
) -> Request:
    """Read the settings and the recipe. For a model's name, a recipe is made: see `with_model_recipe`.

    That may wait for the Hub, so `before_lookup` is first given the recipe's name.
    """
    request = read_request(
        reference, host_environment(), env_file=args.config, overrides=args.overrides, passthrough=passthrough
    )
    if request.loaded is None:
        from sparkserve.models.lookup import model_in, with_model_recipe

        if before_lookup and model_in(request, reference):
            before_lookup(request.name)
        request = with_model_recipe(request, reference, reach=reach, report=report)
    return replace(request, look_at_paths=True)


def parse_entry(text: str) -> Entry:
    name, equals, value = text.partition("=")
    if not NAME.fullmatch(name):
        raise argparse.ArgumentTypeError("write NAME=VALUE, with letters, digits and _ in the name")
    if not equals and name not in os.environ:
        raise argparse.ArgumentTypeError("write NAME=VALUE; the shell has no variable of that name")
    return Entry(name, value if equals else os.environ[name], "-e", Source.OVERRIDE)


def parse_seconds(text: str) -> float:
    """Read a time such as `90`, `45s`, `30m`, `1.5h` or `7d`."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(|s|m|min|h|d)", text.strip().lower())
    if not found or not float(found[1]):
        raise argparse.ArgumentTypeError("write a time above zero, such as 45s, 30m, 2h or 7d")
    return float(found[1]) * {"m": 60, "min": 60, "h": 3600, "d": 86400}.get(found[2], 1)
