"""`sparkserve eval` and `sparkserve eval compare`"""

import argparse
import re
from pathlib import Path

from sparkserve.cli.comparing import conclude, show_comparison
from sparkserve.cli.comparing import parse as parse
from sparkserve.cli.live import live_progress
from sparkserve.cli.output import print_json
from sparkserve.cli.probing import (
    MAX_TOKENS,
    add_server_options,
    check_writable,
    list_of,
    one_of,
    storable_text,
    whole_number,
    write,
)
from sparkserve.cli.target import find_target
from sparkserve.probe.quality.answers import DOORS, USUAL_DEPTHS
from sparkserve.probe.quality.compare import compare
from sparkserve.probe.quality.evaluate import SUITES, Settings, evaluate
from sparkserve.probe.quality.markdown import comparison_markdown, evaluation_markdown
from sparkserve.probe.quality.material import Material, read_material
from sparkserve.probe.quality.scores import load
from sparkserve.probe.quality.tool_bench import SETS


def _scenarios(text: str) -> tuple[str, ...]:
    if text.strip() in SETS:
        return (text.strip(),)
    names = tuple(dict.fromkeys(name.strip().upper() for name in text.split(",")))
    if not all(re.fullmatch(r"TC-[0-9]{2,3}", name) for name in names):
        raise argparse.ArgumentTypeError(f"give one of {', '.join(SETS)}, or IDs such as TC-01,TC-02")
    return names


def _depths(text: str) -> tuple[int, ...]:
    depths = list_of(whole_number(0, 100))(text.replace("%", ""))
    if len(depths) > len(DOORS):
        raise argparse.ArgumentTypeError(f"give at most {len(DOORS)} values")
    return tuple(sorted(depths))


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "`sparkserve eval compare A.json B.json` compares two saved results."
    add_server_options(parser)
    add = parser.add_argument_group("what to measure").add_argument
    add(
        "--suite",
        type=list_of(one_of(SUITES)),
        action="extend",
        default=[],
        metavar="A,B",
        help=f"of {', '.join(SUITES)} (default: those that the recipe claims, or only --prompts)",
    )
    add("--prompts", type=Path, metavar="FILE", help="your own prompts as .jsonl, or any text to score")
    add("--runs", type=whole_number(1, 100), default=1, metavar="N", help="of each graded case (default: 1)")
    add(
        "--scenarios",
        type=_scenarios,
        default=("standard",),
        metavar="SET|ID,ID",
        help=f"for tools: {', '.join(SETS)}, or IDs such as TC-01 (default: standard)",
    )
    add(
        "--lengths",
        type=list_of(whole_number(512, MAX_TOKENS)),
        default=(),
        metavar="A,B",
        help="for recall, in tokens (default: 1K,4K,16K,64K, as far as they fit the context)",
    )
    add(
        "--depths",
        type=_depths,
        default=USUAL_DEPTHS,
        metavar="A,B",
        help=f"for recall, in percent of the prompt (default: {','.join(map(str, USUAL_DEPTHS))})",
    )
    add(
        "--max-tokens", type=whole_number(1, 2**17), metavar="N", help="of an answer, for tools and --prompts"
    )
    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print JSON, not Markdown tables")
    add("--save", type=Path, metavar="FILE", help="also write the JSON to a file")
    add("--note", type=storable_text, metavar="TEXT", help="kept with the results")


def execute(args: argparse.Namespace) -> int:
    if args.compare:
        return show_comparison(compare(load(args.a), load(args.b)), comparison_markdown, as_json=args.json)
    if args.save:
        check_writable(args.save)
    settings = Settings(
        suites=args.suite,
        own=read_material(args.prompts) if args.prompts else Material(),
        runs=args.runs,
        scenarios=args.scenarios,
        lengths=args.lengths,
        depths=args.depths,
        max_tokens=args.max_tokens,
        note=args.note,
    )
    target = find_target(args)
    with live_progress() as progress:
        evaluation = evaluate(target, settings, progress)
    try:
        # An empty result must not replace an earlier one.
        if args.save and not evaluation.is_empty:
            write(args.save, evaluation.model_dump_json() + "\n")
    finally:
        if args.json:
            print_json(evaluation.model_dump(mode="json"))
        else:
            print(evaluation_markdown(evaluation), flush=True)
    return conclude(evaluation.findings)
