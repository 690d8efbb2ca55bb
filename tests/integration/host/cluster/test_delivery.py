"""Weights reach workers that have only a shell, through a connection that breaks or corrupts."""

from dataclasses import replace

import pytest

from sparkserve.base.findings import Refusal
from sparkserve.host.cluster.ssh import Node
from sparkserve.host.cluster.sync.copy import Delivery, deliver
from sparkserve.host.cluster.sync.files import file_sets_for, flag_file_copies
from sparkserve.host.cluster.sync.remote import list_remote_files
from sparkserve.host.compose import Site
from sparkserve.weights.ensure import ensure_weights
from sparkserve.weights.manifest import FileEntry
from sparkserve.weights.needs import weights_of
from tests.support.checkpoints import FIRST, checkpoint_files, write_checkpoint
from tests.support.mock_hub import MockHub
from tests.support.sparks import switched
from tests.support.wheels import flip_byte

RECIPE = "model: {repo: org/model}\ndevice: cpu\nmods: [cpu-engine]\nargs: {pipeline-parallel-size: 3}\n"
FILES = checkpoint_files(shard_bytes=200_000) | {"odd/it's $(a) twin.json": b"{}", "empty.txt": b""}


class Copy:
    def __init__(self, nodes, **settings):
        self.nodes, (_, self.launch) = nodes, nodes.plan(RECIPE, **settings)
        self.sites = {
            rank: Site(
                "0:0",
                nodes[rank] / "h f",
                nodes[rank] / "h f" / "hub",
                nodes[rank] / "state",
                f"ssh://w{rank}",
            )
            for rank in (1, 2)
        }

    def stocks(self, rank):
        parcels = file_sets_for(self.launch, self.launch.nodes[rank], self.sites[rank])
        return [list_remote_files(Node.parse(f"w{rank}"), parcel) for parcel in parcels]

    def run(self, *ranks):
        lines = []
        deliver([Delivery(Node.parse(f"w{rank}"), None, self.stocks(rank)) for rank in ranks], lines.append)
        return "\n".join(lines)

    def snapshot(self, rank):
        """As the worker's entrypoint finds it, with no Hub."""
        env = {"HF_HOME": str(self.sites[rank].hf_home), "HF_HUB_OFFLINE": "1"}
        snapshot = ensure_weights(*weights_of(self.launch.recipe), env)
        assert snapshot.findings == ()
        return snapshot.folder


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def copy(cluster):
    copy = Copy(cluster(switched(3)))
    with MockHub() as hub:
        hub.publish(FILES)
        ensure_weights(*weights_of(copy.launch.recipe), {**copy.launch.host_env, "HF_ENDPOINT": hub.url})
    return copy


def test_workers_serve_what_was_copied_without_the_hub_or_a_second_hashing(copy, monkeypatch):
    said = copy.run(1, 2)
    assert "of org/model to w1" in said and "of org/model to w2" in said
    monkeypatch.setattr(FileEntry, "matches", lambda *_: pytest.fail("hashed again"))
    assert contents(copy.snapshot(1)) == contents(copy.snapshot(2)) == FILES
    (copy.nodes.root / "ssh.log").write_text("")
    assert copy.run(1) == ""
    assert (copy.nodes.root / "ssh.log").read_text() == "sh -s\n"


def test_a_broken_copy_resumes_and_does_not_hold_up_the_other_worker(copy):
    wire = copy.nodes[1] / "wire"
    wire.write_text("head -c 150000")
    with pytest.raises(Refusal, match="w1 cannot be reached"):
        copy.run(1, 2)
    assert contents(copy.snapshot(2)) == FILES

    wire.write_text(f"tee -a {copy.nodes[1]}/sent")
    (stock,) = copy.stocks(1)
    assert 150_000 in map(stock.offset, stock.unverified)
    assert "that arrived earlier" in copy.run(1)
    assert (copy.nodes[1] / "sent").stat().st_size == stock.missing_bytes < 260_000
    assert contents(copy.snapshot(1)) == FILES


def test_damage_is_found_by_hash_and_mended(copy):
    copy.run(1)
    folder = copy.snapshot(1)
    flip_byte((folder / FIRST).resolve())
    (folder / "config.json").unlink()
    (stock,) = copy.stocks(1)
    shard = next(item for item in stock.unverified if item.path.name == FIRST)
    shard.partial.write_bytes(b"what an earlier copy left is wrong")
    assert f"{FIRST} on w1 is damaged" in copy.run(1)
    assert contents(copy.snapshot(1)) == FILES


def test_bytes_that_arrive_wrong_never_get_their_name(copy):
    (copy.nodes[1] / "wire").write_text("tr a b")
    with pytest.raises(Refusal, match=r"arrived twice on w1 .* \[copy-corrupt\]"):
        copy.run(1)
    (stock,) = copy.stocks(1)
    assert all(not item.blob.exists() for item in stock.parcel.items if item.size > 100_000)


def test_a_local_folder_is_completed_but_never_overwritten(cluster, tmp_path):
    source = write_checkpoint(tmp_path / "model")
    wanted = contents(source)
    write_checkpoint(source / ".git")
    copy, node, there = Copy(cluster(switched(3)), MODEL_PATH=source), Node.parse("w1"), tmp_path / "theirs"

    def run():
        # A real worker has the folder under the same path, which one machine cannot show.
        (parcel,) = file_sets_for(copy.launch, copy.launch.nodes[1], copy.sites[1])
        items = [
            replace(
                item,
                **{
                    key: there / getattr(item, key).relative_to(source) for key in ("path", "blob", "partial")
                },
            )
            for item in parcel.items
        ]
        deliver(
            [
                Delivery(
                    node, None, [list_remote_files(node, replace(parcel, folder=there, items=tuple(items)))]
                )
            ],
            print,
        )

    run()
    assert contents(there) == wanted
    (source / "config.json").write_text('{"edited": "on the head"}')
    run()
    assert (there / "config.json").read_text() == '{"edited": "on the head"}'
    (there / "config.json").write_text('{"edited": "on a worker"}')
    with pytest.raises(Refusal, match=r"on w1 holds other contents than the head's for config\.json"):
        run()
    assert (there / "config.json").read_text() == '{"edited": "on a worker"}'


def test_a_chat_template_goes_to_the_workers_too(cluster, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ messages }}")
    copy = Copy(cluster(switched(3)), after=["--chat-template", str(template)])
    for text in ("{{ messages }}", "{{ MESSAGES }}"):
        template.write_text(text)
        copy.run(1)
        assert (
            flag_file_copies(copy.launch, copy.launch.nodes[1], copy.sites[1])[template].read_text() == text
        )
