"""The options that `smoke`, `bench` and `report` share."""

import argparse
import json
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Literal, TypeVar

from sparkserve.base.findings import nearest, refuse
from sparkserve.cli.output import say
from sparkserve.probe.recall import DEFAULT_TOKENS
from sparkserve.probe.results import parse_json
from sparkserve.probe.smoke import ALL_CAPABILITIES

MAX_TOKENS = 16 * 2**20
_MAX_LIST = 32
_OWN_FIELDS = {"model", "messages", "stream", "stream_options", "max_tokens", "max_completion_tokens", "n"}
_Item = TypeVar("_Item")


def whole_number(lowest: int, highest: int) -> Callable[[str], int]:
    """Make a parser of whole numbers within these bounds.

    As in vLLM's flags, `8k` is 8,000 and `8K` is 8,192.
    """

    def parse(text: str) -> int:
        found = re.fullmatch(r"([0-9]{1,9})([kK]?)", text.strip())
        value = int(found[1]) * {"": 1, "k": 1000, "K": 1024}[found[2]] if found else None
        if value is None or not lowest <= value <= highest:
            raise argparse.ArgumentTypeError(
                f"{text[:40]!r} is not a whole number from {lowest} to {highest}"
            )
        return value

    return parse


def real_number(lowest: float, highest: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if lowest <= float(text) <= highest:
                return float(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text[:40]!r} is not a number from {lowest:g} to {highest:g}")

    return parse


def one_of(known: Collection[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.strip() in known:
            return text.strip()
        hint = f"; did you mean {guess}?" if (guess := nearest(text, known)) else ""
        raise argparse.ArgumentTypeError(f"{text[:40]!r} is not one of {', '.join(known)}{hint}")

    return parse


def list_of(item: Callable[[str], _Item]) -> Callable[[str], tuple[_Item, ...]]:
    def parse(text: str) -> tuple[_Item, ...]:
        if text.count(",") >= _MAX_LIST:
            raise argparse.ArgumentTypeError(f"give at most {_MAX_LIST} values")
        return tuple(dict.fromkeys(map(item, text.split(","))))

    return parse


def storable_text(text: str) -> str:
    """Return an argument's text with bytes that are not UTF-8 replaced, since they could not be stored."""
    return os.fsencode(text).decode(errors="replace")


def _extra_body(text: str) -> dict[str, Any]:
    try:
        fields = parse_json(text)
        json.dumps(fields, allow_nan=False, ensure_ascii=False).encode()
    except ValueError as problem:
        raise argparse.ArgumentTypeError(f"not JSON: {problem}") from None
    if not isinstance(fields, dict):
        raise argparse.ArgumentTypeError('not a JSON object, such as {"top_p": 0.95}')
    if taken := sorted(_OWN_FIELDS & fields.keys()):
        raise argparse.ArgumentTypeError(f"leave out {', '.join(taken)}, which sparkserve controls")
    return fields


def _recall_tokens(text: str) -> int | Literal["full"]:
    return "full" if text.strip() == "full" else whole_number(512, MAX_TOKENS)(text)


class _AsRecipe(argparse.Action):
    """Stores a name given on its own where `--recipe` stores it."""

    def __call__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, value: Any, option: str | None = None
    ) -> None:
        args.recipe = value or args.recipe


def add_server_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the server", "Its key, if it wants one, is read from API_KEY.")
    where = group.add_mutually_exclusive_group()
    where.add_argument(
        "named", nargs="?", action=_AsRecipe, metavar="RECIPE", help="which of several running recipes"
    )
    where.add_argument("--url", help="any OpenAI-compatible server (default: the running recipe)")
    where.add_argument("--recipe", metavar="RECIPE", help="the same as RECIPE")
    group.add_argument("--model", help="the served model's name (default: the first one listed)")
    add_request_options(group)


def add_request_options(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--timeout",
        type=real_number(0.01, 10**6),
        metavar="SECONDS",
        help="for one request (default: 120, plus more for long prompts and answers)",
    )
    group.add_argument(
        "--extra-body", type=_extra_body, default={}, metavar="JSON", help="fields to add to every request"
    )


def add_smoke_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--capabilities",
        type=list_of(one_of(ALL_CAPABILITIES)),
        metavar="A,B",
        help=f"what the model can do, of {', '.join(ALL_CAPABILITIES)} "
        "(default: what its recipe says, or else all that the server offers)",
    )
    parser.add_argument(
        "--recall-tokens",
        type=_recall_tokens,
        metavar="N|full",
        help=f"size of the recall prompt (default: {DEFAULT_TOKENS}, or less to fit the context)",
    )


def check_writable(path: Path) -> None:
    """Refuse a path that cannot be written, so that an hour's results are not lost to a mistyped folder."""
    if path.is_dir():
        cause = "it is a folder"
    elif not path.parent.is_dir():
        cause = f"the folder {path.parent} does not exist"
    elif not os.access(path if path.exists() else path.parent, os.W_OK):
        cause = "permission is denied"
    else:
        return
    raise refuse("cannot-write", f"{path} cannot be written: {cause}", "Name a file in a folder of yours.")


def write(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8")
    say(f"Wrote {path}")


# Earlier names.
note = storable_text
