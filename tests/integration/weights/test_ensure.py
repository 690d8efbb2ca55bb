import errno
import os
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import huggingface_hub
import pytest

from sparkserve.base.findings import Refusal
from sparkserve.weights import cache as cache_module
from sparkserve.weights import hub as hub_module
from sparkserve.weights.cache import RepoCache, snapshot_manifest
from sparkserve.weights.ensure import cached_snapshot, ensure_weights
from sparkserve.weights.manifest import FileEntry
from sparkserve.weights.source import Weights, hub_cache
from tests.support.checkpoints import FIRST, SECOND, checkpoint_files, safetensors_bytes
from tests.support.mock_hub import REPO

MODEL = Weights(REPO)


def refusal(weights, env, **options):
    with pytest.raises(Refusal) as caught:
        ensure_weights(weights, env, **options)
    (finding,) = caught.value.findings
    return finding


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip_last_byte(path):
    before, content = path.stat(), path.read_bytes()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def hashed(monkeypatch):
    names, real = [], FileEntry.matches
    monkeypatch.setattr(
        FileEntry, "matches", lambda self, *rest: names.append(self.path) or real(self, *rest)
    )
    return names


@pytest.fixture
def cached(hub, env):
    snapshot = ensure_weights(MODEL, env)
    hub.forget_traffic()
    return snapshot


def other_tool(hub, env, **options):
    folder = huggingface_hub.snapshot_download(
        REPO, cache_dir=hub_cache(env), endpoint=hub.url, token=False, **options
    )
    hub.forget_traffic()
    return hub_cache(env) / folder


def test_a_download_is_an_ordinary_cache(hub, env, cached):
    assert (cached.commit, cached.findings) == (hub.main, ())
    assert contents(cached.folder) == checkpoint_files()
    found = huggingface_hub.snapshot_download(REPO, cache_dir=hub_cache(env), local_files_only=True)
    assert found == str(cached.folder)
    scan = huggingface_hub.scan_cache_dir(hub_cache(env))
    assert ([repo.repo_id for repo in scan.repos], scan.warnings) == ([REPO], [])
    listed = {entry.path: entry.digest for entry in snapshot_manifest(cached).files}
    assert listed == {path.name: path.resolve().name for path in cached.folder.iterdir()}


def test_a_cached_start_neither_connects_nor_hashes(hub, env, cached, hashed):
    assert ensure_weights(MODEL, env) == cached_snapshot(MODEL, env) == cached
    assert ensure_weights(MODEL, env, repair=True, refresh=True) == cached
    assert (hub.requests, hashed) == ([], [])


def test_looking_for_a_snapshot_writes_nothing(hub, env):
    assert cached_snapshot(MODEL, env) is None
    assert not hub_cache(env).exists() and not hub.requests


def test_the_first_revision_is_held_until_an_update(hub, env, cached):
    newer = hub.publish({**checkpoint_files(), "config.json": b'{"newer": true}'})
    other_tool(hub, env)
    assert ensure_weights(MODEL, env, repair=True, refresh=True).commit == cached.commit
    assert ensure_weights(MODEL, env, update=True).commit == newer
    assert ensure_weights(MODEL, env).commit == newer
    assert ensure_weights(Weights(REPO, cached.commit), env).commit == cached.commit


def test_an_update_fetches_only_what_changed_and_is_held_only_once_whole(hub, env, cached):
    newer = hub.publish({**checkpoint_files(), SECOND: safetensors_bytes({"b": 99})})
    hub.statuses[SECOND] = [400]
    assert refusal(MODEL, env, update=True).code == "hub-unreachable"
    assert ensure_weights(MODEL, env).commit == cached.commit
    assert ensure_weights(MODEL, env, update=True).commit == newer
    assert hub.downloads == [(SECOND, 0)]


def test_a_branch_entry_that_leads_nowhere_is_replaced(hub, env):
    ref = RepoCache(hub_cache(env), REPO).folder / "refs" / "main"
    ref.parent.mkdir(parents=True)
    ref.write_text("f" * 40)
    assert ensure_weights(MODEL, env).commit == ref.read_text() == hub.main


