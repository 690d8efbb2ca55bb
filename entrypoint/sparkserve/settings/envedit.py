"""Change one setting of `.env`, and keep every other byte of it."""

import codecs
import os
import re
import shutil
from io import StringIO
from pathlib import Path

from dotenv.parser import parse_stream

from sparkserve.base.files import read_text, replacing
from sparkserve.base.findings import refuse

_MARKS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_VALUE = re.compile(r"""=[ \t]*('[^']*'|"[^"]*"|[^\r\n#]*?)(?=[ \t]*(?:#|[\r\n]|\Z))""")


class EnvFile:
    def __init__(self, path: Path) -> None:
        self._path = Path(os.path.realpath(path))  # a link stays a link
        if not self._path.parent.is_dir():
            raise refuse("folder-missing", f"{path.parent} is not a folder", "Make it, or name another file.")
        data = b""
        if self._path.exists():
            read_text(path)  # refuses what is not a small text file
            data = self._path.read_bytes()
        self._mark = next((mark for mark in _MARKS if data.startswith(mark)), b"")
        self._encoding = _MARKS.get(self._mark, "utf-8")
        text = data.removeprefix(self._mark).decode(self._encoding)
        self._bindings = list(parse_stream(StringIO(text, newline="")))

    def value(self, name: str) -> str | None:
        return {binding.key: binding.value for binding in self._bindings}.get(name)

    def write(self, name: str, value: str) -> None:
        """Write one setting into the file.

        `value` needs no quotes. A new file is for its owner alone, since keys go in it too.
        """
        parts, found = [], False
        for binding in self._bindings:
            source = binding.original.string
            if binding.key == name and binding.value is not None:
                source, found = _VALUE.sub(lambda _: f"={value}", source, count=1), True
            parts.append(source)
        text = "".join(parts)
        if not found:
            newline = "\r\n" if "\r\n" in text else "\n"
            text += "" if text[-1:] in ("", "\n") else newline
            text += f"{name}={value}{newline}"
        with replacing(self._path) as scratch:
            scratch.touch(0o600)
            scratch.write_bytes(self._mark + text.encode(self._encoding))
            if self._path.exists():
                shutil.copymode(self._path, scratch)
