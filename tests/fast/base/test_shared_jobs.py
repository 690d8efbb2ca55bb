"""The atomic write, the progress display and the advice for an OSError, which every package uses."""

import errno
import os
import sys

import pytest

from sparkserve.base import console
from sparkserve.base.files import replacing, write_atomically
from sparkserve.base.findings import os_error


def test_a_failed_write_leaves_the_old_file_and_no_scratch(tmp_path):
    path = tmp_path / "file"
    write_atomically(path, "old", durable=True)
    with pytest.raises(KeyboardInterrupt), replacing(path) as scratch:
        scratch.write_text("new")
        raise KeyboardInterrupt
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_a_private_file_does_not_inherit_the_mode_of_a_leftover(tmp_path):
    (tmp_path / "file.new").touch(0o644)
    write_atomically(tmp_path / "file", b"secret", mode=0o600, sole_writer=True)
    assert [(path.name, path.stat().st_mode & 0o777) for path in tmp_path.iterdir()] == [("file", 0o600)]


@pytest.mark.parametrize("has_rich", [True, False])
def test_a_terminal_gets_a_bar_if_there_is_rich(monkeypatch, capsys, has_rich):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    if not has_rich:
        monkeypatch.setitem(sys.modules, "rich", None)
    with console.byte_progress("Copying", 2048) as advance:
        advance(1024)
    shown = capsys.readouterr().err
    assert "1.0/2.0 KiB" in shown if has_rich else shown == "Copying...\n"


@pytest.mark.parametrize(
    ("number", "word"), [(errno.ENOSPC, "space"), (errno.EACCES, "permissions"), (errno.EMFILE, "ulimit -n")]
)
def test_advice_fits_the_error(number, word):
    assert word in os_error(OSError(number, os.strerror(number))).fix
    assert word not in os_error(OSError("no number")).fix