def test_a_damaged_hold_is_not_replaced_silently(hub, env, cached):
    (RepoCache(hub_cache(env), REPO).records / "revisions.json").write_text("{")
    assert "--update" in refusal(MODEL, env).fix
    assert ensure_weights(MODEL, env, update=True) == ensure_weights(MODEL, env) == cached


def test_other_damaged_records_are_rebuilt(hub, env, cached):
    for name in ("verified.json", f"{cached.commit}.json"):
        (RepoCache(hub_cache(env), REPO).records / name).write_text("[1")
    assert ensure_weights(MODEL, env) == cached
    assert not hub.requests


@pytest.mark.parametrize(
    ("damage", "words"), [(lambda path: os.truncate(path, 100), "is truncated"), (flip_last_byte, "hash")]
)
def test_a_bad_shard_is_fatal_and_repaired_alone(hub, env, cached, damage, words):
    damage(cached.folder / SECOND)
    finding = refusal(MODEL, env)
    assert finding.code == "weights-damaged" and SECOND in finding.message and words in finding.message
    assert not hub.requests
    ensure_weights(MODEL, env, repair=True)
    assert hub.downloads == [(SECOND, 0)]
    assert contents(cached.folder) == checkpoint_files()


def test_a_rehash_finds_decay_that_leaves_no_trace(hub, env, cached, monkeypatch):
    for module in ("verify", "fetch"):
        monkeypatch.setattr(f"sparkserve.weights.{module}.stamp", lambda entry, _: entry.digest)
    ensure_weights(MODEL, env)
    flip_last_byte(cached.folder / FIRST)
    assert ensure_weights(MODEL, env) == cached
    ensure_weights(MODEL, env, repair=True, rehash=True)
    assert hub.downloads == [(FIRST, 0)]


def test_a_changed_or_missing_readme_does_not_stop_a_start(hub, env, cached):
    (cached.folder / "README.md").write_text("My notes")
    assert [(each.level, each.code) for each in ensure_weights(MODEL, env).findings] == [
        ("warning", "document-changed")
    ]
    (cached.folder / "README.md").unlink()
    assert ensure_weights(MODEL, env) == cached
    assert not hub.requests


def test_a_repair_keeps_a_copy_of_an_edited_config(hub, env, cached):
    (cached.folder / "config.json").write_text('{"edited": true}')
    assert "MODEL_PATH" in refusal(MODEL, env).fix
    ensure_weights(MODEL, env, repair=True)
    (kept,) = hub_cache(env).glob("*/sparkserve/replaced/*/config.json")
    assert kept.read_text() == '{"edited": true}'
    assert contents(cached.folder) == checkpoint_files()


def test_a_start_fetches_a_shard_whose_blob_is_gone(hub, env, cached):
    (cached.folder / FIRST).resolve().unlink()
    finding = refusal(MODEL, {**env, "HF_HUB_OFFLINE": "1"})
    assert finding.code == "weights-missing" and FIRST in finding.message
    ensure_weights(MODEL, env)
    assert hub.downloads == [(FIRST, 0)]


def test_wrong_bytes_never_enter_the_cache(hub, env):
    hub.served_instead[FIRST] = bytes(len(checkpoint_files()[FIRST]))
    finding = refusal(MODEL, env)
    assert finding.code == "download-corrupt" and FIRST in finding.message
    assert cached_snapshot(MODEL, env) is None
    hub.served_instead.clear()
    hub.forget_traffic()
    assert contents(ensure_weights(MODEL, env).folder) == checkpoint_files()
    assert hub.downloads == [(FIRST, 0)]


def test_a_readme_with_a_wrong_hash_is_only_a_warning(hub, env):
    hub.served_instead["README.md"] = b"# B model\n"
    assert [each.level for each in ensure_weights(MODEL, env).findings] == ["warning"]


