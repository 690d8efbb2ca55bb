import pytest

from sparkserve.base.trace import hide, show_command, showing_commands
from sparkserve.cli.main import main
from sparkserve.host.cluster.members import ClusterRecord, Member, write_cluster_record
from tests.support.scripted_nodes import ScriptedNodes
from tests.support.sparks import switched


@pytest.mark.parametrize(
    "words", [["--verbose", "stop", "mine"], ["stop", "mine", "--verbose"], ["stop", "mine"]]
)
def test_verbose_shows_the_docker_and_ssh_commands(tmp_path, monkeypatch, capsys, words):
    nodes = ScriptedNodes(tmp_path, switched(2))
    for name, value in nodes.env.items():
        monkeypatch.setenv(name, value)
    (nodes[0] / "home" / "state" / "mine").mkdir(parents=True)
    workers = [Member(rank=1, address="w1", state=nodes[1] / "state")]
    record = ClusterRecord(launch_id="one", identity="", head="localhost", layout="pair", workers=workers)
    write_cluster_record("mine", record)
    assert main(words) == 0
    output, said = capsys.readouterr()
    commands = ("+ docker-sdk ps label=sparkserve.recipe", " w1 'sh -s'\n", "docker stop $ids")
    assert output == "" and [command in said for command in commands] == ["--verbose" in words] * 3


def test_secrets_are_hidden_in_words_and_in_scripts(monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "from-the-shell")
    hide(["it's-from-a-file"])
    with showing_commands():
        words = [
            "--env=API_KEY=abc",
            "MY_TOKEN=xyz",
            "PORT=1",
            "it's-from-a-file",
            "https://me:pw@localhost/",
        ]
        show_command(["docker", *words], "echo from-the-shell")
    assert capsys.readouterr().err == (
        "+ docker '--env=API_KEY=<redacted>' 'MY_TOKEN=<redacted>' PORT=1 '<redacted>' "
        "https://<redacted>@localhost/\n    echo <redacted>\n"
    )
