"""Refusals, the image's copy and discovery, through real sshd and with a second Docker engine."""

import tarfile

import pytest

from tests.support.images import docker, image_name
from tests.support.real_nodes import rig_of_nodes

COPY_IMAGE = """
from sparkserve.host.cluster.sync.copy import Delivery, deliver
from sparkserve.host.cluster.sync.image import StoredImage
from sparkserve.host.cluster.ssh import Node
deliver([Delivery(Node.parse({address!r}), StoredImage.here({tag!r}), [])], print)
"""


@pytest.fixture(scope="module")
def rig(base_image):
    with rig_of_nodes(base_image) as rig:
        yield rig


@pytest.fixture(scope="module")
def second(rig):
    return rig.worker("second", own_engine=True)


@pytest.fixture
def tiny_layer(tmp_path):
    with tarfile.open(tmp_path / "layer.tar", "w") as archive:
        archive.add(__file__, "file")
    return tmp_path / "layer.tar"


def test_a_wrong_image_and_nodes_out_of_reach_are_refused_together(rig, second, demo_image, tiny_layer):
    stranger, off = rig.worker("stranger", trusted=False), rig.worker("off")
    second.docker("import", tiny_layer, demo_image)
    nodes = ",".join(node.address for node in (rig.head, second, stranger, off))
    known = (rig.root / "known_hosts").read_text()
    with off.unplugged():
        refusal = rig.cli.json("run", "demo-2x", "-d", "-n", nodes, "--", "-pp", "4", status=1)
    errors = {found["code"]: found["message"] for found in refusal["findings"] if found["level"] == "error"}
    assert errors.keys() == {"image-differs", "node-host-key", "node-unreachable"}
    assert second.address in errors["image-differs"]
    assert stranger.address in errors["node-host-key"]
    assert off.address in errors["node-unreachable"]
    assert (rig.root / "known_hosts").read_text() == known

    too_few = rig.cli.run("run", "demo-2x", "-d", "-n", rig.head.address, status=1)
    assert "[too-few-nodes]" in too_few.stderr
    swapped = rig.cli.run("run", "demo-2x", "-d", "-n", f"{second.address},{off.address}", status=1)
    assert "[head-elsewhere]" in swapped.stderr
    assert [node.containers() for node in (rig.head, second, stranger, off)] == [[]] * 4


def test_a_missing_image_arrives_with_the_heads_id(rig, second, tiny_layer):
    with image_name() as name:
        image_id = docker("import", tiny_layer, f"{name}:one")
        docker("tag", image_id, f"{name}:two")
        for tag in (f"{name}:one", f"{name}:two"):
            copied = rig.python(COPY_IMAGE.format(address=second.address, tag=tag))
            assert copied.returncode == 0, copied.stderr
            assert second.docker("image", "inspect", "--format={{.Id}}", tag) == image_id


def test_discovery_follows_the_cables_from_a_pair_to_a_ring(base_image):
    with rig_of_nodes(base_image) as rig:
        head, cli = rig.head, rig.cli
        cli.env_file.write_text("# mine\nPORT=8123\n")
        assert "has no RDMA device" in cli.run("run", "--discover", status=1).stderr

        right = rig.worker("right", trusted=False)
        own, peer = rig.cable(head, 0, right, 1, subnet=1)
        assert "[node-host-key]" in cli.run("run", "--discover", status=1).stderr
        assert cli.env_file.read_text() == "# mine\nPORT=8123\n"
        right.trust(peer)
        assert "Found a pair" in cli.run("run", "--discover").stderr
        assert cli.env_file.read_text() == f"# mine\nPORT=8123\nCLUSTER_NODES={own},{peer}\n"

        # These two are known by their addresses on the LAN only, and one has no cable to the head.
        far, left = rig.worker("far"), rig.worker("left")
        for subnet, (one, other) in enumerate([(right, far), (far, left), (left, head)], 2):
            rig.cable(one, 0, other, 1, subnet)
        assert "Found a ring of 4" in cli.run("run", "--discover").stderr
        first, *others = (
            cli.env_file.read_text().removeprefix("# mine\nPORT=8123\nCLUSTER_NODES=").strip().split(",")
        )
        assert first.startswith("198.18.")
        assert others in ([peer, far.address, left.address], [left.address, far.address, peer])


def test_discovery_finds_a_known_node_on_links_without_ipv6(rig, second):
    own, peer = rig.cable(rig.head, 0, second, 1, subnet=9, ipv6=False)
    assert "-n HEAD,WORKER" in rig.cli.run("run", "--discover", status=1).stderr
    second.trust(peer)
    assert rig.cli.run("run", "--discover").stdout.endswith(f"CLUSTER_NODES={own},{peer}\n")