@pytest.mark.parametrize(
    ("kept", "honours_ranges", "starts"),
    [(lambda good: good[:1000], True, [1000]), (lambda good: good[:1000], False, [0]),
     (lambda good: bytes(1000), True, [1000, 0]), (lambda good: good + b"x", True, [0])],
    ids=["resumed", "no ranges", "bad start", "too long"],
)  # fmt: skip
def test_a_partial_file_is_used_where_it_can_be(hub, env, cached, kept, honours_ranges, starts):
    blob = (cached.folder / FIRST).resolve()
    (RepoCache(hub_cache(env), REPO).records / "partial" / blob.name).write_bytes(kept(blob.read_bytes()))
    blob.unlink()
    hub.honours_ranges = honours_ranges
    assert contents(ensure_weights(MODEL, env).folder) == checkpoint_files()
    assert hub.downloads == [(FIRST, start) for start in starts]


@pytest.mark.parametrize("subject", ["revision", "tree", FIRST])
def test_every_call_outlasts_a_busy_hub_and_a_silent_one(hub, env, subject):
    hub.silences[subject], hub.statuses[subject], hub.page_size = 1, [429, 503], 2
    hasty = {**env, "HF_HUB_ETAG_TIMEOUT": "1", "HF_HUB_DOWNLOAD_TIMEOUT": "1"}
    assert contents(ensure_weights(MODEL, hasty).folder) == checkpoint_files()
    assert (hub.silences[subject], hub.statuses[subject]) == (0, [])


def test_a_hub_that_keeps_limiting_requests_is_not_blamed_on_the_network(hub, env):
    hub.statuses["revision"] = [429] * 4
    finding = refusal(MODEL, env)
    assert finding.code == "hub-unreachable" and "limits requests" in finding.fix


def test_a_connection_that_keeps_dropping_gets_further_each_time(hub, env):
    hub.drop_every, size = 500, len(checkpoint_files()[FIRST])
    assert contents(ensure_weights(MODEL, env).folder) == checkpoint_files()
    starts = [start for name, start in hub.downloads if name == FIRST]
    assert starts == list(range(0, size, 500)) and len(starts) > 4  # more than the policy's tries


def test_drops_that_bring_nothing_new_spend_the_policy(hub, env):
    hub.drop_every, hub.honours_ranges = 500, False
    assert refusal(MODEL, env).code == "hub-unreachable"


def test_a_file_that_needs_xet_is_refused_before_any_download_where_xet_is_off(hub, env, monkeypatch):
    monkeypatch.setattr(hub_module, "constants", SimpleNamespace(MAX_HTTP_DOWNLOAD_SIZE=1000))
    assert refusal(MODEL, {**env, "HF_HUB_DISABLE_XET": "1"}).code == "xet-needed"
    assert not hub.downloads


def test_a_file_too_large_for_plain_http_goes_through_the_library(hub, env, monkeypatch):
    monkeypatch.delenv("HF_HUB_DISABLE_XET", raising=False)
    monkeypatch.setenv("HF_XET_CACHE", f"{env['HF_HOME']}/xet")
    monkeypatch.setattr(hub_module, "constants", SimpleNamespace(MAX_HTTP_DOWNLOAD_SIZE=1000))
    assert contents(ensure_weights(MODEL, env).folder) == checkpoint_files()
    assert not list(hub_cache(env).glob("*/sparkserve/partial/*"))


def test_disk_space_is_checked_before_any_download(hub, env, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5000))
    finding = refusal(MODEL, env)
    assert finding.code == "disk-full" and "4.9 KiB is free" in finding.message
    assert not hub.downloads


