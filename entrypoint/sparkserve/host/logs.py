"""Read and follow each rank's logs, on the head and over SSH alike."""

import shlex
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from queue import Queue

from sparkserve.base.findings import Finding, Refusal
from sparkserve.host.cluster.members import ClusterRecord
from sparkserve.host.cluster.ranks import alive_script, cluster_of
from sparkserve.host.cluster.ssh import Node, section, sections
from sparkserve.host.servers import Server
from sparkserve.protocol.state import FIRST_FAILURE_LOG, LOG_FOLDER, boot_logs, is_supervised

_POLL_HERE = 0.25
_POLL_OVER_SSH = 1.0
_BOOTS = "boot-" + "[0-9]" * 6 + ".log"
_TEXT = "\n@@ text\n"


@dataclass(frozen=True)
class Piece:
    """Text that was read from one boot's log."""

    log: str
    end: int
    """The offset at which to read on."""
    text: bytes
    later: str
    """The next boot's log, if there is one."""
    alive: bool


@dataclass(frozen=True)
class RankLog:
    """The logs of one rank's boots."""

    rank: int
    node: Node
    folder: Path

    def read(self, *, first_failure: bool = False, tail: int | None = None) -> Piece | None:
        """Read the last boot's log. Returns None if there is none."""
        return self._fetch(FIRST_FAILURE_LOG if first_failure else None, 0, tail)

    def follow(
        self,
        seen: Piece | None,
        trouble: Callable[[Finding], None],
        wanted: Callable[[], bool],
        *,
        until: Callable[[], bool] = lambda: False,
    ) -> Iterator[bytes]:
        """Yield what is logged after `seen`, through later boots, until the supervisor ends or `until` holds.

        A node that is away is reported to `trouble`, and asked again for as long as `wanted` says.
        """
        log, offset = (seen.log, seen.end) if seen else ("", 0)
        away = False
        while True:
            carry_on, last_round, piece = wanted(), until(), None
            try:
                piece, away = self._fetch(log, offset) if log else self.read(), False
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
                if last_round or not (carry_on or (piece and piece.alive)):
                    return
                time.sleep(_POLL_HERE if self.node.local else _POLL_OVER_SSH)

    def _fetch(self, name: str | None, offset: int, tail: int | None = None) -> Piece | None:
        """Read the log of this name, or else the last boot's, from `offset` on."""
        return (self._fetch_here if self.node.local else self._fetch_over_ssh)(name, offset, tail)

    def _fetch_here(self, name: str | None, offset: int, tail: int | None) -> Piece | None:
        alive = is_supervised(self.folder)  # asked first, so that its last lines are not missed
        boots = [path.name for path in boot_logs(self.folder)]
        if not (name := name or max(boots, default=None)):
            return None
        try:
            file = (self.folder / LOG_FOLDER / name).open("rb")
        except FileNotFoundError:
            return None
        with file:
            file.seek(min(offset, file.seek(0, 2)))  # a log that reaches its limit loses its middle
            text = file.read() if tail is None else b"".join(deque(file, tail))
            return Piece(name, file.tell(), text, next((boot for boot in boots if boot > name), ""), alive)

    def _fetch_over_ssh(self, name: str | None, offset: int, tail: int | None) -> Piece | None:
        choice = shlex.quote(name) if name else f"$(ls {_BOOTS} 2>/dev/null | tail -n 1)"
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


def head_log(folder: Path, address: str = "localhost") -> RankLog:
    """Return the logs of rank 0, which are in `folder` on this machine."""
    return RankLog(0, Node.parse(address, local=True), folder)


def rank_logs(name: str, folder: Path, roster: ClusterRecord) -> list[RankLog]:
    """Return the logs of a cluster's ranks. `folder` is the head's."""
    head = head_log(folder, roster.head)
    return [head, *(RankLog(member.rank, member.node, member.state / name) for member in roster.workers)]


def logs_of(server: Server) -> list[RankLog]:
    """Return the logs of each rank of a server's last start."""
    record = cluster_of(server)
    return rank_logs(server.name, server.folder, record) if record else [head_log(server.folder)]


def labelled(log: RankLog, chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Put the rank before each line. Only whole lines come out, so that ranks cannot run together."""
    label, rest = f"rank {log.rank} | ".encode(), b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield b"".join(label + line + b"\n" for line in lines)
    if rest:
        yield label + rest + b"\n"


def follow_all(
    server: Server, logs: Sequence[RankLog], seen: Mapping[RankLog, Piece], trouble: Callable[[Finding], None]
) -> Iterator[bytes]:
    """Yield what these ranks log after `seen`, as it comes, until the server ends."""
    queue: Queue[bytes | OSError | None] = Queue(maxsize=64)

    def pump(log: RankLog) -> None:
        chunks = log.follow(seen.get(log), trouble, lambda: is_supervised(server.folder))
        try:
            for chunk in labelled(log, chunks) if len(logs) > 1 else chunks:
                queue.put(chunk)
        except OSError as problem:
            queue.put(problem)
        finally:
            queue.put(None)

    for log in logs:
        threading.Thread(target=pump, args=(log,), daemon=True).start()
    for _ in logs:
        while (item := queue.get()) is not None:
            if isinstance(item, OSError):
                raise item
            yield item
