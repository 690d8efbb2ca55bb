"""What `gateway` refuses before it listens, and the unit that it writes."""

import shlex
import shutil
import socket
import stat
import subprocess

import pytest

from sparkserve.cli.main import command_parser, main
from sparkserve.gateway.background import UNIT


@pytest.fixture
def gateway(tmp_path, monkeypatch, capsys):
    for name in ("SPARKSERVE_STATE", "SPARKSERVE_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.delenv("API_KEY", raising=False)
    (tmp_path / ".env").touch()

    def run(*words):
        status = main(["gateway", f"--config={tmp_path / '.env'}", *words])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("words", "code"),
    [
        ((), "no-recipes"),
        (("dmeo",), "unknown-recipe"),
        (("demo", "--alias=gpt-*=dmeo"), "unknown-recipe"),
        (("demo", "--host=0.0.0.0"), "open-gateway"),
        (("demo", "--port=80"), "bad-setting"),
        (("demo", "other/demo.yaml"), "same-name"),
    ],
)
def test_a_mistake_is_refused_before_it_detaches(gateway, words, code):
    status, said = gateway("-d", *words)
    assert status == 1 and f"[{code}]" in said


def test_a_port_in_use_is_named(gateway):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "[port-in-use]" in gateway("-d", "demo", f"--port={taken.getsockname()[1]}")[1]


@pytest.mark.parametrize(
    "word", ["--idle=soon", "--idle=0", "--idle=-1m", "--alias=demo", "--memory=lots", "--memory=9"]
)
def test_a_value_without_meaning_is_bad_usage(gateway, word):
    with pytest.raises(SystemExit, match="2"):
        gateway("demo", word)


def test_the_unit_starts_the_same_gateway(gateway, tmp_path, monkeypatch):
    monkeypatch.setenv("API_KEY", "key-of-the-shell")
    alias = 'a "b" 100% $HOME\\*=demo'
    status, said = gateway(
        "demo", "--install", "--port=9100", "--idle=1.5h", "--memory=100GiB", "--alias", alias
    )
    unit = tmp_path / "XDG_CONFIG_HOME/systemd/user" / UNIT
    assert status == 0 and f"enable --now {UNIT}" in said and "key-of-the-shell" not in said
    lines = unit.read_text().splitlines()
    assert {"KillMode=process", 'Environment="API_KEY=key-of-the-shell"', 'Environment="PORT=9100"'} <= set(
        lines
    )
    assert stat.S_IMODE(unit.stat().st_mode) == 0o600

    command = next(line for line in lines if line.startswith("ExecStart=")).removeprefix("ExecStart=")
    words = shlex.split(command.replace("%%", "%").replace("$$", "$"))
    monkeypatch.setenv("PORT", "9100")
    again = command_parser("gateway").parse_args(words[words.index("gateway") + 1 :])
    assert (again.recipes, again.idle, again.memory) == (["demo"], 5400, 100 << 30)
    assert again.alias == [(alias.removesuffix("=demo"), "demo")] and not again.install
    if shutil.which("systemd-analyze"):
        verdict = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
        assert UNIT not in verdict.stderr, verdict.stderr
