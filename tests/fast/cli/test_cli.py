"""The commands' exit statuses and streams."""

import json
import socket

import pytest

from sparkserve.cli.main import COMMANDS, main


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKSERVE_STATE", str(tmp_path / "state"))
    (tmp_path / ".env").touch()
    return tmp_path / ".env"


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name, capsys):
    with pytest.raises(SystemExit) as ended:
        main([name, "--help"])
    assert ended.value.code == 0 and f"sparkserve {name}" in capsys.readouterr().out


@pytest.mark.parametrize("argv", [[], ["serve"], ["run", "-e", "no name"], ["logs", "--tail=x"]])
def test_bad_usage_exits_2(argv):
    with pytest.raises(SystemExit) as ended:
        main(argv)
    assert ended.value.code == 2


def test_a_dry_run_opens_no_socket_and_shows_no_secret(config, capsys, monkeypatch):
    monkeypatch.delattr(socket, "socket")
    config.write_text("API_KEY=key-7f3a\nHF_TOKEN=hf_7f3a\n")
    assert main(["run", "qwen3-4b", "--dry-run", f"--config={config}", "--port=8123"]) == 0
    shown = capsys.readouterr()
    assert "--port 8123" in shown.out and "7f3a" not in shown.out + shown.err


def test_a_refused_dry_run_still_shows_the_command(config, capsys):
    config.write_text("MAX_NUM_SEQS=\n")
    assert main(["run", "qwen3-4b", "--dry-run", "--json", f"--config={config}"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert result["nodes"][0]["argv"][:2] == ["vllm", "serve"]
    assert [(finding["level"], finding["code"]) for finding in result["findings"]] == [("error", "empty-env")]


def test_check_reports_each_recipe(config, capsys):
    assert main(["check", "demo", "qwen3-4", f"--config={config}"]) == 1
    shown = capsys.readouterr()
    assert shown.out == "demo: ok\nqwen3-4: refused\n" and "Did you mean qwen3-4b?" in shown.err


@pytest.mark.parametrize(("name", "status"), [("status", 0), ("stop", 0), ("logs", 1)])
def test_with_nothing_running(name, status, capsys):
    assert main([name]) == status
    shown = capsys.readouterr()
    assert shown.out == "" and "is running" in shown.err
