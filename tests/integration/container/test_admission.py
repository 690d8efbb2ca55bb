"""The memory check before each boot, over a stand-in driver whose GPU has 100 GiB of its own."""

import shutil

import pytest

from sparkserve.plan.launch import flag_value
from tests.support.scripted_driver import GIB, libcuda, set_free
from tests.support.supervised import unused_port

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
SHARE = "--gpu-memory-utilization"
WEIGHTS = f"def prepare(progress): return {{'SPARKSERVE_WEIGHTS_BYTES': '{60 * GIB}'}}\n"
IMPATIENT = "from sparkserve.container.supervisor import admission\n"
IMPATIENT += "admission._PATIENCE = admission._PATIENCE_AFTER_A_BOOT = 0\n"


@pytest.fixture
def start(supervised, tmp_path):
    def start(free, *, name="node", code=IMPATIENT, **options):
        gpu = tmp_path / f"{name}-gpu"
        env = libcuda(gpu, own_gib=100)
        set_free(gpu, free)
        options = {"memory_check": "fit", "flags": [SHARE, "0.9"], **options}
        return supervised(name=name, env=env, code=WEIGHTS + code, **options), gpu

    return start


def test_every_boot_gets_the_share_that_is_free_then(start):
    node, gpu = start(81)
    assert [each.code for each in node.reaches(status="ready").findings] == ["share-lowered"]
    set_free(gpu, 99)
    node.script(exit=1)
    assert node.reaches(status="ready", boots=2).findings == []
    set_free(gpu, 50)
    node.script(exit=1)
    assert (node.exit_status(), node.errors) == (1, ["memory-short"])
    assert [flag_value(boot["argv"], SHARE) for boot in node.boots] == ["0.8", "0.9"]
    assert "50.0 GiB of the GPU's 100.0 GiB is free, and this node needs 63.0 GiB" in node.output


def test_a_worker_that_is_short_keeps_the_cluster_down(start):
    cluster = {"nodes": 2, "master_port": unused_port(), "launch_id": "one"}
    head, _ = start(99, name="head", **cluster)
    worker, _ = start(50, name="worker", rank=1, **cluster)
    assert (head.exit_status(), head.errors, worker.boots) == (1, ["memory-short"], [])
    assert "rank 1: too little memory" in head.output


def test_another_images_command_is_left_alone(start):
    node, _ = start(70, memory_check="refuse")
    assert node.reaches(status="ready").findings == []
    assert flag_value(node.boots[0]["argv"], SHARE) == "0.9"


def test_another_images_weights_must_fit_too(start):
    node, _ = start(50, memory_check="refuse")
    assert (node.exit_status(), node.errors, node.boots) == (1, ["memory-short"], [])


def test_another_image_boots_when_the_driver_cannot_be_asked(supervised, tmp_path):
    node = supervised(memory_check="refuse", env=libcuda(tmp_path / "gpu", init=803))
    assert [each.code for each in node.reaches(status="ready").findings] == ["memory-unchecked"]


def test_a_setting_turns_it_off(start):
    node, _ = start(1, tunables={"memory_check": False})
    assert node.reaches(status="ready").findings == []