def test_a_disk_that_fills_up_is_explained(hub, env, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(hub_module.Hub, "_resume", full)
    assert "filled up" in refusal(MODEL, env).message


def test_excluded_and_redundant_files_stay_on_the_hub(hub, env):
    extras = {"original/model.safetensors": b"1", "pytorch_model.bin": b"2", "extra/big.dat": b"3"}
    needed = {**checkpoint_files(), "code/empty.py": b"", "code/same.json": b"{}"}
    hub.publish({**needed, **extras})
    assert contents(ensure_weights(Weights(REPO, exclude=("extra/",)), env).folder) == needed
    assert refusal(Weights(REPO, exclude=("*",)), env).code == "no-weights"


def test_a_gated_model_needs_the_token_and_never_shows_it(hub, env):
    hub.token = "hf_right"
    assert "is gated, and no token was found" in refusal(MODEL, env).message
    wrong = refusal(MODEL, {**env, "HF_TOKEN": "hf_wrong"})
    assert "gives no access" in wrong.message and "hf_wrong" not in str(wrong)
    hub_cache(env).parent.mkdir(exist_ok=True)
    (hub_cache(env).parent / "token").write_bytes(b"\xef\xbb\xbfhf_right\r\n")
    assert ensure_weights(MODEL, env).commit == hub.main


def test_what_cannot_be_fetched_is_named(hub, env):
    assert "does not exist or is private" in refusal(Weights("org/typo"), env).message
    assert refusal(Weights(REPO, "f" * 40), env).code == "revision-not-found"
    assert "(1.0 GiB)" in refusal(Weights(REPO, size=2**30), {**env, "HF_HUB_OFFLINE": "true"}).message
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        assert refusal(MODEL, {**env, "HF_ENDPOINT": endpoint}).code == "hub-unreachable"


def test_a_listing_may_not_point_outside_the_snapshot(hub, env):
    hub.publish({**checkpoint_files(), "../outside.json": b"{}"})
    assert refusal(MODEL, env).code == "hub-bad-answer"
    assert not hub.downloads


def test_two_starts_at_once_download_once(hub, env):
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: ensure_weights(MODEL, env), range(2))
    assert first == second
    assert sorted(hub.downloads) == sorted((name, 0) for name in checkpoint_files())


@pytest.mark.parametrize("has_listing", [True, False])
def test_another_tools_cache_is_verified_once_without_the_network(hub, env, hashed, has_listing):
    hub.publish({**checkpoint_files(), "inference/unused.py": b"pass"})
    folder = other_tool(hub, env, allow_patterns=["*.json", "*.safetensors"])
    if not has_listing:
        shutil.rmtree(folder.parents[1] / "trees")
    for _ in range(2):
        snapshot = ensure_weights(MODEL, env)
        assert (snapshot.folder, snapshot.findings) == (folder, ())
    assert sorted(hashed) == sorted(contents(folder))
    os.truncate(folder / FIRST, 100)
    assert FIRST in refusal(MODEL, env).message
    assert not hub.requests
    ensure_weights(MODEL, env, repair=True, refresh=True)
    assert sorted(hub.downloads) == [("README.md", 0), ("inference/unused.py", 0), (FIRST, 0)]


@pytest.mark.parametrize("has_listing", [True, False])
@pytest.mark.parametrize("absent", [[SECOND], [SECOND, "model.safetensors.index.json"], ["tokenizer.json"]])
def test_another_tools_interrupted_download_is_completed(hub, env, absent, has_listing):
    folder = other_tool(hub, env, ignore_patterns=absent)
    if not has_listing:
        shutil.rmtree(folder.parents[1] / "trees")
    assert contents(ensure_weights(MODEL, env).folder) == checkpoint_files()
    assert sorted(hub.downloads) == sorted((name, 0) for name in absent)


def test_plain_files_are_said_to_be_unverified_until_the_hub_is_asked(hub, env):
    folder = RepoCache(hub_cache(env), REPO).snapshot(hub.main)
    folder.mkdir(parents=True)
    for name, content in checkpoint_files().items():
        (folder / name).write_bytes(content)
    pinned = Weights(REPO, hub.main)
    assert [each.code for each in ensure_weights(pinned, env).findings] == ["weights-unverified"]
    assert ensure_weights(pinned, env, refresh=True).findings == ()
    assert not hub.downloads


def test_a_cache_that_cannot_be_written_still_serves_and_is_hashed_once(hub, env, hashed, monkeypatch):
    folder, write = other_tool(hub, env), cache_module._replace_text

    def deny(path, *rest):
        if path.is_relative_to(hub_cache(env)):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        write(path, *rest)

    # Simulated, because permissions do not bind the root user that the tests may run as.
    monkeypatch.setattr(cache_module, "_replace_text", deny)
    monkeypatch.setattr(RepoCache, "locked", lambda self, _: deny(self.records))
    assert ensure_weights(MODEL, env) == ensure_weights(MODEL, env)
    assert sorted(hashed) == sorted(checkpoint_files())
    (folder / FIRST).unlink()
    assert "sudo chown -R" in refusal(MODEL, env).fix
