"""Several ranks, each with a real supervisor and a scripted engine, and no launcher."""

import json
import os
import signal
import socket
import socketserver
import threading

import pytest

from tests.support.supervised import unused_port

NO_RDMA_MEMORY = "spark:7:19 [0] NCCL WARN Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory"
NCCL_RACE = "RuntimeError: NCCL error: remote process exited or there was a network error"


@pytest.fixture
def peer_port():
    return unused_port()


@pytest.fixture
def rank(supervised, peer_port):
    def start(number, boots=({},), *, tunables=(), **options):
        job = {
            "rank": number,
            "nodes": 2,
            "master_port": peer_port - 1,
            "hold": True,
            "name": f"rank{number}",
        }
        return supervised(boots, tunables={"peer_silence": 3, **dict(tunables)}, **job | options)

    return start


@pytest.fixture
def cable(peer_port):
    """A relay to the head that swallows everything while it is cut."""

    class Relay(socketserver.StreamRequestHandler):
        def handle(self):
            report = self.rfile.readline()
            if relay.cut:
                self.rfile.read()
                return
            with socket.create_connection(("127.0.0.1", peer_port)) as head, head.makefile("rb") as reply:
                head.sendall(report)
                self.wfile.write(reply.readline())

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.cut, relay.daemon_threads = False, True
        threading.Thread(target=relay.serve_forever, args=[0.05], daemon=True).start()
        yield relay
        relay.shutdown()


def serving(*nodes, boots):
    for node in nodes:
        node.until(lambda node=node: len(node.boots) == boots)
        node.reaches(status="ready")


def test_three_ranks_fail_and_recover_together(rank):
    nodes = head, first, second = [rank(number, nodes=3) for number in range(3)]
    serving(*nodes, boots=1)

    os.kill(second.boots[0]["pids"][0], signal.SIGKILL)
    serving(*nodes, boots=2)
    assert head.state.last_failure[0].message.startswith("rank 2: vLLM was killed by signal 9")

    head.script(exit=0)
    serving(*nodes, boots=3)
    assert first.state.last_failure[0].message.startswith("rank 0: vLLM exited with status 0")

    for boots, node in enumerate((first, head), start=4):
        node.kill()
        node.start()
        serving(*nodes, boots=boots)
    assert all(len(node.leftovers()) == 3 for node in nodes)


def test_a_cut_link_stops_both_engines_and_they_return_with_it(rank, cable):
    head = rank(0)
    head.reaches(phase="peers")
    worker = rank(1, master_port=cable.server_address[1] - 1)
    serving(head, worker, boots=1)
    cable.cut = True
    for node in (head, worker):
        node.reaches(status="restarting", phase="peers")
        assert (node.errors, node.leftovers()) == (["peer-lost"], [])
    cable.cut = False
    serving(head, worker, boots=2)


@pytest.mark.parametrize("early", [0, 1])
def test_the_wait_for_peers_is_bounded_and_a_latecomer_is_still_welcome(rank, early):
    impatient = rank(early, hold=False, tunables={"peer_timeout": 0.3}, name="impatient")
    assert impatient.exit_status() == 1
    assert (impatient.errors, impatient.boots) == (["peer-missing"], [])

    waiting = rank(early, tunables={"peer_timeout": 0.3})
    waiting.reaches(status="failed")
    assert (waiting.errors, waiting.boots) == (["peer-missing"], [])
    serving(rank(1 - early), waiting, boots=1)
    assert waiting.errors == []


def test_the_head_names_the_rank_that_failed_first_even_if_it_exits_sooner(rank):
    head = rank(0, [{"say": NCCL_RACE, "stall": "Loading model"}])
    worker = rank(1, [{"say": NO_RDMA_MEMORY, "stall": "Loading model"}])
    for node in (head, worker):
        node.reaches(phase="weights")
    os.kill(head.boots[0]["pids"][0], signal.SIGKILL)
    for node in (head, worker):
        (finding,) = node.reaches(status="failed").findings
        assert (finding.code, finding.message[:7]) == ("rdma-registration", "rank 1:")
        assert (len(node.boots), node.leftovers()) == (1, [])


def test_a_lost_race_on_a_worker_is_retried_by_all(rank):
    head = rank(0, [{"stall": "Loading model"}, {}])
    worker = rank(1, [{"say": NCCL_RACE, "exit": 1}, {}])
    for node in (head, worker):
        node.reaches(status="ready", boots=2)
    assert head.state.restarts == 0


def test_a_worker_s_refusal_is_known_on_the_head(rank):
    head = rank(0)
    rank(1, code="def prepare(progress): raise refuse('short-shard', 'b.safetensors is short', 'Fetch it.')")
    assert head.reaches(status="failed").findings[0].message == "rank 1: b.safetensors is short"
    assert head.boots == []


def test_a_fallback_to_sockets_on_any_rank_is_loud_on_the_head(rank):
    head, _ = rank(0), rank(1, [{"say": "spark:7:19 [0] NCCL INFO Using network Socket"}])
    head.until(lambda: "warning: rank 1: NCCL IS NOT USING RDMA" in head.output)
    assert [finding.code for finding in head.reaches(status="ready").findings] == ["nccl-sockets"]


def test_a_rank_of_another_start_and_stray_traffic_are_kept_out(rank, peer_port):
    head, stale = rank(0, launch_id="new"), rank(1, launch_id="old", name="stale")
    stale.until(lambda: stale.state and "another start" in stale.state.detail)
    for noise in (b"GET / HTTP/1.0\r\n\r\n", b"[" * 5000 + b"\n", json.dumps({"rank": 1}).encode() + b"\n"):
        with socket.create_connection(("127.0.0.1", peer_port), 30) as link:
            link.sendall(noise)
            assert link.recv(1) == b""
    assert head.boots == stale.boots == []
    serving(head, rank(1, launch_id="new"), boots=1)
    assert "Traceback" not in head.output
