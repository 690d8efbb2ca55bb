"""The `sparkserve` command.

Each command is the module of its name, with `configure(parser)` and `execute(args) -> int`. Only the chosen
one is imported, which keeps a dry run quick.
"""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from sparkserve import __version__
from sparkserve.base.entries import hide_tokens, shown, shown_finding
from sparkserve.base.findings import Finding, Refusal, error, nearest, os_error
from sparkserve.cli.output import print_findings, print_json, say

GROUPS = {
    "Serve": {
        "run": "check a recipe, fetch what is missing, start it and wait for an answer",
        "status": "show what runs",
        "top": "watch speed, requests, cache and memory",
        "logs": "show or explain a server's log",
        "restart": "boot a recipe's last good launch again, or the one before it",
        "stop": "stop a recipe, or all of them",
        "gateway": "serve several recipes at one address, each started when a request names it",
        "connect": "print the settings that point a client at a model",
    },
    "Choose and change a recipe": {
        "list": "show the catalogue of recipes",
        "fit": "say whether a model fits, and at what context, before any download",
        "new": "write a recipe for any model, as a file to edit",
        "search": "find a recipe here and in other people's catalogues",
        "source": "add, update, list or remove other people's catalogues",
        "check": "validate recipes without starting them",
        "show": "show each setting of a recipe: its value, its source and its meaning",
        "set": "keep a setting's value for one recipe alone",
        "convert": "make a recipe of a pasted command, or of eugr's or sparkrun's",
    },
    "Measure": {
        "smoke": "check that a server answers correctly",
        "bench": "measure how fast a server is",
        "eval": "measure how good a model's answers are, and compare two",
        "tune": "boot a recipe with several values of its settings, and rank them",
        "report": "run doctor, smoke and bench, and write one report",
    },
    "Look after the machine": {
        "doctor": "check this host",
        "selftest": "boot a few random layers of a recipe's model on this GPU, before the download",
        "download": "fetch and verify a recipe's weights",
        "disk": "show what takes disk space, for which recipe, and when it was last used",
        "rm": "remove the weights, layers and logs of a recipe",
        "prune": "remove what no recipe needs any more",
        "image": "build, verify, export or import the image",
        "lock": "update, check, fetch or freeze the wheel lock",
    },
    "Other": {
        "completion": "print the script that completes commands and recipe names in a shell",
        "entrypoint": "validate the environment, then supervise vLLM (what the container runs)",
    },
}
COMMANDS = {name: job for group in GROUPS.values() for name, job in group.items()}

_EXAMPLES = """\
  sparkserve list                          # what can be served
  sparkserve run qwen3-4b -d               # start it, and return once it answers
  sparkserve set qwen3-4b PORT=8001        # keep a value for that recipe
  sparkserve logs --explain                # why did it fail?
  sparkserve help run                      # one command's options"""
# What people type who know Docker, Ollama or vLLM.
_USUAL_WORDS = {
    **dict.fromkeys(("serve", "start", "up"), "run"),
    "down": "stop",
    "ps": "status",
    "ls": "list",
    "pull": "download",
    "config": "set",
    "upgrade": "lock",
}
_VERBOSE = "--verbose"
_VERBOSE_HELP = f"{_VERBOSE}, with any command, shows each Docker and SSH command, with secrets hidden."


class _Parser(argparse.ArgumentParser):
    """A parser that repeats no secret when it quotes the words that it cannot place."""

    def error(self, message: str) -> NoReturn:
        start, colon, words = message.partition("unrecognized arguments:")
        super().error(hide_tokens(start) + colon + shown("", words))


def _answer_without_command(argv: Sequence[str]) -> NoReturn:
    """Show the help or the version, or say that the first word is no command."""
    groups = (
        f"{title}:\n" + "\n".join(f"  {name:<11} {job}" for name, job in group.items())
        for title, group in GROUPS.items()
    )
    parser = _Parser(
        prog="sparkserve",
        usage="sparkserve COMMAND [options]",
        description="\n\n".join(["Serve large language models with vLLM on NVIDIA DGX Spark.", *groups]),
        epilog=f"examples:\n{_EXAMPLES}\n\n{_VERBOSE_HELP}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"sparkserve {__version__}")
    parser.add_argument("command", nargs="?", help=argparse.SUPPRESS)
    if (word := parser.parse_args(argv[:1]).command) is None:
        parser.exit(2, parser.format_help())
    parser.error(f"there is no command {word[:80]!r}. {_guess(word)}`sparkserve help` lists them.")


def _guess(word: str) -> str:
    from sparkserve.base.paths import working_folder
    from sparkserve.recipes.catalogue import catalogue

    if "/" in word or word.endswith((".yaml", ".yml")) or word in catalogue(working_folder()):
        return f"Did you mean `sparkserve run {word}`? "
    guess = _USUAL_WORDS.get(word) or nearest(word, COMMANDS)
    return f"Did you mean {guess}? " if guess else ""


def command_parser(name: str) -> argparse.ArgumentParser:
    """Import one command, and return the parser of its options."""
    parser = _Parser(prog=f"sparkserve {name}", description=COMMANDS[name], epilog=_VERBOSE_HELP)
    import_module(f"sparkserve.cli.{name}").configure(parser)
    return parser


def _fail(findings: Sequence[Finding], args: argparse.Namespace) -> int:
    if getattr(args, "json", False):
        print_json({"findings": [shown_finding(finding).as_json() for finding in findings]})
    print_findings(findings)
    return 1


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error has it, for an ASCII locale
    try:
        return _main(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        say("Interrupted.")
        return 130


def _main(words: list[str]) -> int:
    if "_ARGCOMPLETE" in os.environ:
        from sparkserve.cli.completion import complete

        complete(words)
    if words[:1] == ["help"]:
        words = [*words[1:], "--help"]
    ours = words[: words.index("--")] if "--" in words else words
    if _VERBOSE not in ours:
        return _run(words)
    from sparkserve.base.trace import showing_commands

    # Taken out here, so that it may stand anywhere and makes no command's abbreviations ambiguous.
    with showing_commands():
        return _run([word for word in ours if word != _VERBOSE] + words[len(ours) :], verbose=True)


def _run(argv: Sequence[str], *, verbose: bool = False) -> int:
    if not argv or (name := argv[0]) not in COMMANDS:
        _answer_without_command(argv)
    parser, command = command_parser(name), import_module(f"sparkserve.cli.{name}")
    # A command that passes arguments on to vLLM brings its own `parse`.
    args = getattr(command, "parse", argparse.ArgumentParser.parse_args)(parser, argv[1:])
    try:
        return int(command.execute(args))
    except Refusal as refusal:
        return _fail(refusal.findings, args)
    except BrokenPipeError:
        # The reader left, as `| head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as problem:
        return _fail([os_error(problem)], args)
    except Exception as problem:
        if verbose:
            raise
        return _fail([_our_fault(problem)], args)


def _our_fault(problem: Exception) -> Finding:
    """Say what was raised and where. The exception's text is left out, as it may quote a secret."""
    from traceback import extract_tb

    frames = extract_tb(problem.__traceback__)[-4:]
    where = " < ".join(f"{os.path.basename(each.filename)}:{each.lineno}" for each in reversed(frames))
    message = f"sparkserve has a fault of its own: {type(problem).__name__} at {where}"
    return error("internal-error", message, f"Please report this. With {_VERBOSE} it shows its traceback.")
