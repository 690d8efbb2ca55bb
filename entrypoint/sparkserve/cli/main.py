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

from sparkserve import __version__
from sparkserve.base.findings import Finding, Refusal, error, os_error
from sparkserve.cli.output import print_findings, print_json, say

COMMANDS = {
    "run": "check a recipe, fetch what is missing, start it and wait for an answer",
    "list": "show the catalogue of recipes",
    "check": "validate recipes without starting them",
    "set": "keep a setting's value for one recipe alone",
    "convert": "write an eugr or sparkrun recipe in our format",
    "restart": "boot a recipe's last good launch again, or the one before it",
    "status": "show what runs",
    "logs": "show or explain a server's log",
    "stop": "stop a recipe, or all of them",
    "doctor": "check this host",
    "download": "fetch and verify a recipe's weights",
    "lock": "update, check, fetch or freeze the wheel lock",
    "image": "build, verify, export or import the image",
    "selftest": "boot a few random layers of a recipe's model on this GPU, before the download",
    "smoke": "check that a server answers correctly",
    "bench": "measure how fast a server is",
    "eval": "measure how good a model's answers are, and compare two",
    "report": "run doctor, smoke and bench, and write one report",
    "entrypoint": "validate the environment, then supervise vLLM (what the container runs)",
}

_VERBOSE = "--verbose"
_VERBOSE_HELP = f"{_VERBOSE}, with any command, shows each Docker and SSH command, with secrets hidden."


def _choose(argv: Sequence[str]) -> str:
    parser = argparse.ArgumentParser(
        prog="sparkserve",
        usage="sparkserve COMMAND [options]",
        description="Serve large language models with vLLM on NVIDIA DGX Spark.\n\ncommands:\n"
        + "\n".join(f"  {name:<11} {job}" for name, job in COMMANDS.items()),
        epilog=_VERBOSE_HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"sparkserve {__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of the above")
    return str(parser.parse_args(argv[:1]).command)


def _fail(findings: Sequence[Finding], args: argparse.Namespace) -> int:
    if getattr(args, "json", False):
        print_json({"findings": [finding.as_json() for finding in findings]})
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
    ours = words[: words.index("--")] if "--" in words else words
    if _VERBOSE not in ours:
        return _run(words)
    from sparkserve.base.trace import showing_commands

    # Taken out here, so that it may stand anywhere and makes no command's abbreviations ambiguous.
    with showing_commands():
        return _run([word for word in ours if word != _VERBOSE] + words[len(ours) :], verbose=True)


def _run(argv: Sequence[str], *, verbose: bool = False) -> int:
    name = _choose(argv)
    command = import_module(f"sparkserve.cli.{name}")
    parser = argparse.ArgumentParser(
        prog=f"sparkserve {name}", description=COMMANDS[name], epilog=_VERBOSE_HELP
    )
    command.configure(parser)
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
