"""`links.sh` reads written sysfs trees (see tests/support/sparks.py), and the layout follows from them."""

import os
import subprocess
from dataclasses import replace
from itertools import pairwise

import pytest

from sparkserve.host.cluster import links
from sparkserve.host.cluster.ssh import sections
from sparkserve.host.cluster.topology import cable_order, derive
from tests.support.planning import command, plan
from tests.support.sparks import RENAMED_PORTS, Nic, Spark, looped, switched

SWITCHLESS = {"NCCL_IB_SUBNET_AWARE_ROUTING": "1", "NCCL_IB_MERGE_NICS": "0", "NCCL_NET_PLUGIN": "none"}
ALL_FOUR = "rocep1s0f0,rocep1s0f1,roceP2p1s0f0,roceP2p1s0f1"


@pytest.fixture
def read(tmp_path):
    def read(sparks):
        nodes = {}
        for spark in sparks:
            spark.write(folder := tmp_path / f"s{spark.number}")
            env = {"PATH": f"{folder}/bin:{os.defpath}", "SYSFS_PATH": str(folder / "sys")}
            output = subprocess.check_output(["sh", "-c", links.script()], env=env, text=True)
            nodes[folder.name] = links.parse_links(sections(output))
        return nodes

    return read


def variables(address, interface, devices=None):
    sockets = {"VLLM_HOST_IP": address, "GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
    return sockets | ({"NCCL_IB_HCA": devices} if devices else {})


def codes(topology):
    return [(finding.level, finding.code) for finding in topology.findings]


def test_a_pair_cabled_between_different_ports(read):
    sparks = [Spark(1).plug(1, 100), Spark(2).plug(0, 100)]
    sparks[1].port(0)[0].gid_index = 5
    topology = derive(read(sparks), rdma=True)
    assert (topology.layout, topology.findings) == ("pair", ())
    assert topology.env == {
        "s1": variables("127.100.0.1", "enp1s0f1np1", "rocep1s0f1,roceP2p1s0f1"),
        "s2": variables("127.100.0.2", "enp1s0f0np0", "rocep1s0f0,roceP2p1s0f0"),
    }


def test_a_switch_with_a_renamed_node(read):
    topology = derive(read([*switched(3), Spark(4, RENAMED_PORTS).plug(1, 100)]), rdma=True)
    assert (topology.layout, topology.findings) == ("switch", ())
    assert topology.env["s3"] == variables("127.100.0.3", "enp1s0f1np1", "rocep1s0f1,roceP2p1s0f1")
    # To NCCL, plain `fast1` would mean `fast10` too.
    assert topology.env["s4"] == variables("127.100.0.4", "fast1", "mlx5_1,mlx5_10") | {
        "NCCL_SOCKET_IFNAME": "=fast1"
    }


def test_a_mesh_meets_on_the_lan_and_two_of_it_are_a_pair(read):
    nodes = read(looped([Spark(1), Spark(2, RENAMED_PORTS, "lan0"), Spark(3)]))
    topology = derive(nodes, rdma=True)
    assert (topology.layout, topology.findings) == ("mesh", ())
    assert topology.env == {
        "s1": variables("127.50.0.1", "enP7s7", ALL_FOUR) | SWITCHLESS,
        "s2": variables("127.50.0.2", "lan0", "mlx5_0,mlx5_1,mlx5_10,mlx5_2") | SWITCHLESS,
        "s3": variables("127.50.0.3", "enP7s7", ALL_FOUR) | SWITCHLESS,
    }
    assert derive({name: nodes[name] for name in ("s1", "s3")}, rdma=True).env == {
        "s1": variables("127.103.0.1", "enp1s0f1np1", "rocep1s0f1,roceP2p1s0f1"),
        "s3": variables("127.103.0.3", "enp1s0f0np0", "rocep1s0f0,roceP2p1s0f0"),
    }


def test_a_ring_is_used_whole_and_in_the_order_of_its_cables(read):
    nodes = read(looped([Spark(1), Spark(2), Spark(3, RENAMED_PORTS, "lan0"), Spark(4)]))

    def listed(order):
        return derive({f"s{number}": nodes[f"s{number}"] for number in order}, rdma=True)

    ring = SWITCHLESS | {"NCCL_ALGO": "Ring"}
    assert listed("1234").env["s4"] == variables("127.50.0.4", "enP7s7", ALL_FOUR) | ring
    assert listed("1234").env["s3"] == variables("127.50.0.3", "lan0", "mlx5_0,mlx5_1,mlx5_10,mlx5_2") | ring
    assert [listed(order).layout for order in ("1234", "1432", "3412", "23")] == [
        "ring",
        "ring",
        "ring",
        "pair",
    ]
    assert [finding.fix for finding in listed("1324").findings] == ["Write CLUSTER_NODES=s1,s2,s3,s4"]
    assert cable_order({name: nodes[name] for name in ("s1", "s3", "s4", "s2")}) == ["s1", "s4", "s3", "s2"]
    for order in ("13", "123"):
        assert codes(listed(order)) == [("error", "link-missing")]


@pytest.mark.parametrize(
    ("twins", "change", "level", "code", "words"),
    [
        (2, {"up": False}, "error", "link-down", "no RDMA link of s2 is up"),
        (1, {"mtu": 1500}, "error", "mtu-mismatch", "on s2, run `sudo ip link set enP2p1s0f1np1 mtu 9000`"),
        (2, {"address": None}, "error", "link-unaddressed", "enp1s0f1np1 of s2 has no IPv4 address"),
        (1, {"address": None}, "warning", "link-unaddressed", "enP2p1s0f1np1 of s2 has no IPv4 address"),
        (1, {"gid_index": None}, "error", "gid-missing", "roceP2p1s0f1 of s2 has no RoCE v2 GID"),
        (1, {"address": "127.100.1.1/24"}, "error", "same-address", "both have the address 127.100.1.1"),
        (1, {"address": "127.100.0.9/24"}, "warning", "same-subnet", "are both in 127.100.0.0/24"),
    ],
)
def test_a_faulty_link_is_named(read, twins, change, level, code, words):
    sparks = switched(2)
    for nic in sparks[1].port(1)[-twins:]:
        vars(nic).update(change)
    topology = derive(read(sparks), rdma=True)
    assert set(codes(topology)) == {(level, code)}
    assert words in str(topology.findings[0])
    assert (topology.layout is None) == (level == "error")
    if change == {"address": None} and level == "warning":
        assert [env["NCCL_IB_HCA"] for env in topology.env.values()] == ["rocep1s0f1"] * 2


def test_overrides_are_resolved_on_each_node(read):
    nodes = read([Spark(1).plug(1, 100), Spark(2, RENAMED_PORTS, "lan0").plug(1, 100)])
    assert derive(nodes, rdma=True, eth_if="enP7s7,lan0", ib_if="=rocep1s0f1:1,mlx5_1").env == {
        "s1": variables("127.50.0.1", "enP7s7", "rocep1s0f1"),
        "s2": variables("127.50.0.2", "lan0", "=mlx5_1"),
    }
    for override, words in (({"eth_if": "enP7s7"}, "lan0"), ({"ib_if": "rocep1s0f1"}, "mlx5_10")):
        (finding,) = derive(nodes, rdma=True, **override).findings
        assert finding.code == "unknown-interface" and "s2" in finding.message and words in str(finding)


def test_without_rdma_the_ranks_meet_where_ssh_did(read):
    sparks = [Spark(number, ports=()) for number in (1, 2)]
    for spark in sparks:
        wifi = Nic("wlP9s9", address=f"127.60.0.{spark.number}/24", up=True, wireless=True)
        routed = Nic("vpn0", address=f"127.70.0.{spark.number}/32", up=True)
        spark.nics = {"wlP9s9": wifi, "vpn0": routed, **spark.nics}
    nodes = read(sparks)
    assert codes(derive(nodes, rdma=True)) == [("error", "rdma-missing")] * 2
    assert derive(nodes, rdma=False).env["s2"] == variables("127.50.0.2", "enP7s7")
    by_vpn = nodes | {"s2": replace(nodes["s2"], connection=("127.70.0.1", "127.70.0.2"))}
    assert derive(by_vpn, rdma=False).env["s1"] == variables("127.70.0.1", "vpn0")

    def without(*names):
        kept = {name: each for name, each in nodes["s2"].interfaces.items() if name not in names}
        return derive(nodes | {"s2": replace(nodes["s2"], interfaces=kept)}, rdma=False)

    assert codes(without("enP7s7")) == [("warning", "link-wireless")] * 2
    assert codes(without("enP7s7", "wlP9s9")) == [("error", "link-missing")]


@pytest.mark.parametrize(
    "recipe", ["deepseek-v4-flash-2x", "deepseek-v4-flash-exl3-k2-2x", "qwen3.5-122b-fp8", "demo-2x"]
)
def test_the_plan_of_a_pair_takes_each_nodes_variables(read, tmp_path, recipe):
    derived = derive(read(switched(2)), rdma=recipe != "demo-2x").env
    result = plan(tmp_path, recipe, e={"CLUSTER_NODES": "s1,s2", "MASTER_PORT": "29600"}, node_env=derived)
    assert result.ok
    head = derived["s1"]["VLLM_HOST_IP"]
    assert command(result, 1).endswith(f"--node-rank 1 --master-addr {head} --master-port 29600 --headless")
    for node in result.launch.nodes:
        assert node.env.items() >= derived[node.address].items()
        assert "NCCL_IB_GID_INDEX" not in node.env and all(node.env.values())


@pytest.mark.parametrize(
    ("recipe", "extra", "expected"),
    [
        ("deepseek-v4-flash-2x", "", ["1800"]),
        ("deepseek-v4-flash-2x", "EXTRA_VLLM_ARGS=--distributed-timeout-seconds 60", ["60"]),
        ("demo-2x", "", []),
    ],
)
def test_nccl_waits_for_a_rank_that_compiles(tmp_path, recipe, extra, expected):
    for node in plan(tmp_path, recipe, env=f"CLUSTER_NODES=head,worker\n{extra}").accepted().nodes:
        pairs = pairwise(node.argv)
        assert [value for flag, value in pairs if flag == "--distributed-timeout-seconds"] == expected
