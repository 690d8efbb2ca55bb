"""A GPU recipe's way up to Compose, which the nodes that are folders then fail."""

import json

import yaml

from sparkserve.host.cluster.members import ClusterRecord, Member, read_cluster_record, write_cluster_record
from tests.support.checkpoints import write_checkpoint
from tests.support.serving import Cli, free_port
from tests.support.sparks import RENAMED_PORTS, Spark

TAG = "sparkserve-spark:0123456789ab-01234567"


def test_each_rank_is_given_its_own_links_and_a_failed_start_leaves_none(cluster, tmp_path):
    nodes = cluster([Spark(1).plug(1, 100), Spark(2, RENAMED_PORTS).plug(0, 100)])
    for rank in (0, 1):
        nodes.give_image(rank, "sha256:1111", RepoTags=[TAG], Config={})
    (nodes[1] / "containers").write_text("left-by-another-recipe\n")
    cli = Cli(tmp_path, **nodes.env)
    (nodes[0] / "home" / "state" / "other").mkdir(parents=True)
    left = Member(rank=1, address="w1", state=nodes[1] / "state")
    write_cluster_record(
        "other", ClusterRecord(launch_id="old", identity="", head="localhost", layout="pair", workers=[left])
    )
    cli.env_file.write_text(
        f"CLUSTER_NODES=localhost,w1\nTENSOR_PARALLEL_SIZE=2\nGPU_MEMORY_UTILIZATION=0.01\nMASTER_PORT=29871\n"
        f"PORT={free_port()}\nMODEL_PATH={write_checkpoint(tmp_path / 'model')}\n"
    )
    assert cli.json("run", "qwen3-4b", "--dry-run")["nodes"][1]["rank"] == 1
    assert not (tmp_path / "ssh.log").exists()

    said = cli.run("run", "qwen3-4b", "-d", status=1).stderr
    assert "Stopped the ranks that were left of other." in said and "a pair over RDMA" in said
    assert "error: w1: Compose could not start qwen3-4b: scripted nodes run nothing" in said
    assert read_cluster_record("qwen3-4b").unstopped == []
    for name, devices in (("", "rocep1s0f1,roceP2p1s0f1"), ("w1", "mlx5_0,mlx5_2")):
        service = yaml.load((nodes[0] / f"override-{name}.yaml").read_text(), yaml.BaseLoader)["services"][
            "vllm"
        ]
        env = service["environment"]
        assert (service["image"], service["devices"]) == (TAG, ["/dev/infiniband:/dev/infiniband"])
        assert env["NCCL_IB_HCA"] == devices and "NCCL_IB_GID_INDEX" not in env
        assert "--master-addr 127.100.0.1 " in " ".join(json.loads(env["SPARKSERVE_ORDER"])["argv"])
