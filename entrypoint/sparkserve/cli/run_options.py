"""The options of `sparkserve run`: our own, and all of eugr's `run-recipe.sh`."""

import argparse
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from sparkserve.base.entries import Entry, Source
from sparkserve.base.findings import Finding, error, nearest, warning
from sparkserve.base.paths import shipped
from sparkserve.cli.options import Options, add_setting_option, add_settings_options, request_from
from sparkserve.cli.output import say
from sparkserve.flags.table import locked_table
from sparkserve.flags.words import matches
from sparkserve.plan.container_options import ContainerOptions, Published, Volume
from sparkserve.plan.request import Request
from sparkserve.recipes.foreign.translate import ON_NATIVE_EXECUTOR, SETTING_OF_VALUE

T = TypeVar("T")

_GIB = 2**30
_LIMITS = {
    "--mem-limit-gb": ("mem_limit", _GIB),
    "--mem-swap-limit-gb": ("memswap_limit", _GIB),
    "--shm-size-gb": ("shm_size", _GIB),
    "--pids-limit": ("pids_limit", 1),
}
_REFUSED = {
    "--apply-vllm-pr": (
        "a pull request can change or vanish, so the same start would not give the same server",
        "Save its diff in a folder with a run.sh that applies it, and pass --apply-mod FOLDER.",
    ),
    "--keep-entrypoint": (
        "the supervisor is the container's entrypoint",
        "Convert the recipe, and name the image's own command in `image.command` "
        f"({shipped('docs/recipes.md')}).",
    ),
    "--earlyoom-args": (
        "the supervisor guards the memory itself",
        "Set MEMORY_GUARD_MIB and MEMORY_GUARD_SECONDS.",
    ),
}
_EPILOG = """\
examples:
  %(prog)s qwen3-4b -d                         # return once the model answers
  %(prog)s qwen3-4b --dry-run                  # check, and print the command
  %(prog)s qwen3-4b --max-model-len 64K --port 8001
  %(prog)s deepseek-v4-flash-2x -n spark1,spark2
  %(prog)s @SOURCE/RECIPE                      # see `sparkserve help source`
  %(prog)s qwen3-4b -- --seed 1                # give vLLM a flag

Any other option goes to vLLM. A NAME in brackets is the setting that `sparkserve set` keeps.
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [RECIPE] [options] [-- VLLM_ARGS]"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = f"{_EPILOG}{shipped('docs/moving-from-eugr.md')} compares the options with eugr's."
    parser.add_argument(
        "recipe", nargs="?", metavar="RECIPE", help="a name or a path (default: RECIPE in .env)"
    )
    _add_start_options(parser.add_argument_group("the start"))
    _add_server_options(parser.add_argument_group("the server"))
    _add_node_options(parser.add_argument_group("several machines"))
    _add_container_options(parser.add_argument_group("the image and the container"))
    _add_eugrs_options(parser.add_argument_group("for those who know eugr's launcher or sparkrun"))


def _add_start_options(group: Options) -> None:
    _switches(
        group,
        ("-d --daemon", "return once the model answers"),
        ("--dry-run", "check and print what would run"),
        ("--json", "print the result as JSON"),
        ("--native", "run in a venv made from the lock, without Docker"),
        ("--build-only", "get the image and stop"),
        ("--download-only", "get the weights and stop"),
        ("--force-build", "pull and build the image again"),
        ("--force-download", "hash all the weights again, and fetch what is damaged"),
    )
    cpu = Entry("RECIPE_DEVICE", "cpu", "--cpu", Source.OPTION)
    text = "try a small model without a GPU [RECIPE_DEVICE]"
    group.add_argument("--cpu", dest="overrides", action="append_const", const=cpu, default=[], help=text)


def _add_server_options(group: Options) -> None:
    _settings(
        group,
        ("PORT", "--port", "N", "the API's port"),
        ("BIND_ADDRESS", "--host", "ADDRESS", "the address to listen on"),
        ("MAX_MODEL_LEN", "--max-model-len", "N", "the context in tokens, such as 64K"),
        ("GPU_MEMORY_UTILIZATION", "--gpu-mem --gpu-memory-utilization", "SHARE", "vLLM's share of memory"),
    )
    add_settings_options(group)


def _add_node_options(group: Options) -> None:
    _switches(
        group,
        ("--solo", "use this machine alone, whatever CLUSTER_NODES says"),
        ("--discover", "find the other Sparks and offer to write .env; go on if a recipe is named"),
    )
    _settings(
        group,
        ("CLUSTER_NODES", "-n --nodes", "HEAD,WORKER", "the machines, in rank order"),
        ("TENSOR_PARALLEL_SIZE", "--tp -tp --tensor-parallel", "N", "how many GPUs share each layer"),
        ("MASTER_PORT", "--master-port --head-port", "N", "the port on which the nodes meet"),
        ("ETH_IF", "--eth-if", "NAME", "the interface between the nodes"),
        ("IB_IF", "--ib-if", "LIST", "the RDMA devices"),
    )
    levels = ("VERSION", "WARN", "INFO", "TRACE")
    group.add_argument("--nccl-debug", type=str.upper, choices=levels, help="how much NCCL logs [NCCL_DEBUG]")


def _add_container_options(group: Options) -> None:
    _settings(
        group,
        ("RECIPE_IMAGE", "-t --container --image", "IMAGE", "another image; `sparkserve` means ours"),
        ("SKIP_MODS", "--skip-mods", "NAMES|all", "leave out these run.sh mods"),
        ("CONTAINER_NAME", "--name", "NAME", "the container's name"),
    )
    _repeated(group, "--apply-mod", "mods", str, "PATH", "one more run.sh mod, a folder or a zip file")
    _repeated(group, "-v --volume", "volumes", Volume.parse, "SRC:DST[:ro]", "mount a folder on every node")
    text = "publish a port, from a bridge network"
    _repeated(group, "-p --publish", "ports", Published.parse, "HOST:CONTAINER", text)
    group.add_argument("-j", dest="jobs", type=_positive, metavar="N", help="the most compile jobs at once")
    for flag, (key, _) in _LIMITS.items():
        group.add_argument(flag, dest=key, type=_positive, metavar="N", help=f"the container's {key}")
    _switches(group, ("--no-cache-dirs", "do not keep compiled kernels between starts"))


def _add_eugrs_options(group: Options) -> None:
    _repeated(group, "-o --option", "values", _pair, "KEY=VALUE", "replace one of such a recipe's `defaults`")
    _switches(
        group,
        ("-l --list", "show the catalogue and stop"),
        ("--show-env", "print .env, without its secrets; go on if a recipe is named"),
        ("--setup", "not needed: every start gets the image and the weights"),
        ("--non-privileged", "not needed: no container is privileged"),
        ("--earlyoom", "not needed: the supervisor guards the memory"),
    )
    _switches(
        group.add_mutually_exclusive_group(),
        ("--ray", "not followed: the nodes join through vLLM's own executor"),
        ("--no-ray", "not needed, for the same reason"),
    )
    group.add_argument("--keep-entrypoint", action="store_true", help=argparse.SUPPRESS)
    group.add_argument("--apply-vllm-pr", help=argparse.SUPPRESS)
    group.add_argument("--earlyoom-args", help=argparse.SUPPRESS)


def parse(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    split = argv.index("--") if "--" in argv else len(argv)
    ours, theirs = _sort(parser, list(argv[:split]))
    args = parser.parse_args(ours)
    args.passthrough = [*theirs, *argv[split + 1 :]]
    return args


def _sort(parser: argparse.ArgumentParser, words: list[str]) -> tuple[list[str], list[str]]:
    """Part our words from vLLM's. Left to argparse, `-pp 2` would publish a port and `-dp 2` detach."""
    options, table = parser._option_string_actions, locked_table()
    ours: list[str] = []
    theirs: list[str] = []
    named = False
    while words:
        word = words.pop(0)
        if not _is_option(word):
            ours.append(word)
            named = True
        elif option := _our_spelling(word, parser):
            takes_next = options[option].nargs != 0 and "=" not in word and (word[1] == "-" or word == option)
            if takes_next and words and (option in _REFUSED or not _is_option(words[0])):
                ours.append(f"{option}={words.pop(0)}")
            else:
                ours.append(option + "".join(word.partition("=")[1:]) if word[1] == "-" else word)
        else:
            name = re.split("[=.]", word)[0]
            known = [table.spellings[spelling] for spelling in matches(name, table)]
            if not known and (guess := nearest(name, options, 0.85)):
                parser.error(f"unknown option {name}; did you mean {guess}? vLLM's own flags can follow --")
            values = next((at for at, value in enumerate(words) if _is_option(value)), len(words))
            if "=" in word or (len(known) == 1 and known[0].arity == 0):
                values = 0
            elif not named or (len(known) == 1 and known[0].arity == 1):
                values = min(values, 1)  # the next word may be the recipe
            theirs += [word, *words[:values]]
            del words[:values]
    return ours, theirs


