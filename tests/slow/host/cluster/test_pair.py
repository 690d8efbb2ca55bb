"""Two containers with their own addresses serve one model on the real engine."""

import json

from tests.support.images import docker
from tests.support.real_nodes import WORKER_UID
from tests.support.serving_pair import KEY, RECIPE, greedy_texts, serving_pair


def test_a_pair_answers_as_one_node_does_and_fails_together(base_image, demo_image, demo_server, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    flags = ("--", "--chat-template", template)
    with serving_pair(base_image, *flags) as pair:
        cli, worker = pair.rig.cli, pair.worker
        assert greedy_texts(pair.url) == greedy_texts(demo_server)

        assert f"of HuggingFaceTB/SmolLM2-135M-Instruct to {worker.address}" in pair.output
        assert {path.lstat().st_uid for path in worker.home.rglob("*")} == {WORKER_UID}
        env = json.loads((worker.state / RECIPE / "launch.json").read_text())["env"]
        assert (env["VLLM_HOST_IP"], env["GLOO_SOCKET_IFNAME"]) == (worker.address, "eth0")
        (shown,) = cli.json("status")
        assert [node["address"] for node in shown["nodes"]] == [pair.rig.head.address, worker.address]
        logs = cli.run("logs").stdout
        assert "rank 1 | " in logs and "--headless" in logs and KEY not in logs + pair.output
        assert "already running" in cli.run("run", RECIPE, "-d", *flags).stderr

        pair.until(lambda: pair.health() == "healthy", 60)
        docker("kill", *worker.containers())
        pair.until(lambda: pair.health() == "unhealthy", 60)
        assert f"rank 1: its container on {worker.address} no longer runs" in cli.run("status").stderr

        assert cli.run("stop").stdout == f"Stopped {RECIPE}.\n"
        assert pair.rig.head.containers() == worker.containers() == []
