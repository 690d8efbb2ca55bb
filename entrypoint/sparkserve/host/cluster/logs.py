"""Read and follow each rank's logs, on the head and over SSH alike."""

import shlex
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from sparkserve.base.findings import Finding, Refusal
from sparkserve.host.cluster.members import ClusterRecord
from sparkserve.host.cluster.ranks import alive_script
from sparkserve.host.cluster.ssh import Node, section, sections
from sparkserve.protocol.state import FIRST_FAILURE_LOG, LOG_FOLDER

_POLL = 1.0
_BOOTS = "boot-" + "[0-9]" * 6 + ".log"
_TEXT = "\n@@ text\n"


@dataclass(frozen=True)
class Piece:
    log: str
    end: int
    text: bytes
    later: str
    """The next boot's log, if there is one."""
    alive: bool


@dataclass(frozen=True)
class RankLog:
    rank: int
    node: Node
    folder: Path

    def read(self, *, first_failure: bool = False, tail: int | None = None) -> Piece | None:
        """The last boot's log, or None if there is none."""
        choice = FIRST_FAILURE_LOG if first_failure else f"$(ls {_BOOTS} 2>/dev/null | tail -n 1)"
        return self._fetch(choice, 0, tail)

    def follow(
        self, seen: Piece | None, trouble: Callable[[Finding], None], wanted: Callable[[], bool]
    ) -> Iterator[bytes]:
        """What is logged after `seen`. A node that is away is asked again for as long as `wanted` says."""
        log, offset = (seen.log, seen.end) if seen else ("", 0)
        away = False
        while True:
            carry_on, piece = wanted(), None
            try:
                piece, away = self._fetch(shlex.quote(log), offset) if log else self.read(), False
            except Refusal as refusal:
                if not away:
                    trouble(refusal.findings[0])
                away = True
            if piece:
                yield piece.text
                log, offset = (piece.later, 0) if piece.later else (piece.log, piece.end)
            elif not away:
                log = ""  # it has been deleted as too old
            if not (piece and piece.later):
                if not (carry_on or (piece and piece.alive)):
                    return
                time.sleep(_POLL)

    def _fetch(self, choice: str, offset: int, tail: int | None = None) -> Piece | None:
        script = f"""{alive_script(self.folder)}
cd {shlex.quote(str(self.folder / LOG_FOLDER))} 2>/dev/null || exit 0
log={choice}
[ -f "$log" ] || exit 0
{section("later")}; ls {_BOOTS} 2>/dev/null | awk -v name="$log" '$0 > name {{ print; exit }}'
size=$(wc -c < "$log")
{section("log")}; echo "$log" $size
{section("text")}
if [ $size -gt {offset} ]; then
    tail -c +{offset + 1} "$log" | head -c $((size - {offset})){"" if tail is None else f" | tail -n {tail}"}
fi"""
        header, found, text = self.node.run_binary(script).partition(_TEXT.encode())
        if not found:
            return None
        fields = sections(header.decode(errors="replace"))
        log, size = fields["log"].split()
        return Piece(log, int(size), text, fields["later"], bool(fields["alive"]))


def rank_logs(name: str, folder: Path, roster: ClusterRecord) -> list[RankLog]:
    """`folder` is the head's."""
    head = RankLog(0, Node.parse(roster.head, local=True), folder)
    return [head, *(RankLog(member.rank, member.node, member.state / name) for member in roster.workers)]
