"""Known log lines, read from `signatures.toml`."""

import re
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from string import Template
from typing import Literal

from sparkserve.base.findings import Finding, Level

Need = Literal["gpu", "cluster"]


@dataclass(frozen=True)
class Signature:
    code: str
    contains: list[str]
    message: str
    fix: str
    pattern: str = ""
    after: str = ""
    level: Level = "error"
    secondary: bool = False
    transient: bool = False
    needs: Need | None = None

    def match(self, line: str, context: str) -> Finding | None:
        """Match the signature against a line. `context` is the text just before the line."""
        if not any(literal in line for literal in self.contains):
            return None
        found = re.search(self.pattern, line)
        if not found or not re.search(self.after, context):
            return None
        values = {"line": line[:300], **found.groupdict()}
        message, fix = (Template(text).substitute(values) for text in (self.message, self.fix))
        return Finding(self.level, self.code, message, fix)


@cache
def signatures() -> tuple[Signature, ...]:
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return tuple(Signature(**entry) for entry in table["signature"])


def known_finding(code: str) -> Finding:
    """The finding of a signature without placeholders, for a cause that was learnt outside the log."""
    signature = next(each for each in signatures() if each.code == code)
    return Finding(signature.level, code, signature.message, signature.fix)
