"""Problems as data: what was found, where, and what to write instead."""

import errno
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Literal

Level = Literal["error", "warning"]

_OS_ADVICE = {
    (errno.ENOSPC, errno.EDQUOT): "Free some disk space",
    (errno.EACCES, errno.EPERM): "Check the owner and the permissions of that path and its folders",
    (errno.EROFS,): "That file system is read-only: choose another folder or mount it for writing",
    (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG): "Check the path",
    (errno.EEXIST, errno.ENOTEMPTY): "Move what is at that path out of the way",
    (errno.EFBIG,): "Raise the limit on a file's size (`ulimit -f`) or choose another file system",
    (errno.EMFILE, errno.ENFILE): "Raise the limit on open files (`ulimit -n`)",
    (errno.ENOMEM,): "Free some memory",
    (errno.EIO, errno.ESTALE): "Check the disk or the network mount (`sudo dmesg` shows its errors)",
    (errno.EADDRINUSE,): "Stop what listens on that port or choose another",
    (errno.EADDRNOTAVAIL,): "Choose an address that this machine has",
    (
        errno.ECONNREFUSED,
        errno.ECONNRESET,
        errno.ETIMEDOUT,
        errno.EHOSTUNREACH,
        errno.ENETUNREACH,
    ): "Check the network and that the other side is running",
}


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


def os_error(problem: OSError) -> Finding:
    """Turn an error of the operating system into a finding, with advice that fits its number."""
    fitting = (advice for numbers, advice in _OS_ADVICE.items() if problem.errno in numbers)
    advice = next(fitting, "Remove the cause that the message names")
    return error("os-error", str(problem), f"{advice}, then try again.")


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


def capped(findings: Iterable[Finding], limit: int = 100) -> list[Finding]:
    """At most `limit` findings, errors before warnings, and then one that counts the rest."""
    found = list(findings)
    if len(found) <= limit:
        return found
    found.sort(key=lambda finding: finding.level != "error")
    message = f"{len(found) - limit:,} more findings are not shown"
    return [*found[:limit], warning("too-many-findings", message, "Deal with those above, then check again.")]