def _is_option(word: str) -> bool:
    return re.match(r"--?[A-Za-z]", word) is not None


def _our_spelling(word: str, parser: argparse.ArgumentParser) -> str | None:
    options, table = parser._option_string_actions, locked_table()
    name = word.partition("=")[0]
    if name in options:
        return name
    if not word.startswith("--"):  # `-j4` and `-eA=b` are ours, `-pp` and `-dcp` are vLLM's
        return word[:2] if word[:2] in options and name.partition(".")[0] not in table.spellings else None
    name = name.replace("_", "-")
    if name in options or name in table.spellings:
        return name if name in options else None
    starts = {id(action): option for option, action in options.items() if option.startswith(name)}
    return starts.popitem()[1] if len(starts) == 1 else None


def request_of(args: argparse.Namespace, before_lookup: Callable[[str], None] | None = None) -> Request:
    more = [
        Entry(SETTING_OF_VALUE[key], value, "-o", Source.OPTION)
        for key, value in args.values
        if key in SETTING_OF_VALUE
    ]
    if args.nccl_debug:
        more.append(Entry("NCCL_DEBUG", args.nccl_debug, "--nccl-debug", Source.OPTION))
    if args.jobs:
        jobs = dict.fromkeys(("MAX_JOBS", "CMAKE_BUILD_PARALLEL_LEVEL"), str(args.jobs))
        jobs |= dict.fromkeys(("NINJAFLAGS", "MAKEFLAGS"), f"-j{args.jobs}")
        more += [Entry(name, value, "-j", Source.OPTION) for name, value in jobs.items()]
    request = request_from(
        argparse.Namespace(config=args.config, overrides=[*args.overrides, *more]),
        args.recipe,
        args.passthrough,
        reach="cache" if args.dry_run else "hub",
        report=say,
        before_lookup=before_lookup,
    )
    limits = {key: getattr(args, key) * unit for key, unit in _LIMITS.values() if getattr(args, key)}
    return replace(
        request,
        solo=args.solo,
        values={key: value for key, value in args.values if key not in SETTING_OF_VALUE},
        more_mods=args.mods,
        container=ContainerOptions(tuple(args.volumes), tuple(args.ports), limits, not args.no_cache_dirs),
        findings=[*request.findings, *_review(args)],
    )


