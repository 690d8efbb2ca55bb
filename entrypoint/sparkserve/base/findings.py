"""Problems as data: what was found, where, and what to write instead."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Literal

Level = Literal["error", "warning"]


@dataclass(frozen=True)
class Finding:
    level: Level
    code: str
    message: str
    fix: str

    def as_json(self) -> dict[str, str]:
        return asdict(self)

    def __str__(self) -> str:
        return f"{self.level}: {self.message} [{self.code}]\n  fix: {self.fix}"


def error(code: str, message: str, fix: str) -> Finding:
    return Finding("error", code, message, fix)


def warning(code: str, message: str, fix: str) -> Finding:
    return Finding("warning", code, message, fix)


def has_errors(findings: Iterable[Finding]) -> bool:
    return any(finding.level == "error" for finding in findings)


class Refusal(Exception):
    """Work cannot go on. The command line prints the findings, without a traceback, and exits 1."""

    def __init__(self, *findings: Finding) -> None:
        super().__init__(*findings)
        self.findings = findings

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))


def refuse(code: str, message: str, fix: str) -> Refusal:
    return Refusal(error(code, message, fix))


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known word that `word` is most likely a misspelling of."""
    from difflib import get_close_matches

    matches = get_close_matches(word[:200], list(known), n=1, cutoff=cutoff)
    return matches[0] if matches else None
