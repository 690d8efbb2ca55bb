"""The commands find a recipe by its state folder. The scripted server stands where its engine would."""

import fcntl
import json
from contextlib import ExitStack
from pathlib import Path

import pytest

from sparkserve.cli.main import main
from sparkserve.probe.results import load
from sparkserve.protocol.record import Record, write_record
from sparkserve.protocol.state import LOCK_FILE, STATE_FILE, State
from sparkserve.recipes.schema import Recipe
from tests.support.planning import ARCH, codes, plan
from tests.support.scripted_server import scripted_server

KEY = "key-from-the-env-file"
SMALL = ["--prompt-tokens", "100", "--output-tokens", "16", "--runs", "1"]


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("API_KEY", raising=False)
    monkeypatch.setenv("SPARKSERVE_STATE", str(tmp_path / "state"))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")
    monkeypatch.setattr("sparkserve.cli.target.working_folder", lambda: tmp_path)
    (tmp_path / ".env").write_text(f'API_KEY="{KEY}"\r\n')

    def start(name, status="ready", **script):
        server = running.enter_context(scripted_server(api_key=KEY, **script))
        folder = tmp_path / "state" / name
        folder.mkdir(parents=True)
        fcntl.flock(running.enter_context((folder / LOCK_FILE).open("w")), fcntl.LOCK_EX)
        (folder / STATE_FILE).write_text(json.dumps(State(name, status=status).as_json()))
        record = Record(
            mode="native",
            identity="hash-over-secrets",
            url=server.url,
            nodes=(),
            argv=("vllm", "serve", f"{Path.home()}/model", "--max-num-seqs", "4"),
            env={"CUTE_DSL_ARCH": "sm_121a", "MY_NOTE": "a-private-note"},
            recipe=Recipe(format=1, model={"repo": "org/model"}, capabilities=["chat", "tools"]),
            fingerprint="f00d",
            versions={"vllm": "0.35.0"},
            model_commit="c0ffee",
        )
        write_record(folder, record)
        return server

    with ExitStack() as running:
        yield start


@pytest.fixture
def run(capsys):
    def run(*argv):
        status = main([*argv, "--json"])
        printed = capsys.readouterr()
        assert KEY not in printed.out + printed.err
        assert "hash-over-secrets" not in printed.out
        assert "a-private-note" not in printed.out
        return status, json.loads(printed.out)

    return run


def test_the_stack_says_how_the_server_was_started(start, run):
    start("mine")
    status, document = run("bench", *SMALL)
    stack = document["stack"]
    assert (status, stack["recipe"], stack["image_fingerprint"], stack["model_revision"]) == (
        0,
        "mine",
        "f00d",
        "c0ffee",
    )
    assert stack["arguments"] == ["vllm", "serve", "~/model", "--max-num-seqs", "4"]
    assert stack["versions"]["vllm"] == "0.35.0"


def test_a_recipes_url_brings_its_capabilities_and_key(start, run):
    url = start("mine", faults=["damaged"]).url.replace("127.0.0.1", "localhost")
    status, document = run("smoke", "--url", f"{url}/v1")
    skipped = [check["check"] for check in document["checks"] if check["status"] == "skipped"]
    assert (status, skipped) == (0, ["knowledge", "reasoning", "json-schema", "recall"])
    assert run("smoke", "--capabilities", "knowledge")[0] == 1


def test_the_saved_key_goes_to_no_other_server(start, run):
    start("mine")
    with scripted_server(api_key=KEY) as other:
        assert run("smoke", "--url", other.url)[1]["findings"][0]["code"] == "unauthorized"


@pytest.mark.parametrize(
    ("saved", "shell", "findings"),
    [
        (f"API_KEY={KEY}", {"API_KEY": "key-from-the-shell"}, ["shadowed-env"]),
        (f"CONTAINER_VLLM_API_KEY={KEY}", {}, []),
        (f"CONTAINER_VLLM_API_KEY={KEY}", {"API_KEY": "key-from-the-shell"}, ["shadowed-env"]),
        (f"CONTAINER_VLLM_API_KEY=weaker\nAPI_KEY={KEY}", {}, []),
        ("", {"API_KEY": KEY}, []),
        (f"VLLM_API_KEY={KEY}", {}, ["reserved-env"]),
        ("", {"VLLM_API_KEY": KEY}, ["reserved-env"]),
        (f"API_KEY={KEY}", {"VLLM_API_KEY": "key-from-the-shell"}, ["reserved-env"]),
    ],
)
def test_smoke_sends_the_key_that_the_plan_gives_the_server(
    start, run, tmp_path, monkeypatch, saved, shell, findings
):
    planned = plan(tmp_path, env=saved, inherited=ARCH | shell)
    assert (planned.launch.api_key, codes(planned)) == (KEY, findings)
    for name, value in shell.items():
        monkeypatch.setenv(name, value)
    start("mine")
    assert run("smoke")[0] == 0


def test_the_shell_supplies_a_key_that_was_given_on_the_command_line(start, run, tmp_path, monkeypatch):
    planned = plan(tmp_path, env="API_KEY=saved-and-replaced", e={"API_KEY": KEY})
    assert planned.accepted().api_key == KEY
    start("mine")
    assert run("smoke")[1]["findings"][0]["code"] == "unauthorized"
    monkeypatch.setenv("API_KEY", KEY)
    assert run("smoke")[0] == 0


@pytest.mark.parametrize("name", ["API_KEY", "CONTAINER_VLLM_API_KEY", "VLLM_API_KEY"])
def test_another_server_gets_the_shells_key_and_never_the_saved_one(start, run, tmp_path, monkeypatch, name):
    (tmp_path / ".env").write_text(f"{name}={KEY}")
    start("mine")
    with scripted_server(api_key=KEY) as wants_saved, scripted_server(api_key="of-the-shell") as wants_shells:
        assert run("smoke", "--url", wants_saved.url)[1]["findings"][0]["code"] == "unauthorized"
        monkeypatch.setenv("API_KEY", "of-the-shell")
        assert run("smoke", "--url", wants_saved.url)[1]["findings"][0]["code"] == "unauthorized"
        assert run("smoke", "--url", wants_shells.url, "--capabilities", "chat")[0] == 0


def test_none_several_and_not_ready(start, run):
    def refusal(*argv):
        finding = run("smoke", *argv)[1]["findings"][0]
        return finding["code"], finding["fix"]

    assert refusal()[0] == "not-running"
    assert "--url" in refusal()[1]
    start("one")
    start("two", status="starting")
    assert "--recipe" in refusal()[1]
    assert refusal("--recipe", "two")[0] == "not-serving"
    assert run("smoke", "--recipe", "one")[0] == 0


def test_a_report_holds_all_three_parts_and_can_be_compared(start, run, tmp_path):
    start("mine")
    _, document = run("report", "--quick")
    [path] = tmp_path.glob("sparkserve-report-*.md")
    text = path.read_text()
    assert document["doctor"]["system"]["machine"] in text
    assert document["smoke"]["passed"]
    assert "| tool-call" in text
    assert "| prose" in text
    assert KEY not in text
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert load(path).model_dump(mode="json") == document["bench"]


def test_a_report_is_written_when_parts_fail(start, run, tmp_path):
    start("mine", usage=False, faults=["no-tool-parser"])
    status, document = run("report", "--quick", "--output", "report.md")
    text = (tmp_path / "report.md").read_text()
    assert (status, document["passed"], document["bench"]) == (1, False, None)
    assert "no-usage" in text
    assert "\\<tool_call\\>" in text
