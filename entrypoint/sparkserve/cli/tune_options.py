"""The options of `sparkserve tune`, and the combinations that its `--try` lists make."""

import argparse
import csv
import math
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from sparkserve.base.entries import NAME, is_secret
from sparkserve.cli.bench import add_cases, svg_path
from sparkserve.cli.options import add_setting_option, add_settings_options
from sparkserve.cli.probing import add_request_options, whole_number
from sparkserve.probe.tuning.ranking import METRICS
from sparkserve.settings.rules import HOST_VARIABLES

MAX_TRIALS = 64


def _values(text: str) -> tuple[str, list[str]]:
    name, _, listed = (part.strip() for part in text.partition("="))
    try:
        values = [value.strip() for value in next(csv.reader([listed], skipinitialspace=True, strict=True))]
    except csv.Error:
        values = []
    if not (NAME.fullmatch(name) and values and all(value and value.isprintable() for value in values)):
        raise argparse.ArgumentTypeError("write NAME=A,B, with a value that holds a comma in double quotes")
    if is_secret(name) or name in (*HOST_VARIABLES, "RECIPE"):
        raise argparse.ArgumentTypeError(f"{name} is not a setting to tune")
    return name, values


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s RECIPE --try NAME=A,B [--try ...] [options] [-- VLLM_ARGS]"
    parser.set_defaults(url=None, model=None)
    add = parser.add_argument
    add("recipe", metavar="RECIPE", help="a name or a path")
    add(
        "--try",
        dest="tried",
        action="append",
        required=True,
        type=_values,
        metavar="NAME=A,B",
        help="values of a setting or an engine variable; every combination is a trial",
    )
    add("--rank-by", choices=METRICS, default="total", help="default: total, all streams' decode speed")
    add(
        "--rounds",
        type=whole_number(1, 20),
        default=1,
        metavar="N",
        help="boot each trial so many times, in turns, and judge by the noise between boots (default: 1)",
    )
    add("--keep", action="store_true", help="keep the winner without asking, as `set` would")
    add("--fresh", action="store_true", help="do not resume an interrupted tuning")
    add("--dry-run", action="store_true", help="check and list the trials, and estimate their time")
    add("--solo", action="store_true", help="use this machine alone, whatever CLUSTER_NODES says")
    add("--native", action="store_true", help="run without Docker (default: as the recipe runs now)")
    add_settings_options(parser)
    add_setting_option(parser, "PORT", "--port", metavar="N")
    add_setting_option(parser, "CLUSTER_NODES", "-n", "--nodes", metavar="HEAD,WORKER")
    add_cases(parser)
    add_request_options(parser.add_argument_group("the requests"))
    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print JSON, not a Markdown table")
    add("--save", type=Path, metavar="FILE", help="also write the JSON to a file")
    add("--plot", type=svg_path, metavar="FILE.svg", help="also draw every figure of every trial")


def parse(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    split = argv.index("--") if "--" in argv else len(argv)
    args = parser.parse_args(argv[:split], argparse.Namespace(passthrough=argv[split + 1 :]))
    lists: dict[str, list[str]] = {}
    for name, values in args.tried:
        lists[name] = list(dict.fromkeys([*lists.get(name, ()), *values]))
    if not 2 <= (count := math.prod(map(len, lists.values()))) <= MAX_TRIALS:
        parser.error(f"--try must make 2 to {MAX_TRIALS} combinations, not {count:,}")
    args.combinations = [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]
    return args
