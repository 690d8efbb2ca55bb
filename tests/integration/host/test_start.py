"""The order of a start, beside a real supervisor with the scripted engine."""

import json
import socket

import pytest

from sparkserve.base.findings import error
from sparkserve.host import servers
from sparkserve.protocol.record import Record, write_record
from tests.support.checkpoints import write_checkpoint
from tests.support.scripted_nodes import ScriptedNodes
from tests.support.serving import Cli, free_port
from tests.support.sparks import switched
from tests.support.supervised import Supervised

NAME = "qwen3-4b"


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    nodes = ScriptedNodes(tmp_path, switched(2))
    for rank in (0, 1):
        nodes.give_image(rank, "sha256:1111", RepoTags=["sparkserve-spark:0123456789ab-01234567"], Config={})
    for name, value in nodes.env.items():
        monkeypatch.setenv(name, value)
    return nodes


@pytest.fixture
def earlier(nodes):
    """A server of the recipe, whose record names the port `earlier.recorded_port`."""
    (folder := nodes[0] / "home" / "state" / NAME).mkdir(parents=True)
    (nodes[0] / "run").mkdir()
    (nodes[0] / "run" / "state").symlink_to(folder)
    server = Supervised(nodes[0] / "run", [{}])
    try:
        server.reaches(status="ready")
        server.recorded_port = free_port()
        _, launch = nodes.plan(NAME, PORT=server.recorded_port, CLUSTER_NODES="localhost")
        known = {"url": launch.url, "argv": launch.nodes[0].argv, "recipe": launch.recipe}
        write_record(
            folder, Record(mode="native", identity="", nodes=(), env={}, fingerprint="", versions={}, **known)
        )
        yield server
    finally:
        server.close()


def refusal(nodes, port, model, more=""):
    cli = Cli(nodes.root, **nodes.env)
    cli.env_file.write_text(f"GPU_MEMORY_UTILIZATION=0.01\nPORT={port}\nMODEL_PATH={model}\n{more}")
    return cli.run("run", NAME, "-d", status=1).stderr


def test_a_port_that_another_program_holds_is_refused_before_the_stop(nodes, earlier, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        said = refusal(nodes, taken.getsockname()[1], write_checkpoint(tmp_path / "model"))
    assert "[port-in-use]" in said and "Stopping" not in said
    assert servers.look_up(NAME).state.healthy


def test_the_earlier_servers_own_port_does_not_hold_up_its_replacement(nodes, earlier, tmp_path):
    with socket.create_server(("127.0.0.1", earlier.recorded_port)):
        said = refusal(nodes, earlier.recorded_port, write_checkpoint(tmp_path / "model"))
    assert (
        f"Stopping the earlier start of {NAME}." in said and "[port-in-use]" not in said.split("Stopping")[0]
    )


def test_one_node_goes_through_the_steps_up_to_compose(nodes, tmp_path):
    said = refusal(nodes, free_port(), write_checkpoint(tmp_path / "model"))
    assert f"error: Compose could not start {NAME}: scripted nodes run nothing" in said
    assert not (tmp_path / "ssh.log").exists()


@pytest.mark.parametrize(
    ("verdict", "expected"),
    [
        (
            json.dumps({"findings": [error("lock-drift", "torch differs", "Build it again.").as_json()]}),
            "lock-drift",
        ),
        ("", "compose-failed"),
    ],
)
def test_a_workers_container_is_tried_before_any_rank_is_stopped(nodes, earlier, tmp_path, verdict, expected):
    (nodes[0] / "verdict-w1").write_text(verdict)
    settings = "CLUSTER_NODES=localhost,w1\nTENSOR_PARALLEL_SIZE=2\nMASTER_PORT=29873\n"
    said = refusal(nodes, free_port(), write_checkpoint(tmp_path / "model"), settings)
    assert "error: w1: " in said and f"[{expected}]" in said and "Stopping" not in said, said
    assert servers.look_up(NAME).state.healthy
