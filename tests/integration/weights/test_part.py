"""A drafter that is a few shards of a larger repository, and that a start can do without."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

from sparkserve.base.findings import Refusal
from sparkserve.container.prepare import needs_only_our_downloads, prepare, without_absent_drafter
from sparkserve.host import fetch
from sparkserve.host.checkpoint import check_downloads
from sparkserve.host.cluster.sync.files import file_sets_for
from sparkserve.host.disk.snapshots import weight_items
from sparkserve.host.disk.users import User
from sparkserve.models.footprint import node_weights
from sparkserve.protocol.spec import NodeSpec
from sparkserve.weights.ensure import cached_snapshot, ensure_weights, why_left_out
from sparkserve.weights.preflight import check_checkpoint
from sparkserve.weights.source import Weights, hub_cache
from tests.support.checkpoints import checkpoint_files, safetensors_bytes
from tests.support.mock_hub import REPO
from tests.support.planning import plan

INDEX = "model.safetensors.index.json"
SHARDS = {
    "model-00001-of-00003.safetensors": {"layers.0": 50_000},
    "model-00002-of-00003.safetensors": {"head": 700, "mtp.0": 1000},
    "model-00003-of-00003.safetensors": {"mtp.1": 2000},
}
REST, *OF_THE_DRAFTER = SHARDS
PART = {"config.json", INDEX, *OF_THE_DRAFTER}
OFFLINE = {"HF_HUB_OFFLINE": "1"}


@pytest.fixture
def drafter(hub):
    target, index = hub.main, {name: shard for shard, names in SHARDS.items() for name in names}
    files = {name: text for name, text in checkpoint_files().items() if not name.startswith("model")}
    files |= {shard: safetensors_bytes(sizes) for shard, sizes in SHARDS.items()}
    commit = hub.publish(files | {INDEX: json.dumps({"weight_map": index}).encode()})
    hub.main = target
    return Weights(f"{REPO}-draft", commit, tensors="mtp.", optional=True)


@pytest.fixture
def launch_with(drafter, env, tmp_path):
    def planned(**settings):
        own = {"repo": drafter.repo, "revision": drafter.revision, "tensors": "mtp.", "optional": True}
        speculation = "{{ {'model': drafter.repo, 'num_speculative_tokens': DRAFT} if DRAFT else none }}"
        recipe = {"format": 1, "model": {"repo": REPO}, "drafter": own, "device": "cpu"}
        recipe |= {"settings": {"DRAFT": 5}, "args": {"speculative-config": speculation}}
        return plan(tmp_path, json.dumps(recipe, indent=1), e=env | settings).accepted()

    return planned


def order_of(launch):
    return NodeSpec.model_construct(recipe=launch.recipe, argv=tuple(launch.nodes[0].argv), nodes=("here",))


def fetched(hub):
    return {name for name, _ in hub.downloads}


def test_only_the_shards_that_the_index_names_are_fetched_and_then_no_connection_is_opened(hub, drafter, env):
    assert cached_snapshot(drafter, env) is None
    snapshot = ensure_weights(drafter, env)
    assert fetched(hub) == {path.name for path in snapshot.folder.iterdir()} == PART
    assert check_checkpoint(snapshot.folder, part="mtp.") == []

    hub.forget_traffic()
    assert ensure_weights(drafter, env) == ensure_weights(drafter, env | OFFLINE) == snapshot
    assert cached_snapshot(drafter, env) == snapshot and why_left_out(drafter, env) is None
    assert hub.requests == []
    assert cached_snapshot(replace(drafter, tensors=""), env) is None, "the whole is not there"


@pytest.mark.parametrize("name", [INDEX, OF_THE_DRAFTER[0]])
def test_damage_is_refused_and_repaired_alone(hub, drafter, env, name):
    file = ensure_weights(drafter, env).folder / name
    file.write_bytes(file.read_bytes()[::-1])
    with pytest.raises(Refusal, match=f"{name} does not have the Hub's hash"):
        ensure_weights(drafter, env)
    hub.forget_traffic()
    ensure_weights(drafter, env, repair=True)
    assert fetched(hub) == {name}


def test_a_missing_shard_of_the_part_is_noticed(drafter, env):
    folder = ensure_weights(drafter, env).folder
    (folder / OF_THE_DRAFTER[1]).unlink()
    assert cached_snapshot(drafter, env) is None
    [finding] = check_checkpoint(folder, part="mtp.")
    assert f"lacks 1 of its 2 shards: {OF_THE_DRAFTER[1]}" in finding.message


def test_the_same_files_from_another_tool_serve_offline(drafter, env):
    folder = ensure_weights(drafter, env).folder
    shutil.rmtree(folder.parents[1] / "sparkserve")
    assert ensure_weights(drafter, env | OFFLINE).folder == folder


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tensors": "draft."}, "no tensor in its index whose name begins with 'draft.'"),
        ({"exclude": ("*3-of*",)}, "lacks model-00003"),
    ],
)
def test_a_part_that_is_not_there_is_refused_before_any_shard_is_fetched(hub, drafter, env, change, message):
    with pytest.raises(Refusal, match=message):
        ensure_weights(replace(drafter, **change), env)
    assert fetched(hub) == {"config.json", INDEX}


def test_the_disk_must_hold_only_the_part(hub, drafter, env):
    hub.listed_sizes[REST] = 40 * 10**9 * 1000
    assert {path.name for path in ensure_weights(drafter, env).folder.iterdir()} == PART


def test_a_start_checks_weighs_copies_and_keeps_the_part(hub, launch_with, env, tmp_path):
    launch = launch_with()
    fetch.download(launch, print)
    check_downloads(launch)
    order = without_absent_drafter(order_of(launch), env | OFFLINE, print)
    folders, _ = prepare(order, env | OFFLINE, print)

    assert {path.name for path in folders["SPARKSERVE_DRAFTER_WEIGHTS"].iterdir()} == PART
    assert needs_only_our_downloads(order)
    assert node_weights(launch.recipe, order.argv, 1, env) == 2 * 4096 + 3000
    _, copied = file_sets_for(launch, launch.nodes[0], SimpleNamespace(hub_cache=tmp_path, state=tmp_path))
    assert {item.source.name for item in copied.items} == PART
    [item] = [
        each for each in weight_items(hub_cache(env), [User("mine", launch.recipe)]) if "-draft" in each.name
    ]
    assert item.recipes == {"mine"} and item.size < SHARDS[REST]["layers.0"]
    item.remove()
    assert not (hub_cache(env) / "models--org--model-draft").exists()


def test_a_drafter_that_is_turned_off_is_not_fetched(hub, launch_with):
    fetch.download(launch_with(DRAFT="0"), print)
    assert not any("-draft" in path for path in hub.requests)


@pytest.mark.parametrize("obstacle", ["offline", "unreachable", "no room"])
def test_a_cached_model_starts_without_a_drafter_that_cannot_be_had(
    hub, launch_with, env, monkeypatch, obstacle
):
    fetch.download(launch_with(DRAFT="0"), print)
    hub.forget_traffic()
    if obstacle == "unreachable":
        hub.statuses["tree"] = [503] * 9
    elif obstacle == "no room":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    launch, said = launch_with(**(OFFLINE if obstacle == "offline" else {})), []

    fetch.download(launch, said.append)
    order = without_absent_drafter(order_of(launch), launch.host_env, said.append)
    folders, _ = prepare(order, launch.host_env, print)

    assert len(said) == 2 and all("Serving without the drafter" in line for line in said)
    assert order.argv == tuple(launch_with(DRAFT="0").nodes[0].argv)
    assert list(folders) == ["SPARKSERVE_WEIGHTS"] and fetched(hub) == set()
    assert sum("/tree/" in path for path in hub.requests) == 2 * (obstacle == "unreachable"), (
        "asked once each"
    )
