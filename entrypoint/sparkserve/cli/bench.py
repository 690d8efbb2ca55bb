"""`sparkserve bench` and `sparkserve bench compare`"""

import argparse
from dataclasses import replace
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
    real_number,
    storable_text,
    whole_number,
    write,
)
from sparkserve.cli.target import find_chat_target
from sparkserve.probe.bench import Settings, bench
from sparkserve.probe.compare import compare
from sparkserve.probe.forum import forum_post
from sparkserve.probe.markdown import benchmark_markdown, comparison_markdown
from sparkserve.probe.plot import plot
from sparkserve.probe.results import load
from sparkserve.probe.workloads import WORKLOADS

MAX_STREAMS = 512


def svg_path(text: str) -> Path:
    if not text.lower().endswith(".svg"):
        raise argparse.ArgumentTypeError("the plot is an SVG picture, so end its name in .svg")
    return Path(text)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "`sparkserve bench compare A.json B.json` compares two saved results."
    add_server_options(parser)
    add_cases(parser)
    add = parser.add_argument_group(
        "situations", "Each size is measured on its own, after the cases."
    ).add_argument
    sizes = list_of(whole_number(256, MAX_TOKENS))
    add("--beside", type=sizes, default=(), metavar="A,B", help="decode speed while so long a prompt is read")
    add(
        "--second-turn", type=sizes, default=(), metavar="A,B", help="the next turn of so long a conversation"
    )
    _add_output(parser)


def add_cases(parser: argparse.ArgumentParser) -> None:
    """Add the options that `settings_of` reads."""
    usual = Settings()
    add = parser.add_argument_group(
        "what to measure", "Every combination of the lists is a case."
    ).add_argument
    add(
        "--prompt-tokens",
        type=list_of(whole_number(1, MAX_TOKENS)),
        default=(),
        metavar="A,B",
        help=f"default: {','.join(map(str, usual.preferred_prompt_tokens))}, as far as they fit the context",
    )
    add(
        "--output-tokens",
        type=whole_number(1, 2**17),
        default=usual.output_tokens,
        metavar="N",
        help="default: %(default)s",
    )
    add(
        "--concurrency",
        type=list_of(whole_number(1, MAX_STREAMS)),
        default=usual.concurrency,
        metavar="A,B",
        help="streams at once (default: 1)",
    )
    add(
        "--workload",
        type=list_of(one_of(WORKLOADS)),
        default=usual.workloads,
        metavar="A,B",
        help=f"of {', '.join(WORKLOADS)} (default: prose)",
    )
    add(
        "--depth",
        type=list_of(whole_number(0, MAX_TOKENS)),
        default=usual.depths,
        metavar="A,B",
        help="tokens of context loaded before the prompt (default: 0)",
    )
    add("--runs", type=whole_number(1, 1000), default=usual.runs, metavar="N", help="default: %(default)s")
    add(
        "--warmup",
        type=whole_number(0, 100),
        default=usual.warmup,
        metavar="N",
        help="runs of each case that are thrown away (default: %(default)s)",
    )
    add("--temperature", type=real_number(0, 2), help="default: the server's")


def settings_of(args: argparse.Namespace) -> Settings:
    return Settings(
        prompt_tokens=args.prompt_tokens,
        output_tokens=args.output_tokens,
        concurrency=args.concurrency,
        workloads=args.workload,
        depths=args.depth,
        runs=args.runs,
        warmup=args.warmup,
        temperature=args.temperature,
    )


def _add_output(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("output")
    add, printed = group.add_argument, group.add_mutually_exclusive_group()
    printed.add_argument("--json", action="store_true", help="print JSON, not a Markdown table")
    printed.add_argument(
        "--format",
        choices=("table", "forum"),
        help="forum: a short post in llama-benchy's rows (default: table)",
    )
    add("--save", type=Path, metavar="FILE", help="also write the JSON to a file")
    add("--plot", type=svg_path, metavar="FILE.svg", help="also draw the results")
    add(
        "--note",
        type=storable_text,
        metavar="TEXT",
        help="kept with the results: say what sparkserve cannot see",
    )


def execute(args: argparse.Namespace) -> int:
    if args.compare:
        return show_comparison(compare(load(args.a), load(args.b)), comparison_markdown, as_json=args.json)
    for path in filter(None, (args.save, args.plot)):
        check_writable(path)
    target = find_chat_target(args)
    settings = replace(settings_of(args), note=args.note, beside=args.beside, second_turn=args.second_turn)
    with live_progress() as progress:
        benchmark = bench(target, settings, progress)
    try:
        # An empty result must not replace an earlier one.
        if args.save and benchmark.results:
            write(args.save, benchmark.model_dump_json(indent=2) + "\n")
        if args.plot and benchmark.results:
            write(args.plot, plot(benchmark))
    finally:
        if args.json:
            print_json(benchmark.model_dump(mode="json"))
        else:
            print((forum_post if args.format == "forum" else benchmark_markdown)(benchmark), flush=True)
    return conclude(benchmark.findings)
