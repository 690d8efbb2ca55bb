"""The SDK's way to the engine, through a scripted `docker` command."""

import subprocess
import sys

import pytest

from sparkserve.base.findings import Refusal
from sparkserve.host import compose
from sparkserve.image import docker
from tests.support.scripted_nodes import ScriptedNodes, write_program
from tests.support.sparks import Spark


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    nodes = ScriptedNodes(tmp_path, [Spark(1)])
    monkeypatch.setenv("PATH", nodes.env["PATH"])
    return nodes


def test_the_status_code_and_not_the_wording_tells_what_is_absent(nodes):
    assert docker.inspect("image", "ours:latest") is None  # the scripted engine says so in German
    nodes.give_image(0, "sha256:1111")
    assert docker.inspect("image", "ours:latest") == {"Id": "sha256:1111"}
    assert docker.inspect("container", "ours") is None
    (nodes[0] / "status").write_text("400")
    assert docker.inspect("image", "Not A Name") is None
    (nodes[0] / "status").write_text("500")
    with pytest.raises(Refusal, match=r"no such image, or so it says.*docker-failed"):
        docker.inspect("image", "ours:latest")


@pytest.mark.parametrize("name", ["", ".", "../containers", "a//b"])
def test_a_name_cannot_ask_for_another_route(nodes, name):
    assert docker.inspect("container", name) is docker.inspect("image", name) is None
    assert not (nodes[0] / "docker.log").exists()


def test_the_docker_command_alone_reads_docker_host_and_proxies(nodes, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", "ssh://localhost")
    monkeypatch.setenv("ALL_PROXY", "http://127.0.0.1:9")
    assert docker.list_containers("a-label") == []
    assert (nodes[0] / "docker.log").read_text() == "system dial-stdio\n"


@pytest.mark.parametrize(
    ("program", "words"), [(None, "is not installed"), ("echo Zugriff verweigert >&2; exit 1", "Zugriff")]
)
def test_every_way_to_docker_gives_one_answer_when_it_is_unusable(tmp_path, monkeypatch, program, words):
    if program:
        write_program(tmp_path / "docker", f"#!/bin/sh\n{program}\n")
    monkeypatch.setenv("PATH", str(tmp_path))
    problem = compose.why_no_container()
    assert problem.code == "docker-unavailable" and words in problem.message
    for ask in (lambda: docker.inspect("image", "ours"), lambda: docker.run("tag", "a", "b")):
        with pytest.raises(Refusal) as refused:
            ask()
        assert refused.value.findings == (problem,)


def test_the_sdk_is_imported_only_when_it_is_used():
    program = "import sys, sparkserve.host.start; print('docker' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_a_registry_entry_without_credentials_does_not_matter(nodes, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"auths": {"localhost": {"auth": ""}}}')
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    assert docker.list_containers("a-label") == []
