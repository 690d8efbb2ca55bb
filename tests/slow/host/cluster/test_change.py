"""A change on two real nodes, in real containers, with the scripted engine."""

import json

from tests.support.contained import scripted_mounts
from tests.support.serving_pair import RECIPE, idle_pair


def test_a_failed_change_brings_every_rank_back_and_restart_goes_back_further(base_image, demo_image):
    with idle_pair(base_image) as pair:
        cli, mounts = pair.rig.cli, scripted_mounts(pair.rig.root / "engine")
        start = (RECIPE, "-d", *(f"-v{mount}" for mount in mounts))

        def serves():
            (shown,) = cli.json("status")
            assert [node["state"]["status"] for node in shown["nodes"]] == ["ready", "ready"]
            return pair.state.models

        cli.run("run", *start, "-eSERVED_MODEL_NAME=first")
        cli.run("run", *start, "-eSERVED_MODEL_NAME=second")
        containers = pair.rig.head.containers() + pair.worker.containers()
        said = cli.run("run", *start, "-eMASTER_PORT=8000", status=1).stderr
        assert "[master-port]" in said and "Stopping" not in said, said
        assert pair.rig.head.containers() + pair.worker.containers() == containers

        failing = json.dumps([{"say": "torch.OutOfMemoryError: CUDA out of memory.", "exit": 1}])
        said = cli.run("run", *start, f"-eSCRIPTED_ENGINE={failing}", status=1).stderr
        assert "[gpu-out-of-memory]" in said and "[rolled-back]" in said, said
        assert serves() == ["second"]

        cli.run("restart", "--previous")
        assert serves() == ["first"]

        alone = ("--solo", "--", "--pipeline-parallel-size=1")
        said = cli.run("run", *start, f"-eSCRIPTED_ENGINE={failing}", *alone, status=1).stderr
        assert "[rolled-back]" in said and serves() == ["first"], said
        cli.run("run", *start, "-eSERVED_MODEL_NAME=alone", *alone)
        said = cli.run("run", *start, f"-eSCRIPTED_ENGINE={failing}", status=1).stderr
        assert "[rolled-back]" in said and pair.worker.containers() == [], said
        assert (pair.state.healthy, pair.state.nodes, pair.state.models) == (True, 1, ["alone"])
