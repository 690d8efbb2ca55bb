"""The check before a start, on nodes that are folders."""

import os
import socket
from dataclasses import replace

from sparkserve.host.cluster.preflight import check_nodes
from sparkserve.host.cluster.sync.image import StoredImage
from tests.support.scripted_nodes import write_program
from tests.support.serving import free_port
from tests.support.sparks import Spark, looped, switched

IMAGE = StoredImage("sparkserve-spark:abc", "sha256:1111", 1, ("today", "sha256:layer"), containerd=False)


def gpu_recipe(tensor, pipeline=1):
    args = f"{{tensor-parallel-size: {tensor}, pipeline-parallel-size: {pipeline}}}"
    return f"model: {{repo: org/model}}\nsettings: {{GPU_MEMORY_UTILIZATION: 0.01}}\nargs: {args}\n"


def check(nodes, recipe, **settings):
    settings = {"PORT": free_port(), "MASTER_PORT": 29871, **settings}
    return check_nodes(*nodes.plan(recipe, **settings), IMAGE)


def errors(checkup):
    return {finding.code: finding.message for finding in checkup.findings if finding.level == "error"}


def test_each_node_has_its_own_folders_and_may_lack_the_image(cluster):
    nodes = cluster(switched(4))
    nodes.give_image(1, IMAGE.id)
    # The same image, where containerd stores it under another ID.
    nodes.give_image(
        2, "sha256:2222", Created="today", RootFS={"Layers": ["sha256:layer"]}, Descriptor={"size": 1}
    )
    (nodes[2] / "env").write_text(f"XDG_CACHE_HOME={nodes[2]}/big")
    (nodes[3] / "env").write_text(f"HF_HOME={nodes[3]}/hf")
    checkup = check(nodes, gpu_recipe(4))
    assert (errors(checkup), checkup.topology.layout) == ({}, "switch")
    workers = checkup.nodes[1:]
    assert [each.has_image for each in workers] == [True, True, False]
    assert [(each.site.hub_cache, each.site.state) for each in workers] == [
        (nodes[1] / "home/.cache/huggingface/hub", nodes[1] / "home/.cache/sparkserve-state"),
        (nodes[2] / "big/huggingface/hub", nodes[2] / "big/sparkserve-state"),
        (nodes[3] / "hf/hub", nodes[3] / "home/.cache/sparkserve-state"),
    ]
    assert (workers[0].site.user, workers[0].site.docker_host) == (f"{os.getuid()}:{os.getgid()}", "ssh://w1")
    set_for_all = check(nodes, gpu_recipe(4), HF_HOME="~/models")
    assert set_for_all.nodes[3].site.hub_cache == nodes[3] / "home/models/hub"


def test_the_problems_of_all_nodes_come_together(cluster):
    sparks = switched(4)
    sparks[3].port(1)[0].mtu = 1500
    nodes = cluster(sparks)
    nodes.give_image(1, "sha256:2222", Created="today", RootFS={"Layers": ["sha256:layer"]})
    (nodes[2] / "bin" / "docker").unlink()
    write_program(
        nodes[3] / "bin" / "nvidia-smi", "#!/bin/sh\necho 'Driver/library version mismatch'; exit 18"
    )
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        found = errors(check(nodes, gpu_recipe(4), MASTER_PORT=port - 1, VLLM_HOST_IP="127.0.0.1"))
    assert found.keys() == {
        "image-differs",
        "docker-missing",
        "driver-mismatch",
        "mtu-mismatch",
        "master-port",
        "same-address",
    }
    assert "sha256:2222 on w1" in found["image-differs"]
    assert (found["docker-missing"][:3], found["driver-mismatch"][:3]) == ("w2:", "w3:")
    assert f"port {port}" in found["master-port"]


def test_a_node_that_is_off_hides_no_other_problem(cluster):
    sparks = switched(3)
    for nic in sparks[2].port(1):
        nic.up = False
    nodes = cluster(sparks)
    (nodes[1] / "off").touch()
    nodes.give_image(2, "sha256:2222")
    assert errors(check(nodes, gpu_recipe(3))).keys() == {"node-unreachable", "image-differs", "link-down"}


def test_the_nodes_are_asked_at_the_same_time(cluster):
    """Each worker's doctor waits until all three have been asked."""
    nodes = cluster(switched(4))
    for rank in (1, 2, 3):
        program = nodes[rank] / "bin" / "nvidia-smi"
        others = " && ".join(f"[ -e {nodes[other]}/asked ]" for other in (1, 2, 3))
        wait = f": > {nodes[rank]}/asked; until {others}; do /bin/sleep 0.05; done\n"
        write_program(program, program.read_text().replace("\n", f"\n{wait}", 1))
    assert errors(check(nodes, gpu_recipe(4))) == {}


def test_an_earlier_rank_may_hold_the_ports(cluster):
    nodes = cluster(switched(2))
    (nodes[0] / "containers").write_text("abc123\n")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        checkup = check(nodes, "demo-2x", MASTER_PORT=taken.getsockname()[1], PORT=8000)
    assert (errors(checkup), [each.has_old_rank for each in checkup.nodes]) == ({}, [True, False])


def test_a_full_state_disk_under_a_workers_rank_is_found_before_the_stop(cluster):
    nodes = cluster(switched(2))
    (nodes[1] / "containers").write_text("abc123\n")
    (folder := nodes[1] / "home/.cache/sparkserve-state/demo-2x").mkdir(parents=True)
    (folder / ".trial").symlink_to("/dev/full")
    message = f"w1: cannot write to {folder}: No space left on device"
    assert errors(check(nodes, "demo-2x")) == {"state-unwritable": message}
    assert errors(check(nodes, "demo-2x")) == {} and list(folder.iterdir()) == []


def test_a_ring_refuses_pipelines_and_sockets_are_announced(cluster):
    nodes = cluster(looped([Spark(number) for number in range(1, 5)]))
    assert errors(check(nodes, gpu_recipe(2, 2))).keys() == {"ring-parallelism"}
    checkup = check(nodes, gpu_recipe(2), NCCL_IB_DISABLE=1, NCCL_IB_GID_INDEX=3)
    assert (errors(checkup), checkup.topology.layout) == ({}, "sockets")
    assert {"nccl-sockets", "gid-index"} <= {finding.code for finding in checkup.findings}


def test_the_first_node_must_be_this_machine(cluster):
    nodes = cluster(switched(2))
    request, launch = nodes.plan("demo-2x", PORT=free_port(), MASTER_PORT=29871)

    def with_head(name):
        head = replace(launch.nodes[0], address=name)
        return errors(check_nodes(request, replace(launch, nodes=(head, launch.nodes[1])), IMAGE)).keys()

    assert with_head(f"me@{socket.gethostname()}") == set()
    assert with_head("0.0.0.1") == {"head-elsewhere"}  # only compared, never contacted
