"""`status`, `logs` and `stop` over real supervisors with the scripted engine, on nodes that are folders."""

import subprocess
from pathlib import Path

import pytest

from sparkserve.host.cluster.members import ClusterRecord, Member, read_cluster_record, write_cluster_record
from tests.support.serving import Cli
from tests.support.sparks import switched
from tests.support.supervised import Supervised, eventually, unused_port

NAME = "scripted"
FAILING = {"say": "NCCL WARN Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory", "exit": 1}


class Ranks:
    def __init__(self, nodes):
        self.nodes, self.running = nodes, []
        self.cli = Cli(nodes.root, **nodes.env)
        self.states = [Path(nodes.env["SPARKSERVE_STATE"]), nodes[1] / "state", nodes[2] / "state"]
        (self.states[0] / NAME).mkdir(parents=True)
        workers = [Member(rank=rank, address=f"w{rank}", state=self.states[rank]) for rank in (1, 2)]
        write_cluster_record(
            NAME,
            ClusterRecord(launch_id="one", identity="", head="localhost", layout="switch", workers=workers),
        )

    def start(self, *scripts):
        common = {"nodes": 3, "master_port": unused_port() - 1, "launch_id": "one", "hold": True}
        for rank, script in enumerate(scripts):
            (folder := self.states[rank] / NAME).mkdir(parents=True, exist_ok=True)
            (self.nodes[rank] / "run").mkdir()
            (self.nodes[rank] / "run" / "state").symlink_to(folder)
            self.running.append(
                Supervised(
                    self.nodes[rank] / "run", [script], rank=rank, tunables={"peer_silence": 6}, **common
                )
            )
        return self.running


@pytest.fixture
def ranks(cluster):
    ranks = Ranks(cluster(switched(3)))
    yield ranks
    for rank in ranks.running:
        rank.close()


def test_status_and_logs_cover_every_node_that_answers(ranks):
    head, *workers = ranks.start({}, {}, {})
    for rank in (head, *workers):
        rank.reaches(status="ready")
    (ranks.nodes[1] / "off").touch()
    status = ranks.cli.run("status")
    table = status.stdout.partition("\n\n")[0]  # the live figures follow
    assert [line.split()[:5] for line in table.splitlines()[2:]] == [
        ["rank", "1", "worker", "w1", "unreachable"],
        ["rank", "2", "worker", "w2", "ready"],
    ]
    assert "w1 cannot be reached" in status.stderr
    logs = ranks.cli.run("logs", "--tail=2", status=1)
    assert [line[:9] for line in logs.stdout.splitlines()] == ["rank 0 | "] * 2 + ["rank 2 | "] * 2
    assert ranks.cli.run("logs", "--rank=2").stdout == workers[1].logs[-1]
    assert "has ranks 0 to 2" in ranks.cli.run("logs", "--rank=3", status=1).stderr

    # Following goes on through a node's absence and into the next boot, and ends with the server.
    followed = ranks.nodes.root / "followed"
    with followed.open("w") as output:
        follower = subprocess.Popen(
            ranks.cli.argv("logs", "-f", "--tail=0"), env=ranks.cli.env, stdout=output, stderr=output
        )
    try:
        eventually(lambda: "w1 cannot be reached" in followed.read_text())
        (ranks.nodes[1] / "off").unlink()
        eventually(lambda: "rank 1 | " in followed.read_text())
        workers[1].kill()
        (shown,) = ranks.cli.json("status")
        assert [node["state"]["alive"] for node in shown["nodes"]] == [True, True, False]
        assert shown["first_failure"][0]["message"] == "rank 2: its container on w2 no longer runs"
        workers[1].start()
        head.reaches(status="ready", boots=2)
        for rank in (head, *workers):
            rank.close()
        assert follower.wait(60) == 0
    finally:
        follower.kill()
    lines = [
        line.removeprefix("rank 1 | ")
        for line in followed.read_text().splitlines()
        if line.startswith("rank 1")
    ]
    assert lines == "".join(workers[0].logs).splitlines()


def test_the_first_failing_rank_is_named(ranks):
    head, *_ = ranks.start({"stall": "Loading"}, {}, FAILING)
    head.reaches(status="failed")
    (shown,) = ranks.cli.json("status")
    (explained,) = ranks.cli.json("logs", "--explain", "--first-failure")["findings"]
    assert shown["first_failure"] == [explained]
    assert explained["message"].startswith("rank 2: ") and "rank 2: " in ranks.cli.run("status").stderr


def test_stop_goes_on_past_a_node_that_is_off_and_remembers_it(ranks):
    for rank in (1, 2):
        (ranks.nodes[rank] / "containers").write_text("abc123\n")
    (ranks.nodes[1] / "off").touch()
    stop = ranks.cli.run("stop", status=1)
    assert stop.stdout == f"Stopped {NAME} where it could be reached.\n"
    assert f"repeat `sparkserve stop {NAME}`" in stop.stderr
    assert [(ranks.nodes[rank] / "containers").exists() for rank in (1, 2)] == [True, False]
    assert f"--filter=volume={ranks.states[2]}" in (ranks.nodes[2] / "docker.log").read_text()

    (ranks.nodes[1] / "off").rename(ranks.nodes[2] / "off")
    assert ranks.cli.run("stop", NAME).stdout == f"Stopped {NAME}.\n"
    assert read_cluster_record(NAME).unstopped == [] and not (ranks.nodes[1] / "containers").exists()

    (ranks.states[0] / NAME / "cluster.json").write_text("{")
    assert "[state-corrupt]" in ranks.cli.run("stop", status=1).stderr
