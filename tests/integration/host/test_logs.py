"""`logs` on one node, over a real supervisor with the scripted engine."""

import subprocess

import pytest

from sparkserve.host.waiting import follow_log
from sparkserve.protocol.state import boot_logs
from tests.support.serving import Cli
from tests.support.supervised import Supervised, eventually

FAILING = {"say": "NCCL WARN Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory", "exit": 1}


@pytest.fixture
def cli(tmp_path):
    cli = Cli(tmp_path)
    (cli.state / "scripted").mkdir(parents=True)
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "state").symlink_to(cli.state / "scripted")
    return cli


def test_following_gives_the_whole_log_without_labels_and_ends_with_the_server(cli):
    server, followed = Supervised(cli.folder / "run", [{}]), cli.folder / "followed"
    try:
        server.reaches(status="ready")
        assert len(cli.run("logs", "--tail=2").stdout.splitlines()) == 2
        assert "has only rank 0" in cli.run("logs", "--rank=1", status=1).stderr
        assert "has no log of a failure" in cli.run("logs", "--first-failure", status=1).stderr
        with followed.open("w") as output:
            follower = subprocess.Popen(cli.argv("logs", "-f"), env=cli.env, stdout=output)
        eventually(followed.read_text)
    finally:
        server.close()
    assert follower.wait(60) == 0
    assert followed.read_text() == "".join(server.logs)


def test_a_failure_names_no_rank_and_ends_the_launchers_following(cli):
    server, folder = Supervised(cli.folder / "run", [FAILING], hold=True), cli.state / "scripted"
    try:
        server.reaches(status="failed")
        (explained,) = cli.json("logs", "--explain", "--first-failure")["findings"]
        assert "ibv_reg_mr" in explained["message"] and not explained["message"].startswith("rank")
        followed = b"".join(follow_log(folder, boot_logs(folder)[0], 0, until_failed=True))
        assert followed.decode() == "".join(server.logs)
    finally:
        server.close()
