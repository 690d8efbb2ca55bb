"""Show each Docker and SSH command before it runs, with secrets hidden. `--verbose` turns this on."""

import logging
import os
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from textwrap import indent

from sparkserve.base.entries import redact, secrets_of, shown

_log = logging.getLogger("sparkserve.commands")
_secrets: set[str] = set()


@contextmanager
def showing_commands() -> Iterator[None]:
    """Print the commands on standard error while the block runs."""
    handler, level = logging.StreamHandler(sys.stderr), _log.level
    _log.addHandler(handler)
    _log.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        _log.removeHandler(handler)
        _log.setLevel(level)


def hide(secrets: Iterable[str]) -> None:
    """Keep these values out of every command that is shown from now on."""
    _secrets.update(secrets)


def show_command(words: Sequence[str], script: str = "") -> None:
    """Show a command, and below it the script that it reads on standard input."""
    if not _log.isEnabledFor(logging.DEBUG):
        return
    secrets = _secrets | secrets_of(os.environ)
    # Before quoting, which would split a secret that holds a quote.
    line = shlex.join(_without_secret_value(redact(word, secrets)) for word in words)
    below = "\n" + indent(redact(script, secrets).strip(), "    ") if script else ""
    _log.debug("+ %s", shown("", line + below))


def _without_secret_value(word: str) -> str:
    """Hide the value in `NAME=value` and `--option=NAME=value`, where the name is a secret's."""
    option, equals, rest = word.partition("=") if word.startswith("-") else ("", "", word)
    name, assigns, value = rest.partition("=")
    return f"{option}{equals}{name}{assigns}{shown(name, value)}"
