import sys

import pytest

from sparkserve.cli.status_line import status_line

UPDATES = [("load", "loading [1 s]"), ("load", "loading [2 s]"), ("warm", "warming up")]


def test_a_log_gets_a_plain_line_for_each_step(capsys):
    with status_line() as show:
        for step, text in UPDATES:
            show(step, text)
    assert capsys.readouterr().err == "loading [1 s]\nwarming up\n"


def test_a_terminal_keeps_each_steps_last_line_and_gets_its_cursor_back(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with pytest.raises(KeyboardInterrupt), status_line() as show:
        for step, text in UPDATES:
            show(step, text)
        raise KeyboardInterrupt
    said = capsys.readouterr().err
    assert "loading [2 s]\n" in said and "loading [1 s]\n" not in said and said.endswith("warming up\n")
    assert said.rindex("\x1b[?25h") > said.rindex("\x1b[?25l")