def _review(args: argparse.Namespace) -> Iterator[Finding]:
    for flag, (reason, fix) in _REFUSED.items():
        if getattr(args, flag[2:].replace("-", "_")) not in (None, False):
            yield error("eugr-option", f"{flag} is not offered: {reason}", fix)
    if args.ray:
        yield warning("no-ray", "--ray is not followed", ON_NATIVE_EXECUTOR)
    if args.earlyoom:
        message = "--earlyoom is not needed: the supervisor stops vLLM when memory runs short"
        yield warning("eugr-option", message, "Nothing. MEMORY_GUARD_MIB sets the threshold.")
    if args.memswap_limit and not 0 < (args.mem_limit or 0) <= args.memswap_limit:
        message = "--mem-swap-limit-gb is memory and swap together, and needs a --mem-limit-gb no larger"
        yield error("eugr-option", message, "Pass both, such as --mem-limit-gb 110 --mem-swap-limit-gb 120.")


def _switches(group: Options, *switches: tuple[str, str]) -> None:
    for flags, text in switches:
        group.add_argument(*flags.split(), action="store_true", help=text)


def _settings(group: Options, *rows: tuple[str, str, str, str]) -> None:
    for setting, flags, metavar, meaning in rows:
        add_setting_option(group, setting, *flags.split(), metavar=metavar, meaning=meaning)


def _repeated(
    group: Options, flags: str, dest: str, read: Callable[[str], object], metavar: str, text: str
) -> None:
    group.add_argument(
        *flags.split(),
        dest=dest,
        action="append",
        default=[],
        type=_explained(read),
        metavar=metavar,
        help=text,
    )


def _explained(read: Callable[[str], T]) -> Callable[[str], T]:
    def convert(text: str) -> T:
        try:
            return read(text)
        except ValueError as problem:
            raise argparse.ArgumentTypeError(str(problem)) from None

    return convert


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise ValueError("write KEY=VALUE")
    return key, value


def _positive(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d{0,8}", text, re.ASCII):
        raise argparse.ArgumentTypeError("give a positive whole number")
    return int(text)
