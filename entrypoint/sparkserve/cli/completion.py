"""`sparkserve completion`, and the answer to the shell's Tab key. argcomplete speaks to the shell."""

import argparse
import os
from collections.abc import Sequence
from typing import Any

from argcomplete import autocomplete, shellcode
from argcomplete.completers import FilesCompleter

from sparkserve.cli.main import COMMANDS, command_parser

_SET_UP = """\
examples:
  eval "$(%(prog)s bash)"     # in ~/.bashrc
  eval "$(%(prog)s zsh)"      # in ~/.zshrc, after compinit
  %(prog)s fish | source      # in ~/.config/fish/config.fish"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class, parser.epilog = argparse.RawDescriptionHelpFormatter, _SET_UP
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))


def execute(args: argparse.Namespace) -> int:
    # fish calls the command by its name, and the launcher is not on the PATH.
    commands = ["sparkserve"] if args.shell == "fish" else ["sparkserve", "run-recipe.sh"]
    print(shellcode(commands, shell=args.shell), flush=True)
    return 0


def complete(words: Sequence[str]) -> None:
    """Answer the shell and end the process. `words` is ["run"] where the line starts with the launcher."""
    if words and words[0] in COMMANDS:
        parser = _with_completers(command_parser(words[0]))
    else:
        parser = argparse.ArgumentParser(prog="sparkserve")
        commands = parser.add_subparsers()
        typed = os.environ["COMP_LINE"].split()[1:2]
        for name, job in COMMANDS.items():
            options = [_with_completers(command_parser(name))] if name in typed else []
            commands.add_parser(name, help=job, parents=options, add_help=False)
        commands.add_parser("help", help="show a command's options").add_argument("command", choices=COMMANDS)
    autocomplete(parser, always_complete_options=False)


def _with_completers(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    for action in parser._actions:
        if "RECIPE" in str(action.metavar):
            vars(action)["completer"] = _recipes
        elif action.metavar == "SOURCE":
            vars(action)["completer"] = _sources
        elif isinstance(action, argparse._SubParsersAction):
            for each in action.choices.values():
                _with_completers(each)
        elif action.metavar == "NAME=VALUE":
            vars(action)["completer"] = _settings
    return parser


def _recipes(prefix: str, **_: Any) -> list[str]:
    from sparkserve.base.paths import working_folder
    from sparkserve.recipes.catalogue import catalogue
    from sparkserve.recipes.sources.store import recipes_of_sources

    if prefix.startswith("@"):
        return list(recipes_of_sources())
    if prefix.startswith((".", "~")) or "/" in prefix:
        return list(FilesCompleter(("yaml", "yml"))(prefix))
    return list(catalogue(working_folder()))


def _sources(**_: Any) -> list[str]:
    from sparkserve.recipes.sources.store import source_names

    return source_names()


def _settings(parsed_args: argparse.Namespace, **_: Any) -> list[str]:
    from sparkserve.plan.request import read_request
    from sparkserve.settings.general import FLAG_SETTINGS
    from sparkserve.settings.resolve import GENERAL_SETTINGS

    loaded = read_request(getattr(parsed_args, "recipe", None), os.environ).loaded
    own = loaded.recipe.settings if loaded else {}
    return [f"{name}=" for name in sorted(GENERAL_SETTINGS.union(FLAG_SETTINGS, own))]
