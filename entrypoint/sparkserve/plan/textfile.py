"""Read a small text file as people really save it."""

import codecs
from pathlib import Path

from sparkserve.plan.findings import refuse

MAX_BYTES = 1_000_000


def read_text(path: Path, label: str | None = None) -> str:
    """The file's text with `\\n` line ends and no byte-order mark. `label` names it in messages."""
    label = label or str(path)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as problem:
        raise refuse(
            "unreadable-file",
            f"cannot read {label}: {problem.strerror}",
            "Check the path and its permissions.",
        ) from None
    if len(data) > MAX_BYTES:
        raise refuse(
            "file-too-large",
            f"{label} is larger than the limit of 1 MB",
            "Check that this is the right file.",
        )
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as problem:
        line = data.count(b"\n", 0, problem.start) + 1
        raise refuse("bad-encoding", f"{label}, line {line} is not UTF-8 text", "Save it as UTF-8.") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise refuse("bad-encoding", f"{label}, line {line} holds a NUL byte", "Save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
